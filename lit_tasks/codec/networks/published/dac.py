"""Descript's DAC, from transformers' `DacModel`."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_tasks.codec.networks import stages
from lit_tasks.codec.networks.architecture import doublings
from lit_tasks.codec.networks.published.base import PublishedNetwork
from lit_tasks.codec.networks.stages import Kernel, Layer
from lit_tasks.codec.networks.streaming import outer_first, outer_last


class Dac(PublishedNetwork):
    """Its class pads nothing, and with an odd stride it decodes a few samples short. Here both end with zeros."""

    # Its quantizer's losses come with their own weights.
    title, defaults = "Dac", {"mode": "decoder", "commit_weight": 1.0}
    token_settings: ClassVar = ()

    def _unsupported(self) -> list[str]:
        ratios = self.config.downsampling_ratios
        return [f"downsampling_ratios={ratios}"] * (min(ratios) < 2)

    def _sizes(self) -> dict[str, Any]:
        return {"ratios": tuple(self.config.downsampling_ratios[::-1]), "fixed_codebooks": self.config.n_codebooks}

    def _usual_levels(self, codebooks: int) -> Iterable[int]:
        return doublings(codebooks)

    def preprocessor(self) -> Any:
        from transformers import DacFeatureExtractor

        return DacFeatureExtractor(sampling_rate=self.shape.sample_rate, hop_length=self.shape.hop)

    def _encoded(self, audio: Tensor) -> Tensor:
        return self.encoder(F.pad(audio, (0, -audio.shape[-1] % self.shape.hop)))

    def _decoded(self, latents: Tensor) -> Tensor:
        audio = self.decoder(latents)
        return F.pad(audio, (0, -audio.shape[-1] % self.shape.hop))

    def encoder_layers(self) -> list[Layer]:
        return outer_first([stages.whole_frames(self.shape.hop), *_layers(self.encoder)], self.device)

    def decoder_layers(self, length: int | None, scales: Tensor | None) -> list[Layer]:
        return outer_last([*_layers(self.decoder), stages.whole_frames(self.shape.hop)], self.device)

    def quantized(self, latents: Tensor, codebooks: int, kept: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """In training mode, the class's own loop would ignore `codebooks`."""
        total, loss = torch.zeros_like(latents), latents.new_zeros(())
        for place, quantizer in enumerate(self.quantizer.quantizers[:codebooks]):
            part, commitment, codebook, *_ = quantizer(latents)
            total, latents = total + (part if kept is None else part * (place < kept)[:, None, None]), latents - part
            loss = loss + self.config.commitment_loss_weight * commitment + self.config.codebook_loss_weight * codebook
        return total, loss

    def codes_of(self, latents: Tensor, codebooks: int) -> Tensor:
        codes = []
        for quantizer in self.quantizer.quantizers[:codebooks]:
            part, _, _, row, _ = quantizer(latents)
            latents = latents - part
            codes.append(row)
        return torch.stack(codes, 1)

    def latents_of(self, codes: Tensor) -> Tensor:
        return self.quantizer.from_codes(codes)[0]


def _layers(module: Any) -> list[Layer]:
    """Each of its modules runs its children in the order in which it made them."""
    if isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
        stride, padding = module.stride[0], int(module.padding[0])
        kernel = Kernel(module.weight, module.bias, stride, padding, padding, dilation=module.dilation[0])
        return [stages.convolution(kernel) if isinstance(module, nn.Conv1d) else stages.transposed(kernel)]
    inner = [layer for child in module.children() for layer in _layers(child)]
    if type(module).__name__ == "DacResidualUnit":
        return [stages.residual(inner, [])]
    return inner or [stages.pointwise(lambda piece: module(piece) if piece.shape[-1] else piece)]
