"""Audio for people to judge: what a task puts in its review, and how it is drawn."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_tasks.media.wav import to_pcm

# The entry of a validation's review that holds a list of `comparison`s.
LISTEN = "listen"
_DECIBELS_SHOWN = 90


def comparison(name: str, rate: int, versions: Mapping[str, Tensor]) -> dict[str, Any]:
    """Pack versions of one clip, each of shape [T], as values that a checkpoint can hold."""
    packed = {label: torch.from_numpy(to_pcm(audio.float().cpu().numpy())) for label, audio in versions.items()}
    return {"name": name, "rate": rate, "versions": packed}


def spectrogram_picture(pcm: Tensor, rate: int) -> np.ndarray:
    """Return RGB bytes [frequency, time, 3] on a fixed scale, so that versions can be compared by eye."""
    from matplotlib import colormaps

    size = 512 if rate <= 32_000 else 1024
    window = torch.hann_window(size)
    spectrum = torch.stft(pcm / 32768, size, size // 4, window=window, pad_mode="constant", return_complex=True)
    decibels = 20 * (spectrum.abs() * 2 / window.sum()).clamp(min=1e-9).log10() + 10
    return colormaps["magma"]((1 + decibels.flip(0) / _DECIBELS_SHOWN).clamp(0, 1).numpy(), bytes=True)[..., :3]
