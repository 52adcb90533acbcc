"""The encoder, the quantizer and the decoder: all that using a codec needs."""

import itertools
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from lit_tasks.codec.networks import stages
from lit_tasks.codec.networks.architecture import Architecture
from lit_tasks.codec.networks.base import CodecNetwork, digest_of
from lit_tasks.codec.networks.layers import Conv, Elu, Normed, Recurrent, Residual, Up
from lit_tasks.codec.networks.quantizer import ResidualQuantizer, perplexity
from lit_tasks.codec.networks.stages import Kernel, Layer
from lit_tasks.codec.networks.streaming import outer_first, outer_last
from lit_tasks.console import progress
from lit_tasks.distributed import copy_from_first_rank, rank_of_ranks

_OUTPUT_GAIN = 0.3
# With fewer, k-means fits its sample so well that the later codebooks start far too small.
_VECTORS_AN_ENTRY = 8


class SEANet(CodecNetwork):
    """The layers are numbered as AcademiCodec and transformers number theirs."""

    shape: Architecture

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        style, top = (shape.causal, shape.padding), shape.width << len(shape.ratios)

        def memory() -> nn.Module:
            return Recurrent(top, shape.lstm_layers) if shape.lstm_layers else nn.Identity()

        self.encoder = nn.Sequential(Conv(1, shape.width, 7, 1, *style))
        for stage, ratio in enumerate(reversed(shape.ratios)):
            size = shape.width << stage
            self.encoder.extend([Residual(size, *style), Elu(), Conv(size, 2 * size, 2 * ratio, ratio, *style)])
        self.encoder.extend([memory(), Elu(), Conv(top, shape.latent_size, 7, 1, *style)])
        self.quantizer = ResidualQuantizer(shape)
        self.decoder = nn.Sequential(Conv(shape.latent_size, top, 7, 1, *style), memory())
        for stage, ratio in enumerate(shape.ratios):
            size = top >> stage
            self.decoder.extend([Elu(), Up(size, size // 2, ratio, shape.causal), Residual(size // 2, *style)])
        self.decoder.extend([Elu(), Conv(shape.width, 1, 7, 1, *style)])

    @torch.no_grad()
    def set_unit_gains(self) -> None:
        """Let the signal keep its size through the layers. With PyTorch's defaults the biases drown it."""
        for layer in self.modules():
            if isinstance(layer, Normed):
                gain = math.sqrt(layer.ratio / 2) if isinstance(layer, Up) else 1
                layer.bias.zero_()
                layer.weight_g.fill_(_OUTPUT_GAIN if layer is self.decoder[-1] else gain)

    def forward(self, audio: Tensor, codebooks: int, kept: Tensor | None = None) -> tuple[Tensor, Tensor]:
        quantized, commit = self.quantizer(self.encoder(audio), codebooks, kept)
        return self.decoder(quantized)[..., : audio.shape[-1]].float(), commit

    def encoder_layers(self) -> list[Layer]:
        return outer_first(list(map(_layer, self.encoder)), self.device)

    def decoder_layers(self, length: int | None, scales: Tensor | None) -> list[Layer]:
        return outer_last(list(map(_layer, self.decoder)), self.device)

    def quantized(self, latents: Tensor, codebooks: int, kept: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.quantizer(latents, codebooks, kept)

    def codes_of(self, latents: Tensor, codebooks: int) -> Tensor:
        return self.quantizer.encode(latents, codebooks)

    def latents_of(self, codes: Tensor) -> Tensor:
        return self.quantizer.decode(codes)

    def token_parts(self) -> list[nn.Module]:
        return [self.encoder, self.quantizer]

    def started(self) -> int:
        return self.quantizer.started()

    @property
    def _codebooks_learn(self) -> bool:
        """Running means have no `requires_grad` of their own, so they are frozen with the encoder."""
        return self.quantizer.training and any(parameter.requires_grad for parameter in self.encoder.parameters())

    @torch.no_grad()
    def start(self, batches: Iterator[Tensor], random: torch.Generator, batches_a_step: int, new_run: bool) -> None:
        """Give new codebooks their entries by k-means over many batches, and fit the statistics to this run."""
        quantizer = self.quantizer
        quantizer.forget_passes()
        unstarted = [codebook for codebook in quantizer.codebooks if not codebook.inited]
        new_run = new_run and self._codebooks_learn
        if not (new_run or unstarted):
            return
        audio = next(batches)
        frames = len(audio) * -(-audio.shape[-1] // self.shape.hop)
        if unstarted and rank_of_ranks()[0] == 0:
            count = -(-_VECTORS_AN_ENTRY * self.shape.codebook_size // frames)
            sample = progress(itertools.islice(batches, count), "Starting the codebooks", count, "batch")
            latents = [self.encoder(batch).transpose(0, 1).flatten(1) for batch in sample]
            quantizer.start(torch.cat(latents, 1)[None], random)
        for codebook in quantizer.codebooks if new_run else unstarted:
            codebook.assume_even_use(frames * batches_a_step)
        copy_from_first_rank(quantizer.state_dict().values())

    def after_step(self, revive_below: float) -> None:
        if not self._codebooks_learn:
            self.quantizer.forget_passes()
        with torch.autocast(self.device.type, enabled=False):
            self.quantizer.update(revive_below)

    def step_metrics(self) -> dict[str, Tensor]:
        if not self._codebooks_learn:
            return {}
        counts = torch.stack([codebook.cluster_size for codebook in self.quantizer.codebooks])
        return {"codebook_perplexity": perplexity(counts).min()}

    def fingerprint(self) -> bytes:
        return self._digest(parameter for part in self.token_parts() for parameter in part.parameters())

    def whole_fingerprint(self) -> bytes:
        return self._digest(self.parameters())

    def _digest(self, parameters: Iterable[Tensor]) -> bytes:
        shape, entries = self.shape, (codebook.embed for codebook in self.quantizer.codebooks)
        return digest_of(f"{shape.sample_rate} {shape.causal:d} {shape.padding}", (*parameters, *entries))


def _layer(module: nn.Module) -> Layer:
    if isinstance(module, Conv):
        sides = module.left, module.right
        return stages.convolution(Kernel(module.weight, module.bias, module.stride, *sides, module.padding))
    if isinstance(module, Up):
        sides = module.left, module.ratio - module.left
        return stages.transposed(Kernel(module.weight, module.bias, module.ratio, *sides))
    if isinstance(module, Residual):
        return stages.residual(list(map(_layer, module.block)), [_layer(module.shortcut)])
    return stages.recurrent(module) if isinstance(module, Recurrent) else stages.pointwise(module)
