"""A clip as the first stage takes it, and batches of them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

BERT_WIDTH = 1024
TOKENS_A_SECOND = 25
# Phonemes a second. Outside these, a text and its sound do not belong together.
SLOWEST, FASTEST = 3, 25


class Example(NamedTuple):
    """`bert` is [1024, phonemes], or None for zeros."""

    phonemes: Tensor
    tokens: Tensor
    bert: Tensor | None = None


class TokenBatch(NamedTuple):
    """Examples padded on the right.

    Attributes:
        bert: [batch, phonemes, 1024].
        longest: The most phonemes and tokens that one example has together.
        predictions: The number of tokens, and one end for each example.
    """

    phonemes: Tensor
    tokens: Tensor
    bert: Tensor
    phoneme_counts: Tensor
    token_counts: Tensor
    longest: int
    predictions: int


def collate(examples: Sequence[Example]) -> TokenBatch:
    phonemes, tokens = [each.phonemes for each in examples], [each.tokens for each in examples]
    bert = torch.zeros(len(examples), max(map(len, phonemes)), BERT_WIDTH)
    for row, each in zip(bert, examples, strict=True):
        if each.bert is not None:
            row[: len(each.phonemes)] = each.bert.T
    return TokenBatch(
        phonemes=pad_sequence(phonemes, batch_first=True),
        tokens=pad_sequence(tokens, batch_first=True),
        bert=bert,
        phoneme_counts=torch.tensor(list(map(len, phonemes))),
        token_counts=torch.tensor(list(map(len, tokens))),
        longest=max(len(each.phonemes) + len(each.tokens) for each in examples),
        predictions=sum(map(len, tokens)) + len(examples),
    )


def pace(phonemes: int, tokens: int) -> float:
    """Return the phonemes a second."""
    return TOKENS_A_SECOND * phonemes / max(tokens, 1)
