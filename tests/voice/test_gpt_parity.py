"""The first stage and the path from text to mel, against the original's outputs. The full size is `slow`."""

import re

import numpy as np
import pytest
import torch

import lit_tasks
from datamodules.voice.splits import repeats
from datamodules.voice.token_clips import selection_fault
from lit_tasks.voice import flow, speaking, spectra, splitting
from lit_tasks.voice.gpt import decoding
from lit_tasks.voice.gpt.batches import Example, collate
from lit_tasks.voice.gpt.bert import Bert, Span
from lit_tasks.voice.gpt.network import Shape, TokenNetwork
from lit_tasks.voice.gpt.optimizer import ScaledAdam
from lit_tasks.voice.gpt.tokens import Tokenizer
from lit_tasks.voice.synthesis import Sampling
from lit_tasks.voice.text import read_runs
from tests.helpers import relative_error
from tests.reference.weights import noise
from tests.voice import helpers
from tests.voice.gpt_helpers import adjusted, arrays, cases, features, request, write_bert, write_gpt

SETTINGS = ("top_k", "top_p", "temperature", "repetition_penalty")


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    weights = {key: adjusted(key, shape) for key, shape in cases("model.keys").items()}
    path = write_gpt(tmp_path_factory.mktemp("models") / "s1v3.ckpt", weights)
    task = lit_tasks.VoiceGPT(path).eval()
    task.adapt_to({})
    path.unlink()
    return task


def examples(expected):
    for number in range(3):
        phones, tokens, name, span = (
            expected[f"{key}_{number}"] for key in ("phones", "tokens", "bert_name", "bert_span")
        )
        yield Example(phones, tokens, features(name, span, len(phones)))


def test_the_keys_are_the_originals():
    with torch.device("meta"):
        weights = TokenNetwork(Shape()).state_dict()
    assert [(f"model.{key}", list(value.shape)) for key, value in weights.items()] == list(cases("model.keys").items())
    assert sum(value.numel() for value in weights.values()) == 77_606_402


@pytest.mark.slow
@torch.no_grad()
def test_logits_and_losses_alone_and_in_a_batch(gpt):
    expected = arrays("model")
    clips = list(examples(expected))
    together = gpt.model(collate(clips))
    for number, clip in enumerate(clips):
        for logits in (gpt.model(collate([clip]))[0], together[number, : len(clip.tokens) + 1]):
            assert relative_error(logits[:, ::8], expected[f"logits_{number}_s"]) < 1e-4
            assert torch.equal(logits.argmax(1), expected[f"argmax_{number}"])
        loss, hits = gpt.model.score(collate([clip]))
        assert relative_error(loss, expected[f"loss_{number}"]) < 1e-4
        assert hits / len(clip.tokens) == pytest.approx(float(expected[f"top3_{number}"]))
    names = {f"layer{number}_0_s": f"h.layers.{number}" for number in (0, 11, 23)}
    logits, seen = helpers.outputs_of(gpt.model, names, lambda: gpt.model(collate(clips[:1])))
    assert relative_error(logits[0], expected["logits_0"]) < 1e-4
    for name, value in (seen | {"input_0_s": gpt.model.sequence(collate(clips[:1]))[0]}).items():
        assert relative_error(value[0, :, ::8], expected[name]) < 1e-4, name


@pytest.mark.slow
def test_a_batchs_gradients_are_the_sum_of_its_clips(gpt):
    expected = arrays("model")
    loss = gpt.model.score(collate(list(examples(expected)))).loss
    assert relative_error(loss, sum(expected[f"loss_{number}"] for number in range(3))) < 1e-4
    weights = dict(gpt.named_parameters())
    found = dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))
    ordered = [found[name].flatten() for name in expected["grad_names"]]
    assert len(ordered) == 295
    assert (torch.stack([each.norm() for each in ordered]) / expected["grad_norms"] - 1).abs().max() < 1e-2
    assert relative_error(torch.stack([each[:8].expand(8) for each in ordered]), expected["grad_heads"]) < 1e-2
    whole = {
        "grad_bert_proj_bias": found["model.bert_proj.bias"],
        "grad_in_proj_bias_0": found["model.h.layers.0.self_attn.in_proj_bias"],
        "grad_audio_embedding_row": found["model.ar_audio_embedding.word_embeddings.weight"][expected["tokens_0"][0]],
    }
    for name, value in whole.items():
        assert relative_error(value, expected[name]) < 1e-2, name


def decoded(gpt, group):
    sampler, prompt = decoding.Sampler(*map(group[0].get, SETTINGS)), torch.tensor(group[0]["prompt"], dtype=torch.long)
    return [
        (each.tokens.tolist(), each.stop)
        for each in decoding.decode(gpt.model, [*map(request, group)], prompt, sampler)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("case", cases("decoding"), ids=lambda case: case["name"])
def test_decoding(gpt, case):
    assert decoded(gpt, [case]) == [(case["tokens"], case["stop"])]


@pytest.mark.slow
def test_decoding_in_a_batch_and_through_generate(gpt):
    group = [case for case in cases("decoding") if case["name"].startswith("batch_")]
    assert len(group) == 3 and decoded(gpt, group) == [(case["tokens"], case["stop"]) for case in group]
    phonemes, bert, limit, _ = request(group[0])
    tokens = gpt.generate(phonemes, torch.tensor(group[0]["prompt"]), bert, top_k=1, max_tokens=limit)
    assert tokens.tolist() == group[0]["tokens"]


@pytest.mark.slow
@torch.no_grad()
def test_from_text_to_mel(gpt):
    expected, network = arrays("pipeline"), helpers.full_network("v4", helpers.stand_in_base())

    def encoder(samples):
        assert len(samples) == expected["encoder_samples"]
        return noise(expected["reference_name"], (1, 768, (len(samples) - 80) // 320))[0]

    pcm = np.resize(helpers.arrays("audio")["pcm_0"].numpy(), int(expected["reference_samples"]))
    said = splitting.with_stop(expected["reference_text"], "en")
    reference = speaking.Reference(torch.from_numpy(pcm) / 32768, speaking.Piece.of(said, read_runs(said, "en")))
    delivery = speaking.Delivery(decoding.Sampler(top_k=1), Sampling(1))
    narrator = speaking.Narrator(gpt.model, network, encoder, None, reference, delivery)
    assert torch.equal(reference.transcript.phonemes, expected["reference_phones"])
    assert torch.equal(narrator.prompt_tokens, expected["reference_tokens"])
    pieces, prompt = speaking.read_pieces(expected["text"], "en", "cut5"), narrator.prompt
    assert [piece.text for piece in pieces] == [text.strip() for text in expected["pieces"]]
    for number, (piece, result) in enumerate(
        zip(pieces, narrator.draw(pieces, limit=int(expected["limit"])), strict=True)
    ):
        assert torch.equal(piece.phonemes, expected[f"phones_{number}"])
        assert torch.equal(result.tokens, expected[f"tokens_{number}"])
        own = narrator.features(piece, result.tokens)
        assert relative_error(own[0, ::8], expected[f"features_{number}_s"]) < 1e-4
        joined = torch.cat([prompt.features, own], 2)
        start = noise(f"{expected['flow_name']}.{number}", (1, 100, joined.shape[2]))
        mel = flow.sample(network.velocity, joined, prompt.mel, start, 1, 0.0)[0, :, -own.shape[2] :]
        assert relative_error(spectra.log_mel(mel)[::2], expected[f"mel_{number}_s"]) < 1e-4


@pytest.mark.parametrize("number", range(9))
def test_the_sampler(number):
    expected = arrays("sampler")
    top_k, *rest = expected[f"settings_{number}"].tolist()
    sampler, wanted = decoding.Sampler(int(top_k), *rest), expected[f"probabilities_{number}"]
    seen = torch.isin(torch.arange(1025), expected[f"previous_{number}"])
    (found,) = sampler.probabilities(sampler.penalised(expected[f"logits_{number}"][None], seen))
    assert torch.equal(found > 0, wanted > 0) and relative_error(found, wanted) < 1e-4


def test_the_optimizer():
    expected = arrays("optimizer")
    values = {name: expected[f"{name}_0"].clone() for name in ("matrix", "vector", "large", "zero", "scalar")}
    gradients = {name: noise(f"ref.{name}.gradients", (120, *value.shape)) + 0.5 for name, value in values.items()}
    optimizer, compared = ScaledAdam(values.values()), 0
    for step, rate in enumerate(expected["rates"].tolist()):
        optimizer.param_groups[0]["lr"] = rate
        for name, value in values.items():
            value.grad = gradients[name][step]
        optimizer.step()
        for name in (name for name in values if f"{name}_{step + 1}" in expected):
            start, compared = expected[f"{name}_0"], compared + 1
            assert relative_error(values[name] - start, expected[f"{name}_{step + 1}"] - start) < 1e-3, (name, step)
    assert compared == 25


def test_tokens():
    expected, tokenizer = (
        arrays("tokens"),
        Tokenizer(helpers.stand_in_base(lambda key: key.startswith(("ssl_", "quant")))),
    )
    for number in (0, 1):
        speech = noise(expected[f"name_{number}"], (1, 768, int(expected[f"frames_{number}"])))[0]
        assert torch.equal(tokenizer(speech), expected[f"tokens_{number}"])


def test_bert_features(tmp_path):
    expected, bert = arrays("bert"), Bert(str(write_bert(tmp_path, 32, 4)), "--bert", 32)
    found = bert([Span(2, expected["text"], expected["per_character"].tolist())], 17)
    assert relative_error(found[:, 2:16], expected["features"]) < 1e-4 and not found[:, [0, 1, 16]].any()
    assert bert([Span(0, "好" * 100, [2] * 100)], 200).any(0).all()


def test_selection():
    expected = cases("selection")
    kept = [selection_fault(*pair) is None for pair in zip(expected["phonemes"], expected["tokens"], strict=True)]
    assert kept == expected["kept"] and sum(kept) * repeats(sum(kept)) == expected["epoch_length"]


@pytest.mark.parametrize("method", splitting.METHODS[1:])
def test_splitting(method):
    def letters(pieces):
        return [re.sub(r"[\W_]", "", piece) for piece in pieces]

    for case in cases("splitting"):
        expected = letters(case["pieces"][method])
        if method == "cut4" and "Dr." in case["text"]:  # where the original cuts after the title
            expected = ["".join(expected)]
        assert letters(splitting.split(case["text"], case["language"], method)) == expected, case["text"]
