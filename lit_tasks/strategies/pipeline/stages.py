"""One rank's chunks under PyTorch's runtime, which take a batch of any size forward and back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_tasks.strategies.pipeline.evaluation import Relay
from lit_tasks.strategies.pipeline.gradients import Gradients
from lit_tasks.strategies.pipeline.mesh import Mesh
from lit_tasks.strategies.pipeline.placement import Placement
from schedule_model import Plan
from schedule_model.running.batch_norm import statistics_kept
from schedule_model.running.layered import Chunk, Setting, as_tensors
from schedule_model.running.pipeline import Stage
from schedule_model.running.private import runtime_for, tree_map

# Takes a microbatch's output and targets, and returns means over its samples, of which "loss" is minimised.
Criterion = Callable[..., dict[str, Tensor]]


class _PaddedStage(Stage):
    """Keeps microbatches that are nothing but padding out of batch norm's statistics and of the gradients.

    Attributes:
        shares: How much of each microbatch is real samples.
    """

    shares: Sequence[float]
    gradients: Gradients

    def forward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if self.shares[args[0]] else statistics_kept(self.submod):
            return super().forward_one_chunk(*args, **kwargs)

    def backward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        self.gradients.share = self.shares[args[0]]
        return super().backward_one_chunk(*args, **kwargs)

    def backward_weight_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        self.gradients.share = self.shares[args[0]]
        return super().backward_weight_one_chunk(*args, **kwargs)


class Stages:
    """
    Attributes:
        accumulated: The number of batches whose mean gradient makes a step.
    """

    def __init__(self, plan: Plan, module: nn.Module, layers: Sequence[nn.Module], setting: Setting, mesh: Mesh):
        self.mesh, self.setting, self.accumulated = mesh, setting, 1
        self._module, self._schedule = module, plan.schedule
        self._ranks: list[int] = plan.schedule.placement.tolist()
        placed = [(rank, layers[at]) for rank, own in zip(self._ranks, plan.chunk_layers, strict=True) for at in own]
        self.placement = Placement(module, placed, mesh)
        self.gradients = Gradients(self.placement.trained_here, mesh)
        self.chunks = {
            index: Chunk((layers[at] for at in plan.chunk_layers[index]), setting, plan.layout.recompute == "full")
            for index in np.flatnonzero(plan.schedule.placement == mesh.rank).tolist()
        }
        self.relay = Relay(self.placement.modules, mesh)
        self._built_for: Any = None

    def forward(self, *values: Tensor) -> Tensor | tuple[Tensor, ...]:
        """Return the last layer's output for one microbatch on every rank, without gradients."""
        for index, rank in enumerate(self._ranks):
            with self.relay.paused(), torch.no_grad():
                output = self.mesh.share(rank, self.chunks[index](*values) if index in self.chunks else None)
            values = as_tensors(output, "Each layer's outputs")
        return output  # type: ignore[return-value]

    def train_on(self, inputs: Sequence[Tensor], targets: Sequence[Tensor], criterion: Criterion) -> dict[str, Tensor]:
        """Add the gradients of a batch's mean loss, and return the means of `criterion`'s metrics on every rank."""
        mesh, layout = self.mesh, self.mesh.layout
        # The first rank's inputs are used, so its targets must be too: another rank may have drawn another Mixup.
        targets = [mesh.copy_from(0, target.clone(memory_format=torch.contiguous_format)) for target in targets]
        self._count, capacity = len(targets[0]), layout.micro_batch_size * layout.microbatches
        self._criterion, self._targets = criterion, targets
        self._batch_metrics: dict[int, dict[str, Tensor]] = {}
        self._build_if_changed(inputs)
        with (
            self.relay.paused(),
            self._own_random_numbers(),
            torch.autocast(mesh.device.type, enabled=False),
            self.gradients.scaled(layout.micro_batch_size / self._count),
        ):
            for first in range(0, self._count, capacity):
                self._run(inputs, first, capacity)
        self.gradients.set_aside()
        return self._means()

    def _build_if_changed(self, inputs: Sequence[Tensor]) -> None:
        """The runtime learns in its first step what is sent, and for what a gradient comes back."""
        needs = [tensor.dtype for tensor in inputs], [weight.requires_grad for weight in self._module.parameters()]
        if needs == self._built_for:
            return
        self._built_for, self._names = needs, list[str]()
        self._stages = [
            _PaddedStage(chunk, index, len(self._ranks), self.mesh.device, group=self.mesh.pipeline)
            for index, chunk in self.chunks.items()
        ]
        self._runtime = runtime_for(self._schedule, self._stages, self._loss, averages=False)

    @contextmanager
    def _own_random_numbers(self) -> Iterator[None]:
        """Ranks that are seeded alike would drop the same units in every stage."""
        mesh = self.mesh
        seed = int(torch.randint(2**62, ())) + mesh.replica * mesh.layout.ranks + mesh.rank
        with torch.random.fork_rng([mesh.device] if mesh.device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed)
            if mesh.device.type == "cuda":
                torch.cuda.manual_seed(seed)
            yield

    def _run(self, inputs: Sequence[Tensor], first: int, capacity: int) -> None:
        """Transfers have one shape, so a short batch is padded with its own samples, which the loss leaves out."""
        size = self.mesh.layout.micro_batch_size
        given = [tensor[first : first + capacity] for tensor in inputs] if self._stages[0].is_first else []
        if given and first + capacity > self._count:
            wrapped = torch.arange(first, first + capacity, device=self.mesh.device) % self._count
            given = [tensor[wrapped] for tensor in inputs]
        shares = [min(max(self._count - start, 0), size) / size for start in range(first, first + capacity, size)]
        for stage in self._stages:
            stage.shares, stage.gradients = shares, self.gradients
        starts = torch.arange(first, first + capacity, size) if self._stages[-1].is_last else None
        with self.gradients.weighted() if shares[-1] < 1 else nullcontext():
            self._runtime.step(*given, target=starts, return_outputs=False)

    def _loss(self, output: Any, start: Tensor) -> Tensor:
        """In the place of a target the runtime passes where the microbatch starts. It may ask for one twice."""
        first = int(start)
        real = min(self._count - first, self.mesh.layout.micro_batch_size)
        if real <= 0:
            return sum(tensor[:0].sum() for tensor in as_tensors(output, "outputs") if tensor.requires_grad)  # type: ignore[return-value]
        with self.setting.autocast():
            metrics = self._criterion(
                tree_map(lambda tensor: tensor[:real], output),
                *(target[first : first + real] for target in self._targets),
            )
        share = real / self._count
        self._batch_metrics[first] = {
            name: value.detach().float().reshape(()) * share for name, value in metrics.items()
        }
        return metrics["loss"] / self.accumulated

    def _means(self) -> dict[str, Tensor]:
        mesh, last, parts = self.mesh, self._ranks[-1], list(self._batch_metrics.values())
        self._names = self._names or mesh.share(last, list(parts[0]) if parts else [])
        means = torch.zeros(len(self._names), device=mesh.device)
        for part in parts:
            means += torch.stack([part[name] for name in self._names])
        return dict(zip(self._names, mesh.copy_from(last, means), strict=True))
