"""The EnCodecs that our SEANet cannot hold, such as those of 32 and 48 kHz, from transformers' `EncodecModel`."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_tasks.codec.networks.layers import Recurrent
from lit_tasks.codec.networks.published.base import (
    PublishedNetwork,
    seanet_layer,
    straight_through,
    unsupported_in_seanet,
)
from lit_tasks.codec.networks.stages import Layer, Stage, joined
from lit_tasks.codec.networks.streaming import outer_first, outer_last
from lit_tasks.errors import UserError

# Channels whose mean is under this share of their own level are in opposite phase.
_CANCELLED = 0.1
_LEAST_SCALE = 1e-8


class Encodec(PublishedNetwork):
    """Its class has no training path, so the straight-through step is ours. The codebooks never change."""

    title = "Encodec"
    token_settings: ClassVar = ("use_causal_conv", "pad_mode", "normalize", "chunk_length", "chunk_stride")

    def _unsupported(self) -> list[str]:
        config, found = self.config, unsupported_in_seanet(self.config)
        if config.chunk_length_s is not None:
            return found + [f"overlap={config.overlap}"] * (config.overlap is None or not 0 <= config.overlap < 1)
        # Each would need a whole file in memory at once.
        of_whole_files = ["normalize=True"] * config.normalize + [config.norm_type] * (
            config.norm_type != "weight_norm"
        )
        return found + [f"{setting} without a chunk_length_s" for setting in of_whole_files]

    def _take_parts(self, model: Any) -> None:
        super()._take_parts(model)
        for layers in (self.encoder.layers, self.decoder.layers):
            for place, layer in enumerate(layers):
                if hasattr(layer, "lstm"):  # ours has the same weights, and also streams and stays out of fp16
                    layers[place] = Recurrent(layer.lstm.hidden_size, layer.lstm.num_layers)

    def _sizes(self) -> dict[str, Any]:
        config = self.config
        return {
            "ratios": tuple(config.upsampling_ratios),
            "fixed_codebooks": config.num_quantizers,
            "channels": config.audio_channels,
            "chunk": config.chunk_length and (config.chunk_length, config.chunk_stride),
        }

    def _usual_levels(self, codebooks: int) -> Iterable[int]:
        counts = map(self.quantizer.get_num_quantizers_for_bandwidth, self.config.target_bandwidths)
        return {codebooks, *(count for count in counts if count < codebooks)}

    def preprocessor(self) -> Any:
        from transformers import EncodecFeatureExtractor

        chunks = {"chunk_length_s": self.config.chunk_length_s, "overlap": self.config.overlap}
        return EncodecFeatureExtractor(self.shape.channels, self.shape.sample_rate, **chunks)

    def _scale(self, chunk: Tensor) -> Tensor:
        """Return [B, 1, 1]. The class takes the level of the channels' mean alone, and so silences opposite phase."""
        if not self.config.normalize:
            return chunk.new_ones(len(chunk), 1, 1)
        mean, own = (each.square().mean((1, 2), True).sqrt() for each in (chunk.mean(1, True), chunk))
        return torch.where(mean < _CANCELLED * own, own, mean) + _LEAST_SCALE

    def forward(self, audio: Tensor, codebooks: int, kept: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A training segment is one chunk."""
        scale = self._scale(audio)
        fake, commit = super().forward(audio / scale, codebooks, kept)
        return fake * scale, commit

    def scale_stage(self) -> Stage:
        return _Chunks(self.shape.chunk, self._scale, 1) if self.shape.chunk else super().scale_stage()

    def encoder_layers(self) -> list[Layer]:
        if self.shape.chunk is None:
            return outer_first(list(map(seanet_layer, self.encoder.layers)), self.device)

        def encoded(chunk: Tensor) -> Tensor:
            return self.encoder(chunk / self._scale(chunk))

        return [Layer(partial(_Chunks, self.shape.chunk, encoded, self.config.hidden_size))]

    def decoder_layers(self, length: int | None, scales: Tensor | None) -> list[Layer]:
        if self.shape.chunk is None:
            return outer_last(list(map(seanet_layer, self.decoder.layers)), self.device)
        if length is None or scales is None:
            raise UserError(
                "This model codes chunks one by one, each at its own scale. Give `decode` the audio's `length`, and "
                "the `scales` that `codec.scales(audio)` returns."
            )
        return [Layer(partial(_OverlapAdd, self, length, scales))]

    def quantized(self, latents: Tensor, codebooks: int, kept: Tensor | None = None) -> tuple[Tensor, Tensor]:
        chosen, errors = straight_through(latents, [entries for _, entries in self._stages(latents, codebooks)], kept)
        return chosen, torch.stack(errors).mean()

    def codes_of(self, latents: Tensor, codebooks: int) -> Tensor:
        return torch.stack([codes for codes, _ in self._stages(latents, codebooks)], 1)

    def _stages(self, latents: Tensor, codebooks: int) -> Iterable[tuple[Tensor, Tensor]]:
        """The class's own loop takes a bandwidth, which can round to another number of codebooks."""
        residual = latents.detach()
        for layer in self.quantizer.layers[:codebooks]:
            entries = layer.decode(codes := layer.encode(residual))
            residual = residual - entries
            yield codes, entries

    def latents_of(self, codes: Tensor) -> Tensor:
        return self.quantizer.decode(codes.transpose(0, 1))


class _Chunks:
    """Applies a function to each overlapping chunk, and joins its results, which have `size` channels."""

    def __init__(self, chunk: tuple[int, int], function: Callable[[Tensor], Tensor], size: int) -> None:
        (self._length, self._stride), self._function, self._size = chunk, function, size
        self._pending = torch.zeros(0)

    def __call__(self, piece: Tensor, last: bool) -> Tensor:
        pending, results = joined(self._pending, piece), [piece.new_zeros(len(piece), self._size, 0)]
        while pending.shape[-1] >= (1 if last else self._length):
            results.append(self._function(pending[..., : self._length].contiguous()))
            pending = pending[..., self._stride :]
        self._pending = pending.clone()
        return torch.cat(results, -1)


class _OverlapAdd:
    """Decodes each chunk by itself, and fades from one to the next with triangular weights."""

    def __init__(self, network: Encodec, length: int, scales: Tensor) -> None:
        shape = network.shape
        assert shape.chunk is not None
        self._frames = [math.ceil(chunk / shape.hop) for chunk in shape.chunks(length)]
        if not isinstance(scales, Tensor) or scales.ndim != 2 or scales.shape[1] != len(self._frames):
            raise UserError(f"{length} samples need scales of the shape [batch, {len(self._frames)}].")
        self._network, self._scales, self._stride = network, scales.to(network.device, torch.float32), shape.chunk[1]
        place = torch.linspace(0, 1, self._frames[0] * shape.hop + 2, device=network.device)[1:-1]
        self._weights = 0.5 - (place - 0.5).abs()
        self._done, self._pending = 0, torch.zeros(0)
        # The weighted audio that later chunks still add to, with the sum of its weights as one more channel.
        self._sums = self._scales.new_zeros(len(scales), shape.channels + 1, 0)

    def __call__(self, piece: Tensor, last: bool) -> Tensor:
        pending, results = joined(self._pending, piece), [self._sums[:, :-1, :0]]
        while self._done < len(self._frames) and pending.shape[-1] >= (frames := self._frames[self._done]):
            results.append(self._added(pending[..., :frames]))
            pending = pending[..., frames:]
        self._pending = pending
        if last and (pending.shape[-1] or self._done < len(self._frames)):
            raise UserError(f"Audio of this length has {sum(self._frames)} frames, and these codes do not.")
        return torch.cat(results, -1)

    def _added(self, latents: Tensor) -> Tensor:
        if len(latents) != len(self._scales):
            raise UserError(f"There are codes of {len(latents)} clip(s), and scales of {len(self._scales)}.")
        audio = self._network.decoder(latents) * self._scales[:, self._done, None, None]
        sums = F.pad(audio, (0, 0, 0, 1), value=1) * self._weights[: audio.shape[-1]]
        sums = sums + F.pad(self._sums, (0, sums.shape[-1] - self._sums.shape[-1]))
        self._done += 1
        certain = self._stride if self._done < len(self._frames) else sums.shape[-1]
        self._sums = sums[..., certain:]
        return sums[:, :-1, :certain] / sums[:, -1:, :certain]
