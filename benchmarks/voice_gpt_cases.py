"""The first stage's cases, at full size. Both sides have the same weights and draws, and must give the same results."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from benchmarks.harness import Case, Clock

_PEER = "GPT-SoVITS's procedure, rewritten"
# The phonemes of the reference and each text together; the reference's 6 s; and 4 s of speech.
_TEXTS, _PROMPT, _TOKENS = (90, 78, 102, 90), 150, 100
_RATE = 0.002


def cases() -> Iterator[Case]:
    for name, target, texts in (("voice-decode-one", 1.0, _TEXTS[:1]), ("voice-decode-four", 1.3, _TEXTS)):
        yield Case(name, _PEER, partial(_decode, texts, True), partial(_decode, texts, False), target, rounds=3)
    # Every fourth update also changes the tensors' sizes.
    sides = partial(_update, True), partial(_update, False)
    yield Case("voice-gpt-update", _PEER, *sides, 3.0, rounds=3, weights=(0.25,) * 4)


def _network(device: str) -> Any:
    import torch

    from lit_tasks.voice.gpt.network import Shape, TokenNetwork

    torch.manual_seed(0)
    network = TokenNetwork(Shape()).eval()
    network.ar_predict_layer.weight.data[-1] = 0  # so that no text ends early
    return network.to(device)


def _decode(texts: Sequence[int], ours: bool, clock: Clock) -> None:
    import torch

    from benchmarks import voice_gpt_baseline
    from lit_tasks.voice.gpt import decoding

    network, sampler, prompt = _network(clock.device), decoding.Sampler(), torch.randint(1024, (_PROMPT,))
    inputs = [(torch.randint(732, (count,)), torch.randn(1024, count)) for count in texts]
    for _ in clock:
        requests = [
            decoding.Request(phonemes, bert, _TOKENS, decoding.seeded_draws(seed, 1025))
            for seed, (phonemes, bert) in enumerate(inputs)
        ]
        if ours:
            tokens = torch.stack([each.tokens for each in decoding.decode(network, requests, prompt, sampler)])
        else:
            tokens = voice_gpt_baseline.decode(network, requests, prompt, sampler)
    clock.results.update(tokens=tokens.numel(), sum_of_tokens=int(tokens.sum()))


def _update(ours: bool, clock: Clock) -> None:
    import torch

    from benchmarks.voice_gpt_baseline import StackedAdam
    from lit_tasks.voice.gpt.optimizer import ScaledAdam

    weights = list(_network(clock.device).parameters())
    for each in weights:
        each.grad = torch.randn_like(each)
    optimizer, start = (
        (ScaledAdam if ours else StackedAdam)(weights, _RATE),
        [each.detach().clone() for each in weights],
    )
    for _ in clock:
        optimizer.step()
    clock.results["change"] = sum(float(each.detach().dist(old)) for each, old in zip(weights, start, strict=True))
