"""Record one forward pass: which modules ran, and at whose input nothing else was live."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from schedule_model.errors import UserError
from schedule_model.running.private import next_node_number, node_number, tree_leaves, tree_map


@dataclass(frozen=True)
class Activation:
    """Stands for a tensor that depends on weights. Other tensors are kept as they are."""

    shape: torch.Size
    node: Any


@dataclass(eq=False)
class Call:
    """One call of a module. It made the autograd nodes from `first_node` up to `end_node`."""

    name: str
    module: nn.Module
    parent: "Call | None"
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    first_node: int
    end_node: int = 0
    output: Any = None
    children: list["Call"] = field(default_factory=list)

    @property
    def input(self) -> Any:
        return first_tensor(self.arguments)

    def walk(self) -> Iterator["Call"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def path(self) -> list["Call"]:
        """Return the calls from the model's own down to this one."""
        return [*self.parent.path(), self] if self.parent else [self]


def first_tensor(tree: Any) -> Any:
    return next((leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor | Activation)), None)


class Trace:
    """
    Attributes:
        root: The model's own call.
        uses: Each weight, with the number of a node that uses it.
    """

    def __init__(self, model: nn.Module, example: Tensor) -> None:
        self._open: list[Call] = []
        buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        with ExitStack() as stack:
            # Frozen weights must show in the graph too. No backward follows, so nothing need be saved.
            for weight in model.parameters():
                stack.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_(weight.is_floating_point())
            for name, module in model.named_modules():
                stack.enter_context(
                    module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True, prepend=True)
                )
                stack.enter_context(module.register_forward_hook(self._leave))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing))
            output = model(example)
        for buffer, before in buffers:
            buffer.detach().copy_(before)
        if not isinstance(output, Tensor) or output.grad_fn is None:
            raise UserError("To be split, a model must have weights and return one tensor. Wrap it in one that does.")
        self.uses: list[tuple[nn.Parameter, int]] = []
        self._last_use: dict[Any, int] = {}
        self._follow(output.grad_fn)
        self._lives = np.array([(node_number(node), last) for node, last in self._last_use.items()]).reshape(-1, 2).T

    def is_bottleneck(self, call: Call) -> bool:
        """Say whether all that comes after the call's start depends on what came before only through its input."""
        if (
            not isinstance(call.input, Activation)
            or self._last_use.get(call.input.node, call.end_node) >= call.end_node
        ):
            return False
        made, last_used = self._lives
        return int(((made < call.first_node) & (last_used >= call.first_node)).sum()) == 1

    def _enter(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = Call(
            name, module, self._open[-1] if self._open else None, tree_map(_noted, (args, kwargs)), next_node_number()
        )
        if call.parent:
            call.parent.children.append(call)
        else:
            self.root = call
        self._open.append(call)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        call = self._open.pop()
        call.output, call.end_node = tree_map(_noted, output), next_node_number()

    def _follow(self, last: Any) -> None:
        waiting = [last]
        while waiting:
            node = waiting.pop()
            for earlier, _ in node.next_functions:
                if hasattr(earlier, "variable"):
                    self.uses.append((earlier.variable, node_number(node)))
                elif earlier is not None:
                    if earlier not in self._last_use:
                        waiting.append(earlier)
                    self._last_use[earlier] = max(self._last_use.get(earlier, 0), node_number(node))


def _noted(value: Any) -> Any:
    return Activation(value.shape, value.grad_fn) if isinstance(value, Tensor) and value.grad_fn else value
