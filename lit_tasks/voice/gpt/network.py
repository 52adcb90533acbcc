"""The transformer that reads phonemes and continues a sequence of tokens, under the original's parameter names."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_tasks.products import Linear, linear
from lit_tasks.voice.gpt.batches import BERT_WIDTH, TokenBatch
from lit_tasks.voice.versions import SYMBOL_COUNT

IGNORED = -100
# Takes queries, keys and values, each [batch, heads, positions, channels].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Shape(NamedTuple):
    """The defaults are the published network's. The last token of the vocabulary ends a sequence."""

    width: int = 512
    heads: int = 16
    layers: int = 24
    vocabulary: int = 1025


SHAPES = {"full": Shape(), "small": Shape(96, 4, 2), "tiny": Shape(32, 2, 1)}


class Scores(NamedTuple):
    """Sums over a batch. `hits` counts the tokens that are among the three largest logits."""

    loss: Tensor
    hits: Tensor


class TokenNetwork(nn.Module):
    def __init__(self, shape: Shape, dropout: float = 0.0) -> None:
        super().__init__()
        self.shape, self.end, self.dropout = shape, shape.vocabulary - 1, dropout
        self.bert_proj = nn.Linear(BERT_WIDTH, shape.width)
        self.ar_text_embedding = nn.ModuleDict({"word_embeddings": nn.Embedding(SYMBOL_COUNT, shape.width)})
        self.ar_text_position = _Position(shape.width)
        self.ar_audio_embedding = nn.ModuleDict({"word_embeddings": nn.Embedding(shape.vocabulary, shape.width)})
        self.ar_audio_position = _Position(shape.width)
        first = Layer(shape, dropout)
        self.h = nn.ModuleDict({"layers": nn.ModuleList(copy.deepcopy(first) for _ in range(shape.layers))})
        self.ar_predict_layer = nn.Linear(shape.width, shape.vocabulary, bias=False)

    @property
    def layers(self) -> nn.ModuleList:
        return cast(nn.ModuleList, self.h["layers"])

    def embed_text(self, phonemes: Tensor, bert: Tensor) -> Tensor:
        return self.ar_text_position(self.ar_text_embedding["word_embeddings"](phonemes) + self.bert_proj(bert))

    def embed_tokens(self, tokens: Tensor, start: int = 0) -> Tensor:
        return self.ar_audio_position(self.ar_audio_embedding["word_embeddings"](tokens), start)

    def sequence(self, batch: TokenBatch) -> tuple[Tensor, Tensor]:
        """Return the layers' input, and the mask of what each position sees.

        Each example's tokens follow its own last phoneme, so all padding comes last, where nothing real can see it.
        """
        both = torch.cat([self.embed_text(batch.phonemes, batch.bert), self.embed_tokens(batch.tokens)], 1)
        places, counts = torch.arange(batch.longest, device=both.device), batch.phoneme_counts[:, None]
        is_text = places < counts
        joined = _pick(both, torch.where(is_text, places, places - counts + batch.phonemes.shape[1]))
        return F.dropout(joined, self.dropout, self.training), is_text[:, None, None] | (places <= places[:, None])

    def forward(self, batch: TokenBatch) -> Tensor:
        """Return the logits [batch, tokens + 1, vocabulary] of each token and of the end."""
        hidden, mask = self.sequence(batch)
        attend = partial(F.scaled_dot_product_attention, attn_mask=mask, dropout_p=self.dropout * self.training)
        for layer in self.layers:
            hidden = layer(hidden, attend)
        steps = torch.arange(batch.tokens.shape[1] + 1, device=hidden.device)
        return self.ar_predict_layer(_pick(hidden, batch.phoneme_counts[:, None] - 1 + steps))

    def targets(self, batch: TokenBatch) -> Tensor:
        tokens, counts = F.pad(batch.tokens, (0, 1)), batch.token_counts[:, None]
        steps = torch.arange(tokens.shape[1], device=tokens.device)
        return tokens.masked_fill(steps == counts, self.end).masked_fill(steps > counts, IGNORED)

    def score(self, batch: TokenBatch) -> Scores:
        logits, targets = self(batch).float().flatten(0, 1), self.targets(batch).flatten()
        found = (logits.detach().topk(3).indices == targets[:, None]).any(1)
        loss = F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")
        return Scores(loss, (found & (targets != self.end)).sum())


def _pick(sequences: Tensor, places: Tensor) -> Tensor:
    return sequences.gather(1, places.clamp(max=sequences.shape[1] - 1)[..., None].expand(-1, -1, sequences.shape[2]))


class _Position(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width, self.alpha = width, nn.Parameter(torch.ones(1))

    def forward(self, x: Tensor, start: int = 0) -> Tensor:
        rates = (torch.arange(0, self.width, 2, device=x.device) * (-math.log(10_000) / self.width)).exp()
        angles = torch.arange(start, start + x.shape[1], device=x.device)[:, None] * rates
        return x + self.alpha * torch.stack([angles.sin(), angles.cos()], 2).flatten(1)


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = Linear(width, width)
        nn.init.zeros_(self.out_proj.bias)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        parts = linear(x, self.in_proj_weight, self.in_proj_bias).unflatten(2, (3, self.heads, -1))
        return self.out_proj(attend(*parts.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    """It normalises after each sum."""

    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        width, self.dropout = shape.width, dropout
        self.self_attn = _Attention(width, shape.heads)
        self.linear1, self.linear2 = Linear(width, 4 * width), Linear(4 * width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        x = self.norm1(x + self._dropped(self.self_attn(x, attend)))
        return self.norm2(x + self._dropped(self.linear2(self._dropped(self.linear1(x).relu_()))))

    def _dropped(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout) if self.training else x
