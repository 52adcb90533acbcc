"""One rank's share of a real pipeline, with a time for every action."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from schedule_model.checks import Floats
from schedule_model.running.layered import Chunk, LayeredModel, Setting
from schedule_model.running.private import PipelineStage, runtime_for
from schedule_model.schedule import Schedule


class Clock:
    """Marks moments without making a GPU wait, and reads them afterwards in milliseconds."""

    def __init__(self, device: torch.device) -> None:
        self.cuda = device.type == "cuda"
        self.restart()

    def restart(self) -> None:
        if self.cuda:
            torch.cuda.synchronize()
        self.origin = perf_counter() * 1e3
        self.marks: list[Any] = []
        self.mark()

    def mark(self) -> None:
        if self.cuda:
            self.marks.append(torch.cuda.Event(enable_timing=True))
            self.marks[-1].record()
        else:
            self.marks.append(perf_counter())

    def read(self) -> Floats:
        """Return the marks' times since the restart."""
        first, *rest = self.marks
        if self.cuda:
            torch.cuda.synchronize()
            return np.array([first.elapsed_time(mark) for mark in rest])
        return (np.array(rest) - first) * 1e3


class Stage(PipelineStage):
    """A `Chunk` as a stage. Where PyTorch's split would lose gradients, as above frozen layers, I does all of it."""

    def backward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_first and not self.submod.can_split:
            self.dw_builder = lambda: lambda: None
        return super().backward_one_chunk(*args, **kwargs)

    def backward_weight_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        fresh = [weight for weight in self.submod.parameters() if weight.grad is None]
        super().backward_weight_one_chunk(*args, **kwargs)
        # The split keeps a first gradient as it comes: in any order in memory, which a fused optimizer misreads.
        for weight in fresh:
            if weight.grad is not None and not weight.grad.is_sparse:
                weight.grad = torch.empty_like(weight).copy_(weight.grad)


class _TimedStage(Stage):
    clock: Clock

    def _timed(self, action: Any, *args: Any, **kwargs: Any) -> Any:
        self.clock.mark()
        output = action(*args, **kwargs)
        self.clock.mark()
        return output

    def forward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        return self._timed(super().forward_one_chunk, *args, **kwargs)

    def backward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        return self._timed(super().backward_one_chunk, *args, **kwargs)

    def backward_weight_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        return self._timed(super().backward_weight_one_chunk, *args, **kwargs)


class Pipeline:
    """This rank's chunks under PyTorch's runtime. Every microbatch is the model's one example."""

    def __init__(
        self,
        model: LayeredModel,
        chunk_layers: Sequence[range],
        schedule: Schedule,
        setting: Setting,
        device: torch.device,
        group: Any = None,
        recompute: bool = False,
    ) -> None:
        self.clock, self.setting, self.loss = Clock(device), setting, model.loss
        layers, rank = list(model.layers.values()), dist.get_rank(group)
        self.chunks, stages = nn.ModuleList(), []
        for index in np.flatnonzero(schedule.placement == rank).tolist():
            chunk = setting.place(Chunk((layers[at] for at in chunk_layers[index]), setting, recompute), device)
            stages.append(_TimedStage(chunk, index, schedule.chunks, device, group=group))
            stages[-1].clock = self.clock
            self.chunks.append(chunk)
        self.runtime = runtime_for(schedule, stages, self._timed_loss)

        def batch(tensor: Tensor) -> Tensor:
            return torch.cat([setting.place(tensor.detach(), device)] * schedule.microbatches)

        self.inputs = [batch(tensor) for tensor in model.inputs] if stages[0].is_first else []
        self.target = batch(model.target) if stages[-1].is_last else None
        self.losses: list[Tensor] = []

    def _timed_loss(self, output: Any, target: Tensor) -> Tensor:
        with self.setting.autocast():
            loss = self.loss(output, target)
        # The loss belongs to the forward that has just ended.
        self.clock.marks.pop()
        self.clock.mark()
        return loss

    def warm_up(self) -> None:
        """The first step also finds the tensors' shapes, so its marks mean nothing."""
        self.clock.mark()
        self.step()

    def step(self) -> None:
        """Leave a mark at the start and the end of each action."""
        self.runtime.step(*self.inputs, target=self.target, losses=self.losses, return_outputs=False)

    def start_together(self) -> None:
        dist.barrier()
        self.clock.restart()


def aligned(origins: Sequence[float], marks: Sequence[Floats]) -> list[Floats]:
    """Put the ranks' marks on one axis, given when each left the barrier by its own clock."""
    offsets = np.array(origins) - min(origins)
    # Processes of one machine share a clock. Across machines, the barrier is all that there is to go by.
    return [own + offset * (offsets.max() < 1000) for own, offset in zip(marks, offsets, strict=True)]


def optimizer_for(parameters: Sequence[nn.Parameter]) -> torch.optim.Optimizer | None:
    """AdamW does all of its work at a rate of zero, and the weights stay as they are."""
    return torch.optim.AdamW(parameters, lr=0.0) if parameters else None


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def typical(times: Any) -> Any:
    """Average over the first axis without its extremes: a step sums many actions, but a stall is not a cost."""
    ordered = np.sort(np.asarray(times, float), axis=0)
    cut = (len(ordered) + 7) // 10
    return ordered[cut : len(ordered) - cut].mean(0)
