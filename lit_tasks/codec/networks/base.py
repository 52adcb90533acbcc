"""What training, scoring and the verbs ask of a codec's generator, and the coding that every generator shares."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from lit_tasks.codec.networks.architecture import CodeShape
from lit_tasks.codec.networks.stages import Layer, Stage, chain, pointwise
from lit_tasks.codec.networks.streaming import PIECE, Stream, run_clips
from lit_tasks.errors import UserError

# Their distances to a codebook's entries still fit the cache.
_FRAMES_A_LOOK_UP = 1024


class Reconstructions(NamedTuple):
    """One clip's codes [1, codebooks, frames], its audio [levels, channels, T], and the commitment loss."""

    codes: Tensor
    audio: Tensor
    commit: Tensor


class CodecNetwork(nn.Module, ABC):
    """Audio is [B, channels, T], latents are [B, size, frames], and codes are [B, codebooks, frames].

    Attributes:
        shape: Its rate, hop and levels.
        defaults: Where `Codec`'s options should differ for it.
    """

    shape: CodeShape
    defaults: ClassVar[Mapping[str, Any]] = {}

    @abstractmethod
    def forward(self, audio: Tensor, codebooks: int, kept: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the reconstruction and the commitment loss. `kept` [B] gives each example fewer codebooks."""

    @abstractmethod
    def encoder_layers(self) -> list[Layer]:
        """Return what turns audio into latents."""

    @abstractmethod
    def decoder_layers(self, length: int | None, scales: Tensor | None) -> list[Layer]:
        """Return what turns quantized latents into audio. Only a model that codes in chunks needs the arguments."""

    @abstractmethod
    def quantized(self, latents: Tensor, codebooks: int, kept: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the quantized latents, with a straight-through gradient, and the commitment loss."""

    @abstractmethod
    def codes_of(self, latents: Tensor, codebooks: int) -> Tensor: ...

    @abstractmethod
    def latents_of(self, codes: Tensor) -> Tensor: ...

    @abstractmethod
    def token_parts(self) -> list[nn.Module]:
        """Return the modules that decide the tokens: the encoder and the quantizer."""

    @abstractmethod
    def fingerprint(self) -> bytes:
        """Identify what decides the tokens, whichever file it came from. Tuning the decoder does not change it."""

    def whole_fingerprint(self) -> bytes | None:
        """Return what a bitstream of version 1 names, which covers the decoder too."""
        return None

    def started(self) -> int:
        """Count the leading codebooks that have entries."""
        return self.shape.codebooks

    def start(self, batches: Iterator[Tensor], random: torch.Generator, batches_a_step: int, new_run: bool) -> None:
        """Get ready to train, alike on every rank. `batches` has no end, and a step has so many over all ranks."""

    def after_step(self, revive_below: float) -> None:
        """Update the codebooks from the passes since the last call, if there were any."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.parameters())}]

    def step_metrics(self) -> dict[str, Tensor]:
        return {}

    def scale_stage(self) -> Stage:
        """Turns audio into [B, 1, chunks]: what each chunk is divided by, where the model codes in chunks."""
        return lambda audio, last: audio.new_zeros(len(audio), 1, 0)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def require_started(self, codebooks: int) -> None:
        if (started := self.started()) < codebooks:
            usable = f" Its first {started} reach {self.shape.kbps(started):g} kbit/s." if started else ""
            raise UserError(
                f"Codebook {started + 1} of this codec has never been trained.{usable} Fit the codec first."
            )

    @torch.no_grad()
    def stream_encoder(self, codebooks: int) -> Stream:
        self.require_started(codebooks)
        quantizer = pointwise(lambda latents: self._codes(latents, codebooks))
        return Stream(chain([*self.encoder_layers(), quantizer]), self._checked_audio)

    @torch.no_grad()
    def stream_decoder(self, length: int | None = None, scales: Tensor | None = None) -> Stream:
        layers = [pointwise(self._quantized_latents), *self.decoder_layers(length, scales), pointwise(Tensor.float)]
        return Stream(chain(layers), self._checked_codes, -(-PIECE // self.shape.hop))

    def stream_scales(self) -> Stream:
        return Stream(self.scale_stage(), self._checked_audio)

    @torch.no_grad()
    def latents(self, audio: Tensor) -> Tensor:
        return Stream(chain(self.encoder_layers()), self._checked_audio).push(audio, last=True)

    def scales(self, audio: Tensor) -> Tensor:
        return self.stream_scales().push(audio, last=True)[:, 0]

    def encode(self, audio: Tensor, codebooks: int) -> Tensor:
        return self.stream_encoder(codebooks).push(audio, last=True)

    @torch.no_grad()
    def encode_clips(self, clips: Sequence[Tensor], codebooks: int) -> list[Tensor]:
        """Return what `encode` gives for each of these, whose lengths may differ."""
        self.require_started(codebooks)
        latents = run_clips(self.encoder_layers(), [self._checked_audio(clip) for clip in clips])
        rows = [row for each in latents for row in each]
        parts = torch.cat(rows, 1)[None].split(_FRAMES_A_LOOK_UP, -1)
        codes = torch.cat([self._codes(part, codebooks)[0] for part in parts], 1)
        own = iter(codes.split([row.shape[1] for row in rows], 1))
        return [torch.stack([next(own) for _ in clip]) for clip in clips]

    def decode(self, codes: Tensor, length: int | None = None, scales: Tensor | None = None) -> Tensor:
        return self.stream_decoder(length, scales).push(codes, last=True)

    def reconstruct(self, audio: Tensor) -> Reconstructions:
        latents, levels, length = self.latents(audio), self.shape.levels, audio.shape[-1]
        codes, scales = self._codes(latents, levels[-1]), self.scales(audio).expand(len(levels), -1)
        quantized = torch.cat([self._quantized_latents(codes[:, :count]) for count in levels])
        fake = chain(self.decoder_layers(length, scales))(quantized, True)[..., :length].float()
        return Reconstructions(codes, fake, self.quantized(latents, levels[-1])[1])

    def _codes(self, latents: Tensor, codebooks: int) -> Tensor:
        if not latents.shape[-1]:
            return latents.new_zeros(len(latents), codebooks, 0, dtype=torch.int64)
        with torch.autocast(latents.device.type, enabled=False):
            return self.codes_of(latents.float(), codebooks)

    def _quantized_latents(self, codes: Tensor) -> Tensor:
        with torch.autocast(codes.device.type, enabled=False):
            # A convolution takes no empty signal.
            return self.latents_of(codes if codes.shape[-1] else nn.functional.pad(codes, (0, 1)))[
                ..., : codes.shape[-1]
            ]

    def clips_of(self, audio: Tensor, lengths: Tensor | Sequence[int]) -> list[Tensor]:
        """Cut the padding off each clip of a batch."""
        self._check_shape(audio)
        counts, longest = torch.as_tensor(lengths).cpu(), audio.shape[-1]
        if counts.shape != (len(audio),) or counts.is_floating_point() or ((counts < 1) | (counts > longest)).any():
            raise UserError(f"`lengths` must be {len(audio)} whole numbers of samples, from 1 to {longest}.")
        return [clip[None, :, :count] for clip, count in zip(audio, counts.tolist(), strict=True)]

    def _check_shape(self, audio: Tensor) -> None:
        channels, floats = self.shape.channels, isinstance(audio, Tensor) and audio.is_floating_point()
        if not (floats and audio.ndim == 3 and audio.shape[1] == channels):
            raise UserError(f"Audio must be a float tensor [batch, {channels}, samples], not {_described(audio)}.")

    def _checked_audio(self, audio: Tensor) -> Tensor:
        self._check_shape(audio)
        if not audio.isfinite().all():
            raise UserError("The audio has samples that are not finite.")
        return audio.to(self.device, torch.float32)

    def _checked_codes(self, codes: Tensor) -> Tensor:
        shape, whole = self.shape, isinstance(codes, Tensor) and not codes.is_floating_point()
        if not (whole and codes.ndim == 3 and 1 <= codes.shape[1] <= shape.codebooks):
            wanted = f"whole numbers [batch, 1 to {shape.codebooks} codebooks, frames]"
            raise UserError(f"Codes must be {wanted}, not {_described(codes)}.")
        codes = codes.to(self.device, torch.int64)
        if ((codes < 0) | (codes >= shape.codebook_size)).any():
            raise UserError(
                f"This model's codes lie between 0 and {shape.codebook_size - 1}, and some of these do not."
            )
        self.require_started(codes.shape[1])
        return codes


def digest_of(settings: str, tensors: Iterable[Tensor]) -> bytes:
    digest = hashlib.sha256(settings.encode())
    for tensor in tensors:
        digest.update(tensor.detach().float().cpu().numpy().astype("<f4", copy=False).tobytes())
    return digest.digest()


def _described(value: object) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
