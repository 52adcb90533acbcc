"""The STFT, period and scale discriminators."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_tasks.codec.layers import Normed
from lit_tasks.errors import UserError, check_range

_SLOPE = 0.2
# Kernel, stride and groups.
_SCALE_LAYERS = ((15, 1, 1), (41, 2, 4), (41, 2, 16), (41, 4, 16), (41, 4, 16), (41, 1, 16), (5, 1, 1))

Pair = tuple[int, int]


@dataclass(frozen=True)
class Panel:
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


class Verdict(NamedTuple):
    logits: Tensor
    features: list[Tensor]


class _NormedConv2d(Normed):
    def __init__(self, inputs: int, outputs: int, kernel: Pair, stride: Pair = (1, 1), spacing: int = 1) -> None:
        super().__init__(nn.Conv2d(inputs, outputs, kernel))
        self.stride, self.dilation, self.groups = stride, (spacing, 1), 1
        self.padding = (spacing * (kernel[0] // 2), kernel[1] // 2)

    def forward(self, image: Tensor) -> Tensor:
        return F.conv2d(image, self.weight, self.bias, self.stride, self.padding, self.dilation)


class _Member(nn.Module):
    def __init__(self, convs: Sequence[nn.Module], conv_post: nn.Module) -> None:
        super().__init__()
        self.convs, self.conv_post = nn.ModuleList(convs), conv_post

    def judge(self, signal: Tensor, logits_are_features: bool) -> Verdict:
        features = []
        for conv in self.convs:
            features.append(signal := F.leaky_relu_(conv(signal), _SLOPE))
        logits = self.conv_post(signal)
        return Verdict(logits, [*features, logits] if logits_are_features else features)


class _StftMember(_Member):
    window: Tensor

    def __init__(self, size: int, width: int) -> None:
        halving = [_NormedConv2d(width, width, (3, 9), (1, 2), spacing) for spacing in (1, 2, 4)]
        convs = [nn.Conv2d(2, width, (3, 9), padding=(1, 4)), *halving, _NormedConv2d(width, width, (3, 3))]
        super().__init__(convs, _NormedConv2d(width, 1, (3, 3)))
        window = torch.hann_window(size)
        self.register_buffer("window", window / window.norm(), persistent=False)

    def forward(self, audio: Tensor) -> Verdict:
        size = len(self.window)
        spectrum = torch.fft.rfft(audio[:, 0].unfold(-1, size, size // 4) * self.window)
        # Real and imaginary parts lie side by side, which is the channels-last layout that convolves fastest.
        return self.judge(torch.view_as_real(spectrum).permute(0, 3, 1, 2), logits_are_features=False)


class _PeriodMember(_Member):
    def __init__(self, period: int, width: int) -> None:
        convs = [nn.Conv2d(width if at else 1, width, (5, 1), (3 if at < 4 else 1, 1), (2, 0)) for at in range(5)]
        super().__init__(convs, nn.Conv2d(width, 1, (3, 1), padding=(1, 0)))
        self.period = period

    def forward(self, audio: Tensor) -> Verdict:
        folded = F.pad(audio, (0, -audio.shape[-1] % self.period), "reflect").view(len(audio), -1, self.period, 1)
        return self.judge(folded.permute(0, 3, 1, 2), logits_are_features=True)


class _ScaleMember(_Member):
    def __init__(self, halvings: int, width: int) -> None:
        convs = [
            nn.Conv1d(width if at else 1, width, kernel, stride, kernel // 2, groups=math.gcd(groups, width))
            for at, (kernel, stride, groups) in enumerate(_SCALE_LAYERS)
        ]
        super().__init__(convs, nn.Conv1d(width, 1, 3, padding=1))
        self.halvings = halvings

    def forward(self, audio: Tensor) -> Verdict:
        for _ in range(self.halvings):
            audio = F.avg_pool1d(audio, 4, 2, 2)
        return self.judge(audio, logits_are_features=True)


def make_discriminators(panel: Panel) -> nn.ModuleDict:
    """Return each family's members, under AcademiCodec's names and in its optimizer's order."""
    width = panel.discriminator_width
    families: dict[str, Sequence[nn.Module]] = {
        "stft_disc": [_StftMember(size, width) for size in panel.stft_sizes],
        "msd": [_ScaleMember(halvings, width) for halvings in range(panel.scales)],
        "mpd": [_PeriodMember(period, width) for period in panel.periods],
    }
    return nn.ModuleDict({name: nn.ModuleList(members) for name, members in families.items() if members})


@torch.no_grad()
def set_unit_gains(families: nn.Module) -> None:
    """Let the signal keep its size through the layers. PyTorch's start leaves a sixth of its power after each."""
    for name, parameter in families.named_parameters():
        # A little bias remains, so that the features of silence have a size to measure distances by.
        parameter.mul_(0.1 if name.endswith("bias") else 1 if name.endswith("weight_v") else math.sqrt(6))
