"""How close reconstructions are to their originals: for a clip, and pooled over a split and over ranks."""

import contextlib
import importlib.util
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import soxr
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor
from torchmetrics.functional import audio as measures

from lit_tasks.codec.losses import CodecLoss
from lit_tasks.codec.networks.base import CodecNetwork
from lit_tasks.codec.networks.quantizer import perplexity
from lit_tasks.codec.spectra import Mel
from lit_tasks.distributed import gather
from lit_tasks.errors import UserError, install_hint
from lit_tasks.media.listening import LISTEN, comparison

Metrics = dict[str, float]
MEANINGS = {
    "mel_distance": "Difference of spectrograms; lower is better",
    "stoi": "Intelligibility; 1 is best",
    "pesq": "Speech quality; 4.6 is best",
    "si_snr": "Likeness of waveforms in dB; higher is better",
    "codebook_usage": "The share of entries used, in the worst codebook",
}
_CLIPS_TO_HEAR = 4


class _Clip(NamedTuple):
    samples: int
    codes: np.ndarray
    by_level: list[Metrics]
    losses: Metrics
    baseline: Metrics
    heard: dict[str, Any] | None


class Validation:
    """One pass over a split. A score is the mean over the clips where it is defined, weighted by their lengths."""

    def __init__(self, generator: CodecNetwork, objective: CodecLoss, pesq: bool) -> None:
        self._generator, self._objective = generator, objective
        self._clip_metrics = ClipMetrics(generator.shape.sample_rate, pesq)
        self._clips: dict[Any, _Clip] = {}

    def __len__(self) -> int:
        return len(self._clips)

    def add(self, key: tuple[int, int], name: str, audio: Tensor) -> None:
        """Take a clip [1, 1, T]. Clips with the same key count once, and the lowest keys can be heard."""
        generator, shape = self._generator, self._generator.shape
        codes, fake, commit = generator.reconstruct(audio)
        reconstruction = self._objective.reconstruction(audio, fake[-1:]).item()
        losses = {"reconstruction_loss": reconstruction, "commit_loss": commit.item()}
        real, fake = audio[0, 0].cpu(), fake[:, 0].cpu()
        noise = torch.randn(len(real), generator=torch.Generator().manual_seed(0)) * real.square().mean().sqrt()
        versions = {"original": real} | {f"{shape.kbps(shape.levels[at]):g} kbit/s": fake[at] for at in (0, -1)}
        self._clips[key] = _Clip(
            len(real),
            codes[0].cpu().numpy(),
            [self._clip_metrics(real, each) for each in fake],
            losses,
            self._clip_metrics(real, noise),
            comparison(name, shape.sample_rate, versions) if key[0] < _CLIPS_TO_HEAR else None,
        )

    def results(self, stage: str) -> tuple[Metrics, Metrics, dict[str, Any]]:
        """Return the scores at the highest bandwidth, the details and the review, the same on every rank."""
        merged = {key: clip for rank in gather(self._clips) for key, clip in rank.items()}
        clips, shape = [merged[key] for key in sorted(merged)], self._generator.shape
        weights = [clip.samples for clip in clips]
        by_level = [_pooled([clip.by_level[at] for clip in clips], weights) for at in range(len(shape.levels))]
        codes = np.concatenate([clip.codes for clip in clips], 1)
        counts = torch.tensor(np.stack([np.bincount(row, minlength=shape.codebook_size) for row in codes]))
        usage, spread = (counts > 0).double().mean(1).tolist(), perplexity(counts.double()).tolist()
        metrics = by_level[-1] | _pooled([clip.losses for clip in clips], weights)
        metrics |= {"codebook_usage": min(usage), "codebook_perplexity": min(spread)}
        details = {f"baseline/{name}": value for name, value in _pooled([c.baseline for c in clips], weights).items()}
        for count, level in zip(shape.levels, by_level, strict=True):
            details |= {f"{stage}/{name}/{shape.kbps(count):g}kbps": value for name, value in level.items()}
        review = {
            LISTEN: [clip.heard for clip in clips if clip.heard][:_CLIPS_TO_HEAR],
            "usage": usage,
            "perplexity": spread,
            "frames": codes.shape[1],
            "clips": len(clips),
            "clips_with_stoi": sum("stoi" in clip.by_level[-1] for clip in clips),
        }
        return metrics, details, review


def _pooled(rows: Sequence[Metrics], weights: Sequence[int]) -> Metrics:
    def mean(name: str) -> float:
        defined = [(row[name], weight) for row, weight in zip(rows, weights, strict=True) if name in row]
        return sum(value * weight for value, weight in defined) / sum(weight for _, weight in defined)

    return {name: mean(name) for name in dict.fromkeys(name for row in rows for name in row)}


# STOI compares stretches of 384 ms, and PESQ needs a quarter of a second.
_SHORTEST_SECONDS = 0.4
# The deviation of the last bit of 16, below which a clip is silence.
_SILENCE = 2**-15


def require_pesq() -> None:
    if importlib.util.find_spec("pesq") is None:
        raise UserError(f"--model.pesq needs another package: {install_hint('pesq', 'pesq')}.")


class ClipMetrics:
    """Scores one clip at a time, on the CPU."""

    def __init__(self, rate: int, pesq: bool) -> None:
        self._rate, self._pesq = rate, pesq
        self._mel, self._threads = Mel(rate, 1024, 1024, 80), ThreadpoolController()

    def __call__(self, audio: Tensor, reconstruction: Tensor) -> dict[str, float]:
        """Both have the shape [T]."""
        with torch.autocast("cpu", enabled=False):
            magnitudes = self._mel.power(torch.stack([audio, reconstruction])[:, None]).sqrt() @ self._mel.bank
            metrics = {"mel_distance": magnitudes.clamp(min=1e-5).log10().diff(dim=0).abs().mean().item()}
            if audio.std(correction=0) <= _SILENCE:
                return metrics
            metrics["si_snr"] = measures.scale_invariant_signal_noise_ratio(reconstruction, audio).item()
        if len(audio) < _SHORTEST_SECONDS * self._rate:
            return metrics
        # NumPy's threads would go on spinning after STOI's small products, on the cores that torch needs.
        with self._threads.limit(limits=1, user_api="blas"):
            metrics |= self._stoi(audio, reconstruction)
        return metrics | (self._quality(audio, reconstruction) if self._pesq else {})

    def _stoi(self, audio: Tensor, reconstruction: Tensor) -> dict[str, float]:
        # Where too little is left once the pauses are dropped, pystoi warns and answers 1e-5.
        with warnings.catch_warnings(), contextlib.suppress(RuntimeWarning):
            warnings.filterwarnings("error", "Not enough STFT frames")
            return {"stoi": measures.short_time_objective_intelligibility(reconstruction, audio, self._rate).item()}
        return {}

    def _quality(self, audio: Tensor, reconstruction: Tensor) -> dict[str, float]:
        import pesq

        real, fake = (soxr.resample(signal.numpy(), self._rate, 16000) for signal in (audio, reconstruction))
        with contextlib.suppress(pesq.PesqError, ValueError):  # it finds no speech in one of the two
            return {"pesq": float(pesq.pesq(16000, real, fake, "wb"))}
        return {}
