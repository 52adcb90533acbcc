"""The layers of the SEANet encoder and decoder. Signals are [batch, channels, time]."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LOG2_E = 1 / math.log(2)


def reflect(signal: Tensor, left: int, right: int) -> Tensor:
    """Pad by mirroring. On CUDA, torch's own kernel has no deterministic backward pass."""
    if not torch.are_deterministic_algorithms_enabled():
        return F.pad(signal, (left, right), "reflect")
    return torch.cat([signal[..., 1 : left + 1].flip(-1), signal, signal[..., -right - 1 : -1].flip(-1)], -1)


def padded(signal: Tensor, left: int, right: int, mode: str) -> Tensor:
    """`F.pad`, for signals of any length."""
    if not (left or right):
        return signal
    if mode != "reflect":
        return F.pad(signal, (left, right), mode)
    # A signal too short to mirror is lengthened with zeros, and shortened again afterwards.
    lacking = max(max(left, right) - signal.shape[-1] + 1, 0)
    mirrored = reflect(F.pad(signal, (0, lacking)) if lacking else signal, left, right)
    return mirrored[..., :-lacking] if lacking else mirrored


class Normed(nn.Module):
    """A layer whose weight is a direction `weight_v`, with one gain `weight_g` for each index of its first axis."""

    def __init__(self, plain: nn.Conv1d | nn.Conv2d | nn.ConvTranspose1d) -> None:
        super().__init__()
        assert plain.bias is not None
        # In the order of AcademiCodec's optimizer state.
        self.bias = plain.bias
        self.weight_g = nn.Parameter(torch.norm_except_dim(plain.weight.detach()))
        self.weight_v = plain.weight

    @property
    def weight(self) -> Tensor:
        return torch._weight_norm(self.weight_v, self.weight_g)


class Conv(Normed):
    """Pads for itself, so that L steps give ceil(L / stride)."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, causal: bool, padding: str) -> None:
        super().__init__(nn.Conv1d(inputs, outputs, kernel))
        self.kernel, self.stride, self.padding = kernel, stride, "constant" if padding == "zeros" else padding
        self.right = 0 if causal else (kernel - stride) // 2
        self.left = kernel - stride - self.right

    def forward(self, signal: Tensor) -> Tensor:
        signal = padded(signal, self.left, self.right + -signal.shape[-1] % self.stride, self.padding)
        return F.conv1d(signal, self.weight, self.bias, self.stride)


class Up(Normed):
    """Turns L steps into L * ratio."""

    def __init__(self, inputs: int, outputs: int, ratio: int, causal: bool) -> None:
        super().__init__(nn.ConvTranspose1d(inputs, outputs, 2 * ratio))
        self.ratio = ratio
        self.left = 0 if causal else ratio - ratio // 2

    def forward(self, signal: Tensor) -> Tensor:
        spread = F.conv_transpose1d(signal, self.weight, self.bias, self.ratio)
        return spread[..., self.left : self.left + signal.shape[-1] * self.ratio]


class Elu(nn.Module):
    def forward(self, signal: Tensor) -> Tensor:
        plain_floats = signal.device.type == "cpu" and signal.dtype == torch.float32
        return _EluByExp.apply(signal) if plain_floats else F.elu(signal)


class _EluByExp(torch.autograd.Function):
    """Five passes take far less time than torch's one, since only exp2 is fast. They differ by 1e-7 at most."""

    @staticmethod
    def forward(context: Any, signal: Tensor) -> Tensor:
        output = signal.clamp(max=0).mul_(_LOG2_E).exp2_().sub_(1).clamp_(min=signal)
        context.save_for_backward(output)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.elu_backward(gradient, 1, 1, 1, True, context.saved_tensors[0])


class Residual(nn.Module):
    def __init__(self, channels: int, causal: bool, padding: str) -> None:
        super().__init__()
        narrow = Conv(channels, channels // 2, 3, 1, causal, padding)
        self.block = nn.Sequential(Elu(), narrow, Elu(), Conv(channels // 2, channels, 1, 1, causal, padding))
        self.shortcut = Conv(channels, channels, 1, 1, causal, padding)

    def forward(self, signal: Tensor) -> Tensor:
        return self.shortcut(signal) + self.block(signal)


class Recurrent(nn.Module):
    def __init__(self, channels: int, layers: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(channels, channels, layers)

    def forward(self, signal: Tensor) -> Tensor:
        return self.run(signal, None)[0]

    def run(self, signal: Tensor, state: tuple[Tensor, Tensor] | None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        # Autocast would run it in fp16 even when asked for bf16, with no loss scaling; and few CPUs have a bf16 LSTM.
        with torch.autocast(signal.device.type, enabled=False):
            # MPS's LSTM gives a permuted input wrong gradients.
            change, after = self.lstm(signal.permute(2, 0, 1).float().contiguous(), state)
        return signal + change.permute(1, 2, 0), after
