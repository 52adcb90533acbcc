"""Layers that take a signal in pieces, with the result of taking it whole.

Pieces are [batch, channels, time], and stored with each step's channels side by side, which convolves fastest.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_tasks.codec.networks.layers import Recurrent, padded
from lit_tasks.products import linear

# Takes a piece, which may be empty, and whether it is the last; returns the output that is now certain.
Stage = Callable[[Tensor, bool], Tensor]
# A convolution rearranges its weight at every call. From this size on, a plain matrix product takes less time.
_LARGE_WEIGHT = 1 << 18
# From this size on, reading the weight once for several clips saves more than their padding costs.
_HUGE_WEIGHT = 1 << 22


class Layer(NamedTuple):
    """One layer of an encoder or a decoder, with its weights worked out once for any number of signals.

    Attributes:
        open: Returns a stage for a new signal.
        ratio: By how much it lowers or raises the rate.
        batches: Whether clips should share a batch in it. Zeros after a clip must then change none of its output.
    """

    open: Callable[[], Stage]
    ratio: int = 1
    batches: bool = False


class Kernel(NamedTuple):
    """A convolution pads by `left` and `right`, and up to a whole stride. A transposed one trims as much."""

    weight: Tensor
    bias: Tensor | None
    stride: int
    left: int
    right: int
    padding: str = "constant"
    dilation: int = 1
    groups: int = 1


def convolution(kernel: Kernel) -> Layer:
    batches = kernel.padding == "constant" and kernel.weight.numel() >= _HUGE_WEIGHT
    return Layer(partial(_Convolution, kernel), kernel.stride, batches)


def transposed(kernel: Kernel) -> Layer:
    """Its weight is twice as long as its stride."""
    return Layer(partial(_Transposed, kernel), kernel.stride)


def residual(block: Sequence[Layer], shortcut: Sequence[Layer]) -> Layer:
    return Layer(lambda: _Residual(chain(block), chain(shortcut)))


def recurrent(layer: Recurrent) -> Layer:
    return Layer(partial(_Recurrent, layer), batches=True)


def pointwise(function: Callable[[Tensor], Tensor]) -> Layer:
    return Layer(lambda: lambda piece, last: function(piece))


def whole_frames(hop: int) -> Layer:
    """Pads the signal's end with zeros."""
    return Layer(partial(_WholeFrames, hop))


def chain(layers: Sequence[Layer]) -> Stage:
    stages = [layer.open() for layer in layers]

    def run(piece: Tensor, last: bool) -> Tensor:
        for stage in stages:
            piece = stage(piece, last)
        return piece

    return run


def in_pieces(layers: Sequence[Layer], length: int) -> Layer:
    """Join layers into one that works through so many steps at a time, which bounds its activations."""

    def split(stage: Stage, signal: Tensor, last: bool) -> Tensor:
        *pieces, final = signal.split(length, -1)
        return torch.cat([*(stage(piece, False).mT for piece in pieces), stage(final, last).mT], 1).mT

    return Layer(lambda: partial(split, chain(layers)))


def joined(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([first.mT, second.mT], 1).mT if first.numel() else second


class _Convolution:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._span = kernel, (kernel.weight.shape[2] - 1) * kernel.dilation + 1
        self._pending = self._recent = kernel.weight.new_zeros(0)
        self._length, self._begun = 0, False
        # The padding at the start is made from so many steps.
        self._needed = {"reflect": max(kernel.left + 1, kernel.right + kernel.stride), "replicate": 1, "constant": 0}

    def __call__(self, piece: Tensor, last: bool) -> Tensor:
        kernel, span, mode = self._kernel, self._span, self._kernel.padding
        self._length += piece.shape[-1]
        pending = joined(self._pending, piece)
        self._recent = joined(self._recent, piece[..., -2 * span :])[..., -2 * span :].clone()
        right = kernel.right + -self._length % kernel.stride
        if last and not self._begun:
            pending = padded(pending, kernel.left, right, mode) if self._length else pending
        elif last and right:
            pending = joined(pending, padded(self._recent, 0, right, mode)[..., -right:])
        elif not self._begun and self._length >= self._needed[mode]:
            before = padded(pending[..., : kernel.left + 1], kernel.left, 0, mode)[..., : kernel.left]
            pending, self._begun = joined(before, pending), True
        steps = max((pending.shape[-1] - span) // kernel.stride + 1, 0) if last or self._begun else 0
        self._pending = pending[..., steps * kernel.stride :].clone()
        return _convolved(pending, kernel) if steps else piece.new_zeros(len(piece), len(kernel.weight), 0)


class _Transposed:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._to_skip = kernel, kernel.left
        self._previous: Tensor | None = None

    def __call__(self, piece: Tensor, last: bool) -> Tensor:
        kernel, before, ratio = self._kernel, self._previous, self._kernel.stride
        if before is None and not piece.shape[-1]:
            return piece.new_zeros(len(piece), kernel.weight.shape[1] * kernel.groups, 0)
        steps = F.pad(piece, (1, 0)) if before is None else joined(before, piece)
        self._previous = steps[..., -1:].clone()
        start, self._to_skip = ratio + self._to_skip, 0
        return _spread(steps, kernel)[..., start : steps.shape[-1] * ratio + (ratio - kernel.right if last else 0)]


class _Residual:
    def __init__(self, block: Stage, shortcut: Stage) -> None:
        self._block, self._shortcut, self._waiting = block, shortcut, torch.zeros(0)

    def __call__(self, piece: Tensor, last: bool) -> Tensor:
        change, direct = self._block(piece, last), joined(self._waiting, self._shortcut(piece, last))
        self._waiting = direct[..., change.shape[-1] :].clone()
        return change.add_(direct[..., : change.shape[-1]])


class _Recurrent:
    def __init__(self, layer: Recurrent) -> None:
        self._layer = layer
        self._state: tuple[Tensor, Tensor] | None = None

    def __call__(self, piece: Tensor, last: bool) -> Tensor:
        if piece.shape[-1]:
            piece, self._state = self._layer.run(piece, self._state)
        return piece


class _WholeFrames:
    def __init__(self, hop: int) -> None:
        self._hop, self._length = hop, 0

    def __call__(self, piece: Tensor, last: bool) -> Tensor:
        self._length += piece.shape[-1]
        return F.pad(piece, (0, -self._length % self._hop)) if last else piece


def _convolved(signal: Tensor, kernel: Kernel) -> Tensor:
    weight, size = kernel.weight, kernel.weight.shape[2]
    if kernel.dilation > 1 or (weight.numel() < _LARGE_WEIGHT and size > 1):
        geometry = (1, kernel.stride), 0, (1, kernel.dilation)
        return F.conv2d(_as_image(signal), weight[:, :, None], kernel.bias, *geometry).squeeze(2)
    windows = signal.unfold(2, size, kernel.stride).transpose(1, 2).flatten(2)
    return linear(windows.contiguous(), weight.flatten(1), kernel.bias).mT


def _spread(signal: Tensor, kernel: Kernel) -> Tensor:
    weight, bias, ratio = kernel.weight, kernel.bias, kernel.stride
    if weight.numel() < _LARGE_WEIGHT or kernel.groups > 1 or bias is None:
        image = F.conv_transpose2d(_as_image(signal), weight[:, :, None], bias, (1, ratio), groups=kernel.groups)
        return image.squeeze(2)
    early, late = linear(signal.mT, weight.flatten(1).T, None).unflatten(2, (-1, 2 * ratio)).mT.chunk(2, 2)
    spread = bias.repeat(len(signal), signal.shape[2] + 1, ratio, 1)
    spread[:, :-1] += early
    spread[:, 1:] += late
    return spread.flatten(1, 2).mT


def _as_image(signal: Tensor) -> Tensor:
    """Add a height of 1, since only 2-D convolutions take the channels-last layout."""
    return signal.mT.contiguous()[:, None].permute(0, 3, 1, 2)
