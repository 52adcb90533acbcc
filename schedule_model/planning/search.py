"""Find the fastest layout that fits.

Layouts are taken in the order in which a closed formula expects them to finish, and dropped by bounds that tighten as
more is spent on them. A small search goes on until bounds have ruled out all the rest.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from schedule_model.checks import Floats, Integers, count
from schedule_model.costs.base import Costs, columns
from schedule_model.errors import UserError
from schedule_model.orders import V_SHAPED, make_schedule
from schedule_model.planning import bounds, megatron
from schedule_model.planning.chunking import Chunks, balanced_edges, even_edges, fitting_edges, work_of
from schedule_model.planning.layout import PLANNED, Layout
from schedule_model.planning.plans import Plan, assemble, memory_limit, searched
from schedule_model.planning.ranking import Overflow, Ranking
from schedule_model.planning.space import Division, Names, Sizes, Space
from schedule_model.schedule import Schedule
from schedule_model.wording import size_text
from schedule_model.zero_bubble import SEARCHED

# Effort is counted in simulated actions rather than in seconds, so that a search gives the same answer anywhere.
_EFFORT_A_GROUP = 3_000_000
_EFFORT_TO_CUT = 3_000
_EFFORT_TO_POLISH = 150_000
# A search of more layouts than this soon passes over those expected to be so many times slower than the best.
_SMALL_SEARCH, _HOPELESS = 3_000, 1.08
_RUNNERS_UP, _CLOSE = 3, 1.05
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
    context_parallel: Sizes = None,
    expert_parallel: Sizes = None,
    recompute_layers: Sizes = None,
    precision: Names = None,
    gradients: Names = None,
    shard_weights: bool | None = None,
    overlap: bool | None = None,
) -> Ranking:
    """Rank each schedule at its best layout, beside the best other ways to divide the devices.

    Each argument that names a field of `Layout` allows one value or a list, and by default is searched. What changes
    the training's numbers, an fp8 `precision` and bf16 `gradients`, is tried only if given.

    Args:
        costs: A `Profile`, or `ShapeCosts`.
        devices: How many to use; a layout uses them all.
        global_batch: The samples of a step.
        memory_gib: The limit for a device, by default 90% of its memory (95% with a profile).
        sequence_parallel, shard_optimizer: Whether a layout costed from a shape may use these.
        grids: How many combinations of pipeline, data, tensor and context size to rank.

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
        "context_parallel": context_parallel,
        "expert_parallel": expert_parallel,
        "recompute_layers": recompute_layers,
        "precision": precision,
        "gradients": gradients,
        "shard_weights": shard_weights,
        "overlap": overlap,
    }
    space = Space(costs, devices, global_batch, wanted, sequence_parallel, shard_optimizer)
    count("grids", grids, 100)
    search = _Search(costs, memory_limit(costs, memory_gib), space.divisions())
    by_schedule = defaultdict(list)
    for each in search.candidates:
        by_schedule[each.schedule].append(each)
    named = [each for each in search.candidates if each.schedule not in SEARCHED]

    chosen = [best for name, group in by_schedule.items() if name not in SEARCHED for best in search.best_of(group)]
    if costs.has_ends:
        plain = [each for each in named if each.schedule in megatron.MEGATRON_SCHEDULES]
        chosen += search.best_of(plain, admits=lambda layout: not megatron.objection(costs, layout))
    chosen = list(dict.fromkeys(chosen + search.best_of(named, grids, lambda layout: layout.grid)))
    for each in chosen:
        search.polish(each)
    for group in by_schedule.values():
        chosen += [each for each in search.leading(group) if each not in chosen]
    for name in SEARCHED:
        chosen += search.best_order(by_schedule[name], named)

    plans = [each.plan for each in sorted(chosen, key=_merit) if each.plan]
    too_large = sorted(
        (each for each in search.too_large + search.candidates if each.needs and not each.plan),
        key=lambda each: each.needs,
    )
    smallest = {each.schedule: each for each in reversed(too_large)}
    shown = [each for each in too_large if each.cuts or each is smallest[each.schedule]]
    overflows = [Overflow(each.layout, each.time, each.needs, bool(each.cuts)) for each in shown]
    if not plans:
        raise UserError(_nothing_fits(overflows, search.limit))
    simulated = sum(each.plan is not None for each in search.candidates)
    unsettled = sum(not each.plan and not each.needs and each.time < plans[0].step_ms for each in search.candidates)
    counts = (
        search.considered,
        simulated,
        search.considered - len(search.candidates) + len(too_large) - len(search.too_large),
        unsettled,
    )
    return Ranking(plans, overflows, search.limit, *counts, dict(space.refused))


@dataclass(eq=False, slots=True)
class _Candidate:
    """
    Attributes:
        time: A lower bound on the step, and once there is a plan, its step.
        cuts: The partitions worth trying, each with its bound, once they have been made.
        needs: The least memory that any of its attempts overflowed with.
    """

    division: Division
    schedule: str
    chunks_per_rank: int
    time: float
    expected: float
    needs: float = 0.0
    cuts: list[tuple[float, Chunks]] | None = None
    settled: bool = False
    plan: Plan | None = None
    made: Layout | None = None

    @property
    def layout(self) -> Layout:
        """Most candidates are dropped before they need one."""
        self.made = self.made or replace(
            self.division.layout, schedule=self.schedule, chunks_per_rank=self.chunks_per_rank
        )
        return self.made


def _merit(candidate: _Candidate) -> tuple[float, int, float]:
    """Of equally fast plans, prefer the plainer schedule and then the smaller."""
    peak = candidate.plan.peak_bytes if candidate.plan else math.inf
    return float(f"{candidate.time:.9g}"), PLANNED.index(candidate.schedule), peak


def _nothing_fits(overflows: list[Overflow], limit: float) -> str:
    message = f"No layout was found that fits in {size_text(limit)}."
    if overflows:
        least = min(overflows, key=lambda overflow: overflow.needs)
        message += f" The smallest needs at least {size_text(least.needs)} ({least.layout.summary()})."
    return f"{message} Use more devices, a smaller micro_batch_size, or a larger memory_gib."


class _Search:
    """
    Attributes:
        candidates: Those that may fit, the most promising first.
        too_large: For each schedule, the smallest of the others.
    """

    def __init__(self, costs: Costs, limit: float, divisions: list[Division]) -> None:
        self.costs, self.limit, self.effort = costs, limit, 0
        self._balanced: dict[Hashable, Integers] = {}
        self._order = lru_cache(16)(make_schedule)
        self._layers = lru_cache(256)(lambda layout: columns(costs.layers(layout)))
        self.considered = sum(len(division.orders) for division in divisions)
        self.candidates: list[_Candidate] = []
        smallest: dict[str, tuple[float, Division, int, bounds.Uncut]] = {}
        for division in divisions:
            uncut = bounds.Uncut(costs, division.layout, columns(costs.layers(division.layout)))
            for name, local in division.orders:
                if (needs := uncut.least_bytes(name)) <= limit:
                    self.candidates.append(
                        _Candidate(division, name, local, *uncut.times(name, local, limit, division.fewest))
                    )
                elif name not in smallest or needs < smallest[name][0]:
                    smallest[name] = needs, division, local, uncut
        self.candidates.sort(key=lambda each: each.expected)
        self.too_large = [
            _Candidate(division, name, local, *uncut.times(name, local, limit), needs)
            for name, (needs, division, local, uncut) in smallest.items()
        ]

    def best_of(
        self,
        candidates: list[_Candidate],
        keep: int = 1,
        key: Callable[[Layout], Hashable] = lambda layout: None,
        admits: Callable[[Layout], bool] = lambda layout: True,
    ) -> list[_Candidate]:
        """Return the fastest that fits for each key, and of those the best few."""
        small = self.considered <= _SMALL_SEARCH
        self.effort = _EFFORT_A_GROUP * (10 if small else 1)
        hasty = -math.inf if small else 0.9 * _EFFORT_A_GROUP
        best: dict[Hashable, _Candidate] = {}
        ceiling = math.inf
        for candidate in [*(each for each in candidates if each.plan), *candidates]:
            own = key(candidate.division.layout)
            rival = min(ceiling, best[own].time) if own in best else ceiling
            if not candidate.settled:
                if self.effort < (0 if best else -2 * _EFFORT_A_GROUP):
                    break
                if candidate.time >= rival or (self.effort < hasty and candidate.expected > _HOPELESS * rival):
                    continue
                if not admits(candidate.layout):
                    self.effort -= _EFFORT_TO_CUT // 10
                    continue
                self._cut(candidate)
                if candidate.time < rival:
                    self._settle(candidate)
            if (
                candidate.plan
                and admits(candidate.layout)
                and (own not in best or _merit(candidate) < _merit(best[own]))
            ):
                best[own] = candidate
                if len(best) >= keep:
                    ceiling = sorted(each.time for each in best.values())[keep - 1]
        return sorted(best.values(), key=_merit)[:keep]

    def _chunks(self, candidate: _Candidate, edges: Integers) -> Chunks:
        return Chunks.of(self.costs, candidate.layout, self._layers(candidate.division.layout), edges)

    def _work(self, candidate: _Candidate) -> Floats:
        return work_of(self._layers(candidate.division.layout), candidate.layout)

    def _cut(self, candidate: _Candidate) -> list[tuple[float, Chunks]]:
        if candidate.cuts is None:
            layout, work = candidate.layout, self._work(candidate)
            placement = layout.placement
            if (key := (work.tobytes(), placement.tobytes())) not in self._balanced:
                self._balanced[key] = balanced_edges(work, placement)
            options = [even_edges(self.costs, layout.chunks), self._balanced[key]]
            distinct = {edges.tobytes(): edges for edges in options if edges is not None}
            cuts = [self._chunks(candidate, edges) for edges in distinct.values()]
            candidate.cuts = sorted(((bounds.least_time(layout, cut), cut) for cut in cuts), key=lambda cut: cut[0])
            candidate.time = max(candidate.time, candidate.cuts[0][0])
            self.effort -= 2 * _EFFORT_TO_CUT + len(placement) ** 2
        return candidate.cuts

    def _settle(self, candidate: _Candidate) -> None:
        layout, cuts, candidate.settled = candidate.layout, self._cut(candidate), True
        schedule = self._schedule(layout)
        for least, chunks in cuts:
            if not candidate.plan or least < candidate.time:
                if candidate.division.fewest:
                    chunks = self._fewest_recomputed(candidate, chunks.edges, schedule)
                self._attempt(candidate, chunks, schedule)
        if candidate.plan:
            candidate.made = replace(candidate.plan.layout, partition=())
        # Layers can move to the ranks that hold fewer microbatches, if those have room for them.
        elif not layout.recompute_layers and cuts[0][1].memory.peaks(schedule).mean() <= self.limit:
            layers = self._layers(candidate.division.layout)
            edges = fitting_edges(cuts[0][1], layers, self._work(candidate), schedule, self.limit)
            self.effort -= len(schedule) + 4 * layout.chunks**2 + 4 * _EFFORT_TO_CUT
            self._attempt(candidate, self._chunks(candidate, edges), schedule)

    def _fewest_recomputed(self, candidate: _Candidate, edges: Integers, schedule: Schedule) -> Chunks:
        """Give the candidate the fewest recomputed layers that fit. All of them are another candidate's."""
        low, high = 1, max(1, int(np.diff(np.clip(edges, 1, edges[-1] - 1)).max()) - 1)
        while True:
            candidate.made = replace(candidate.layout, recompute_layers=(middle := (low + high) // 2))
            chunks = self._chunks(candidate, edges)
            if low == high:
                return chunks
            self.effort -= len(schedule) // 4 + _EFFORT_TO_CUT
            low, high = (low, middle) if chunks.memory.peaks(schedule).max() <= self.limit else (middle + 1, high)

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
                    chunks = self._chunks(candidate, edges)
                    self.effort -= _EFFORT_TO_CUT // 4
                    if bounds.least_time(candidate.layout, chunks) < candidate.time:
                        improved |= self._attempt(candidate, chunks, candidate.plan.schedule)

    def leading(self, candidates: list[_Candidate]) -> list[_Candidate]:
        """Polish a schedule's close runners-up, and return its leader after that, if it has any plan."""
        close = sorted((each for each in candidates if each.plan), key=_merit)[: _RUNNERS_UP + 1]
        for each in close[1:]:
            if each.time < _CLOSE * close[0].time:
                self.polish(each)
        return sorted(close, key=_merit)[:1]

    def best_order(self, candidates: list[_Candidate], named: list[_Candidate]) -> list[_Candidate]:
        """Search orders for a few layouts: first where a named split order did best, then as they are expected."""

        def key(each: _Candidate) -> Hashable:
            return id(each.division), each.chunks_per_rank, SEARCHED.get(each.schedule, each.schedule) in V_SHAPED

        split = sorted((each for each in named if each.plan and each.layout.splits_backward), key=_merit)
        twins: dict[Hashable, Plan | None] = {}
        for each in split:
            twins.setdefault(key(each), each.plan)
        waiting = [(twins.get(key(each)), each) for each in candidates]
        waiting.sort(key=lambda pair: (pair[0].step_ms if pair[0] else math.inf, pair[1].expected))
        best, left = None, _PLACED_A_SCHEDULE
        for twin, candidate in waiting:
            if left <= (0 if best else -_PLACED_A_SCHEDULE):
                break
            if best and candidate.time >= best.time:
                continue
            if twin:
                chunks = self._chunks(candidate, np.cumsum([0, *twin.layout.partition]))
            else:
                chunks = self._cut(candidate)[0][1]
            layout = candidate.layout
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
