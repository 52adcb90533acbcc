"""One rank's chunks under PyTorch's runtime, which take a batch of any size forward and back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_tasks.runtime.pipeline.gradients import Gradients
from lit_tasks.runtime.pipeline.grid import Grid
from lit_tasks.runtime.pipeline.holdings import Holdings
from lit_tasks.runtime.pipeline.relay import Relay
from schedule_model import Plan
from schedule_model.running.layered import Chunk, Setting, as_tensors, statistics_kept
from schedule_model.running.pipeline import Stage
from schedule_model.running.private import runtime_for, tree_map

# Takes a microbatch's output and targets, and returns means over its samples, of which "loss" is minimised.
Judge = Callable[..., dict[str, Tensor]]


class _PaddedStage(Stage):
    """Keeps microbatches that are nothing but padding out of batch norm's statistics."""

    real_microbatches = 0

    def forward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if args[0] < self.real_microbatches else statistics_kept(self.submod):
            return super().forward_one_chunk(*args, **kwargs)


class Stages:
    """
    Attributes:
        accumulated: The number of batches whose mean gradient makes a step.
    """

    def __init__(self, plan: Plan, module: nn.Module, layers: Sequence[nn.Module], setting: Setting, grid: Grid):
        self.grid, self.setting, self.accumulated = grid, setting, 1
        self._module, self._schedule = module, plan.schedule
        self._ranks: list[int] = plan.schedule.placement.tolist()
        placed = [(rank, layers[at]) for rank, own in zip(self._ranks, plan.chunk_layers, strict=True) for at in own]
        self.holdings = Holdings(module, placed, grid)
        self.gradients = Gradients(self.holdings.trained_here, grid)
        self.chunks = {
            index: Chunk((layers[at] for at in plan.chunk_layers[index]), setting, plan.layout.recompute == "full")
            for index in np.flatnonzero(plan.schedule.placement == grid.rank).tolist()
        }
        self.relay = Relay(self.holdings.modules, grid)
        self._built_for: Any = None

    @property
    def leads(self) -> bool:
        """Whether this rank is the one of its pipeline that counts the samples, which they all see."""
        return self.grid.rank == 0

    def forward(self, *values: Tensor) -> Tensor | tuple[Tensor, ...]:
        """Return the last layer's output for one microbatch on every rank, without gradients."""
        for index, rank in enumerate(self._ranks):
            with self.relay.paused(), torch.no_grad():
                output = self.grid.share(rank, self.chunks[index](*values) if index in self.chunks else None)
            values = as_tensors(output, "Each layer's outputs")
        return output  # type: ignore[return-value]

    def train_on(self, inputs: Sequence[Tensor], targets: Sequence[Tensor], judge: Judge) -> dict[str, Tensor]:
        """Add the gradients of a batch's mean loss, and return the means of `judge`'s figures on every rank."""
        grid, layout = self.grid, self.grid.layout
        # The first rank's inputs are used, so its targets must be too: another rank may have drawn another Mixup.
        targets = [grid.copy_from(0, target.clone(memory_format=torch.contiguous_format)) for target in targets]
        self._count, capacity = len(targets[0]), layout.micro_batch_size * layout.microbatches
        self._judge, self._targets = judge, targets
        self._figures: dict[int, dict[str, Tensor]] = {}
        self._build_if_changed(inputs)
        with self.relay.paused(), self._own_random_numbers(), torch.autocast(grid.device.type, enabled=False):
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
            _PaddedStage(chunk, index, len(self._ranks), self.grid.device, group=self.grid.pipeline)
            for index, chunk in self.chunks.items()
        ]
        self._runtime = runtime_for(self._schedule, self._stages, self._loss, averages=False)

    @contextmanager
    def _own_random_numbers(self) -> Iterator[None]:
        """Ranks that are seeded alike would drop the same units in every stage."""
        grid = self.grid
        seed = int(torch.randint(2**62, ())) + grid.replica * grid.layout.ranks + grid.rank
        with torch.random.fork_rng([grid.device] if grid.device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed)
            if grid.device.type == "cuda":
                torch.cuda.manual_seed(seed)
            yield

    def _run(self, inputs: Sequence[Tensor], first: int, capacity: int) -> None:
        """Transfers have one shape, so a short batch is padded with its own samples, which the loss leaves out."""
        size = self.grid.layout.micro_batch_size
        given = [tensor[first : first + capacity] for tensor in inputs] if self._stages[0].is_first else []
        if given and first + capacity > self._count:
            wrapped = torch.arange(first, first + capacity, device=self.grid.device) % self._count
            given = [tensor[wrapped] for tensor in inputs]
        for stage in self._stages:
            stage.real_microbatches = -(-(self._count - first) // size)
        starts = torch.arange(first, first + capacity, size) if self._stages[-1].is_last else None
        self._runtime.step(*given, target=starts, return_outputs=False)

    def _loss(self, output: Any, start: Tensor) -> Tensor:
        """In the place of a target the runtime passes where the microbatch starts. It may ask for one twice."""
        first = int(start)
        real = min(self._count - first, self.grid.layout.micro_batch_size)
        if real <= 0:
            return sum(tensor[:0].sum() for tensor in as_tensors(output, "outputs") if tensor.requires_grad)  # type: ignore[return-value]
        with self.setting.autocast():
            figures = self._judge(
                tree_map(lambda tensor: tensor[:real], output),
                *(target[first : first + real] for target in self._targets),
            )
        share = real / self._count
        self._figures[first] = {name: value.detach().float().reshape(()) * share for name, value in figures.items()}
        return figures["loss"] * (share / self.accumulated)

    def _means(self) -> dict[str, Tensor]:
        grid, last, parts = self.grid, self._ranks[-1], list(self._figures.values())
        self._names = self._names or grid.share(last, list(parts[0]) if parts else [])
        means = torch.zeros(len(self._names), device=grid.device)
        for part in parts:
            means += torch.stack([part[name] for name in self._names])
        return dict(zip(self._names, grid.copy_from(last, means), strict=True))
