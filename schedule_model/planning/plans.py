"""A layout with its order and its prediction, and the plan file."""

import json
from dataclasses import asdict, dataclass, fields, replace
from itertools import pairwise
from typing import Any

import numpy as np

from schedule_model.atomic import PathLike, write_text
from schedule_model.checks import MOST_CHUNKS, MOST_LAYERS, MOST_RANKS, Fields, Integers, amount
from schedule_model.costs import analytic
from schedule_model.costs.base import GIB, Costs, columns
from schedule_model.costs.measured import Profile
from schedule_model.errors import UserError
from schedule_model.orders import make_schedule
from schedule_model.planning import accuracy
from schedule_model.planning.chunking import Chunks, balanced_edges, even_edges, work_of
from schedule_model.planning.layout import Layout
from schedule_model.planning.megatron import megatron_flags
from schedule_model.planning.torchtitan import torchtitan_options
from schedule_model.result import Result
from schedule_model.schedule import FORWARD, Schedule
from schedule_model.simulation import simulate
from schedule_model.zero_bubble import SEARCHED, search

FORMAT, VERSION = "schedule-plan", 2
MOST_VERIFIED = 32


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """All that is needed to run a pipeline, with the costs that it was predicted from."""

    costs: Costs
    layout: Layout
    schedule: Schedule
    result: Result

    @property
    def step_ms(self) -> float:
        return self.result.step_time

    @property
    def peak_bytes(self) -> float:
        return max(self.result.peak_memory)

    @property
    def tokens_per_second(self) -> float | None:
        """For each device. This and the next two are None unless the costs come from a shape."""
        if not isinstance(self.costs, analytic.ShapeCosts):
            return None
        return 1000 * self.layout.global_batch * self.costs.shape.sequence_length / self.layout.devices / self.step_ms

    @property
    def mfu(self) -> float | None:
        """The model's own arithmetic as a share of the dense 16-bit peak, whatever the precision."""
        if not isinstance(self.costs, analytic.ShapeCosts):
            return None
        return (self.tokens_per_second or 0) * self.costs.shape.flops_per_token / (self.costs.device.tflops * 1e12)

    @property
    def step_range_ms(self) -> tuple[float, float] | None:
        """Where the step would lie, were the error like that of the published runs of this kind of model."""
        if not isinstance(self.costs, analytic.ShapeCosts) or self.costs.device.caveat:
            return None
        low, high = accuracy.RANGES[accuracy.kind_of(self.costs.shape)]
        return low * self.step_ms, high * self.step_ms

    def figures(self) -> dict[str, Any]:
        names = ("tokens_per_second", "mfu", "step_range_ms")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def cut(self) -> Chunks:
        return Chunks.of(self.costs, self.layout, columns(self.costs.layers(self.layout)), _edges(self.layout))

    @property
    def chunk_layers(self) -> list[range]:
        """The indices of each chunk's layers. `schedule.placement` has each chunk's rank."""
        return [range(first, end) for first, end in pairwise(_edges(self.layout).tolist())]

    def simulate(self, **options: Any) -> Result:
        """Simulate again with further arguments of `simulate`, such as `noise`, `slowdown` or `send`."""
        return _simulated(self.costs, self.layout, self.schedule, self.cut(), **options)

    def megatron_flags(self) -> list[str]:
        """Return Megatron-LM's arguments for this layout. Raises `UserError` with the reason if it has none."""
        return megatron_flags(self.costs, self.layout)

    def torchtitan_options(self, schedule_csv: str | None = None) -> list[str]:
        """Return torchtitan's options. An order that PyTorch has no name for needs the path of its CSV."""
        return torchtitan_options(self.costs, self.layout, self.schedule, schedule_csv)

    def to_dict(self) -> dict[str, Any]:
        names, ranks = self.costs.layer_names, self.schedule.placement.tolist()
        layout = {name: value for name, value in asdict(self.layout).items() if name != "partition"}
        return {
            "format": FORMAT,
            "version": VERSION,
            "layout": layout,
            "predicted": {
                "step_ms": self.step_ms,
                "bubble_rate": self.result.bubble_rate,
                "peak_memory_bytes": self.result.peak_memory if self.costs.knows_memory else None,
                **self.figures(),
            },
            "chunks": [
                {"rank": rank, "layers": [names[index] for index in own]}
                for rank, own in zip(ranks, self.chunk_layers, strict=True)
            ],
            "orders": self.schedule.rows(),
            "costs": self.costs.to_dict(),
        }

    def save(self, path: PathLike) -> None:
        write_text(path, json.dumps(self.to_dict(), indent=1) + "\n")

    @classmethod
    def load(cls, path: PathLike) -> "Plan":
        """Read a plan, check that its parts agree, and predict it afresh, so that an edited plan is judged truly."""
        stored = Fields.read(path, "plan", megabytes=128)
        stored.expect_format(FORMAT, VERSION)
        source = stored.object("costs")
        from_shape = source.text("format") == analytic.FORMAT
        costs: Costs = analytic.ShapeCosts.from_fields(source) if from_shape else Profile.from_fields(source)
        entry, parts = stored.object("layout"), [part for part in fields(Layout) if part.name != "partition"]
        entry.refuse_unknown([part.name for part in parts])
        parts = [part for part in parts if not part.kw_only or stored["version"] > 1]
        values: dict[str, Any] = {
            part.name: entry.flag(part.name) if part.type is bool else entry[part.name] for part in parts
        }
        chunks = stored.objects("chunks", MOST_CHUNKS)
        names = [chunk.items("layers", MOST_LAYERS) for chunk in chunks]
        ranks = [chunk.count("rank", MOST_RANKS, least=0) for chunk in chunks]
        rows = [str(row) for row in stored.items("orders", MOST_RANKS)]
        try:
            if [name for own in names for name in own] != costs.layer_names:
                raise UserError("'chunks' must list each of the model's layers once, in order.")
            layout = Layout(**values, partition=tuple(map(len, names)))
            if ranks != layout.placement.tolist():
                raise UserError(f"'chunks' are on the ranks {ranks}, not where {layout.schedule} puts them.")
            return estimate(costs, layout, schedule=Schedule.parse(rows, layout.schedule))
        except UserError as error:
            raise UserError(f"{path}: {error}") from None

    def _repr_html_(self) -> str:
        return self.result._repr_html_()

    def __repr__(self) -> str:
        return f"<Plan {self.step_ms:.6g} ms a step: {self.layout}>"


def estimate(costs: Costs, layout: Layout, memory_gib: float | None = None, schedule: Schedule | None = None) -> Plan:
    """Predict one layout, whether or not it fits.

    Without a partition, transformer layers are dealt evenly as Megatron does, or if they do not divide, by their time.

    Args:
        memory_gib: The limit for a searched schedule, by default 90% of the device's memory (95% with a profile).
        schedule: An order of your own, with the layout's placement and microbatches.
    """
    if reason := costs.objection(layout):
        raise UserError(f"This layout is impossible: {reason}.")
    layers, total = columns(costs.layers(layout)), len(costs.layer_names)
    if layout.chunks > total:
        raise UserError(f"ranks times chunks_per_rank is {layout.chunks}, but the model has only {total} layers.")
    if layout.partition and sum(layout.partition) != total:
        ends = ", counting the embedding and the head" if costs.has_ends else ""
        raise UserError(f"partition adds up to {sum(layout.partition)}, but the model has {total} layers{ends}.")
    edges = _edges(layout) if layout.partition else even_edges(costs, layout.chunks)
    if edges is None:
        edges = balanced_edges(work_of(layers, layout), layout.placement)
    chunks, limit = Chunks.of(costs, layout, layers, edges), memory_limit(costs, memory_gib)
    if schedule is not None:
        _check_matches(schedule, layout)
    elif layout.schedule in SEARCHED:
        schedule = searched(layout, chunks, limit)
        if schedule is None:
            raise UserError(f"No {layout.schedule} order was found that fits in {limit / GIB:.3g} GiB.")
    else:
        schedule = make_schedule(
            layout.schedule, layout.ranks, layout.chunks_per_rank, microbatches=layout.microbatches
        )
    return assemble(costs, layout, chunks, schedule)


def runnable_profile(plan: Plan) -> Profile:
    """Return the plan's profile, or say why PyTorch's runtime cannot run the plan."""
    if not isinstance(plan.costs, Profile) or plan.costs.has_ends:
        raise UserError(
            "This plan comes from a shape or a MindSpeed profile, and has no layers to run. "
            "Measure the model with `lightning schedule profile`, and plan from that."
        )
    schedule = plan.schedule
    losses = schedule.microbatch[(schedule.chunk == schedule.chunks - 1) & (schedule.kind == FORWARD)]
    if (np.diff(losses) < 0).any():
        raise UserError(
            "PyTorch finds losses by their position, so the last chunk's forwards must run in ascending order."
        )
    return plan.costs


def memory_limit(costs: Costs, memory_gib: float | None) -> float:
    if memory_gib is None:
        return (costs.memory_bytes or np.inf) * costs.usable_share
    if not costs.knows_memory:
        raise UserError(
            "memory_gib cannot be applied: this profile has no sizes of weights. Plan from a shape instead."
        )
    return amount("memory_gib", memory_gib, most=1e6, positive=True) * GIB


def searched(layout: Layout, chunks: Chunks, limit: float, **effort: Any) -> Schedule | None:
    room = np.full(layout.ranks, min(limit, 1e18))
    return search(
        layout.schedule, chunks.placement, layout.microbatches, chunks.tables(), chunks.memory, room, **effort
    )


def assemble(costs: Costs, layout: Layout, chunks: Chunks, schedule: Schedule) -> Plan:
    layout = replace(layout, partition=tuple(np.diff(chunks.edges).tolist()))
    return Plan(costs, layout, schedule, _simulated(costs, layout, schedule, chunks))


def _simulated(costs: Costs, layout: Layout, schedule: Schedule, chunks: Chunks, **options: Any) -> Result:
    arguments: dict[str, Any] = chunks.times | {
        "pairs": "sequential",
        "grad_reduce": chunks.grad_reduce,
        "optimizer": chunks.optimizer,
    }
    caption = (costs.description, f"{layout.devices:,} devices, global_batch {layout.global_batch}: {layout.summary()}")
    return replace(simulate(schedule, **arguments | options), memory=chunks.memory, physical=True, caption=caption)


def _edges(layout: Layout) -> Integers:
    return np.cumsum([0, *layout.partition])


def _check_matches(schedule: Schedule, layout: Layout) -> None:
    if schedule.microbatches != layout.microbatches:
        raise UserError(f"The order has {schedule.microbatches} microbatches, and the layout {layout.microbatches}.")
    if not np.array_equal(schedule.placement, layout.placement):
        raise UserError(f"The order does not place its chunks as {layout.schedule} does on {layout.ranks} ranks.")
    if schedule.splits_backward and not layout.splits_backward:
        raise UserError(f"The order splits its backwards, and {layout.schedule} does not.")
