"""Draw tokens for several texts at once, with a cache of keys and values that is allocated once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_tasks.errors import UserError, check_range
from lit_tasks.voice.gpt.batches import Example, TokenBatch, collate
from lit_tasks.voice.gpt.network import TokenNetwork

FEWEST_TOKENS, MOST_TOKENS = 11, 1500


@dataclass(frozen=True)
class Sampler:
    top_k: int = 15
    top_p: float = 1.0
    temperature: float = 1.0
    repetition_penalty: float = 1.35

    def __post_init__(self) -> None:
        check_range("top_k", self.top_k, 1)
        check_range("top_p", self.top_p, 0, 1)
        check_range("temperature", self.temperature, 0)
        check_range("repetition_penalty", self.repetition_penalty, 0, ends="(]")

    def penalised(self, logits: Tensor, seen: Tensor) -> Tensor:
        lowered = torch.where(logits < 0, logits * self.repetition_penalty, logits / self.repetition_penalty)
        return torch.where(seen, lowered, logits)

    def probabilities(self, logits: Tensor) -> Tensor:
        """Take penalised logits [rows, vocabulary]. Top-p comes before the temperature, as in the original."""
        if self.top_p < 1:
            ordered, order = logits.sort(descending=True)
            beyond = ordered.softmax(1).cumsum(1) > self.top_p
            beyond[:, 0] = False
            logits = logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
        logits = logits / max(self.temperature, 1e-5)
        least = logits.topk(min(self.top_k, logits.shape[1])).values[:, -1:]
        return logits.masked_fill(logits < least, -torch.inf).softmax(1)


class Request(NamedTuple):
    """A text to decode. `draws` gives each step a unit exponential for every token."""

    phonemes: Tensor
    bert: Tensor | None
    limit: int
    draws: Iterator[Tensor]


class Decoded(NamedTuple):
    """`stop` is "drawn" if the end was drawn, "argmax" if it was only the likeliest token, or "limit"."""

    tokens: Tensor
    stop: str


def seeded_draws(seed: int, vocabulary: int) -> Iterator[Tensor]:
    """They are made on the CPU, so that a seed means the same on every device."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield torch.empty(vocabulary).exponential_(generator=generator).clamp_(min=1e-20)


def decode(
    network: TokenNetwork, requests: Sequence[Request], prompt: Tensor, sampler: Sampler, codes: int | None = None
) -> list[Decoded]:
    """Continue one prompt for each text, as if it were alone. With `codes`, only tokens below that are drawn."""
    training = network.training
    try:
        with torch.no_grad(), torch.autocast(network.ar_predict_layer.weight.device.type, enabled=False):
            return _decode(network.eval(), requests, prompt.cpu(), sampler, min(codes or network.end, network.end))
    finally:
        network.train(training)


def _decode(
    network: TokenNetwork, requests: Sequence[Request], prompt: Tensor, sampler: Sampler, codes: int
) -> list[Decoded]:
    end = network.end
    cache, results = _Cache(network, requests, prompt), {}
    hidden = torch.cat([cache.read(row, request, prompt) for row, request in enumerate(requests)])
    rows = list(range(len(requests)))
    drawn = torch.empty(len(rows), max(request.limit for request in requests) + 1, dtype=torch.long)
    seen = torch.zeros(len(rows), end + 1, dtype=torch.bool).index_fill_(1, prompt, True)
    for step in range(drawn.shape[1]):
        logits = network.ar_predict_layer(hidden[:, 0]).float().cpu()
        if not logits.isfinite().all():
            raise UserError("The first stage's output is not finite. Its weights may be damaged.")
        logits[:, codes : end + (step < FEWEST_TOKENS)] = -torch.inf
        logits = sampler.penalised(logits, seen[rows])
        tokens = (sampler.probabilities(logits) / torch.stack([next(requests[row].draws) for row in rows])).argmax(1)
        drawn[rows, step], seen[rows, tokens] = tokens, True
        for place in reversed(range(len(rows))):
            token, best = int(tokens[place]), int(logits[place].argmax())
            if end in (token, best) or step == requests[rows[place]].limit:
                stop = "drawn" if token == end else "argmax" if best == end else "limit"
                results[rows[place]] = Decoded(drawn[rows[place], :step].clone(), stop)
                cache.drop(place)
                rows[place] = rows[-1]
                rows.pop()
        if not rows:
            break
        hidden = cache.advance(drawn[rows, step], len(prompt) + step)
    return [results[row] for row in range(len(requests))]


class _Cache:
    """Every layer's keys and values. Texts are padded on the left, so that each step writes one column."""

    def __init__(self, network: TokenNetwork, requests: Sequence[Request], prompt: Tensor) -> None:
        (width, heads, layers, _), weight = network.shape, network.ar_predict_layer.weight
        lengths = [len(request.phonemes) + len(prompt) for request in requests]
        self._network, self._device, self._rows, self._filled = network, weight.device, len(requests), max(lengths)
        room = self._filled + max(request.limit for request in requests)
        self._store = weight.new_empty(layers, 2, self._rows, heads, room, width // heads)
        self._mask = weight.new_zeros(self._rows, 1, 1, room)

    def read(self, row: int, request: Request, prompt: Tensor) -> Tensor:
        """Run one text and the prompt, which wastes no work on padding, and return the last position's output."""
        batch = collate([Example(request.phonemes.cpu(), prompt, request.bert)])
        hidden, mask = self._network.sequence(
            TokenBatch._make(part.to(self._device) if isinstance(part, Tensor) else part for part in batch)
        )
        start = self._filled - batch.longest
        self._store[:, :, row, :, :start], self._mask[row, ..., :start] = 0, -torch.inf
        for layer, store in zip(self._network.layers, self._store, strict=True):
            hidden = layer(hidden, partial(_attend, store[:, row : row + 1, :, start : self._filled], mask))
        return hidden[:, -1:]

    def advance(self, tokens: Tensor, position: int) -> Tensor:
        self._filled += 1
        hidden = self._network.embed_tokens(tokens[:, None].to(self._device), position)
        mask = self._mask[: self._rows, ..., : self._filled]
        for layer, store in zip(self._network.layers, self._store[:, :, : self._rows, :, : self._filled], strict=True):
            hidden = layer(hidden, partial(_attend, store, mask))
        return hidden

    def drop(self, row: int) -> None:
        """The last row takes a finished one's place."""
        self._rows -= 1
        if row < self._rows:
            self._store[:, :, row, :, : self._filled] = self._store[:, :, self._rows, :, : self._filled]
            self._mask[row] = self._mask[self._rows]


def _attend(store: Tensor, mask: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Put the new keys and values at the end of `store`, and attend to all of it."""
    all_keys, all_values = store
    all_keys[:, :, -keys.shape[2] :], all_values[:, :, -keys.shape[2] :] = keys, values
    return F.scaled_dot_product_attention(queries, all_keys, all_values, mask)
