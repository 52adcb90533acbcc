"""Score validation clips at each bandwidth, and pool the scores over clips and ranks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_tasks.codec.generator import Generator
from lit_tasks.codec.objective import Objective
from lit_tasks.codec.quantizer import perplexity
from lit_tasks.codec.scores import Scorer
from lit_tasks.media.listening import LISTEN, comparison
from lit_tasks.runtime.distributed import gather

Scores = dict[str, float]
_CLIPS_TO_HEAR = 4


class _Clip(NamedTuple):
    samples: int
    codes: np.ndarray
    by_level: list[Scores]
    losses: Scores
    baseline: Scores
    heard: dict[str, Any] | None


class Validation:
    """One pass over a split. A score is the mean over the clips where it is defined, weighted by their lengths."""

    def __init__(self, generator: Generator, objective: Objective, pesq: bool) -> None:
        self._generator, self._objective = generator, objective
        self._scorer = Scorer(generator.shape.sample_rate, pesq)
        self._clips: dict[Any, _Clip] = {}

    def __len__(self) -> int:
        return len(self._clips)

    def add(self, key: tuple[int, int], name: str, audio: Tensor) -> None:
        """Take a clip [1, 1, T]. Clips with the same key count once, and the lowest keys can be heard."""
        generator, shape = self._generator, self._generator.shape
        latents = generator.encoder(audio)
        codes = generator.quantizer.encode(latents, shape.codebooks)
        quantized = torch.cat([generator.quantizer.decode(codes[:, :count]) for count in shape.levels])
        made = generator.decoder(quantized)[..., : audio.shape[-1]].float()
        reconstruction = self._objective.reconstruction(audio, made[-1:]).item()
        commit = generator.quantizer(latents, shape.codebooks)[1].item()
        losses = {"reconstruction_loss": reconstruction, "commit_loss": commit}
        true, made = audio[0, 0].cpu(), made[:, 0].cpu()
        noise = torch.randn(len(true), generator=torch.Generator().manual_seed(0)) * true.square().mean().sqrt()
        versions = {"original": true} | {f"{shape.kbps(shape.levels[at]):g} kbit/s": made[at] for at in (0, -1)}
        self._clips[key] = _Clip(
            len(true),
            codes[0].cpu().numpy(),
            [self._scorer(true, each) for each in made],
            losses,
            self._scorer(true, noise),
            comparison(name, shape.sample_rate, versions) if key[0] < _CLIPS_TO_HEAR else None,
        )

    def results(self, stage: str) -> tuple[Scores, Scores, dict[str, Any]]:
        """Return the scores at the highest bandwidth, the details and the review, the same on every rank."""
        merged = {key: clip for rank in gather(self._clips) for key, clip in rank.items()}
        clips, shape = [merged[key] for key in sorted(merged)], self._generator.shape
        weights = [clip.samples for clip in clips]
        by_level = [_pooled([clip.by_level[at] for clip in clips], weights) for at in range(len(shape.levels))]
        codes = np.concatenate([clip.codes for clip in clips], 1)
        counts = torch.tensor(np.stack([np.bincount(row, minlength=shape.codebook_size) for row in codes]))
        usage, spread = (counts > 0).double().mean(1).tolist(), perplexity(counts.double()).tolist()
        scores = by_level[-1] | _pooled([clip.losses for clip in clips], weights)
        scores |= {"codebook_usage": min(usage), "codebook_perplexity": min(spread)}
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
        return scores, details, review


def _pooled(rows: Sequence[Scores], weights: Sequence[int]) -> Scores:
    def mean(name: str) -> float:
        defined = [(row[name], weight) for row, weight in zip(rows, weights, strict=True) if name in row]
        return sum(value * weight for value, weight in defined) / sum(weight for _, weight in defined)

    return {name: mean(name) for name in dict.fromkeys(name for row in rows for name in row)}
