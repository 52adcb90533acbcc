"""A codec's generator as a chain of layers, for `lightning schedule`. The discriminators are no part of the chain."""

from functools import partial

import torch
from torch import Tensor, nn

from lit_tasks.codec.losses import CodecLoss
from lit_tasks.codec.networks.quantizer import ResidualQuantizer
from lit_tasks.codec.networks.seanet import SEANet
from schedule_model import LayeredModel


def layered(generator: SEANet, objective: CodecLoss, micro_batch_size: int, length: int | None) -> LayeredModel:
    generator.train()
    audio = torch.randn(micro_batch_size, 1, length or generator.shape.sample_rate) / 10
    layers = _with_weights("encoder", generator.encoder) | {"quantizer": _Quantized(generator.quantizer)}
    layers |= _with_weights("decoder", generator.decoder)
    return LayeredModel(layers, audio, audio, partial(_reconstruction_loss, objective))


def _with_weights(name: str, stack: nn.Sequential) -> dict[str, nn.Module]:
    """Join each activation to the layer after it."""
    layers: dict[str, nn.Module] = {}
    waiting: list[nn.Module] = []
    for place, layer in enumerate(stack):
        waiting.append(layer)
        if next(layer.parameters(), None) is not None:
            layers[f"{name}.{place}"], waiting = nn.Sequential(*waiting), []
    return layers


class _Quantized(nn.Module):
    def __init__(self, quantizer: ResidualQuantizer) -> None:
        super().__init__()
        self.quantizer = quantizer

    def forward(self, latents: Tensor) -> Tensor:
        quantized, _ = self.quantizer(latents, len(self.quantizer.codebooks))
        self.quantizer.forget_passes()
        return quantized


def _reconstruction_loss(objective: CodecLoss, output: Tensor, audio: Tensor) -> Tensor:
    return objective.to(output.device).reconstruction(audio.float(), output[..., : audio.shape[-1]].float())
