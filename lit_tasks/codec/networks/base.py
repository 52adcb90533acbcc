"""What training, scoring and the verbs ask of a codec's generator."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lit_tasks.codec.networks.architecture import CodeShape
from lit_tasks.codec.networks.streaming import Stream
from lit_tasks.errors import UserError


class Reconstructions(NamedTuple):
    """One clip's codes [1, codebooks, frames], its audio [levels, 1, T] at each level, and the commitment loss."""

    codes: Tensor
    audio: Tensor
    commit: Tensor


class CodecNetwork(nn.Module, ABC):
    """Audio is [B, 1, T], and codes are [B, codebooks, frames].

    Attributes:
        shape: Its rate, hop and levels.
    """

    shape: CodeShape

    @abstractmethod
    def forward(self, audio: Tensor, codebooks: int, kept: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the reconstruction and the commitment loss. `kept` [B] gives each example fewer codebooks."""

    @abstractmethod
    def encode(self, audio: Tensor, codebooks: int) -> Tensor: ...

    @abstractmethod
    def decode(self, codes: Tensor) -> Tensor: ...

    @abstractmethod
    def reconstruct(self, audio: Tensor) -> Reconstructions: ...

    @abstractmethod
    def require_started(self, codebooks: int) -> None:
        """Refuse to use codebooks that have never been trained."""

    @abstractmethod
    def start(self, batches: Iterator[Tensor], random: torch.Generator, batches_a_step: int, new_run: bool) -> None:
        """Get ready to train, alike on every rank. `batches` has no end, and a step has so many over all ranks."""

    @abstractmethod
    def after_step(self, revive_below: float) -> None:
        """Update the codebooks from the passes since the last call, if there were any."""

    @abstractmethod
    def perplexity(self) -> Tensor:
        """That of the least evenly used codebook, in recent steps."""

    @abstractmethod
    def fingerprint(self) -> bytes:
        """Identify what the model computes, whatever its tensors are called and whichever file it came from."""

    def stream_encoder(self, codebooks: int) -> Stream:
        raise UserError(f"A {type(self).__name__} cannot stream.")

    def stream_decoder(self) -> Stream:
        raise UserError(f"A {type(self).__name__} cannot stream.")
