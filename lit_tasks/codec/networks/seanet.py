"""The encoder, the quantizer and the decoder: all that using a codec needs."""

import hashlib
import math

import torch
from torch import Tensor, nn

from lit_tasks.codec.networks.architecture import Architecture
from lit_tasks.codec.networks.layers import Conv, Elu, Normed, Recurrent, Residual, Up
from lit_tasks.codec.networks.quantizer import ResidualQuantizer

_OUTPUT_GAIN = 0.3


class SEANet(nn.Module):
    """The layers are numbered as AcademiCodec and transformers number theirs."""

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
        """Return the reconstruction, at the input's length, and the commitment loss."""
        quantized, commit = self.quantizer(self.encoder(audio), codebooks, kept)
        return self.decoder(quantized)[..., : audio.shape[-1]].float(), commit

    def fingerprint(self) -> bytes:
        """Identify what the model computes, whatever its tensors are called and whichever file it came from."""
        shape = self.shape
        digest = hashlib.sha256(f"{shape.sample_rate} {shape.causal:d} {shape.padding}".encode())
        for tensor in (*self.parameters(), *(codebook.embed for codebook in self.quantizer.codebooks)):
            digest.update(tensor.detach().float().cpu().numpy().astype("<f4", copy=False).tobytes())
        return digest.digest()
