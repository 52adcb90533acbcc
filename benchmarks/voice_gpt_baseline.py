"""GPT-SoVITS's procedures for the first stage, written again on our network's weights: decoding, and ScaledAdam."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_tasks.voice.gpt.decoding import FEWEST_TOKENS, Request, Sampler
from lit_tasks.voice.gpt.network import TokenNetwork


@torch.no_grad()
def decode(network: TokenNetwork, requests: Sequence[Request], prompt: Tensor, sampler: Sampler) -> Tensor:
    """It pads the texts before reading them, and copies the cache at each step. The texts must not end early."""
    device, rows = network.ar_predict_layer.weight.device, len(requests)
    longest, texts = max(len(request.phonemes) for request in requests), []
    for phonemes, bert, *_ in requests:
        assert bert is not None
        text = network.embed_text(phonemes[None].to(device), bert.T[None].to(device))
        texts.append(F.pad(text, (0, 0, longest - len(phonemes), 0)))
    tokens = prompt.to(device).expand(rows, -1)
    hidden = torch.cat([torch.cat(texts), network.embed_tokens(tokens)], 1)
    places = torch.arange(hidden.shape[1], device=device)
    real = places >= torch.tensor([[longest - len(request.phonemes)] for request in requests], device=device)
    mask: Any = ((places < longest) | (places <= places[:, None])) & real[:, None, None]
    caches: list[list[Tensor]] = [[] for _ in network.layers]
    for step in range(requests[0].limit + 1):
        for layer, cache in zip(network.layers, caches, strict=True):
            hidden = _layer(layer, hidden, cache, mask)
        logits = network.ar_predict_layer(hidden[:, -1])
        if step < FEWEST_TOKENS:
            logits[:, -1] = -torch.inf
        logits = sampler.penalised(logits, torch.zeros_like(logits, dtype=torch.bool).scatter(1, tokens, True))
        draws = torch.stack([next(request.draws) for request in requests]).to(device)
        tokens = torch.cat([tokens, (sampler.probabilities(logits) / draws).argmax(1, keepdim=True)], 1)
        assert network.end not in tokens[:, -1] and network.end not in logits.argmax(1)
        hidden, real = network.embed_tokens(tokens[:, -1:], tokens.shape[1] - 1), F.pad(real, (0, 1), value=True)
        mask = real[:, None, None] if rows > 1 else None
    return tokens[:, len(prompt) : -1]


def _layer(layer: Any, x: Tensor, cache: list[Tensor], mask: Tensor | None) -> Tensor:
    attention = layer.self_attn
    queries, *new = F.linear(x, attention.in_proj_weight, attention.in_proj_bias).chunk(3, 2)
    cache[:] = [torch.cat(pair, 1) for pair in zip(cache, new, strict=True)] if cache else new
    queries, keys, values = (each.unflatten(2, (attention.heads, -1)).transpose(1, 2) for each in (queries, *cache))
    mixed = F.scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2).flatten(2)
    x = layer.norm1(x + _plain(attention.out_proj, mixed))
    return layer.norm2(x + _plain(layer.linear2, _plain(layer.linear1, x).relu()))


def _plain(layer: Any, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight, layer.bias)


class StackedAdam:
    """At each update it stacks the tensors of one shape and their gradients, and then copies the results back."""

    def __init__(self, parameters: Iterable[Tensor], rate: float) -> None:
        self._groups: dict[torch.Size, list[Any]] = defaultdict(list)
        for parameter in parameters:
            self._groups[parameter.shape].append(parameter)
        self._states: list[dict[str, Tensor]] = [{} for _ in self._groups]
        self._rate, self._step = rate, 0
        self.norms: list[Tensor] = []

    @torch.no_grad()
    def step(self) -> None:
        groups = list(self._groups.values())
        stacks = [(torch.stack(group).flatten(1), torch.stack([p.grad for p in group]).flatten(1)) for group in groups]
        if self._step:  # for the clipping, which begins after 1000 updates
            scaled = (gradients * state["size"] for (_, gradients), state in zip(stacks, self._states, strict=True))
            self.norms.append(torch.stack([(each**2).sum() for each in scaled]).sum().sqrt())
        self._step += 1
        for group, (values, gradients), state in zip(groups, stacks, self._states, strict=True):
            self._update(values, gradients, state)
            for parameter, value in zip(group, values, strict=True):
                parameter.copy_(value.view_as(parameter))

    def _update(self, values: Tensor, gradients: Tensor, state: dict[str, Tensor]) -> None:
        step, rate = self._step, self._rate
        if not state:
            state.update(velocity=torch.zeros_like(values), square=torch.zeros_like(values), size=_sizes(values))
            state.update(recent=values.new_zeros(4, len(values), 1), size_square=values.new_zeros(len(values), 1))
        velocity, correction = state["velocity"].mul_(0.9), 1 - 0.95**step
        square = state["square"].mul_(0.95).addcmul_(gradients, gradients, value=0.05)
        if values.shape[1] == 1:
            velocity.add_(gradients / ((square / correction).sqrt() + 1e-8), alpha=-0.01 * rate)
            values.clamp_(-10, 10).add_(velocity)
            return
        state["recent"][(step - 1) % 4] = (values * gradients).sum(1, keepdim=True)
        if step % 4 == 0:
            size = state["size"] = _sizes(values)
            spread = state["size_square"].lerp_((state["recent"] ** 2).mean(0), 1 - 0.95**4).sqrt() + 1e-8
            growth = -0.1 * rate * math.sqrt(correction) * state["recent"].sum(0) / spread
            velocity.add_(values * growth.masked_fill(size < 1e-5, 0).masked_fill(size > 3, -0.4 * rate), alpha=0.1)
        spread = (square * (1 / correction) if correction < 0.99 else square).sqrt().add_(1e-8)
        values.add_(velocity.add_(gradients / spread * (-0.1 * rate * state["size"].clamp(min=1e-5))))


def _sizes(values: Tensor) -> Tensor:
    return (values**2).mean(1, keepdim=True).sqrt()
