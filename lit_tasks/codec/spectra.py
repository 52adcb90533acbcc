"""Mel spectrograms, and the reconstruction losses that compare them."""

import math
import warnings

import torch
import torch.nn.functional as F
import torchaudio.functional
from torch import Tensor, nn

from lit_tasks.codec.networks.layers import reflect

_LOG_MEL_BANDS = {64: 10, 128: 20, 256: 40, 512: 80, 1024: 80, 2048: 160}
# With a lower floor, the pauses take up as much of the model as the sounds do.
_QUIET = 1e-5


class Mel(nn.Module):
    """Turns audio [B, 1, T] into [B, frames, bands], with a hop of a quarter of the window."""

    window: Tensor
    bank: Tensor

    def __init__(self, rate: int, window: int, size: int, bands: int, slaney: bool = False) -> None:
        super().__init__()
        self._size = size
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "At least one mel filterbank")  # AcademiCodec's have empty bands too
            style = ("slaney", "slaney") if slaney else (None, "htk")
            bank = torchaudio.functional.melscale_fbanks(size // 2 + 1, 0, rate / 2, bands, rate, *style)
        self.register_buffer("window", torch.hann_window(window), persistent=False)
        self.register_buffer("bank", bank, persistent=False)

    def power(self, audio: Tensor) -> Tensor:
        """Return the squared magnitudes before the bands are summed."""
        length = len(self.window)
        half = length // 2
        padded = reflect(audio, half, half) if audio.shape[-1] > half else F.pad(audio, (half, half))
        # The frames are cut at the window's length: where the zeros around it lie changes only the phase.
        spectrum = torch.fft.rfft(padded[:, 0].unfold(-1, length, length // 4) * self.window, self._size)
        return spectrum.real.square() + spectrum.imag.square()

    def forward(self, audio: Tensor) -> Tensor:
        return self.power(audio) @ self.bank


class AcademiCodecMelLoss(nn.Module):
    """At each window, L1 on mel power plus a weighted root mean square of the difference of its logarithms."""

    def __init__(self, rate: int, windows: list[int]) -> None:
        super().__init__()
        self.mels = nn.ModuleList(Mel(rate, window, max(window, 512), 64) for window in windows)
        self._weights = [math.sqrt(window / 2) for window in windows]

    def terms(self, audio: Tensor, reconstruction: Tensor) -> list[tuple[Tensor, Tensor]]:
        terms = []
        for mel in self.mels:
            true, made = mel(audio), mel(reconstruction)
            # A norm, unlike the root of a mean, has a finite gradient where the frames are equal.
            distance = torch.linalg.vector_norm((true + 1e-7).log() - (made + 1e-7).log(), dim=-1)
            terms.append((F.l1_loss(made, true), distance.mean() / math.sqrt(true.shape[-1])))
        return terms

    def forward(self, audio: Tensor, reconstruction: Tensor) -> Tensor:
        pairs = zip(self._weights, self.terms(audio, reconstruction), strict=True)
        return torch.stack([linear + weight * logarithmic for weight, (linear, logarithmic) in pairs]).sum()


class LogMelLoss(nn.Module):
    """The mean over several windows of L1 on the logarithm of mel power."""

    def __init__(self, rate: int, windows: list[int]) -> None:
        super().__init__()
        self.mels = nn.ModuleList(Mel(rate, window, window, _LOG_MEL_BANDS[window], slaney=True) for window in windows)

    def forward(self, audio: Tensor, reconstruction: Tensor) -> Tensor:
        distances = [F.l1_loss((mel(reconstruction) + _QUIET).log(), (mel(audio) + _QUIET).log()) for mel in self.mels]
        return torch.stack(distances).mean()
