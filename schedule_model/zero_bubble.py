"""Search for a zero-bubble order under a memory limit.

A candidate is a skeleton of forwards and input backwards. Nothing waits for a W, so one pass over a skeleton can put
each W where its rank would idle or run out of memory, and cannot deadlock.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from schedule_model.checks import LARGEST, MOST_RANKS, Floats, Integers, amounts, choice, count
from schedule_model.errors import UserError
from schedule_model.graph import DeadlockError, Graph
from schedule_model.memory import Memory
from schedule_model.orders import checked_chunks_per_rank, group_sizes, looped, make_schedule, placement_of
from schedule_model.schedule import FORWARD, INPUT, WEIGHT, Schedule, check_size
from schedule_model.times import Times, Values, checked_memory, checked_times

# Searched schedules, and the named schedule whose placement of chunks each shares.
SEARCHED = {"zb-search": "interleaved-zb", "zb-v-search": "zb-v"}
_EFFORT = 1_000_000
# A skeleton this much longer than the best is not worth filling in other ways.
_HOPELESS = 1.05


def search_schedule(
    name: str,
    ranks: int,
    chunks_per_rank: int | None = None,
    *,
    microbatches: int,
    memory: Values = LARGEST,
    objective: str = "makespan",
    activation: Values = 1.0,
    activation_kept: Values | None = None,
    workspace: Values = 0.0,
    resident: Values = 0.0,
    **times: Any,
) -> Schedule:
    """Return the fastest order found in which no rank holds more than `memory`.

    Args:
        name: "zb-search" puts chunk s on rank s mod p. "zb-v-search" has two chunks a rank, in a V.
        memory: The limit, in the unit of `activation`: one number, or one for each rank.
        objective: "makespan", or "longest_span" if your steps overlap.
        times: `forward`, `backward_input`, `backward_weight`, and optionally `comm`, `transfer`, `send`, `gap`,
            `recompute` and `slowdown`. These and the sizes are as in `simulate`.
    """
    like = SEARCHED[choice("schedule", name, SEARCHED)]
    ranks = count("ranks", ranks, MOST_RANKS)
    local = checked_chunks_per_rank(like, ranks, chunks_per_rank)
    check_size(ranks * local, count("microbatches", microbatches, 10**9), split=True)
    placement = placement_of(ranks, local, v_shaped=like == "zb-v")
    found = search(
        name,
        placement,
        microbatches,
        checked_times(placement, True, **times),
        checked_memory(placement, activation, activation_kept, workspace, resident),
        amounts("memory", memory, (ranks,), "rank"),
        by_span=choice("objective", objective, ("makespan", "longest_span")) == "longest_span",
    )
    if found is None:
        raise UserError(f"memory is {memory}, and no {name} order was found that fits in it.")
    return found


def search(
    name: str,
    placement: Integers,
    microbatches: int,
    times: Times,
    memory: Memory,
    limit: Floats,
    by_span: bool = False,
    effort: int = _EFFORT,
) -> Schedule | None:
    """Try skeletons until about `effort` actions have been placed, and spend as much on the best one.

    The outcome does not depend on the clock.
    """
    trials = _Trials(times, memory, limit, by_span, effort)
    ranks = len(limit)
    if SEARCHED[name] == "zb-v":
        for skeleton in _v_skeletons(ranks, microbatches):
            trials.attempt(skeleton)
    else:
        _climb_warm_ups(trials, placement, microbatches)
    if trials.best is None:
        return None
    trials.effort = max(trials.effort, 0) + effort
    trials.attempt(trials.best.skeleton, (0.95, 0.8, 0.99, 0.9, 0.75, 0.7, 0.6, 0.5, 0.25))
    return replace(trials.best.schedule(), name=name)


class _Filled(NamedTuple):
    """A skeleton with its Ws: `weights_before[i]` of them run just before action i, and the rest at the end."""

    length: float
    total: float
    idle: list[float]
    skeleton: Schedule
    weights_before: dict[int, int]

    def schedule(self) -> Schedule:
        skeleton, orders = self.skeleton, []
        actions = list(zip(skeleton.chunk.tolist(), skeleton.kind.tolist(), skeleton.microbatch.tolist(), strict=True))
        for own in skeleton.by_rank(np.arange(len(skeleton))):
            order: list[tuple[int, int, int]] = []
            waiting: deque[tuple[int, int, int]] = deque()
            for at in own.tolist():
                order += [waiting.popleft() for _ in range(self.weights_before.get(at, 0))]
                chunk, kind, microbatch = actions[at]
                order.append((chunk, FORWARD if kind == FORWARD else INPUT, microbatch))
                if kind != FORWARD:
                    waiting.append((chunk, WEIGHT, microbatch))
            orders.append([*order, *waiting])
        return Schedule.from_orders(skeleton.name, orders)


class _Trials:
    """Fills skeletons, and keeps the best."""

    def __init__(self, times: Times, memory: Memory, limit: Floats, by_span: bool, effort: int) -> None:
        self.times, self.by_span, self.effort = times, by_span, effort
        self.left, self.above = memory.changes(times.compute.shape[1])
        self.room = limit * (1 + 1e-12) - memory.resident
        self.best: _Filled | None = None

    @property
    def spent(self) -> bool:
        return self.effort <= 0 and self.best is not None

    def attempt(self, skeleton: Schedule, shares: Sequence[float] = (0.0, 0.85)) -> bool:
        """Say whether the skeleton gave a new best."""
        if self.spent or not self._can_fit(skeleton):
            return False
        try:
            steps = self._steps(skeleton)
        except DeadlockError:
            return False
        before, never = self.best, [math.inf] * (len(steps) + 1)
        patient = self._fill(skeleton, steps, [math.inf] * skeleton.ranks, never)
        if patient is None:
            return False
        assert self.best is not None
        if patient.length > _HOPELESS * self.best.length:
            return False
        # A W that overruns a gap delays other ranks, but idling instead lengthens this one. So let every rank overrun
        # once it has idled for long, or let only the idlest ranks overrun; and in both cases within deadlines or not.
        deadlines = _deadlines(steps, self.room.tolist())
        for share in shares:
            enough = share * max(patient.idle)
            idlest = [0.0 if idle >= enough else math.inf for idle in patient.idle]
            for allowance, latest in (
                ([enough] * skeleton.ranks, never),
                ([enough] * skeleton.ranks, deadlines),
                (idlest, deadlines),
            ):
                if not self.spent:
                    self._fill(skeleton, steps, allowance, latest)
        return self.best is not before

    def _can_fit(self, skeleton: Schedule) -> bool:
        held = Memory(self.left[FORWARD], kept=0.0)
        return bool((held.peaks(skeleton) <= self.room).all())

    def _steps(self, skeleton: Schedule) -> list[tuple[Any, ...]]:
        graph = Graph(skeleton)
        order, position = graph.sorted_by(graph.levels())
        backward, chunk = skeleton.kind[order] != FORWARD, skeleton.chunk[order]
        kind = backward * INPUT
        times, change = self.times, self.left[kind, chunk]
        weights = list(zip((times.compute + times.pause)[WEIGHT].tolist(), self.left[WEIGHT].tolist(), strict=True))
        columns = [order, graph.rank[order], position[graph.after[order]], change, change + self.above[kind, chunk]]
        columns += [table[kind, chunk] for table in (times.arrival, times.compute, times.pause)]
        follows = [weights[at] if has else None for at, has in zip(chunk.tolist(), backward.tolist(), strict=True)]
        return list(zip(*(column.tolist() for column in columns), follows, strict=True))

    def _fill(
        self, skeleton: Schedule, steps: list[tuple[Any, ...]], allowance: list[float], deadlines: list[float]
    ) -> _Filled | None:
        """A W may overrun a gap once its rank has idled for `allowance`, unless the next action would then be late."""
        self.effort -= len(steps)
        room, ranks = self.room.tolist(), skeleton.ranks
        free, idle, first = [0.0] * ranks, [0.0] * ranks, [-1.0] * ranks
        queues: list[deque[tuple[float, float]]] = [deque() for _ in range(ranks)]
        ends, weights_before = [0.0], dict[int, int]()
        for action, rank, source, change, needs, arrival, compute, pause, weight in steps:
            ready, now, queue = ends[source] + arrival, free[rank], queues[rank]
            if first[rank] < 0:
                first[rank] = now = ready
                idle[rank] = 0.0 if self.by_span else ready
            while queue:
                if needs <= room[rank] and now + queue[0][0] > ready:
                    patient = ready <= now or idle[rank] + ready - now <= allowance[rank]
                    if patient or now + queue[0][0] > deadlines[len(ends)]:
                        break
                length, released = queue.popleft()
                now += length
                room[rank] -= released
                weights_before[action] = weights_before.get(action, 0) + 1
            if needs > room[rank]:
                return None
            if ready > now:
                idle[rank] += ready - now
                now = ready
            room[rank] -= change
            ends.append(now + compute)
            free[rank] = now + compute + pause
            if weight:
                queue.append(weight)
        lengths = [
            end + sum(length for length, _ in queue) - start * self.by_span
            for end, queue, start in zip(free, queues, first, strict=True)
        ]
        filled = _Filled(float(f"{max(lengths):.12g}"), float(f"{sum(lengths):.12g}"), idle, skeleton, weights_before)
        if self.best is None or filled[:2] < self.best[:2]:
            self.best = filled
        return filled


def _deadlines(steps: list[tuple[Any, ...]], room: list[float]) -> list[float]:
    """Return, from position 1, each step's latest start if only the Ws that memory forces are to lengthen the step."""
    forced = [0.0]
    queues: list[deque[tuple[float, float]]] = [deque() for _ in room]
    for _, rank, _, change, needs, _, _, _, weight in steps:
        forced.append(0.0)
        while needs > room[rank] and queues[rank]:
            length, released = queues[rank].popleft()
            forced[-1] += length
            room[rank] -= released
        room[rank] -= change
        if weight:
            queues[rank].append(weight)
    latest, needed_by, free_by = [0.0] * len(forced), [0.0] * len(forced), [0.0] * len(room)
    for position in range(len(steps), 0, -1):
        _, rank, source, _, _, arrival, compute, pause, _ = steps[position - 1]
        latest[position] = min(needed_by[position], free_by[rank] - pause) - compute
        free_by[rank] = latest[position] - forced[position]
        needed_by[source] = min(needed_by[source], latest[position] - arrival)
    return [start - needed_by[0] for start in latest]


def _climb_warm_ups(trials: _Trials, placement: Integers, microbatches: int) -> None:
    """Start from warm-ups that fall evenly along the ranks, then move the best by one forward at a time."""
    ranks = len(trials.room)
    local = len(placement) // ranks
    sizes = group_sizes("interleaved-zb", ranks, microbatches)
    base, behind = (local - 1) * sizes[0], np.arange(ranks - 1, -1, -1)
    typical = np.bincount(placement, trials.left[FORWARD]) / local
    most = np.minimum(trials.room // np.maximum(typical, 1 / LARGEST) - 1, local * microbatches).astype(np.intp)
    tried: set[bytes] = set()
    best = behind + base

    def attempt(warm: Integers) -> bool:
        nonlocal best
        # A rank that warms up for longer than the one before it would deadlock.
        warm = np.minimum.accumulate(np.clip(warm, 0, np.maximum(most, 0)))
        if trials.spent or warm.tobytes() in tried:
            return False
        tried.add(warm.tobytes())
        if improved := trials.attempt(looped("zb-search", local, sizes, warm, None)):
            best = warm
        return improved

    # The forwards that fit in the time that a microbatch takes to pass one more rank and come back.
    compute, arrival = trials.times.compute.mean(1), trials.times.arrival.max(1)
    filling = min(1 + (compute[INPUT] + arrival[FORWARD] + arrival[INPUT]) / max(compute[FORWARD], 1 / LARGEST), 8)
    affordable = min((most[0] - base) / max(ranks - 1, 1), filling)
    for slope in (affordable, 1.0, filling, 2.0, (1 + affordable) / 2):
        for extra in (0.0, 0.5, 0.999):
            warm = base + (slope * behind + extra + 1e-9).astype(np.intp)
            attempt(np.minimum(warm, np.maximum(most[0] - behind[::-1], base + behind)))
            attempt(warm)
    if trials.best is None:
        attempt(np.full(ranks, base))
    improved = trials.best is not None
    while improved and not trials.spent:
        improved = False
        for rank in range(ranks):
            for moved in (np.arange(ranks) == rank, np.arange(ranks) <= rank, np.arange(ranks) >= rank):
                improved |= attempt(best + moved) or attempt(best - moved)


def _v_skeletons(ranks: int, microbatches: int) -> Iterator[Schedule]:
    """Yield ZB-V's skeleton, then those in which every microbatch follows one timetable, from roomy to frugal."""
    whole = make_schedule("zb-v", ranks, microbatches=microbatches)
    kept = whole.kind != WEIGHT
    kind, chunk, microbatch = whole.kind[kept], whole.chunk[kept], whole.microbatch[kept]
    skeleton = replace(whole, bounds=whole.bounds // 3 * 2, kind=kind, chunk=chunk, microbatch=microbatch)
    yield skeleton
    link = np.where(kind == FORWARD, chunk, 4 * ranks - 1 - chunk)
    # A microbatch enters every six beats, and takes so many beats to pass a rank going down and coming back.
    for down, back in (
        (4, 2),
        (6, 3),
        (4, 1),
        (3, 2),
        (3, 1),
        (2, 2),
        (2, 1),
        (1.5, 1),
        (1, 1),
        (0.5, 0.5),
        (0.01, 0.01),
    ):
        leg = [*[down] * (ranks - 1), min(down, 1), *[back] * (ranks - 1), min(back, 1)]
        beat = np.cumsum([0, *leg, *leg])[link] + 6 * microbatch
        order = np.lexsort((link, beat, whole.placement[chunk]))
        yield replace(skeleton, kind=kind[order], chunk=chunk[order], microbatch=microbatch[order])
