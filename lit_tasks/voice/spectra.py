"""The spectrograms that the network takes and makes, and a way back to sound without a vocoder."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor

from lit_tasks.voice.versions import MEL_BANDS, SPECTRUM_BINS, STORED_HOP, Version


def _magnitude(wave: Tensor, fft: int, hop: int) -> Tensor:
    """In float64: the top bands are nearly empty, and float32's rounding there differs from one CPU to the next."""
    margin = (fft - hop) // 2
    padded = F.pad(wave[None].double(), (margin, margin), "reflect")[0]
    window = torch.hann_window(fft, dtype=torch.float64, device=wave.device)
    bins = torch.stft(padded, fft, hop, window=window, center=False, return_complex=True)
    return (bins.real.square() + bins.imag.square() + 1e-8).sqrt()


@functools.cache
def _filters(version: Version) -> Tensor:
    rate = version.mel_rate
    return torchaudio.functional.melscale_fbanks(
        version.fft // 2 + 1, 0, rate / 2, MEL_BANDS, rate, "slaney", "slaney"
    ).T


def spectrum(wave: Tensor) -> Tensor:
    """Return the style encoder's input for a 32 kHz signal."""
    return _magnitude(wave, 2048, STORED_HOP)[:SPECTRUM_BINS].float().contiguous()


def mel(wave: Tensor, version: Version) -> Tensor:
    """Return the normalised log-mel of a signal at the version's mel rate."""
    bands = _filters(version).to(wave.device, torch.float64) @ _magnitude(wave, version.fft, version.hop)
    return ((bands.clamp(min=1e-5).log() + 12) / 7 - 1).float()


def log_mel(normalised: Tensor) -> Tensor:
    return 7 * (normalised + 1) - 12


def resample_as_ffmpeg(wave: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    """Other resamplers fill the top bands of v3's mel differently from what its base was trained on."""
    import av

    frame = av.AudioFrame.from_ndarray(wave[None], format="flt", layout="mono")
    frame.sample_rate = rate
    resampler = av.AudioResampler(format="flt", layout="mono", rate=new_rate)
    return np.concatenate([part.to_ndarray()[0] for part in (*resampler.resample(frame), *resampler.resample(None))])


def griffin_lim(log_bands: Tensor, version: Version) -> Tensor:
    """Estimate a signal at the mel rate from [bands, frames], on the CPU."""
    # An untrained network can ask for levels that overflow; no signal within full scale comes near this one.
    bands = F.pad(log_bands.float().cpu().clamp(max=5).exp(), (2, 3), "replicate")
    magnitude = (torch.linalg.pinv(_filters(version)) @ bands).clamp(min=0)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        window, fft, hop = torch.hann_window(version.fft), version.fft, version.hop
        wave = torchaudio.functional.griffinlim(magnitude, window, fft, hop, fft, 1, 32, 0.99, None, True)
    # torchaudio centres a frame on the start of its hop, and the mel on the middle.
    return wave[hop + hop // 2 :][: log_bands.shape[1] * hop]
