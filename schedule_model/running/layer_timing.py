"""Time and weigh each layer."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from schedule_model.costs.base import LayerCost
from schedule_model.errors import UserError
from schedule_model.running.launch import gathered
from schedule_model.running.layered import Chunk, LayeredModel, Setting, Tensors, as_tensors
from schedule_model.running.pipeline import Clock, optimizer_for, trainable, typical
from schedule_model.running.private import stage_backward_input, stage_backward_weight, tree_leaves

_WARM_UP_ROUNDS = 2


def time_layers(
    model: LayeredModel, setting: Setting, device: torch.device, rounds: int
) -> tuple[list[LayerCost], list[Tensors]]:
    """Return each layer's costs, averaged over the ranks, and an input for each.

    Layers run in turn as in a real step, so that none finds the cache warmer than it would there.
    """
    values, costs, inputs = model.inputs, [], []
    for names in _groups(model, device):
        timer = LayerTimer(model, names, values, setting, device)
        for _ in range(rounds):
            timer.time_once()
        costs += timer.costs()
        for layer in timer.layers:
            inputs.append(tuple(value.detach().cpu().requires_grad_(value.requires_grad) for value in layer.given))
            layer.chunk.cpu()
        values = timer.layers[-1].outputs
    return costs, inputs


class LayerTimer:
    """Consecutive layers, ready to be timed on all ranks at once."""

    def __init__(
        self, model: LayeredModel, names: Iterable[str], inputs: Tensors, setting: Setting, device: torch.device
    ) -> None:
        values = tuple(setting.place(value, device) for value in inputs) if inputs is model.inputs else inputs
        self.layers: list[_Layer] = []
        for name in names:
            self.layers.append(_Layer(model, name, values, setting, device))
            values = self.layers[-1].outputs
        self._clock, self._times = Clock(device), list[Any]()
        for _ in range(_WARM_UP_ROUNDS):
            self.time_once()

    def time_once(self) -> None:
        # All but the first microbatch of a step add to gradients that are there already.
        for layer in self.layers:
            for weight in layer.reached:
                weight.grad = torch.zeros_like(weight)
        dist.barrier()
        self._times.append(_round(self.layers, self._clock))
        for layer in self.layers:
            layer.chunk.zero_grad()

    def costs(self) -> list[LayerCost]:
        means = typical(np.concatenate(gathered(self._times[_WARM_UP_ROUNDS:])))
        return [layer.cost(*own) for layer, own in zip(self.layers, means.T.tolist(), strict=True)]


def _groups(model: LayeredModel, device: torch.device) -> Iterator[list[str]]:
    """A model that needs a pipeline does not fit on one GPU, so its layers take turns there."""
    room = torch.cuda.get_device_properties(device).total_memory / 32 if device.type == "cuda" else np.inf
    names: list[str] = []
    size = 0
    for name, layer in model.layers.items():
        own = _bytes(layer.parameters())
        if names and size + own > room:
            yield names
            names, size = [], 0
        names.append(name)
        size += own
    yield names


def _round(layers: list["_Layer"], clock: Clock) -> list[Any]:
    def each(action: str, order: int) -> Any:
        clock.restart()
        for layer in layers[::order]:
            getattr(layer, action)()
            clock.mark()
        return np.diff(clock.read(), prepend=0)[::order]

    forward, backward = each("forward", 1), each("backward", -1)
    forward = (forward + each("forward", 1)) / 2
    return [forward, backward, each("backward_input", -1), each("backward_weight", -1), each("update", 1)]


def _bytes(tensors: Iterable[Any]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if isinstance(tensor, Tensor))


class _Layer:
    """One layer as a stage of its own, with PyTorch's own split of the backward."""

    def __init__(self, model: LayeredModel, name: str, inputs: Tensors, setting: Setting, device: torch.device) -> None:
        self.chunk = setting.place(Chunk([model.layers[name]], setting), device)
        self.given, self.setting, self.weights = inputs, setting, trainable(self.chunk)
        self.optimizer = optimizer_for(self.weights)
        self.loss = model.loss if name == next(reversed(model.layers)) else None
        self.target: Any = setting.place(model.target, device) if self.loss else None

        # Saved tensors often share storage, and the weights among them are not activations.
        saved: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.forward()
        if self.loss and not (self.results[0].ndim == 0 and self.results[0].requires_grad):
            raise UserError("The loss must be a single number that depends on trainable weights.")
        fixed = [*self.chunk.parameters(), *self.chunk.buffers()]
        for tensor in fixed:
            saved.pop(tensor.untyped_storage().data_ptr(), None)
        self.sizes = LayerCost(
            0.0,
            0.0,
            activation_bytes=sum(saved.values()),
            output_bytes=_bytes(self.results),
            gradient_bytes=_bytes(self.weights),
            resident_bytes=_bytes(fixed) + 3 * _bytes(self.weights),
        )
        self.outputs = tuple(result.detach().requires_grad_(result.requires_grad) for result in self.results)
        self.gradients = [torch.randn_like(result) for result in self.results if result.requires_grad]
        self.splits = bool(self.gradients) and any(value.requires_grad for value in inputs)
        self.groups: list[dict[str, Any]] = []
        self.backward_input()
        # The split holds on to the graph, and adds the gradients from which the weights' will be made.
        held = {id(tensor): tensor for tensor in tree_leaves([group.get("grads") for group in self.groups])}
        self.sizes = replace(self.sizes, kept_bytes=self.sizes.activation_bytes + _bytes(held.values()))
        self.backward_weight()
        self.reached = [weight for weight in self.weights if weight.grad is not None]

    def forward(self) -> None:
        self.inputs = [value.detach().requires_grad_(value.requires_grad) for value in self.given]
        output = self.chunk(*self.inputs)
        if self.loss:
            with self.setting.autocast():
                output = self.loss(output, self.target)
        self.results = as_tensors(output, "The loss")

    def backward(self) -> None:
        if self.gradients:
            torch.autograd.backward([result for result in self.results if result.requires_grad], self.gradients)
        self.results = ()

    def backward_input(self) -> None:
        if self.splits:
            results = [result for result in self.results if result.requires_grad]
            _, self.groups = stage_backward_input(results, self.gradients, self.inputs, iter(self.weights))

    def backward_weight(self) -> None:
        if not self.splits:
            return self.backward()
        stage_backward_weight(iter(self.weights), self.groups)
        self.results, self.groups = (), []

    def update(self) -> None:
        if self.optimizer:
            # The runtime divides the gradients by the number of microbatches.
            for weight in self.weights:
                if weight.grad is not None:
                    weight.grad.div_(2)
            self.optimizer.step()

    def cost(self, forward: float, backward: float, inputs: float, weights: float, update: float) -> LayerCost:
        times = {"backward_input_ms": inputs * self.splits, "backward_weight_ms": weights, "optimizer_ms": update}
        return replace(self.sizes, forward_ms=forward, backward_ms=backward, **times)
