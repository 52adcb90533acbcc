"""How close a reconstruction is to its original. A score that is undefined for a clip is left out."""

import contextlib
import importlib.util
import warnings

import soxr
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor
from torchmetrics.functional import audio as measures

from lit_tasks.codec.spectra import Mel
from lit_tasks.errors import UserError, install_hint

# STOI compares stretches of 384 ms, and PESQ needs a quarter of a second.
_SHORTEST_SECONDS = 0.4
# The deviation of the last bit of 16, below which a clip is silence.
_SILENCE = 2**-15


def require_pesq() -> None:
    if importlib.util.find_spec("pesq") is None:
        raise UserError(f"--model.pesq needs another package: {install_hint('pesq', 'pesq')}.")


class Scorer:
    """Scores one clip at a time, on the CPU."""

    def __init__(self, rate: int, pesq: bool) -> None:
        self._rate, self._pesq = rate, pesq
        self._mel, self._threads = Mel(rate, 1024, 1024, 80), ThreadpoolController()

    def __call__(self, audio: Tensor, reconstruction: Tensor) -> dict[str, float]:
        """Both have the shape [T]."""
        with torch.autocast("cpu", enabled=False):
            magnitudes = self._mel.power(torch.stack([audio, reconstruction])[:, None]).sqrt() @ self._mel.bank
            scores = {"mel_distance": magnitudes.clamp(min=1e-5).log10().diff(dim=0).abs().mean().item()}
            if audio.std(correction=0) <= _SILENCE:
                return scores
            scores["si_snr"] = measures.scale_invariant_signal_noise_ratio(reconstruction, audio).item()
        if len(audio) < _SHORTEST_SECONDS * self._rate:
            return scores
        # NumPy's threads would go on spinning after STOI's small products, on the cores that torch needs.
        with self._threads.limit(limits=1, user_api="blas"):
            scores |= self._stoi(audio, reconstruction)
        return scores | (self._quality(audio, reconstruction) if self._pesq else {})

    def _stoi(self, audio: Tensor, reconstruction: Tensor) -> dict[str, float]:
        # Where too little is left once the pauses are dropped, pystoi warns and answers 1e-5.
        with warnings.catch_warnings(), contextlib.suppress(RuntimeWarning):
            warnings.filterwarnings("error", "Not enough STFT frames")
            return {"stoi": measures.short_time_objective_intelligibility(reconstruction, audio, self._rate).item()}
        return {}

    def _quality(self, audio: Tensor, reconstruction: Tensor) -> dict[str, float]:
        import pesq

        true, made = (soxr.resample(signal.numpy(), self._rate, 16000) for signal in (audio, reconstruction))
        with contextlib.suppress(pesq.PesqError, ValueError):  # it finds no speech in one of the two
            return {"pesq": float(pesq.pesq(16000, true, made, "wb"))}
        return {}
