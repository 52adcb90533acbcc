"""Find the fastest layout that fits. Layouts are taken best first, by bounds that tighten as more is spent on them."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from schedule_model.checks import Floats, Integers, count
from schedule_model.costs.base import Costs, columns
from schedule_model.errors import UserError
from schedule_model.orders import make_schedule
from schedule_model.planning import bounds
from schedule_model.planning.chunking import Chunks, balanced_edges, even_edges, fitting_edges, work_of
from schedule_model.planning.layout import PLANNED, Layout
from schedule_model.planning.plans import Plan, assemble, memory_limit, searched
from schedule_model.planning.ranking import Overflow, Ranking
from schedule_model.planning.space import Names, Sizes, Space
from schedule_model.schedule import Schedule
from schedule_model.wording import size_text
from schedule_model.zero_bubble import SEARCHED

# Effort is counted in simulated actions rather than in seconds, so that a search gives the same answer anywhere.
_EFFORT_A_GROUP = 3_000_000
_EFFORT_TO_CUT = 3_000
_EFFORT_TO_POLISH = 150_000
# For searched orders: the actions placed for each layout, and for all the layouts of a schedule.
_PLACED_A_LAYOUT, _PLACED_A_SCHEDULE = 60_000, 800_000


def plan(
    costs: Costs,
    devices: int,
    global_batch: int,
    *,
    memory_gib: float | None = None,
    schedule: Names = None,
    ranks: Sizes = None,
    data_parallel: Sizes = None,
    tensor_parallel: Sizes = None,
    micro_batch_size: Sizes = None,
    chunks_per_rank: Sizes = None,
    recompute: Names = None,
    sequence_parallel: bool = True,
    shard_optimizer: bool = True,
    grids: int = 5,
) -> Ranking:
    """Rank each schedule at its best layout, beside the best other ways to divide the devices.

    The arguments from `schedule` to `recompute` each allow one value or a list, and by default are searched.

    Args:
        costs: A `Profile`, or `ShapeCosts`.
        devices: How many to use; a layout uses them all.
        global_batch: The samples of a step.
        memory_gib: The limit for a device, by default 95% of its memory.
        sequence_parallel, shard_optimizer: Whether a layout costed from a shape may use these.
        grids: How many combinations of pipeline, data and tensor size to rank.

    Raises:
        UserError: No layout is possible, or none fits.
    """
    if not isinstance(costs, Costs):
        raise UserError(f"costs is a {type(costs).__name__}; give a Profile or ShapeCosts.")
    wanted = {
        "schedule": schedule,
        "ranks": ranks,
        "data_parallel": data_parallel,
        "tensor_parallel": tensor_parallel,
        "micro_batch_size": micro_batch_size,
        "chunks_per_rank": chunks_per_rank,
        "recompute": recompute,
    }
    space = Space(costs, devices, global_batch, wanted, sequence_parallel, shard_optimizer)
    count("grids", grids, 100)
    search = _Search(costs, memory_limit(costs, memory_gib))
    candidates = [search.candidate(layout) for layout in space.layouts()]
    named = [each for each in candidates if each.layout.schedule not in SEARCHED]

    leaders = [search.best_of(group) for group in _grouped(named, lambda layout: layout.schedule)]
    fastest: list[_Candidate] = []
    for group in _grouped(named, lambda layout: layout.grid):
        ceiling = fastest[-1].time if len(fastest) == grids else math.inf
        fastest = sorted(filter(None, [*fastest, search.best_of(group, ceiling)]), key=_merit)[:grids]
    chosen = [each for each in dict.fromkeys([*leaders, *fastest]) if each]
    for each in chosen:
        search.polish(each)
    for name in SEARCHED:
        chosen += search.best_order([each for each in candidates if each.layout.schedule == name], named)

    plans = [each.plan for each in sorted(chosen, key=_merit) if each.plan]
    too_large = [each for each in candidates if each.needs and not each.plan]
    overflows = [Overflow(each.layout, each.time, each.needs, bool(each.cuts)) for each in too_large]
    if not plans:
        raise UserError(_nothing_fits(overflows, search.limit))
    simulated = sum(each.plan is not None for each in candidates)
    unsettled = sum(not each.plan and not each.needs and each.time < plans[0].step_ms for each in candidates)
    return Ranking(plans, overflows, search.limit, len(candidates), simulated, unsettled, dict(space.refused))


@dataclass(eq=False)
class _Candidate:
    """
    Attributes:
        time: A lower bound on the step, and once there is a plan, its step.
        cuts: The partitions worth trying, each with its bound, once they have been made.
        needs: The least memory that any of its attempts overflowed with.
    """

    layout: Layout
    layers: dict[str, Floats]
    time: float
    cuts: list[tuple[float, Chunks]] = field(default_factory=list)
    settled: bool = False
    needs: float = 0.0
    plan: Plan | None = None


def _merit(candidate: _Candidate) -> tuple[float, int, float]:
    """Of equally fast plans, prefer the plainer schedule and then the smaller."""
    peak = candidate.plan.peak_bytes if candidate.plan else math.inf
    return float(f"{candidate.time:.9g}"), PLANNED.index(candidate.layout.schedule), peak


def _grouped(candidates: Iterable[_Candidate], key: Callable[[Layout], Hashable]) -> list[list[_Candidate]]:
    groups = defaultdict(list)
    for each in sorted(candidates, key=lambda each: (each.plan is None, each.time)):
        groups[key(each.layout)].append(each)
    return list(groups.values())


def _nothing_fits(overflows: list[Overflow], limit: float) -> str:
    message = f"No layout was found that fits in {size_text(limit)}."
    if overflows:
        least = min(overflows, key=lambda overflow: overflow.needs)
        message += f" The smallest needs at least {size_text(least.needs)} ({least.layout.summary()})."
    return f"{message} Use more devices, a smaller micro_batch_size, or a larger memory_gib."


class _Search:
    def __init__(self, costs: Costs, limit: float) -> None:
        self.costs, self.limit, self.effort = costs, limit, 0
        self._layers: dict[Hashable, dict[str, Floats]] = {}
        self._uncut: dict[Hashable, float] = {}
        self._balanced: dict[Hashable, Integers] = {}
        self._order = lru_cache(8)(make_schedule)

    def candidate(self, layout: Layout) -> _Candidate:
        key = (layout.grid, layout.micro_batch_size, layout.recompute, layout.chunks == 1)
        if key not in self._layers:
            self._layers[key] = columns(self.costs.layers(layout))
        layers = self._layers[key]
        if (timed := (key, layout.splits_backward)) not in self._uncut:
            self._uncut[timed] = bounds.least_time_uncut(self.costs, layout, layers)
        candidate = _Candidate(layout, layers, self._uncut[timed])
        if (needs := bounds.least_memory_uncut(layout, layers)) > self.limit:
            candidate.needs, candidate.settled = needs, True
        return candidate

    def best_of(self, candidates: list[_Candidate], ceiling: float = math.inf) -> _Candidate | None:
        """Return the fastest that fits, if it is under the ceiling."""
        queue = [(each.time, place, each) for place, each in enumerate(candidates) if not each.settled]
        heapq.heapify(queue)
        best = min((each for each in candidates if each.plan and each.time < ceiling), key=_merit, default=None)
        self.effort = _EFFORT_A_GROUP
        while queue and queue[0][0] < (best.time if best else ceiling):
            if self.effort < (0 if best or ceiling < math.inf else -_EFFORT_A_GROUP):
                break
            _, place, candidate = heapq.heappop(queue)
            if not candidate.cuts:
                self._cut(candidate)
                # With little effort left, any plan is worth more than tighter bounds.
                if best or self.effort > _EFFORT_A_GROUP / 2:
                    heapq.heappush(queue, (candidate.time, place, candidate))
                    continue
            self._settle(candidate)
            if candidate.plan and candidate.time < (best.time if best else ceiling):
                best = candidate
        return best

    def _cut(self, candidate: _Candidate) -> None:
        layout, work = candidate.layout, work_of(candidate.layers, candidate.layout)
        placement = layout.placement
        if (key := (work.tobytes(), placement.tobytes())) not in self._balanced:
            self._balanced[key] = balanced_edges(work, placement)
            self.effort -= len(placement) ** 2
        options = [even_edges(self.costs, layout.chunks), self._balanced[key]]
        distinct = {edges.tobytes(): edges for edges in options if edges is not None}
        cuts = [Chunks.of(self.costs, layout, candidate.layers, edges) for edges in distinct.values()]
        candidate.cuts = sorted(((bounds.least_time(layout, cut), cut) for cut in cuts), key=lambda cut: cut[0])
        candidate.time = max(candidate.time, candidate.cuts[0][0])
        self.effort -= _EFFORT_TO_CUT

    def _settle(self, candidate: _Candidate) -> None:
        layout, candidate.settled = candidate.layout, True
        schedule = self._schedule(layout)
        for least, chunks in candidate.cuts:
            if not candidate.plan or least < candidate.time:
                self._attempt(candidate, chunks, schedule)
        # Layers can move to the ranks that hold fewer microbatches, if those have room for them.
        chunks = candidate.cuts[0][1]
        if not candidate.plan and chunks.memory.peaks(schedule).mean() <= self.limit:
            edges = fitting_edges(chunks, candidate.layers, work_of(candidate.layers, layout), schedule, self.limit)
            self.effort -= len(schedule) + 4 * layout.chunks**2
            self._attempt(candidate, Chunks.of(self.costs, layout, candidate.layers, edges), schedule)

    def _schedule(self, layout: Layout) -> Schedule:
        return self._order(layout.schedule, layout.ranks, layout.chunks_per_rank, microbatches=layout.microbatches)

    def _attempt(self, candidate: _Candidate, chunks: Chunks, schedule: Schedule) -> bool:
        """Say whether this partition and order are the candidate's best yet."""
        self.effort -= len(schedule) // 2 + _EFFORT_TO_CUT
        if (needs := float(chunks.memory.peaks(schedule).max())) > self.limit * (1 + 1e-9):
            candidate.needs = min(candidate.needs or needs, needs)
            return False
        self.effort -= len(schedule)
        found = assemble(self.costs, candidate.layout, chunks, schedule)
        if candidate.plan and found.step_ms >= candidate.time * (1 - 1e-9):
            return False
        candidate.plan, candidate.time = found, found.step_ms
        return True

    def polish(self, candidate: _Candidate) -> None:
        """Move one cut by one layer while the simulation gains. With few microbatches, balance is not everything."""
        self.effort, improved = _EFFORT_TO_POLISH, True
        while improved:
            improved = False
            for cut, move in ((cut, move) for cut in range(1, candidate.layout.chunks) for move in (-1, 1)):
                assert candidate.plan is not None
                edges = np.cumsum([0, *candidate.plan.layout.partition])
                edges[cut] += move
                if self.effort > 0 and np.diff(edges).all():
                    chunks = Chunks.of(self.costs, candidate.layout, candidate.layers, edges)
                    self.effort -= _EFFORT_TO_CUT // 4
                    if bounds.least_time(candidate.layout, chunks) < candidate.time:
                        improved |= self._attempt(candidate, chunks, candidate.plan.schedule)

    def best_order(self, candidates: list[_Candidate], named: list[_Candidate]) -> list[_Candidate]:
        """Search orders for a few layouts: first where a named split order did best, then by their bounds."""

        def key(layout: Layout) -> Hashable:
            return layout.grid, layout.micro_batch_size, layout.recompute, layout.placement.tobytes()

        split = sorted((each for each in named if each.plan and each.layout.splits_backward), key=_merit)
        twins: dict[Hashable, Plan | None] = {}
        for each in split:
            twins.setdefault(key(each.layout), each.plan)
        waiting = [(twins.get(key(each.layout)), each) for each in candidates if not each.settled]
        waiting.sort(key=lambda pair: (pair[0].step_ms if pair[0] else math.inf, pair[1].time))
        best, left = None, _PLACED_A_SCHEDULE
        for twin, candidate in waiting:
            layout = candidate.layout
            if left <= (0 if best else -_PLACED_A_SCHEDULE):
                break
            if best and candidate.time >= best.time:
                continue
            if twin:
                chunks = Chunks.of(self.costs, layout, candidate.layers, np.cumsum([0, *twin.layout.partition]))
            else:
                self._cut(candidate)
                chunks = candidate.cuts[0][1]
            candidate.time, left = bounds.least_time(layout, chunks), left - _EFFORT_TO_CUT
            if best and candidate.time >= best.time:
                continue
            # A small order's search ends early, and a large one's takes a few passes however little it is allowed.
            actions = 2 * layout.chunks * layout.microbatches
            left -= min(2 * _PLACED_A_LAYOUT, 300 * actions) + 4 * actions
            if order := searched(layout, chunks, self.limit, effort=_PLACED_A_LAYOUT):
                self._attempt(candidate, chunks, order)
            if candidate.plan and (best is None or candidate.time < best.time):
                best = candidate
        return [best] if best else []
