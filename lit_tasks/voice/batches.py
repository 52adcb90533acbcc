"""A clip as the network takes it, and batches padded exactly as the original pads them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lit_tasks.voice import spectra
from lit_tasks.voice.versions import STORED_RATE, Version


class Clip(NamedTuple):
    """
    Attributes:
        speech: The speech encoder's output, [width, frames] at 50 Hz.
        spectrum: The linear spectrogram, with as many frames.
        mel: The normalised log-mel, at the version's own rate.
        text: Phoneme ids.
    """

    speech: Tensor
    spectrum: Tensor
    mel: Tensor
    text: Tensor

    def to(self, device: torch.device) -> "Clip":
        return Clip(*(part.to(device) for part in self))


class Batch(NamedTuple):
    """Clips, longest first. `frames` repeats `mel_lengths` on the host."""

    speech: Tensor
    spectrum: Tensor
    mel: Tensor
    text: Tensor
    lengths: Tensor
    mel_lengths: Tensor
    text_lengths: Tensor
    frames: Sequence[int]


def analyse(pcm: np.ndarray, speech: Tensor, version: Version) -> dict[str, Tensor]:
    """Return all of a `Clip` but its text, from stored 16-bit audio and its speech features."""
    wave = pcm.astype(np.float32) / 32768
    spectrum = spectra.spectrum(torch.from_numpy(wave))
    if version.mel_rate != STORED_RATE:
        wave = spectra.resample_as_ffmpeg(wave, STORED_RATE, version.mel_rate)
    if speech.shape[1] < spectrum.shape[1]:
        speech = torch.cat([speech, speech[:, -1:]], 1)
    return {"speech": speech, "spectrum": spectrum, "mel": spectra.mel(torch.from_numpy(wave), version)}


def collate(clips: Sequence[Clip], version: Version) -> Batch:
    """The network sees its padding, so the odd lengths here are part of what the published weights expect."""
    clips = sorted(clips, key=lambda clip: (-clip.spectrum.shape[1], -clip.mel.shape[1]))
    speech, spectrum, mel, text = zip(*clips, strict=True)
    longest, (block, mel_block) = spectrum[0].shape[1], version.padding_block
    frames = 2 * (longest // 2 + 1)
    return Batch(
        speech=_stacked([each.float() for each in speech], frames),
        spectrum=_stacked(spectrum, frames),
        mel=_stacked(mel, mel_block * (longest // block + 1)),
        text=_stacked(text, max(map(len, text))),
        lengths=_lengths(spectrum),
        mel_lengths=_lengths(mel),
        text_lengths=_lengths(text),
        frames=[each.shape[1] for each in mel],
    )


def _stacked(parts: Sequence[Tensor], length: int) -> Tensor:
    return torch.stack([F.pad(part, (0, length - part.shape[-1])) for part in parts])


def _lengths(parts: Sequence[Tensor]) -> Tensor:
    return torch.tensor([part.shape[-1] for part in parts])
