"""Log-mel to waveform: BigVGAN-v2 for v3, and HiFi-GAN for v4. They are for inference, so their weights are plain."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_tasks.voice.networks.layers import conv, nested
from lit_tasks.voice.versions import MEL_BANDS

_KERNELS = (3, 7, 11)
_DILATIONS = (1, 3, 5)


class Vocoder(nn.Module):
    """What the two share: stages that upsample, each followed by the mean of three residual blocks."""

    width: int
    strides: tuple[int, ...]

    def __init__(self, width: int, activation: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.conv_pre = conv(MEL_BANDS, width, 7)
        self.ups, self.resblocks = nn.ModuleList(), nn.ModuleList()
        for stride in self.strides:
            self.ups.append(nn.ConvTranspose1d(width, width // 2, 2 * stride, stride, stride // 2))
            width //= 2
            self.resblocks.extend(_ResidualBlock(width, kernel, activation) for kernel in _KERNELS)
        self.conv_post = conv(width, 1, 7)

    def _stages(self, mel: Tensor, slope: float | None) -> Tensor:
        x, count = self.conv_pre(mel), len(_KERNELS)
        for stage, upsample in enumerate(self.ups):
            x = upsample(x if slope is None else F.leaky_relu(x, slope))
            x = sum(self.resblocks[stage * count + block](x) for block in range(count)) / count
        return x


class BigVGAN(Vocoder):
    width, strides = 1536, (4, 4, 2, 2, 2, 2)

    def __init__(self, width: int = width) -> None:
        super().__init__(width, _SmoothSnake)
        self.ups = nn.ModuleList(nn.Sequential(upsample) for upsample in self.ups)
        self.activation_post = _SmoothSnake(self.conv_post.in_channels)
        self.conv_post.bias = None

    def forward(self, mel: Tensor) -> Tensor:
        return self.conv_post(self.activation_post(self._stages(mel, None))).clamp(-1, 1)


class HiFiGAN(Vocoder):
    width, strides = 512, (10, 6, 2, 2, 2)

    def __init__(self, width: int = width) -> None:
        super().__init__(width, lambda _: nn.LeakyReLU(0.1))

    def forward(self, mel: Tensor) -> Tensor:
        return self.conv_post(F.leaky_relu(self._stages(mel, 0.1), 0.01)).tanh()


class _ResidualBlock(nn.Module):
    def __init__(self, width: int, kernel: int, activation: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.convs1 = nn.ModuleList(conv(width, width, kernel, dilation) for dilation in _DILATIONS)
        self.convs2 = nn.ModuleList(conv(width, width, kernel) for _ in _DILATIONS)
        self.activations = nn.ModuleList(activation(width) for _ in range(2 * len(_DILATIONS)))

    def forward(self, x: Tensor) -> Tensor:
        for index, (first, second) in enumerate(zip(self.convs1, self.convs2, strict=True)):
            x = x + second(self.activations[2 * index + 1](first(self.activations[2 * index](x))))
        return x


class _SmoothSnake(nn.Module):
    """The snake function, applied at twice the rate so that it does not alias."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.act = _Snake(width)
        self.upsample = _LowPass(up=True)
        self.downsample = nested("lowpass", _LowPass(up=False))

    def forward(self, x: Tensor) -> Tensor:
        return self.downsample(self.act(self.upsample(x)))


class _Snake(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.alpha, self.beta = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return x + (x * self.alpha.exp()[:, None]).sin().square() / (self.beta.exp()[:, None] + 1e-9)


class _LowPass(nn.Module):
    filter: Tensor

    def __init__(self, up: bool) -> None:
        super().__init__()
        self.up = up
        beta = 0.1102 * (2.285 * 5 * 1.2 * math.pi + 7.95 - 8.7)
        window = torch.kaiser_window(12, periodic=False, beta=beta, device="cpu")
        taps = window * torch.sinc((torch.arange(12, device="cpu") - 5.5) / 2)
        self.register_buffer("filter", (taps / taps.sum()).view(1, 1, 12))

    def forward(self, x: Tensor) -> Tensor:
        width = x.shape[1]
        taps = self.filter.expand(width, -1, -1)
        if self.up:
            return 2 * F.conv_transpose1d(F.pad(x, (5, 5), "replicate"), taps, stride=2, groups=width)[..., 15:-15]
        return F.conv1d(F.pad(x, (5, 6), "replicate"), taps, stride=2, groups=width)
