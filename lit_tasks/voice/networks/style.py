"""The style encoder: one vector for a clip's voice, from its spectrogram."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_tasks.voice.networks.layers import Dropout, conv, join_heads, nested, split_heads
from lit_tasks.voice.versions import SPECTRUM_BINS


class StyleEncoder(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.spectral = nn.Sequential(
            *(nested("fc", nn.Linear(SPECTRUM_BINS, width)), nn.Mish(), Dropout()),
            *(nested("fc", nn.Linear(width, width)), nn.Mish(), Dropout()),
        )
        self.temporal = nn.Sequential(_GatedConv(width), _GatedConv(width))
        self.slf_attn = _SelfAttention(width)
        self.fc = nested("fc", nn.Linear(width, outputs))

    def forward(self, spectrum: Tensor, mask: Tensor) -> Tensor:
        """Turn [batch, bins, frames] into [batch, outputs, 1]."""
        # The convolutions see the padding, as they did when the published weights were trained.
        x = self.temporal(self.spectral((spectrum * mask).mT).mT) * mask
        x = self.fc(self.slf_attn(x.mT, mask)).mT
        return (x * mask).sum(2, keepdim=True) / mask.sum(2, keepdim=True)


class _GatedConv(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nested("conv", conv(width, 2 * width, 5))
        self.dropout = Dropout()

    def forward(self, x: Tensor) -> Tensor:
        return x + self.dropout(F.glu(self.conv1(x), 1))


class _SelfAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.w_qs, self.w_ks, self.w_vs, self.fc = (nn.Linear(width, width) for _ in range(4))
        self.dropout = Dropout()

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        queries, keys, values = (split_heads(layer(x), 2) for layer in (self.w_qs, self.w_ks, self.w_vs))
        scale = x.shape[2] ** -0.5  # by the whole width, not a head's
        if self.training:  # written out, since MPS has no attention with dropout for frozen weights
            logits = (queries * scale**0.5) @ (keys.mT * scale**0.5)
            mixed = F.dropout(logits.masked_fill(~mask[:, None], -torch.inf).softmax(3), Dropout.rate) @ values
        else:
            mixed = F.scaled_dot_product_attention(queries, keys, values, mask[:, None], scale=scale)
        return x + self.dropout(self.fc(join_heads(mixed)))
