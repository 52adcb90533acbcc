"""Run an encoder's or a decoder's layers on a signal that comes in chunks, or on clips of different lengths."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_tasks.codec.networks.stages import Layer, Stage, chain, in_pieces
from lit_tasks.errors import UserError

# Longer input is worked through in pieces of about this many samples, which bounds the activations. The deep layers
# have large weights to set up for each piece. The outer ones have large activations, which should stay in the cache.
PIECE = 1 << 18
_OUTER_PIECE_ON_CPU = 1 << 15
# The outer layers are those that lower the rate by at most so much.
_OUTER_RATIO = 128
# The shortest clip of a padded batch has this share of the longest's length.
_LEAST_FILLED = 0.7


class Stream:
    """Carries a codec's state from chunk to chunk. Joined along time, what it returns is the whole signal's result."""

    def __init__(self, stage: Stage, check: Callable[[Tensor], Tensor], piece: int = PIECE) -> None:
        self._stage, self._check, self._piece = stage, check, piece
        self._nothing: Tensor | None = None
        self._finished = False

    @torch.no_grad()
    def push(self, chunk: Tensor, last: bool = False) -> Tensor:
        """Take the next chunk, of any length, and return all the output that later chunks cannot change."""
        if self._finished:
            raise UserError("This stream has finished. Open a new one.")
        chunk = self._check(chunk)
        if self._nothing is not None and chunk.shape[:2] != self._nothing.shape[:2]:
            raise UserError(f"This stream's chunks start with the sizes {list(self._nothing.shape[:2])}.")
        self._nothing, self._finished = chunk.new_zeros(*chunk.shape[:2], 0), last
        *pieces, final = chunk.split(self._piece, -1)
        return torch.cat([*(self._stage(piece, False) for piece in pieces), self._stage(final, last)], -1)

    def finish(self) -> Tensor:
        """End the signal, and return the output that was held back."""
        if self._nothing is None:
            raise UserError("This stream was given no chunk.")
        return self.push(self._nothing, last=True)


def outer_first(encoder: list[Layer], device: torch.device) -> list[Layer]:
    count = _outer_layers(encoder)
    return [in_pieces(encoder[:count], _outer_piece(device)), *encoder[count:]]


def outer_last(decoder: list[Layer], device: torch.device) -> list[Layer]:
    deep = len(decoder) - _outer_layers(decoder[::-1])
    steps = -(-_outer_piece(device) // math.prod(layer.ratio for layer in decoder[deep:]))
    return [*decoder[:deep], in_pieces(decoder[deep:], steps)]


def _outer_layers(from_outside: list[Layer]) -> int:
    ratios = [layer.ratio for layer in itertools.takewhile(lambda layer: not layer.batches, from_outside)]
    fitting = (end for end, ratio in enumerate(ratios, 1) if ratio > 1 and math.prod(ratios[:end]) <= _OUTER_RATIO)
    return max(fitting, default=1)


def _outer_piece(device: torch.device) -> int:
    return _OUTER_PIECE_ON_CPU if device.type == "cpu" else PIECE


def run_clips(layers: Sequence[Layer], clips: Sequence[Tensor]) -> list[Tensor]:
    """Return each signal's own result. They are [rows, channels, time], and share a batch where padding is harmless."""
    signals = list(clips)
    for batches, group in itertools.groupby(layers, lambda layer: layer.batches):
        alike = list(group)
        if batches:
            for layer in alike:
                signals = _in_batches(layer, signals)
        else:
            signals = [chain(alike)(signal, True) for signal in signals]
    return signals


def _in_batches(layer: Layer, signals: list[Tensor]) -> list[Tensor]:
    results = {}
    for places in _of_like_length([signal.shape[-1] for signal in signals]):
        batch = pad_sequence([row.T for place in places for row in signals[place]], batch_first=True).mT
        parts = layer.open()(batch, True).split([len(signals[place]) for place in places])
        for place, part in zip(places, parts, strict=True):
            results[place] = part[..., : -(-signals[place].shape[-1] // layer.ratio)]
    return [results[place] for place in range(len(signals))]


def _of_like_length(lengths: list[int]) -> Iterator[list[int]]:
    waiting = sorted(range(len(lengths)), key=lambda place: -lengths[place])
    while waiting:
        batch = [place for place in waiting if lengths[place] >= _LEAST_FILLED * lengths[waiting[0]]]
        yield batch
        waiting = waiting[len(batch) :]
