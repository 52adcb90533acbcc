"""Cut an ordinary module into layers, without rewriting its code.

A layer runs the model's own `forward` from one cut to the next. The modules before its cut answer at once with blanks,
the module at its cut is handed the real input, and the module at the next cut stops the run.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from schedule_model.errors import UserError
from schedule_model.running.private import own_tensors, tree_map
from schedule_model.running.tracing import Activation, Call, Trace, first_tensor


def split_layers(model: nn.Module, example: Tensor) -> dict[str, nn.Module]:
    """Return layers by name that together compute `model`, for inputs of the example's shape.

    It cuts before each module with weights whose input is all that the rest of the model needs, as between the blocks
    of a transformer or a ResNet. The layers share the model's weights. Other arguments of a block, such as masks and
    rotary tables, are fixed at the example's. A model for which that is wrong is refused.
    """
    trace = Trace(model, example)
    cuts = _cuts(trace)
    layers: dict[str, nn.Module] = {
        entry.name if entry else "stem": _Segment(trace, entry, stop) for entry, stop in pairwise([None, *cuts, None])
    }
    _check_equal(model, layers, example.flip(list(range(example.ndim))))
    return layers


def _cuts(trace: Trace) -> list[Call]:
    calls = list(trace.root.walk())
    times_called = Counter(call.module for call in calls)
    possible = [
        call
        for call in calls
        if times_called[call.module] == 1
        and next(call.module.parameters(), None) is not None
        and trace.is_bottleneck(call)
    ]
    # Nested modules may start at one place, outermost first.
    places: list[list[Call]] = []
    for _, group in groupby(possible, lambda call: call.first_node):
        nested = list(group)
        module = nested[0].module
        # A head with one output has a norm's shapes, and must be cut as one with several is.
        is_norm = not isinstance(module, nn.Linear) and all(each.squeeze().ndim <= 1 for each in module.parameters())
        if not is_norm or (places and places[-1][-1].children):
            places.append(nested)
    ends = [nested[0].first_node for nested in places[1:]] + [trace.root.end_node]
    return [
        next((call for call in nested if call.end_node <= end), nested[-1])
        for nested, end in zip(places, ends, strict=False)
    ]


def _check_equal(model: nn.Module, layers: dict[str, nn.Module], probe: Tensor) -> None:
    with ExitStack() as stack, torch.no_grad():
        for module in [*model.modules(), *layers.values()]:
            stack.enter_context(_replaced(vars(module), "training", False))
        wanted, value = model(probe), probe
        for layer in layers.values():
            value = layer(value)
    if value.shape != wanted.shape or not (value - wanted).abs().max() <= 1e-3 * wanted.abs().max():
        raise UserError(
            f"{type(model).__name__} cannot be split automatically: its blocks take more from the input than one "
            "tensor. List its layers yourself in a LayeredModel, where they can pass tuples."
        )


@contextmanager
def _replaced(table: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    before = {key: table[key]} if key in table else {}
    table[key] = value
    try:
        yield
    finally:
        table.update(before) if before else table.pop(key)


class _Reached(BaseException):
    """Carries a layer's output out of the model's code, past its `except Exception`."""


@dataclass(frozen=True)
class _Stored:
    buffer: str


class _Segment(nn.Module):
    """The model from the call `entry` up to the call `stop`. None stands for the model's start or end."""

    def __init__(self, trace: Trace, entry: Call | None, stop: Call | None) -> None:
        super().__init__()
        into, onto = (call.path() if call else [trace.root] for call in (entry, stop))
        scope = [call for call in into if call in onto][-1]
        output = first_tensor(entry.output) if entry else None
        if entry and stop and isinstance(output, Activation) and output.node is stop.input.node:
            scope, stop, onto = entry, None, into
        into, onto = into[into.index(scope) :], onto[onto.index(scope) :]

        skipped = [child for call, inner in pairwise(into) for child in call.children[: call.children.index(inner)]]
        calls = list(scope.walk())
        inside = calls[calls.index(into[-1]) : calls.index(stop) if stop else None]
        partly = [*into[:-1], *onto[:-1], *([] if entry and stop is None else [scope])]
        whole = [call for call in inside if call not in partly]
        self.parts = nn.ModuleList(dict.fromkeys(call.module for call in whole if call.parent not in whole))
        held = set(self.parts.parameters())
        first, end = into[-1].first_node, stop.first_node if stop else scope.end_node
        used = dict.fromkeys(weight for weight, node in trace.uses if first <= node < end and weight not in held)
        self.weights = nn.ParameterList(used)

        # Lists keep these modules from being registered: their other weights belong to other layers.
        self._around = list(dict.fromkeys(call.module for call in partly))
        entered = entry.module if entry and entry is not scope else None
        self._ends = (scope.module, entered, stop.module if stop else None)
        self._arguments = tree_map(self._store, scope.arguments)
        self._answers: dict[nn.Module, list[Any]] = {}
        for call in skipped:
            self._answers.setdefault(call.module, []).append(tree_map(self._store, call.output))
        self._borrowed = [
            (table, name, self._store(tensor))
            for module in self._around
            for table in own_tensors(module)
            for name, tensor in table.items()
            if tensor is not None and tensor not in used
        ]
        self.training = scope.module.training

    def train(self, mode: bool = True) -> "_Segment":
        for module in self._around:
            module.training = mode
        return super().train(mode)

    def _store(self, value: Any) -> Any:
        """Keep a fixed tensor as a buffer, so that it follows the layer to its device."""
        if isinstance(value, Activation):
            return Activation(value.shape, None)
        if not isinstance(value, Tensor):
            return value
        name = f"fixed{len(list(self.buffers(recurse=False)))}"
        self.register_buffer(name, value.detach(), persistent=False)
        return _Stored(name)

    def forward(self, value: Tensor) -> Tensor:
        def restore(leaf: Any) -> Any:
            if isinstance(leaf, Activation):
                return value.new_empty(leaf.shape)
            return getattr(self, leaf.buffer) if isinstance(leaf, _Stored) else leaf

        scope, entry, stop = self._ends
        args, kwargs = tree_map(restore, self._arguments)
        with ExitStack() as stack:
            for table, name, stored in self._borrowed:
                stack.enter_context(_replaced(table, name, restore(stored)))
            stand_ins: dict[nn.Module, Callable[..., Any]] = {
                module: partial(_answer, [tree_map(restore, answer) for answer in answers], module.forward)
                for module, answers in self._answers.items()
            }
            if entry:
                stand_ins[entry] = partial(_call_with, value, entry.forward)
            if stop:
                stand_ins[stop] = _stop
            for module, stand_in in stand_ins.items():
                stack.enter_context(_replaced(vars(module), "forward", stand_in))
            try:
                return first_tensor(scope(*args, **kwargs) if entry else _call_with(value, scope, *args, **kwargs))
            except _Reached as reached:
                return reached.args[0]


def _answer(answers: list[Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A module that serves on both sides of a cut does its real work once its recorded answers are used up."""
    return answers.pop(0) if answers else forward(*args, **kwargs)


def _call_with(value: Tensor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = first_tensor((args, kwargs))
    args, kwargs = tree_map(lambda leaf: value if leaf is given else leaf, (args, kwargs))
    return function(*args, **kwargs)


def _stop(*args: Any, **kwargs: Any) -> None:
    raise _Reached(first_tensor((args, kwargs)))
