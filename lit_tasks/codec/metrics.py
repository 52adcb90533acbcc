"""How close reconstructions are to their originals: for a clip, and pooled over a split and over ranks."""

import contextlib
import importlib.util
import itertools
import math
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
from lit_tasks.media.wav import to_pcm

Metrics = dict[str, float]
MEANINGS = {
    "mel_distance": "Difference of spectrograms; lower is better",
    "mel_distance_in_band": "The same, in the bands that the source has",
    "stoi": "Intelligibility; 1 is best",
    "pesq": "Speech quality; 4.6 is best",
    "si_snr": "Likeness of waveforms in dB; higher is better",
    "codebook_usage": "The share of entries used, in the worst codebook",
    "tokens_changed": "The share that differ from the starting model's",
}
_CLIPS_TO_HEAR, _CLIPS_WITH_TOKENS = 4, 256


class _Clip(NamedTuple):
    name: str
    samples: int
    level: float
    codes: np.ndarray
    by_level: list[Metrics]
    losses: Metrics
    noise: Metrics
    heard: dict[str, Tensor] | None


class Validation:
    """One pass over a split. A score is the mean over the clips where it is defined, weighted by their lengths."""

    def __init__(self, generator: CodecNetwork, objective: CodecLoss, pesq: bool) -> None:
        self._generator, self._objective = generator, objective
        self._clip_metrics = ClipMetrics(generator.shape.sample_rate, pesq)
        self._clips: dict[tuple[int, int], _Clip] = {}

    def __len__(self) -> int:
        return len(self._clips)

    def add(self, key: tuple[int, int], name: str, audio: Tensor) -> None:
        """Take a clip [1, channels, T]. Clips with the same key count once, and the lowest keys can be heard."""
        codes, fake, commit = self._generator.reconstruct(audio)
        reconstruction = self._objective.reconstruction(audio[0, :, None], fake[-1, :, None]).item()
        losses = {"reconstruction_loss": reconstruction, "commit_loss": commit.item()}
        real, fake = audio[0].cpu(), fake.cpu()
        level = real.square().mean().sqrt()
        noise = torch.randn(real.shape, generator=torch.Generator().manual_seed(0)) * level
        *by_level, of_noise = (
            _pooled([*map(self._clip_metrics, real, each)], [1] * len(real)) for each in (*fake, noise)
        )
        heard = {"original": real[0], "lowest": fake[0, 0], "highest": fake[-1, 0]} if key[0] < _CLIPS_TO_HEAR else None
        tokens = codes[0].short().cpu().numpy()
        self._clips[key] = _Clip(name, real.shape[-1], level.item(), tokens, by_level, losses, of_noise, heard)

    def gather(self) -> None:
        """Give every rank the clips of all."""
        self._clips = dict(sorted({key: clip for rank in gather(self._clips) for key, clip in rank.items()}.items()))

    def as_start(self) -> list[dict[str, Any]]:
        """Return what later validations are compared with, as values that a checkpoint can hold."""
        return [
            {
                "samples": clip.samples,
                "level": clip.level,
                "by_level": clip.by_level,
                "codes": torch.tensor(clip.codes) if place < _CLIPS_WITH_TOKENS else None,
                "heard": clip.heard and torch.from_numpy(to_pcm(clip.heard["highest"].numpy())),
            }
            for place, clip in enumerate(self._clips.values())
        ]

    def results(
        self, stage: str, start: list[dict[str, Any]], is_start: bool
    ) -> tuple[Metrics, Metrics, dict[str, Any]]:
        """Return the scores at the highest bandwidth, the details and the review.

        The baseline is the `start` if that was scored on these same clips, and otherwise noise.
        """
        clips, shape = list(self._clips.values()), self._generator.shape
        same = len(start) == len(clips) and all(map(_is_same_clip, clips, start))
        start, weights = start if same else [], [clip.samples for clip in clips]
        codes = np.concatenate([clip.codes for clip in clips], 1)
        counts = torch.tensor(np.stack([np.bincount(row, minlength=shape.codebook_size) for row in codes]))
        usage, spread = (counts > 0).double().mean(1).tolist(), perplexity(counts.double()).tolist()
        metrics = _pooled([clip.by_level[-1] | clip.losses for clip in clips], weights)
        metrics |= {"codebook_usage": min(usage), "codebook_perplexity": min(spread)}
        baseline = _pooled([before["by_level"][-1] for before in start] or [clip.noise for clip in clips], weights)
        details = {f"baseline/{name}": value for name, value in baseline.items()}
        sides = {stage: [clip.by_level for clip in clips]} | (
            {"baseline": [s["by_level"] for s in start]} if same else {}
        )
        for (side, rows), (at, count) in itertools.product(sides.items(), enumerate(shape.levels)):
            level = _pooled([row[at] for row in rows], weights)
            details |= {f"{side}/{name}/{shape.kbps(count):g}kbps": value for name, value in level.items()}
        review = {
            LISTEN: self._comparisons([] if is_start else start),
            "usage": usage,
            "perplexity": spread,
            "frames": codes.shape[1],
            "clips": len(clips),
            "clips_with_stoi": sum("stoi" in clip.by_level[-1] for clip in clips),
            "against_start": same,
            "is_start": is_start,
        }
        if same:
            earlier = torch.cat([before["codes"] for before in start[:_CLIPS_WITH_TOKENS]], 1).numpy()
            changed = codes[:, : earlier.shape[1]] != earlier
            metrics["tokens_changed"], review["tokens_changed"] = float(changed.mean()), changed.mean(1).tolist()
        return metrics, details, review

    def _comparisons(self, start: list[dict[str, Any]]) -> list[dict[str, Any]]:
        shape, found = self._generator.shape, list[dict[str, Any]]()
        lowest, highest = (f"{shape.kbps(shape.levels[at]):g} kbit/s" for at in (0, -1))
        for clip, before in itertools.zip_longest(self._clips.values(), start):
            if clip.heard and len(found) < _CLIPS_TO_HEAR:
                versions = {"original": clip.heard["original"], lowest: clip.heard["lowest"]}
                versions[highest] = clip.heard["highest"]
                if before and before["heard"] is not None:
                    versions[f"starting model, {highest}"] = before["heard"] / 32768
                found.append(comparison(clip.name, shape.sample_rate, versions))
        return found


def _is_same_clip(clip: _Clip, before: dict[str, Any]) -> bool:
    return clip.samples == before["samples"] and math.isclose(clip.level, before["level"], rel_tol=1e-4)


def _pooled(rows: Sequence[Metrics], weights: Sequence[int]) -> Metrics:
    def mean(name: str) -> float:
        defined = [(row[name], weight) for row, weight in zip(rows, weights, strict=True) if name in row]
        return sum(value * weight for value, weight in defined) / sum(weight for _, weight in defined)

    return {name: mean(name) for name in dict.fromkeys(name for row in rows for name in row)}


# STOI compares stretches of 384 ms, and PESQ needs a quarter of a second.
_SHORTEST_SECONDS = 0.4
# The deviation of the last bit of 16, below which a clip is silence.
_SILENCE = 2**-15
# A band that is 65 dB under the strongest holds no more than the rounding of 16 bits, or a resampler's leak.
_EMPTY_BAND = 10**-6.5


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
            power = self._mel.power(torch.stack([audio, reconstruction])[:, None])
            distances = (power.sqrt() @ self._mel.bank).clamp(min=1e-5).log10().diff(dim=0).abs()
            in_band = distances[..., : self._bands_in(power[0])]
            metrics = {"mel_distance": distances.mean().item(), "mel_distance_in_band": in_band.mean().item()}
            if audio.std(correction=0) <= _SILENCE:
                return metrics
            metrics["si_snr"] = measures.scale_invariant_signal_noise_ratio(reconstruction, audio).item()
        if len(audio) < _SHORTEST_SECONDS * self._rate:
            return metrics
        # NumPy's threads would go on spinning after STOI's small products, on the cores that torch needs.
        with self._threads.limit(limits=1, user_api="blas"):
            metrics |= self._stoi(audio, reconstruction)
        return metrics | (self._quality(audio, reconstruction) if self._pesq else {})

    def _bands_in(self, power: Tensor) -> int:
        """Count the bands up to the highest with sound. A file's rate would not tell: it may have been raised."""
        inner = power[2:-2] if len(power) > 4 else power  # the cut at each end leaks into every band
        levels = inner.mean(0) @ self._mel.bank / self._mel.bank.sum(0).clamp(min=1e-9)
        return int(torch.where(levels >= _EMPTY_BAND * levels.max(), torch.arange(len(levels)), 0).max()) + 1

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
