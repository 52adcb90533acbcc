"""The first stage as a chain of layers, for `lightning schedule`: a step on unpadded clips."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_tasks.voice.gpt.batches import BERT_WIDTH
from lit_tasks.voice.gpt.network import TokenNetwork
from lit_tasks.voice.versions import SYMBOL_COUNT
from schedule_model import LayeredModel

# Five seconds, and about as many phonemes as are spoken in them.
_TOKENS, _TOKENS_A_PHONEME = 125, 2


def layered(network: TokenNetwork, count: int, length: int | None) -> LayeredModel:
    tokens = torch.randint(network.end, (count, length or _TOKENS))
    phonemes = torch.randint(SYMBOL_COUNT, (count, text := 1 + tokens.shape[1] // _TOKENS_A_PHONEME))
    layers: dict[str, nn.Module] = {"embedding": _Embedding(network.train())}
    layers |= {f"block.{number}": _Block(layer, text, network.dropout) for number, layer in enumerate(network.layers)}
    layers["head"] = _Head(network.ar_predict_layer, text)
    inputs = phonemes, torch.randn(count, text, BERT_WIDTH), tokens
    return LayeredModel(layers, inputs, F.pad(tokens, (0, 1), value=network.end), _loss)


class _Embedding(nn.Module):
    def __init__(self, network: TokenNetwork) -> None:
        super().__init__()
        self.bert, self.dropout = network.bert_proj, nn.Dropout(network.dropout)
        self.phonemes, self.text_position = network.ar_text_embedding["word_embeddings"], network.ar_text_position
        self.tokens = nn.Sequential(network.ar_audio_embedding["word_embeddings"], network.ar_audio_position)

    def forward(self, phonemes: Tensor, bert: Tensor, tokens: Tensor) -> Tensor:
        text = self.text_position(self.phonemes(phonemes) + self.bert(bert))
        return self.dropout(torch.cat([text, self.tokens(tokens)], 1))


class _Block(nn.Module):
    def __init__(self, layer: nn.Module, text: int, dropout: float) -> None:
        super().__init__()
        self.layer, self.text, self.dropout = layer, text, dropout

    def forward(self, hidden: Tensor) -> Tensor:
        places = torch.arange(hidden.shape[1], device=hidden.device)
        mask = (places < self.text) | (places <= places[:, None])
        dropout = self.dropout * self.training
        return self.layer(hidden, partial(F.scaled_dot_product_attention, attn_mask=mask, dropout_p=dropout))


class _Head(nn.Module):
    def __init__(self, projection: nn.Module, text: int) -> None:
        super().__init__()
        self.projection, self.text = projection, text

    def forward(self, hidden: Tensor) -> Tensor:
        return self.projection(hidden[:, self.text - 1 :])


def _loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float().flatten(0, 1), target.flatten())
