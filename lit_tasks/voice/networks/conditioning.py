"""The WaveNet that turns content at the mel's rate, and the style, into the velocity network's features."""

import torch
from torch import Tensor, nn

from lit_tasks.voice.networks.layers import NormedConv, conv


class Conditioner(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.pre = conv(width, width)
        self.enc = _WaveNet(width, layers)
        self.proj = conv(width, width)

    def forward(self, x: Tensor, mask: Tensor, style: Tensor) -> Tensor:
        return self.proj(self.enc(self.pre(x) * mask, mask, style)) * mask


class _WaveNet(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.in_layers = nn.ModuleList(NormedConv(width, 2 * width, 5) for _ in range(layers))
        self.res_skip_layers = nn.ModuleList(
            NormedConv(width, width if layer == layers - 1 else 2 * width) for layer in range(layers)
        )
        self.cond_layer = NormedConv(width, 2 * width * layers)

    def forward(self, x: Tensor, mask: Tensor, style: Tensor) -> Tensor:
        width, total = x.shape[1], torch.zeros_like(x)
        styles = self.cond_layer(style).split(2 * width, 1)
        for widen, mix, offset in zip(self.in_layers, self.res_skip_layers, styles, strict=True):
            signal, gate = (widen(x) + offset).chunk(2, 1)
            *residual, skip = mix(signal.tanh() * gate.sigmoid()).split(width, 1)
            total = total + skip
            if residual:
                x = (x + residual[0]) * mask
        return total * mask
