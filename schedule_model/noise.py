"""Many noisy steps at once."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from schedule_model.checks import Floats, amount, count
from schedule_model.errors import UserError
from schedule_model.graph import Graph

_MOST_SAMPLED_ACTIONS = 2 * 10**9
_POOL = 4096
_BLOCK_VALUES = 2**13
_RING_VALUES = 2**24


@dataclass(frozen=True)
class Noise:
    """Random variation of the compute times.

    Attributes:
        jitter: Each action's standard deviation, as a share of its time. The factor is log-normal with mean 1.
        straggler_chance: The chance that a rank is slow throughout a step.
        straggler_slowdown: How many times longer its actions then take.
        samples: How many steps to draw.
        seed: The same seed gives the same steps.
    """

    jitter: float = 0.0
    straggler_chance: float = 0.0
    straggler_slowdown: float = 2.0
    samples: int = 100
    seed: int = 0

    def __post_init__(self) -> None:
        amount("jitter", self.jitter, most=1)
        amount("straggler_chance", self.straggler_chance, most=1)
        amount("straggler_slowdown", self.straggler_slowdown, least=1, most=1000)
        count("samples", self.samples, 100_000)
        count("seed", self.seed, 2**64 - 1, least=0)

    def check_size(self, actions: int) -> None:
        if actions * self.samples > _MOST_SAMPLED_ACTIONS:
            raise UserError(
                f"samples is {self.samples:,}; a schedule of {actions:,} actions allows "
                f"{_MOST_SAMPLED_ACTIONS // actions:,}."
            )


def sample_ends(graph: Graph, duration: Floats, transfer: Floats, pause: Floats, noise: Noise) -> Floats:
    """Return when each rank ends in each sample, [ranks, samples].

    `transfer` passes between an action's source and itself, and `pause` between it and its rank's next action.
    """
    sampler = _Sampler(graph, duration, transfer, pause)
    random = np.random.default_rng(noise.seed)
    batch = max(1, min(_RING_VALUES // sampler.rows, 1024))
    sizes = [min(batch, noise.samples - done) for done in range(0, noise.samples, batch)]
    return np.concatenate([sampler.run(noise, size, random) for size in sizes], axis=1)


class _Sampler:
    """Advances a level of independent actions at a time. A ring, small enough to stay in cache, keeps for each recent
    action when it left its rank free."""

    def __init__(self, graph: Graph, duration: Floats, transfer: Floats, pause: Floats) -> None:
        schedule, actions = graph.schedule, len(graph.schedule)
        level = graph.levels()
        order, position = graph.sorted_by(level)
        edges = np.concatenate([[0], np.cumsum(np.bincount(level))])

        # An input from the same rank is there by the time that the rank is free.
        source = np.where(graph.remote(), graph.after, actions)
        previous = graph.previous()
        last = schedule.bounds[1:] - 1
        reach = [((position[:-1] - position[needed]) * (needed < actions)).max() for needed in (source, previous)]
        ring = int(max(*reach, actions - position[last].min())) + schedule.ranks
        # A level that would wrap round spills past the ring instead. The row after that stays zero.
        self.rows = ring + schedule.ranks + 1
        row = np.append(position[:-1] - 1 + (edges % ring - edges)[level], self.rows - 1)

        self.source, self.previous, self.last = row[source[order]], row[previous[order]], row[last]
        self.lag = (transfer - np.append(pause, 0.0)[source])[order, None]
        self.duration, self.pause, self.last_pause = duration[order, None], pause[order, None], pause[last, None]
        self.rank = graph.rank[order]
        self.levels = [(first, end, first % ring) for first, end in pairwise(edges.tolist()) if first < end]

    def run(self, noise: Noise, samples: int, random: np.random.Generator) -> Floats:
        # A fresh draw for every action of every sample would cost more than the simulation. So an action takes a
        # random window of one pool of factors, and within a sample the actions are still independent.
        pool = np.exp(math.sqrt(math.log1p(noise.jitter**2)) * random.standard_normal(_POOL))
        windows = sliding_window_view(np.resize(pool / pool.mean(), _POOL + samples), samples)
        picks = random.integers(_POOL, size=len(self.rank))
        straggles = random.random((len(self.last), samples)) < noise.straggler_chance
        slowdown = np.where(straggles, noise.straggler_slowdown, 1.0)

        free = np.zeros((self.rows, samples))
        source, previous, lag = self.source, self.previous, self.lag
        block_start = block_end = 0
        for first, end, row in self.levels:
            if end > block_end:
                block_start, block_end = first, end + _BLOCK_VALUES // samples
                block = slice(block_start, block_end)
                occupied = windows[picks[block]]
                occupied *= self.duration[block]
                if noise.straggler_chance:
                    occupied *= slowdown[self.rank[block]]
                occupied += self.pause[block]
            start = free.take(source[first:end], 0)
            start += lag[first:end]
            np.maximum(start, free.take(previous[first:end], 0), out=start)
            np.add(start, occupied[first - block_start : end - block_start], out=free[row : row + end - first])
        return free[self.last] - self.last_pause
