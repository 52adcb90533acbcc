"""Residual vector quantization, with codebooks that follow running means of what they are given."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_tasks.codec.networks.architecture import Architecture
from lit_tasks.distributed import rank_of_ranks, sum_over_ranks
from lit_tasks.products import linear

_DECAY = 0.99
_SMOOTHING = 1e-5
_KMEANS_ROUNDS = 10


def nearest(vectors: Tensor, entries: Tensor) -> Tensor:
    return linear(-2 * vectors, entries, entries.square().sum(1)).argmin(1)


def members(vectors: Tensor, codes: Tensor, size: int) -> Tensor:
    """Return each entry's sum of vectors, with their count as one more column."""
    return vectors.new_zeros(size, vectors.shape[1] + 1).index_add_(0, codes, F.pad(vectors, (0, 1), value=1))


def kmeans(vectors: Tensor, centres: Tensor, rounds: int) -> Tensor:
    for _ in range(rounds):
        totals = members(vectors, nearest(vectors, centres), len(centres))
        centres = torch.where(totals[:, -1:] > 0, totals[:, :-1] / totals[:, -1:], centres)
    return centres


class Codebook(nn.Module):
    """One stage. If it is factorised, it looks up a projection of its input, by direction alone."""

    inited: Tensor
    cluster_size: Tensor
    embed: Tensor
    embed_avg: Tensor

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        size, self.factorised = shape.code_size or shape.latent_size, shape.code_size is not None
        self.register_buffer("inited", torch.zeros(1))
        self.register_buffer("cluster_size", torch.zeros(shape.codebook_size))
        self.register_buffer("embed", torch.zeros(shape.codebook_size, size))
        self.register_buffer("embed_avg", torch.zeros(shape.codebook_size, size))
        self.narrow = nn.Linear(shape.latent_size, size, bias=False) if self.factorised else nn.Identity()
        self.widen = nn.Linear(size, shape.latent_size, bias=False) if self.factorised else nn.Identity()

    def look_up(self, vectors: Tensor) -> Tensor:
        return (vectors @ F.normalize(self.embed).T).argmax(1) if self.factorised else nearest(vectors, self.embed)

    def start(self, residual: Tensor, random: torch.Generator) -> None:
        if isinstance(self.narrow, nn.Linear) and isinstance(self.widen, nn.Linear):
            # The directions in which most is left to code.
            axes = torch.linalg.eigh((residual.T @ residual).cpu()).eigenvectors[:, -self.embed.shape[1] :]
            self.narrow.weight.copy_(axes.T)
            self.widen.weight.copy_(axes)
        vectors = self.narrow(residual)
        drawn = torch.randperm(len(vectors), generator=random)[: len(self.embed)]
        self.embed.copy_(kmeans(vectors, vectors[drawn.to(vectors.device)], _KMEANS_ROUNDS))
        self.inited.fill_(1)

    def assume_even_use(self, vectors_a_step: int) -> None:
        """Make the running means agree with the entries, so that the next update moves them only a little."""
        self.cluster_size.fill_(vectors_a_step / len(self.embed))
        self.embed_avg.copy_(self.embed * self.cluster_size[:, None])

    def update(self, vectors: Tensor, codes: Tensor, revive_below: float) -> None:
        """Take a step's vectors from every rank. Entries that are seldom used move to vectors of this step."""
        size, (rank, ranks) = len(self.embed), rank_of_ranks()
        usual = self.cluster_size.mean()
        dead = (self.cluster_size < revive_below * usual)[:, None]
        # The ranks take turns to supply replacements, which travel in the dead entries' rows of the one sum.
        drawn = F.pad(vectors[torch.randint(len(vectors), (size,), device=vectors.device)], (0, 1), value=1)
        drawn *= (torch.arange(size, device=vectors.device) % ranks == rank)[:, None]
        totals = sum_over_ranks(torch.where(dead, drawn, members(vectors, codes, size)))
        running = torch.cat([self.embed_avg, self.cluster_size[:, None]], 1).lerp_(totals, 1 - _DECAY)
        running = torch.where(dead, totals * (2 * revive_below * usual), running)
        self.embed_avg.copy_(running[:, :-1])
        self.cluster_size.copy_(running[:, -1])
        total = self.cluster_size.sum()
        smoothed = total * (self.cluster_size + _SMOOTHING) / (total + size * _SMOOTHING)
        self.embed.copy_(self.embed_avg / smoothed[:, None])


class _Stage(NamedTuple):
    """A codebook's input, its codes, the chosen entries, and what they add to the quantized latents."""

    vectors: Tensor
    codes: Tensor
    entries: Tensor
    part: Tensor


class ResidualQuantizer(nn.Module):
    """Each codebook codes what the earlier ones left. Latents are [B, D, frames] and codes [B, codebooks, frames]."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Codebook(shape) for _ in range(shape.codebooks))
        # What each pass since the last update gave each codebook: its vectors and their codes.
        self._seen: list[list[tuple[Tensor, Tensor]]] = []

    @property
    def codebooks(self) -> list[Codebook]:
        return [layer for layer in self.layers if isinstance(layer, Codebook)]

    def started(self) -> int:
        """Count the leading codebooks that have entries. This waits for the device."""
        return int(torch.cat([codebook.inited for codebook in self.codebooks]).bool().cumprod(0).sum())

    def _stages(self, latents: Tensor, codebooks: int) -> Iterator[_Stage]:
        residual = _rows(latents)
        for codebook in self.codebooks[:codebooks]:
            vectors = codebook.narrow(residual)
            codes = codebook.look_up(vectors.detach())
            entries = codebook.embed[codes]
            part = codebook.widen(vectors + (entries - vectors).detach() if vectors.requires_grad else entries)
            yield _Stage(vectors, codes, entries, part)
            # Unless it is factorised, a stage takes all of the gradient, as in AcademiCodec and EnCodec.
            residual = residual - part if codebook.factorised else residual.detach() - entries

    def forward(self, latents: Tensor, codebooks: int, kept: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the quantized latents, with a straight-through gradient, and the commitment loss.

        `kept` [B] lets each example use only so many of the codebooks.
        """
        batch, _, frames = latents.shape
        parts, errors, seen = [], [], []
        with torch.autocast(latents.device.type, enabled=False):
            for stage, (vectors, codes, entries, part) in enumerate(self._stages(latents, codebooks)):
                errors.append(F.mse_loss(vectors, entries))
                parts.append(part if kept is None else part * (stage < kept).repeat_interleave(frames)[:, None])
                seen.append((vectors.detach(), codes))
        if self.training:
            self._seen.append(seen)
        quantized = sum(parts[1:], parts[0]).unflatten(0, (batch, frames)).transpose(1, 2)
        return quantized, torch.stack(errors).mean()

    def encode(self, latents: Tensor, codebooks: int) -> Tensor:
        with torch.autocast(latents.device.type, enabled=False):
            codes = torch.stack([stage.codes for stage in self._stages(latents, codebooks)])
        return codes.unflatten(1, (len(latents), latents.shape[-1])).transpose(0, 1).contiguous()

    def decode(self, codes: Tensor) -> Tensor:
        with torch.autocast(codes.device.type, enabled=False):
            parts = [book.widen(book.embed[row]) for book, row in zip(self.codebooks, codes.unbind(1), strict=False)]
        return sum(parts[1:], parts[0]).transpose(1, 2)

    @torch.no_grad()
    def start(self, latents: Tensor, random: torch.Generator) -> None:
        """Run k-means for each codebook that has no entries yet."""
        residual = _rows(latents)
        for codebook in self.codebooks:
            if not codebook.inited:
                codebook.start(residual, random)
            residual = residual - codebook.widen(codebook.embed[codebook.look_up(codebook.narrow(residual))])

    @torch.no_grad()
    def update(self, revive_below: float) -> None:
        """Learn from the training passes since the last update, which must have used equally many codebooks."""
        passes, self._seen = self._seen, []
        for codebook, seen in zip(self.codebooks, zip(*passes, strict=True), strict=False):
            vectors, codes = (torch.cat(parts) for parts in zip(*seen, strict=True))
            codebook.update(vectors, codes, revive_below)

    def forget_passes(self) -> None:
        self._seen = []


def perplexity(counts: Tensor) -> Tensor:
    """Return how many equally used entries would carry as much information, for each row of counts."""
    return torch.special.entr(counts / counts.sum(-1, keepdim=True)).sum(-1).exp()


def _rows(latents: Tensor) -> Tensor:
    return latents.float().transpose(1, 2).flatten(0, 1)
