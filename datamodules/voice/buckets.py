"""Batches of clips of similar length, the same number on every rank and in every epoch."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
import torch

from lit_tasks.media.audio import AudioInfo, length_at
from lit_tasks.voice.versions import STORED_HOP, STORED_RATE

# In frames of 20 ms. A bucket holds the lengths above one edge, up to and including the next.
SHORTEST, LONGEST = 32, 1000
_EDGES = (SHORTEST, *range(300, LONGEST + 1, 100))
_FINE_EDGES = (SHORTEST, 50, 75, 100, 140, 190, 250, 320, 400, 500, 620, 780, LONGEST)


def frames_of(info: AudioInfo) -> int:
    return length_at(info.frames, info.rate, STORED_RATE) // STORED_HOP


def length_fault(length: int) -> str | None:
    if SHORTEST < length <= LONGEST:
        return None
    return f"lasts {length / 50:.2f} s, and training takes {(SHORTEST + 1) / 50:g} to {LONGEST / 50:g} s"


def _buckets(lengths: Sequence[int], edges: Sequence[int]) -> list[list[int]]:
    buckets: dict[int, list[int]] = {}
    for item, length in enumerate(lengths):
        if SHORTEST < length <= LONGEST:
            buckets.setdefault(bisect_left(edges, length), []).append(item)
    return [buckets[place] for place in sorted(buckets)]


def _shuffled(items: list, generator: torch.Generator) -> list:
    return [items[place] for place in torch.randperm(len(items), generator=generator).tolist()]


def _hand(bucket: list[int], multiple: int, rank: int, ranks: int, generator: torch.Generator) -> np.ndarray:
    """Shuffle, repeat from the start up to a multiple for each rank, and deal."""
    return np.resize(_shuffled(bucket, generator), len(bucket) + -len(bucket) % (multiple * ranks))[rank::ranks]


def batches_of_size(lengths: Sequence[int], size: int, rank: int, ranks: int, seed: int) -> list[list[int]]:
    """With the epoch's number as the seed, these are the original's batches."""
    generator, batches = torch.Generator().manual_seed(seed), []
    for bucket in _buckets(lengths, _EDGES):
        batches += _hand(bucket, size, rank, ranks, generator).reshape(-1, size).tolist()
    return _shuffled(batches, generator)


def batches_within(lengths: Sequence[int], budget: float, rank: int, ranks: int, seed: int) -> list[list[int]]:
    """Keep each batch's count times its longest length within a budget. A longer clip is a batch of its own."""
    generator, batches = torch.Generator().manual_seed(seed), []
    for bucket in _buckets(lengths, _FINE_EDGES):
        size = max(int(budget // max(lengths[item] for item in bucket)), 1)
        hand = _hand(bucket, 1, rank, ranks, generator)
        batches += [batch.tolist() for batch in np.array_split(hand, -(-len(hand) // size))]
    return _shuffled(batches, generator)
