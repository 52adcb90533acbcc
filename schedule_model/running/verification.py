"""Run plans for real, and set what was measured beside what was predicted."""

import gc
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from schedule_model.atomic import PathLike
from schedule_model.checks import count
from schedule_model.costs.base import LayerCost
from schedule_model.errors import UserError, listed
from schedule_model.pictures import inline, save
from schedule_model.planning.plans import MOST_VERIFIED, Plan, estimate, runnable_profile
from schedule_model.result import Result
from schedule_model.running.launch import gathered, run_ranks
from schedule_model.running.layer_timing import LayerTimer
from schedule_model.running.layered import Builder, LayeredModel, Setting, build_model
from schedule_model.running.pipeline import Pipeline, aligned, optimizer_for, trainable

_TIMES = ("forward", "backward", "backward_input", "backward_weight")
_STEPS_A_ROUND = 3


@dataclass(frozen=True, eq=False)
class Verification:
    """
    Attributes:
        steps_ms: Every measured step.
        measured: The timeline of the median step, on the first replica.
        reprofiled_ms: On the CPU, whose pace drifts, the prediction again from layers timed between the steps.
        replayed_ms: The prediction again, from the action times of this run. If it is right and the plan's is not,
            the profile is out of date, or the machine was busy.
        peak_bytes: Each rank's measured peak, on CUDA.
        loss, gradient_norm: Of the last step, to compare with one process.
    """

    plan: Plan
    steps_ms: list[float]
    measured: Result
    reprofiled_ms: float | None
    replayed_ms: float
    peak_bytes: list[int] | None
    loss: float
    gradient_norm: float

    @property
    def measured_ms(self) -> float:
        return float(np.median(self.steps_ms))

    @property
    def error(self) -> float:
        """How far the prediction is above the measurement, as a share of that."""
        return self.plan.step_ms / self.measured_ms - 1

    def timelines(self, prefix: str = "") -> dict[str, Result]:
        name = prefix + self.plan.layout.schedule
        return {f"{name}, predicted": self.plan.result, f"{name}, measured": self.measured}

    def to_dict(self) -> dict[str, Any]:
        figures = ("measured_ms", "error", "reprofiled_ms", "replayed_ms", "steps_ms", "peak_bytes")
        predicted = {"layout": asdict(self.plan.layout), "predicted_ms": self.plan.step_ms}
        return predicted | {name: getattr(self, name) for name in (*figures, "loss", "gradient_norm")}

    def save(self, path: PathLike) -> None:
        save(path, self.timelines())

    def _repr_html_(self) -> str:
        return inline(self.timelines())


def verify(
    plans: Plan | Sequence[Plan], build: Builder, *, steps: int = 10, device: str | None = None
) -> list[Verification]:
    """Run each plan through `torch.distributed.pipelining`, with AdamW, as its profile was taken.

    Several plans take turns step by step, so that a change in the machine's pace touches all alike.

    Args:
        build: The function that was profiled.
        steps: How many to measure, after two of warm-up.
        device: By default the profile's.
    """
    plans = [plans] if isinstance(plans, Plan) else list(plans)
    count("The number of plans", len(plans), MOST_VERIFIED)
    runs = [runnable_profile(plan).run for plan in plans]
    devices = plans[0].layout.devices
    if any(plan.layout.devices != devices or run != runs[0] for plan, run in zip(plans, runs, strict=True)):
        raise UserError("Plans that are verified together need the same devices and precision. Verify them apart.")
    run = runs[0]
    setting = Setting.checked(device or run.get("device"), run.get("threads"), run.get("precision", "32-true"), devices)
    return run_ranks(partial(_run, plans, build, setting, count("steps", steps, 1000)), devices, setting)


def _run(plans: list[Plan], build: Builder, setting: Setting, steps: int, device: torch.device) -> list[Verification]:
    # Plans take turns on one copy of the model, so that verifying many costs no more memory than one.
    models = {size: build_model(build, size) for size in sorted({plan.layout.micro_batch_size for plan in plans})}
    trials = [_Trial(plan, models[plan.layout.micro_batch_size], setting, device, len(plans) == 1) for plan in plans]
    # A GPU has no room for the whole model beside its share of the pipeline.
    timers = {
        size: LayerTimer(model, model.layers, model.inputs, setting, device)
        for size, model in models.items()
        if device.type == "cpu"
    }
    for turn in range(1 + steps):
        for place in range(len(trials)):
            trials[(turn + place) % len(trials)].step()
            for timer in timers.values() if place % (_STEPS_A_ROUND * len(models)) == 0 else ():
                timer.time_once()
    fresh = {size: timer.costs() for size, timer in timers.items()}
    return [trial.outcome(fresh) for trial in trials]


def _allocated(device: torch.device) -> int:
    """Return what a GPU holds now, for other plans or for the caller, which is no part of a plan's peak."""
    if device.type != "cuda":
        return 0
    gc.collect()
    return torch.cuda.memory_allocated()


class _Trial:
    def __init__(self, plan: Plan, model: LayeredModel, setting: Setting, device: torch.device, alone: bool) -> None:
        if list(model.layers) != plan.costs.layer_names:
            raise UserError(
                f"The model has {len(model.layers)} layers ({listed(model.layers, 4)}), which are not the plan's "
                f"{len(plan.costs.layer_names)} ({listed(plan.costs.layer_names, 4)})."
            )
        self.plan, self.device, self.alone = plan, device, alone
        self.held_by_others = _allocated(device)
        layout = plan.layout
        grid = np.arange(layout.devices).reshape(layout.data_parallel, layout.ranks)
        own, _ = dist.new_subgroups_by_enumeration(grid.tolist())
        self.replicas: Any = dist.new_subgroups_by_enumeration(grid.T.tolist())[0] if layout.data_parallel > 1 else None
        self.pipeline = Pipeline(
            model, plan.chunk_layers, plan.schedule, setting, device, own, layout.recompute == "full"
        )
        self.weights = trainable(self.pipeline.chunks)
        self.optimizer = optimizer_for(self.weights)
        self.records: list[tuple[float, Any]] = []
        self.peak, self.squared_norm = 0, 0.0
        self.pipeline.warm_up()
        self._leave_device()

    def step(self) -> None:
        pipeline, clock = self.pipeline, self.pipeline.clock
        if not self.alone:
            self.held_by_others = _allocated(self.device)
        self._move(self.device)
        if clock.cuda:
            torch.cuda.reset_peak_memory_stats()
        pipeline.start_together()
        pipeline.step()
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        if self.replicas is not None:
            works: list[Any] = [dist.all_reduce(each, group=self.replicas, async_op=True) for each in gradients]
            for work in works:
                work.wait()
            for gradient in gradients:
                gradient /= self.plan.layout.data_parallel
        clock.mark()
        dist.barrier()
        clock.mark()
        if self.optimizer:
            self.optimizer.step()
        clock.mark()
        self.records.append((clock.origin, clock.read()))
        self.peak = torch.cuda.max_memory_allocated() - self.held_by_others if clock.cuda else 0
        self.squared_norm = sum(float(gradient.float().norm()) ** 2 for gradient in gradients)
        self._leave_device()

    def _leave_device(self) -> None:
        self.pipeline.chunks.zero_grad()
        self._move(torch.device("cpu"))

    def _move(self, device: torch.device) -> None:
        if self.alone or self.device.type == "cpu":
            return
        self.pipeline.chunks.to(device)
        for state in self.optimizer.state.values() if self.optimizer else ():
            state.update({name: value.to(device) for name, value in state.items() if name != "step"})

    def outcome(self, fresh: dict[int, list[LayerCost]]) -> Verification:
        plan, ranks = self.plan, self.plan.layout.ranks
        steps = [aligned(*zip(*step, strict=True)) for step in zip(*gathered(self.records[1:]), strict=True)]
        lengths = [float(max(own[-1] for own in step) - min(own[0] for own in step)) for step in steps]
        timelines = [self._timeline(step[:ranks]) for step in steps]

        schedule, cells = plan.schedule, 4 * plan.schedule.chunks
        totals = np.median([np.bincount(schedule.cell, timeline.duration, cells) for timeline in timelines], axis=0)
        means = (totals / np.maximum(np.bincount(schedule.cell, minlength=cells), 1)).reshape(4, -1)
        replayed = plan.simulate(**dict(zip(_TIMES, means, strict=True)), recompute=0.0).step_time

        costs = replace(runnable_profile(plan), by_size=fresh)
        reprofiled = estimate(costs, plan.layout, schedule=schedule).step_ms if fresh else None

        losses = [float(loss.detach()) for loss in self.pipeline.losses]
        peaks, norms, losses_by_rank = zip(*gathered((self.peak, self.squared_norm, losses))[:ranks], strict=True)
        return Verification(
            plan,
            lengths,
            timelines[np.argsort(lengths)[len(lengths) // 2]],
            reprofiled,
            replayed,
            list(peaks) if self.device.type == "cuda" else None,
            float(np.mean(max(losses_by_rank, key=len))),
            float(np.sqrt(sum(norms))),
        )

    def _timeline(self, marks: list[Any]) -> Result:
        start, end = np.concatenate([own[:-3] for own in marks]).reshape(-1, 2).T
        ended, reduced, met, updated = np.array([own[-4:] for own in marks]).T
        timeline = {"start": start - start.min(), "duration": end - start}
        return replace(self.plan.result, **timeline, grad_reduce=reduced - ended, optimizer=updated - met)
