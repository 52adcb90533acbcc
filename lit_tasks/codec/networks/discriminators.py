"""The STFT, period and scale discriminators."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_tasks.codec.networks.layers import Normed, reflect
from lit_tasks.errors import UserError, check_range

_SLOPE = 0.2
# Kernel, stride and groups.
_SCALE_LAYERS = ((15, 1, 1), (41, 2, 4), (41, 2, 16), (41, 4, 16), (41, 4, 16), (41, 1, 16), (5, 1, 1))

# The steps that a grouped convolution computes together on a CPU.
_BLOCK = 4

Pair = tuple[int, int]


@dataclass(frozen=True)
class DiscriminatorConfig:
    """Which discriminators there are: the options of the same names in `Codec`, with their defaults."""

    discriminator_width: int = 32
    stft_sizes: tuple[int, ...] = (1024, 2048, 512, 256, 128)
    periods: tuple[int, ...] = (2, 3, 5, 7, 11)
    scales: int = 3

    def __post_init__(self) -> None:
        object.__setattr__(self, "stft_sizes", tuple(self.stft_sizes))
        object.__setattr__(self, "periods", tuple(self.periods))
        check_range("model.discriminator_width", self.discriminator_width, 1, 1024)
        check_range("model.scales", self.scales, 0, 8)
        for size in self.stft_sizes:
            check_range("model.stft_sizes", size, 16, 16384)
        for period in self.periods:
            check_range("model.periods", period, 1, 512)
        if not (self.stft_sizes or self.periods or self.scales):
            raise UserError("There is no discriminator. To train without any, set --model.adversarial_weight 0.")


class DiscriminatorOutput(NamedTuple):
    logits: Tensor
    features: list[Tensor]


class _NormedConv2d(Normed):
    def __init__(self, inputs: int, outputs: int, kernel: Pair, stride: Pair = (1, 1), spacing: int = 1) -> None:
        super().__init__(nn.Conv2d(inputs, outputs, kernel))
        self.stride, self.dilation, self.groups = stride, (spacing, 1), 1
        self.padding = (spacing * (kernel[0] // 2), kernel[1] // 2)

    def forward(self, image: Tensor) -> Tensor:
        return _convolve_turned(self, image)


class _PlainConv2d(nn.Conv2d):
    def forward(self, image: Tensor) -> Tensor:
        return _convolve_turned(self, image)


def _convolve_turned(layer: Any, image: Tensor) -> Tensor:
    """The weights are [time, frequency], and the image the other way: on a CPU, tall kernels learn twice as fast."""
    geometry = (pair[::-1] for pair in (layer.stride, layer.padding, layer.dilation))
    return F.conv2d(image, layer.weight.mT, layer.bias, *geometry)


class _GroupedConv1d(nn.Conv1d):
    """Groups of a few channels leave a CPU's vector units idle, so there, blocks of steps become channels too."""

    def forward(self, signal: Tensor) -> Tensor:
        if signal.device.type != "cpu" or self.groups == 1:
            return super().forward(signal)
        (batch, _, length), kernel, stride = signal.shape, self.kernel_size[0], self.stride[0]
        steps, span = -(-length // stride), _BLOCK * stride
        taps = -(-(kernel - stride) // span) + 1
        shifted = [F.pad(self.weight, (start, taps * span - kernel - start)) for start in range(0, span, stride)]
        weight = torch.stack(shifted, 1).unflatten(3, (taps, span)).mT.reshape(_BLOCK * self.out_channels, -1, 1, taps)
        blocks = -(-steps // _BLOCK) + taps - 1
        padded = F.pad(signal, (kernel // 2, blocks * span - length - kernel // 2))
        rows = padded.unflatten(2, (blocks, span)).transpose(1, 2).reshape(batch, 1, blocks, -1)
        bias = cast(Tensor, self.bias).repeat_interleave(_BLOCK)
        mixed = F.conv2d(rows.permute(0, 3, 1, 2), weight, bias, groups=self.groups)
        return mixed.squeeze(2).unflatten(1, (-1, _BLOCK)).mT.flatten(2)[..., :steps].clone()


class _Member(nn.Module):
    def __init__(self, convs: Sequence[nn.Module], conv_post: nn.Module) -> None:
        super().__init__()
        self.convs, self.conv_post = nn.ModuleList(convs), conv_post

    def discriminate(self, signal: Tensor, logits_are_features: bool) -> DiscriminatorOutput:
        features = []
        for conv in self.convs:
            features.append(signal := F.leaky_relu_(conv(signal), _SLOPE))
        logits = self.conv_post(signal)
        return DiscriminatorOutput(logits, [*features, logits] if logits_are_features else features)


class _StftMember(_Member):
    window: Tensor

    def __init__(self, size: int, width: int) -> None:
        halving = [_NormedConv2d(width, width, (3, 9), (1, 2), spacing) for spacing in (1, 2, 4)]
        convs = [_PlainConv2d(2, width, (3, 9), padding=(1, 4)), *halving, _NormedConv2d(width, width, (3, 3))]
        super().__init__(convs, _NormedConv2d(width, 1, (3, 3)))
        window = torch.hann_window(size)
        self.register_buffer("window", window / window.norm(), persistent=False)

    def forward(self, audio: Tensor) -> DiscriminatorOutput:
        size = len(self.window)
        spectrum = torch.fft.rfft(audio[:, 0].unfold(-1, size, size // 4) * self.window)
        # Real and imaginary parts lie side by side, which is the channels-last layout that convolves fastest.
        image = torch.view_as_real(spectrum.mT.contiguous()).permute(0, 3, 1, 2)
        logits, features = self.discriminate(image, logits_are_features=False)
        return DiscriminatorOutput(logits.mT, [feature.mT for feature in features])


class _PeriodMember(_Member):
    def __init__(self, period: int, width: int) -> None:
        convs = [nn.Conv2d(width if at else 1, width, (5, 1), (3 if at < 4 else 1, 1), (2, 0)) for at in range(5)]
        super().__init__(convs, nn.Conv2d(width, 1, (3, 1), padding=(1, 0)))
        self.period = period

    def forward(self, audio: Tensor) -> DiscriminatorOutput:
        folded = reflect(audio, 0, -audio.shape[-1] % self.period).view(len(audio), -1, self.period, 1)
        return self.discriminate(folded.permute(0, 3, 1, 2), logits_are_features=True)


class _ScaleMember(_Member):
    def __init__(self, halvings: int, width: int) -> None:
        convs = [
            _GroupedConv1d(width if at else 1, width, kernel, stride, kernel // 2, groups=math.gcd(groups, width))
            for at, (kernel, stride, groups) in enumerate(_SCALE_LAYERS)
        ]
        super().__init__(convs, nn.Conv1d(width, 1, 3, padding=1))
        self.halvings = halvings

    def forward(self, audio: Tensor) -> DiscriminatorOutput:
        for _ in range(self.halvings):
            audio = F.avg_pool1d(audio, 4, 2, 2)
        return self.discriminate(audio, logits_are_features=True)


def make_discriminators(config: DiscriminatorConfig) -> nn.ModuleDict:
    """Return each family's members, under AcademiCodec's names and in its optimizer's order."""
    width = config.discriminator_width
    families: dict[str, Sequence[nn.Module]] = {
        "stft_disc": [_StftMember(size, width) for size in config.stft_sizes],
        "msd": [_ScaleMember(halvings, width) for halvings in range(config.scales)],
        "mpd": [_PeriodMember(period, width) for period in config.periods],
    }
    return nn.ModuleDict({name: nn.ModuleList(members) for name, members in families.items() if members})


@torch.no_grad()
def set_unit_gains(families: nn.Module) -> None:
    """Let the signal keep its size through the layers. PyTorch's start leaves a sixth of its power after each."""
    for name, parameter in families.named_parameters():
        # A little bias remains, so that the features of silence have a size to measure distances by.
        parameter.mul_(0.1 if name.endswith("bias") else 1 if name.endswith("weight_v") else math.sqrt(6))
