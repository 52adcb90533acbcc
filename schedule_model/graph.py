"""What each action waits for, and the earliest start of each."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise, repeat

import numpy as np

from schedule_model.checks import Floats, Integers
from schedule_model.errors import UserError
from schedule_model.schedule import BACKWARD, FORWARD, INPUT, WEIGHT, Schedule

_MOST_NAMED = 16
# With this many independent actions at a time, on this share of the ranks, NumPy is quicker than a loop.
_WIDE_LEVEL, _LEAST_BUSY = 24, 0.25


class DeadlockError(UserError):
    """An order that cannot run.

    Attributes:
        blocked: For each stuck rank, its next action and the action that this waits for.
    """

    def __init__(self, blocked: dict[int, tuple[str, str]]) -> None:
        self.blocked = blocked
        waits = [f"rank {rank} cannot run {action} before {needed}" for rank, (action, needed) in blocked.items()]
        more = f", and {len(waits) - _MOST_NAMED} more ranks wait" if len(waits) > _MOST_NAMED else ""
        super().__init__(f"The schedule deadlocks: {'; '.join(waits[:_MOST_NAMED])}{more}.")

    def __reduce__(self) -> tuple[type, tuple[dict[int, tuple[str, str]]]]:
        return type(self), (self.blocked,)


class Graph:
    """Each microbatch's chain of actions: forwards up the chunks, backwards down them, and each W after its I.

    Attributes:
        source: The action whose output each action needs, or `len(schedule)` for none.
        after: The action at whose end that output is released.
    """

    def __init__(self, schedule: Schedule, hold_pairs: bool = False) -> None:
        self.schedule = schedule
        self.rank = schedule.placement[schedule.chunk]
        actions, chunks, microbatches = len(schedule), schedule.chunks, schedule.microbatches
        # Links 1 to 2 * chunks are the chain. Link 0 stands for "nothing", and the last takes the Ws.
        link = np.empty((4, chunks), np.intp)
        link[FORWARD] = np.arange(1, chunks + 1)
        link[BACKWARD:] = np.arange(2 * chunks, chunks, -1)
        needed = link - 1
        needed[WEIGHT] = link[INPUT]
        link[WEIGHT] = 2 * chunks + 1
        holder = np.full((2 * chunks + 2) * microbatches, actions)
        holder[(link * microbatches).take(schedule.cell) + schedule.microbatch] = np.arange(actions)
        self.source = self.after = holder[(needed * microbatches).take(schedule.cell) + schedule.microbatch]
        if hold_pairs and len(schedule.pairs):
            first_half = np.zeros(actions + 1, bool)
            first_half[schedule.pairs] = True
            self.after = self.source + (first_half[self.source] & self.remote())

    def remote(self) -> np.ndarray:
        """Say for each action whether its input comes from another rank."""
        return (self.source < len(self.rank)) & (self.rank.take(self.source, mode="clip") != self.rank)

    def starts(self, lag: Floats, occupied: Floats) -> Floats:
        """Start each action `lag` after the start of what it waits for, and keep its rank for `occupied`."""
        if self._waves is None:
            return self._sweep(lag, occupied)
        if len(lag) > max(_WIDE_LEVEL, _LEAST_BUSY * self.schedule.ranks) * self._waves.max():
            return self._level_by_level(lag, occupied, self._waves)
        order, position = self.sorted_by(self._waves)
        after, rank = position[self.after[order]], self.rank[order]
        start, free = [0.0], [0.0] * self.schedule.ranks
        # Memory views box one number at a time, which is quicker than making lists of them all.
        for source, wait, own, length in zip(after.data, lag[order].data, rank.data, occupied[order].data, strict=True):
            now = start[source] + wait
            if now < free[own]:
                now = free[own]
            start.append(now)
            free[own] = now + length
        return np.fromiter(start, float, len(start))[position[:-1]]

    def previous(self) -> Integers:
        """Return the action before each on its rank, or `len(schedule)` for none."""
        previous = np.arange(-1, len(self.rank) - 1)
        previous[self.schedule.bounds[:-1]] = len(self.rank)
        return previous

    def _level_by_level(self, lag: Floats, occupied: Floats, levels: Integers) -> Floats:
        """Fill a table of levels by ranks. An empty cell waits for nothing and takes no time, like all of row 0."""
        shape = (int(levels.max()) + 2, self.schedule.ranks)
        cell = np.append((levels + 1) * shape[1] + self.rank, 0)
        needed, (waits, lengths) = np.zeros(shape, np.intp), np.zeros((2, *shape))
        own, start = cell[:-1], waits.ravel()  # a row's starts take the place of its waits
        needed.ravel()[own], start[own], lengths.ravel()[own] = cell.take(self.after), lag, occupied
        free = np.zeros(shape[1])
        for sources, row, length in zip(needed, waits, lengths, strict=True):
            row += start.take(sources)
            np.maximum(row, free, out=row)
            np.add(row, length, out=free)
        return start.take(own)

    def levels(self) -> Integers:
        """Number the actions so that each needs only lower numbers. A rank has at most one action of a level."""
        if self._waves is not None:
            return self._waves
        ones = np.ones(len(self.schedule))
        return self._sweep(ones, ones).astype(np.intp)

    def check(self) -> None:
        """Raise `DeadlockError` if the order cannot run."""
        self.levels()

    @staticmethod
    def sorted_by(levels: Integers) -> tuple[Integers, Integers]:
        """Return the actions by level, and each one's position there from 1. "No action" has position 0."""
        # NumPy sorts 16-bit keys in linear time.
        order = np.argsort(levels.astype(np.uint16) if levels.max() < 2**16 else levels, kind="stable")
        position = np.zeros(len(levels) + 1, np.intp)
        position[order] = np.arange(1, len(levels) + 1)
        return order, position

    @cached_property
    def _waves(self) -> Integers | None:
        waves = self.schedule.waves
        holds = waves is not None and bool((np.append(waves, -1)[self.after] < waves).all())
        return waves if holds else None

    def _sweep(self, lag: Floats, occupied: Floats) -> Floats:
        """Let each rank run until it lacks an input. Going up the ranks carries forwards, and going down backwards."""
        actions, bounds = len(self.schedule), self.schedule.bounds.tolist()
        start: list[float | None] = [None] * actions + [0.0]

        def advance(at: int, end: int) -> Iterator[int]:
            now, own = 0.0, slice(at, end)
            for source, wait, length in zip(self.after[own].data, lag[own].data, occupied[own].data, strict=True):
                while (ready := start[source]) is None:
                    yield at
                ready += wait
                if ready > now:
                    now = ready
                start[at] = now
                now += length
                at += 1
            yield from repeat(end)

        ranks = [advance(first, end) for first, end in pairwise(bounds)]
        sweeps = pairwise(zip(*ranks, *ranks[-2:0:-1], strict=True))
        reached = next(now for before, now in sweeps if before == now)
        if stuck := {rank: reached[rank] for rank, end in enumerate(bounds[1:]) if reached[rank] < end}:
            label = self.schedule.label
            raise DeadlockError({rank: (label(at), label(self.after[at])) for rank, at in stuck.items()})
        return np.fromiter(start, float, actions)
