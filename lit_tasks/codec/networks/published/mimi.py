"""Kyutai's Mimi, from transformers' `MimiModel`."""

from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from lit_tasks.codec.networks.architecture import doublings
from lit_tasks.codec.networks.published.base import (
    PublishedNetwork,
    seanet_layer,
    straight_through,
    unsupported_in_seanet,
)
from lit_tasks.codec.networks.stages import Layer, in_pieces
from lit_tasks.codec.networks.streaming import outer_first, outer_last
from lit_tasks.products import in_other_models

_PARTS = ("encoder", "encoder_transformer", "downsample", "quantizer", "upsample", "decoder_transformer", "decoder")
# What language models such as Moshi use.
_USUAL_CODEBOOKS = 8
# A transformer takes so many steps at a time, since its mask grows with their square.
_STEPS_A_PIECE = 256


class Mimi(PublishedNetwork):
    """Its class has no training path, so the straight-through step is ours. The codebooks never change."""

    title, defaults = "Mimi", {"mode": "decoder"}
    token_settings: ClassVar = ("use_causal_conv", "pad_mode", "sliding_window", "num_attention_heads")
    encoder_transformer: Any
    downsample: Any
    upsample: Any
    decoder_transformer: Any

    def _unsupported(self) -> list[str]:
        config = self.config
        found = unsupported_in_seanet(config)
        found += [f"frame_rate={config.frame_rate}"] * (config.frame_rate == config.encodec_frame_rate)
        return found + [f"num_semantic_quantizers={count}" for count in {config.num_semantic_quantizers} - {1}]

    def _take_parts(self, model: Any) -> None:
        # Releases of transformers nest these differently, and the innermost of a name is the published one.
        found = {name.rpartition(".")[2].removesuffix("_seanet"): module for name, module in model.named_modules()}
        for name in _PARTS:
            setattr(self, name, found[name])
        for layer in (*self.encoder_transformer.layers, *self.decoder_transformer.layers):
            layer.self_attn.attention_dropout = 0.0  # it would make the tokens of a model in training mode random
        self.register_load_state_dict_post_hook(Mimi._forget_entries)

    def _forget_entries(self, *_: Any) -> None:
        """Each codebook works its entries out once, and would keep them through a change of weights or device."""
        for branch in self._branches:
            for layer in branch.layers:
                layer.codebook._embed = None

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._forget_entries()
        return super()._apply(*args, **kwargs)

    @property
    def _branches(self) -> tuple[Any, Any]:
        """The first codebook stands beside the others: both branches read the latents, and their outputs are added."""
        return self.quantizer.semantic_residual_vector_quantizer, self.quantizer.acoustic_residual_vector_quantizer

    def _sizes(self) -> dict[str, Any]:
        ratios = (self.upsample.conv.stride[0], *self.config.upsampling_ratios)
        return {"ratios": ratios, "fixed_codebooks": self.config.num_quantizers, "channels": self.config.audio_channels}

    def _usual_levels(self, codebooks: int) -> Iterable[int]:
        return doublings(codebooks, _USUAL_CODEBOOKS)

    def preprocessor(self) -> Any:
        from transformers import EncodecFeatureExtractor

        return EncodecFeatureExtractor(self.shape.channels, self.shape.sample_rate)

    def token_parts(self) -> list[nn.Module]:
        return [self.encoder, self.encoder_transformer, self.downsample, self.quantizer]

    def _encoded(self, audio: Tensor) -> Tensor:
        return self.downsample(_attended(self.encoder_transformer, self.encoder(audio)))

    def _decoded(self, latents: Tensor) -> Tensor:
        return self.decoder(_attended(self.decoder_transformer, self.upsample(latents)))

    def encoder_layers(self) -> list[Layer]:
        layers = [*map(seanet_layer, self.encoder.layers), _layer(self.encoder_transformer)]
        return outer_first([*layers, seanet_layer(self.downsample)], self.device)

    def decoder_layers(self, length: int | None, scales: Tensor | None) -> list[Layer]:
        layers = [seanet_layer(self.upsample), _layer(self.decoder_transformer)]
        return outer_last([*layers, *map(seanet_layer, self.decoder.layers)], self.device)

    def quantized(self, latents: Tensor, codebooks: int, kept: Tensor | None = None) -> tuple[Tensor, Tensor]:
        codes, parts, errors = self.codes_of(latents.detach(), codebooks), [], []
        for first, branch in enumerate(self._branches[:codebooks]):
            entries = [layer.decode(row) for layer, row in zip(branch.layers, codes.unbind(1)[first:], strict=False)]
            narrow, widen = (projection or nn.Identity() for projection in (branch.input_proj, branch.output_proj))
            chosen, own_errors = straight_through(narrow(latents), entries, None if kept is None else kept - first)
            parts.append(widen(chosen))
            errors += own_errors
        return torch.stack(parts).sum(0), torch.stack(errors).mean()

    def codes_of(self, latents: Tensor, codebooks: int) -> Tensor:
        return self.quantizer.encode(latents, codebooks).transpose(0, 1).contiguous()

    def latents_of(self, codes: Tensor) -> Tensor:
        return self.quantizer.decode(codes)


def _attended(transformer: Any, signal: Tensor, cache: Any = None, seen: int = 0) -> Tensor:
    """Run a transformer on the steps after the first `seen`. Making its own mask would wait for the device."""
    window, end = transformer.config.sliding_window, seen + signal.shape[-1]
    places = torch.arange(seen, end, device=signal.device)
    back = places[:, None] - torch.arange(max(seen - window + 1, 0), end, device=signal.device)
    mask = ((back >= 0) & (back < window)).expand(len(signal), 1, -1, -1)
    return transformer(signal.mT, mask, places[None], cache, use_cache=cache is not None).last_hidden_state.mT


def _layer(transformer: Any) -> Layer:
    return in_pieces([Layer(partial(_Transformer, transformer))], _STEPS_A_PIECE)._replace(batches=True)


class _Transformer:
    """Carries the keys and values of one window. Overlap could not: the layers' windows stack to 80 s."""

    def __init__(self, transformer: Any) -> None:
        from transformers import DynamicCache

        self._transformer, self._cache, self._seen = transformer, DynamicCache(config=transformer.config), 0

    def __call__(self, piece: Tensor, last: bool) -> Tensor:
        if not piece.shape[-1]:
            return piece
        seen, self._seen = self._seen, self._seen + piece.shape[-1]
        with in_other_models(piece):
            return _attended(self._transformer, piece, self._cache, seen)
