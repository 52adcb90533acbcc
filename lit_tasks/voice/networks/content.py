"""What is said: the codebook of speech units, and the encoder that joins units, phonemes and style."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_tasks.voice.networks.layers import conv, join_heads, split_heads
from lit_tasks.voice.versions import SYMBOL_COUNT, Size

_RELATIVE_REACH = 4


class Codebook(nn.Module):
    embed: Tensor

    def __init__(self, codes: int, width: int) -> None:
        super().__init__()
        # Only `embed` is used. The others belong to the file format.
        self.register_buffer("inited", torch.ones(1))
        self.register_buffer("cluster_size", torch.ones(codes))
        self.register_buffer("embed", torch.zeros(codes, width))
        self.register_buffer("embed_avg", torch.zeros(codes, width))

    def forward(self, vectors: Tensor) -> Tensor:
        """Return the nearest row's index for each of [..., width]."""
        return (self.embed.square().sum(1) - 2 * vectors @ self.embed.T).argmin(-1)

    def fit(self, vectors: Tensor, rounds: int = 10) -> None:
        """Place the rows by k-means."""
        order = torch.randperm(len(vectors), generator=torch.Generator().manual_seed(0))
        self.embed.copy_(vectors[order[torch.arange(len(self.embed)) % len(order)]])
        for _ in range(rounds):
            self.embed.copy_(self._means(vectors, self(vectors)))

    def _means(self, vectors: Tensor, codes: Tensor) -> Tensor:
        counts = codes.bincount(minlength=len(self.embed))[:, None]
        sums = torch.zeros_like(self.embed).index_add_(0, codes, vectors)
        return torch.where(counts > 0, sums / counts, self.embed)


class ContentEncoder(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        width, layers = size.content_width, size.content_layers
        self.ssl_proj = conv(size.unit_width, width)
        self.encoder_ssl = _Stack(width, layers)
        self.encoder_text = _Stack(width, 2 * layers)
        self.text_embedding = nn.Embedding(SYMBOL_COUNT, width)
        self.mrte = _Fusion(width, size.feature_width)
        self.encoder2 = _Stack(width, layers)
        self.proj = conv(width, 2 * width)  # in the weight files, and never called

    def forward(self, units: Tensor, mask: Tensor, text: Tensor, text_mask: Tensor, style: Tensor) -> Tensor:
        speech = self.encoder_ssl(self.ssl_proj(units * mask), mask)
        phonemes = self.encoder_text(self.text_embedding(text).mT, text_mask)
        return self.encoder2(self.mrte(speech, mask, phonemes, text_mask, style), mask)


class _Stack(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.attn_layers = nn.ModuleList(_Attention(width, 2, relative=True) for _ in range(layers))
        self.norm_layers_1 = nn.ModuleList(_ChannelNorm(width) for _ in range(layers))
        self.ffn_layers = nn.ModuleList(_FeedForward(width) for _ in range(layers))
        self.norm_layers_2 = nn.ModuleList(_ChannelNorm(width) for _ in range(layers))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = x * mask
        layers = zip(self.attn_layers, self.norm_layers_1, self.ffn_layers, self.norm_layers_2, strict=True)
        for attention, first_norm, feed_forward, second_norm in layers:
            x = first_norm(x + attention(x, mask, x, mask))
            x = second_norm(x + feed_forward(x, mask))
        return x * mask


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int, relative: bool) -> None:
        super().__init__()
        self.heads, self.relative = heads, relative
        if relative:
            shape, scale = (1, 2 * _RELATIVE_REACH + 1, width // heads), (width // heads) ** -0.5
            self.emb_rel_k = nn.Parameter(torch.empty(shape).normal_(std=scale))
            self.emb_rel_v = nn.Parameter(torch.empty(shape).normal_(std=scale))
        self.conv_q, self.conv_k, self.conv_v, self.conv_o = (conv(width, width) for _ in range(4))

    def forward(self, x: Tensor, mask: Tensor, source: Tensor, source_mask: Tensor) -> Tensor:
        queries = split_heads(self.conv_q(x).mT, self.heads)
        queries = queries * queries.shape[3] ** -0.5
        keys, values = (split_heads(layer(source).mT, self.heads) for layer in (self.conv_k, self.conv_v))
        logits = queries @ keys.mT
        if self.relative:
            near, inside = _neighbours(logits)
            logits = logits.scatter_add(3, near, queries @ self.emb_rel_k.mT * inside)
        weights = logits.masked_fill(~(mask.mT & source_mask)[:, None], -1e4).softmax(3)
        mixed = weights @ values
        if self.relative:
            mixed = mixed + (weights.gather(3, near) * inside) @ self.emb_rel_v
        return self.conv_o(join_heads(mixed).mT)


def _neighbours(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the positions within reach of each frame, and which of them exist."""
    frames, device = logits.shape[3], logits.device
    offsets = torch.arange(-_RELATIVE_REACH, _RELATIVE_REACH + 1, device=device)
    near = torch.arange(frames, device=device)[:, None] + offsets
    return near.clamp(0, frames - 1).expand(*logits.shape[:2], -1, -1), (near >= 0) & (near < frames)


class _ChannelNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma, self.beta = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.mT, self.gamma.shape, self.gamma, self.beta).mT


class _FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv_1, self.conv_2 = conv(width, 4 * width, 3), conv(4 * width, width, 3)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return self.conv_2(self.conv_1(x * mask).relu() * mask) * mask


class _Fusion(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.cross_attention = _Attention(inner, 4, relative=False)
        self.c_pre, self.text_pre, self.c_post = conv(width, inner), conv(width, inner), conv(inner, width)

    def forward(self, speech: Tensor, mask: Tensor, phonemes: Tensor, text_mask: Tensor, style: Tensor) -> Tensor:
        speech, phonemes = self.c_pre(speech), self.text_pre(phonemes)
        attended = self.cross_attention(speech * mask, mask, phonemes * text_mask, text_mask)
        return self.c_post((attended + speech + style) * mask)
