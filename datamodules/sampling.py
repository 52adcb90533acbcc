"""The order of samples, as a pure function of the seed, the epoch and the rank."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Sampler

# Keeps the streams of the order, the samples and the steps apart.
ORDER, SAMPLE, STEP = range(3)


def random_stream(*key: int) -> np.random.Generator:
    return np.random.default_rng(key)


class Draw(NamedTuple):
    """What a dataset is asked for. Outside training, `epoch` is None."""

    item: int
    epoch: int | None = None
    seed: int = 0

    @classmethod
    def of(cls, index: "Draw | int") -> "Draw":
        """A user's own loader asks by number, and gets other random numbers each time."""
        return index if isinstance(index, Draw) else cls(int(index), None, int(torch.randint(2**62, ())))

    def random(self) -> np.random.Generator:
        """Return this sample's own random numbers, the same in whichever process loads it."""
        return random_stream(self.seed, SAMPLE, self.epoch or 0, self.item)


@dataclass
class Position:
    """The next training batch."""

    epoch: int = 0
    batch: int = 0


class RemainingBatches(Sampler[list[Draw]]):
    """Yields the epoch's batches from the position on. Its length stays the whole epoch's, as Lightning expects."""

    def __init__(self, plan: Callable[[np.random.Generator], list[list[int]]], position: Position, seed: int) -> None:
        self._plan, self._position, self._seed = plan, position, seed
        self._length = len(plan(random_stream(seed, ORDER, 0)))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[list[Draw]]:
        epoch, start = self._position.epoch, self._position.batch
        batches = self._plan(random_stream(self._seed, ORDER, epoch))
        if len(batches) != self._length:
            raise RuntimeError(f"Every epoch must have {self._length} batches, and this one has {len(batches)}.")
        return ([Draw(item, epoch, self._seed) for item in batch] for batch in batches[start:])


def shuffled_batches(count: int, size: int, rank: int, ranks: int, random: np.random.Generator) -> list[list[int]]:
    """Deal a shuffled epoch to the ranks. None is dropped, and up to `ranks - 1` repeat to even out the hands."""
    hand = np.resize(random.permutation(count), -(-count // ranks) * ranks)[rank::ranks].tolist()
    batches = [hand[start : start + size] for start in range(0, len(hand), size)]
    if size > 1 and len(batches) > 1 and len(batches[-1]) == 1:
        batches[-2:] = [batches[-2] + batches[-1]]  # batch norm cannot train on one sample
    return batches


def evaluation_share(count: int, rank: int, ranks: int, even: bool = False) -> list[Draw]:
    """Give each sample to one rank. A rank with none repeats the first, or it would miss the others' collectives.

    With `even`, so does each rank that has one fewer than others. Scores count a repeated sample once.
    """
    share = [Draw(item) for item in range(rank, count, ranks)]
    return [*share, Draw(0)] if not share or (even and len(share) * ranks < count) else share
