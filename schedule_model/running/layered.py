"""A model as a chain of layers, and how it is to run."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from schedule_model.checks import MOST_LAYERS, choice, count
from schedule_model.errors import UserError
from schedule_model.running.batch_norm import statistics_kept
from schedule_model.running.private import changes_of, is_view

Tensors = tuple[Tensor, ...]
PRECISIONS = ("32-true", "bf16-mixed", "bf16-true")


class LayeredModel:
    """Layers that run one after another, with one microbatch to try them on.

    Args:
        layers: Modules in a list or an `nn.Sequential`, or by name in a dict. Each takes what the one before it
            returns: a tensor, or a tuple of tensors. `split_layers` makes them from most models.
        inputs: A microbatch for the first layer.
        target: What goes with it.
        loss: Takes the last layer's output and the target, and returns the microbatch's mean loss.
    """

    def __init__(
        self,
        layers: Mapping[str, nn.Module] | Iterable[nn.Module],
        inputs: Tensor | Sequence[Tensor],
        target: Tensor,
        loss: Callable[[Any, Tensor], Tensor],
    ) -> None:
        if isinstance(layers, nn.Module) and not isinstance(layers, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            raise UserError("layers is one module. Give its layers in order, or use split_layers(model, inputs).")
        if isinstance(layers, Mapping | nn.ModuleDict):
            self.layers = {str(name): layer for name, layer in layers.items()}
        else:
            self.layers = {f"{place}:{type(layer).__name__}": layer for place, layer in enumerate(layers)}
        count("The number of layers", len(self.layers), MOST_LAYERS)
        for name, layer in self.layers.items():
            if not isinstance(layer, nn.Module):
                raise UserError(f"The layer '{name}' is not an nn.Module.")
        self.inputs = as_tensors(inputs, "inputs")
        self.target = as_tensors([target], "target")[0]
        self.loss = loss


# Takes the micro-batch size. Other processes call it too, so it must be importable.
Builder = Callable[[int], LayeredModel]


def build_model(build: Builder, micro_batch_size: int) -> LayeredModel:
    """Build the same weights and data on every rank, and leave the caller's random state alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = build(micro_batch_size)
    if not isinstance(model, LayeredModel):
        raise UserError(f"The model's function returned a {type(model).__name__}; it must return a LayeredModel.")
    return model


def as_tensors(value: Any, name: str) -> Tensors:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not values or not all(isinstance(part, Tensor) for part in values):
        kinds = ", ".join(type(part).__name__ for part in values)
        raise UserError(f"{name} must be tensors, which a pipeline can send, and not: {kinds}.")
    return values


@dataclass(frozen=True)
class Setting:
    """Where and how each rank computes. `threads` is for each rank."""

    device: str
    threads: int
    precision: str

    @classmethod
    def checked(cls, device: str | None, threads: int | None, precision: str, ranks: int) -> "Setting":
        kind = choice("device", device or ("cuda" if torch.cuda.is_available() else "cpu"), ("cpu", "cuda"))
        if kind == "cuda" and not torch.cuda.is_available():
            raise UserError("device is 'cuda', but torch sees no CUDA device on this machine.")
        threads = max(1, cores() // ranks) if threads is None else count("threads", threads, 1024)
        return cls(kind, threads, choice("precision", precision, PRECISIONS))

    def place(self, value: Any, device: torch.device) -> Any:
        """Move a module or a tensor to the device, in this precision."""
        floating = isinstance(value, nn.Module) or value.is_floating_point()
        return value.to(device, torch.bfloat16) if floating and self.precision == "bf16-true" else value.to(device)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device, torch.bfloat16, enabled=self.precision == "bf16-mixed")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _ContiguousGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0].contiguous()


class _InputGuard:
    """Calls a function on copies of its inputs, until a call has shown that it does not change them in place.

    Autograd forbids to change what arrives from another rank, and a recomputation needs its input as it was.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.changes_inputs: bool | None = None

    def __call__(self, *values: Tensor) -> Any:
        if self.changes_inputs is False:
            return self.function(*values)
        copies = [value.clone() for value in values]
        output = self.function(*copies)
        if self.changes_inputs is None and torch.is_grad_enabled():
            self.changes_inputs = any(map(changes_of, copies))
        return output


def _recomputing_contexts(layer: nn.Module) -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
    return nullcontext(), statistics_kept(layer)


def _depends_on(output: Tensor, inputs: set[Any]) -> bool:
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        node = waiting.pop()
        if node in inputs:
            return True
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return False


class Chunk(nn.Module):
    """Consecutive layers as one pipeline stage.

    Attributes:
        can_split: Whether PyTorch's split backward finds all of the last forward's gradients. It misses weights
            whose outputs do not depend on an input that needs a gradient.
    """

    def __init__(self, layers: Iterable[nn.Module], setting: Setting, recompute: bool = False) -> None:
        super().__init__()
        self.layers, self.setting, self.recompute = nn.ModuleList(layers), setting, recompute
        self.can_split = False
        # A layer may work in place only while it trains, or only while it does not.
        self._guards: dict[tuple[int, bool], _InputGuard] = {}

    def _guarded(self, index: int, function: Callable[..., Any]) -> _InputGuard:
        return self._guards.setdefault((index, self.layers[index].training), _InputGuard(function))

    def _run(self, *values: Tensor) -> Tensors:
        for index, layer in enumerate(self.layers):
            if self.recompute:
                contexts = partial(_recomputing_contexts, layer)
                output = checkpoint(self._guarded(index, layer), *values, use_reentrant=False, context_fn=contexts)
            else:
                output = layer(*values)
            values = as_tensors(output, "Each layer's outputs")
        return values

    def forward(self, *values: Tensor) -> Tensor | Tensors:
        # An input's gradient is sent too.
        values = tuple(_ContiguousGradient.apply(value) if value.requires_grad else value for value in values)
        inputs = {value.grad_fn for value in values} - {None}
        with self.setting.autocast():
            values = self._run(*values) if self.recompute else self._guarded(0, self._run)(*values)
        trained = [value for value in values if value.requires_grad]
        self.can_split = bool(inputs) and (len(trained) == 1 or all(_depends_on(value, inputs) for value in trained))
        # Transfers need contiguous memory, and the split backward cannot detach a view.
        values = tuple(
            value.clone(memory_format=torch.contiguous_format) if is_view(value) else value.contiguous()
            for value in values
        )
        return values[0] if len(values) == 1 else values
