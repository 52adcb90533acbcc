"""Run the encoder or the decoder on a signal that comes in pieces, with the result of running it whole.

Pieces are [batch, channels, time], and stored with each step's channels side by side, which convolves fastest.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_tasks.codec.networks.architecture import Architecture
from lit_tasks.codec.networks.layers import Conv, Recurrent, Residual, Up
from lit_tasks.codec.networks.quantizer import ResidualQuantizer
from lit_tasks.errors import UserError

# Takes a piece, which may be empty, and whether it is the last; returns the output that is now certain.
Stage = Callable[[Tensor, bool], Tensor]
# Longer input is worked through in pieces of about this many samples, which bounds the activations. The deep layers
# have large weights to set up for each piece. The outer ones have large activations, which should stay in the cache.
_PIECE = 1 << 18
_OUTER_PIECE_ON_CPU = 1 << 15
_LAYERS_A_RATIO = 3
# A convolution rearranges its weight at every call. From this size on, a plain matrix product takes less time.
_LARGE_WEIGHT = 1 << 18


class _ConvStage:
    def __init__(self, layer: Conv) -> None:
        self._layer, self._weight = layer, layer.weight
        self._pending = self._recent = layer.bias.new_zeros(0)
        self._length, self._begun = 0, False

    def __call__(self, piece: Tensor, last: bool) -> Tensor:
        layer = self._layer
        self._length += piece.shape[-1]
        pending = _joined(self._pending, piece)
        self._recent = _joined(self._recent, piece[..., -2 * layer.kernel :])[..., -2 * layer.kernel :].clone()
        right = layer.right + -self._length % layer.stride
        if last and not self._begun:
            pending = layer.pad(pending, layer.left, right) if self._length else pending
        elif last and right:
            pending = _joined(pending, layer.pad(self._recent, 0, right)[..., -right:])
        elif not self._begun and (not layer.reflects or self._length > max(layer.left, layer.right + layer.stride - 1)):
            before = layer.pad(pending[..., : layer.left + 1], layer.left, 0)[..., : layer.left]
            pending, self._begun = _joined(before, pending), True
        steps = max((pending.shape[-1] - layer.kernel) // layer.stride + 1, 0) if last or self._begun else 0
        self._pending = pending[..., steps * layer.stride :].clone()
        if not steps:
            return piece.new_zeros(len(piece), len(layer.bias), 0)
        return _convolved(pending, self._weight, layer.bias, layer.stride)


class _UpStage:
    def __init__(self, layer: Up) -> None:
        self._layer, self._weight = layer, layer.weight
        self._previous: Tensor | None = None
        self._to_skip = layer.left

    def __call__(self, piece: Tensor, last: bool) -> Tensor:
        layer, before = self._layer, self._previous
        if before is None and not piece.shape[-1]:
            return piece.new_zeros(len(piece), len(layer.bias), 0)
        steps = F.pad(piece, (1, 0)) if before is None else _joined(before, piece)
        self._previous = steps[..., -1:].clone()
        spread = _spread(steps, self._weight, layer.bias, layer.ratio)
        start, self._to_skip = layer.ratio + self._to_skip, 0
        return spread[..., start : steps.shape[-1] * layer.ratio + (layer.left if last else 0)]


class _ResidualStage:
    def __init__(self, layer: Residual) -> None:
        self._block, self._shortcut = _stage(layer.block), _stage(layer.shortcut)
        self._waiting = layer.shortcut.bias.new_zeros(0)

    def __call__(self, piece: Tensor, last: bool) -> Tensor:
        change, direct = self._block(piece, last), _joined(self._waiting, self._shortcut(piece, last))
        self._waiting = direct[..., change.shape[-1] :].clone()
        return change.add_(direct[..., : change.shape[-1]])


class _RecurrentStage:
    def __init__(self, layer: Recurrent) -> None:
        self._layer = layer
        self._state: tuple[Tensor, Tensor] | None = None

    def __call__(self, piece: Tensor, last: bool) -> Tensor:
        if piece.shape[-1]:
            piece, self._state = self._layer.run(piece, self._state)
        return piece


def _stage(layer: nn.Module) -> Stage:
    if isinstance(layer, nn.Sequential):
        return _chain(*map(_stage, layer))
    kinds: dict[type, Callable[..., Stage]] = {
        Conv: _ConvStage,
        Up: _UpStage,
        Residual: _ResidualStage,
        Recurrent: _RecurrentStage,
    }
    return kinds[type(layer)](layer) if type(layer) in kinds else lambda piece, last: layer(piece)


def _chain(*stages: Stage) -> Stage:
    def chain(piece: Tensor, last: bool) -> Tensor:
        for stage in stages:
            piece = stage(piece, last)
        return piece

    return chain


def _in_pieces(stage: Stage, length: int) -> Stage:
    def split(signal: Tensor, last: bool) -> Tensor:
        *pieces, final = signal.split(length, -1)
        return torch.cat([*(stage(piece, False).mT for piece in pieces), stage(final, last).mT], 1).mT

    return split


def _joined(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([first.mT, second.mT], 1).mT if first.numel() else second


def _convolved(signal: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
    if weight.numel() < _LARGE_WEIGHT and weight.shape[2] > 1:
        return F.conv2d(_as_image(signal), weight[:, :, None], bias, (1, stride)).squeeze(2)
    windows = signal.unfold(2, weight.shape[2], stride).transpose(1, 2).flatten(2)
    return F.linear(windows.contiguous(), weight.flatten(1), bias).mT


def _spread(signal: Tensor, weight: Tensor, bias: Tensor, ratio: int) -> Tensor:
    if weight.numel() < _LARGE_WEIGHT:
        return F.conv_transpose2d(_as_image(signal), weight[:, :, None], bias, (1, ratio)).squeeze(2)
    early, late = (signal.mT @ weight.flatten(1)).unflatten(2, (-1, 2 * ratio)).mT.chunk(2, 2)
    spread = bias.repeat(len(signal), signal.shape[2] + 1, ratio, 1)
    spread[:, :-1] += early
    spread[:, 1:] += late
    return spread.flatten(1, 2).mT


def _as_image(signal: Tensor) -> Tensor:
    """Add a height of 1, since only 2-D convolutions take the channels-last layout."""
    return signal.mT.contiguous()[:, None].permute(0, 3, 1, 2)


class Stream:
    """Carries a codec's state from chunk to chunk. Joined along time, what it returns is the whole signal's result."""

    def __init__(self, stage: Stage, check: Callable[[Tensor], Tensor], piece: int) -> None:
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


@torch.no_grad()
def encoding_stream(stack: nn.Sequential, quantizer: ResidualQuantizer, shape: Architecture, codebooks: int) -> Stream:
    quantizer.require_started(codebooks)
    layers, device = list(map(_stage, stack)), next(stack.parameters()).device
    outer = 1 + _LAYERS_A_RATIO * (len(shape.ratios) - 1)
    encoder = _chain(_in_pieces(_chain(*layers[:outer]), _outer_piece(device)), *layers[outer:])

    def check(audio: Tensor) -> Tensor:
        if not (isinstance(audio, Tensor) and audio.ndim == 3 and audio.shape[1] == 1 and audio.is_floating_point()):
            raise UserError(f"Audio must be a float tensor [batch, 1, samples], not {_described(audio)}.")
        if not audio.isfinite().all():
            raise UserError("The audio has samples that are not finite.")
        return audio.to(device, torch.float32)

    def stage(audio: Tensor, last: bool) -> Tensor:
        return quantizer.encode(encoder(audio, last), codebooks)

    return Stream(stage, check, _PIECE)


@torch.no_grad()
def decoding_stream(stack: nn.Sequential, quantizer: ResidualQuantizer, shape: Architecture) -> Stream:
    layers, device = list(map(_stage, stack)), next(stack.parameters()).device
    deep, steps = 2 + _LAYERS_A_RATIO, -(-_outer_piece(device) * shape.ratios[0] // shape.hop)
    decoder = _chain(*layers[:deep], _in_pieces(_chain(*layers[deep:]), steps))

    def check(codes: Tensor) -> Tensor:
        whole = isinstance(codes, Tensor) and not codes.is_floating_point()
        if not (whole and codes.ndim == 3 and 1 <= codes.shape[1] <= shape.codebooks):
            wanted = f"whole numbers [batch, 1 to {shape.codebooks} codebooks, frames]"
            raise UserError(f"Codes must be {wanted}, not {_described(codes)}.")
        codes = codes.to(device, torch.int64)
        if ((codes < 0) | (codes >= shape.codebook_size)).any():
            raise UserError(
                f"This model's codes lie between 0 and {shape.codebook_size - 1}, and some of these do not."
            )
        quantizer.require_started(codes.shape[1])
        return codes

    def stage(codes: Tensor, last: bool) -> Tensor:
        return decoder(quantizer.decode(codes), last).float()

    return Stream(stage, check, -(-_PIECE // shape.hop))


def _outer_piece(device: torch.device) -> int:
    return _OUTER_PIECE_ON_CPU if device.type == "cpu" else _PIECE


def _described(value: object) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
