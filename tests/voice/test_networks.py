"""What must hold for any weights, on the tiny network."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_tasks import products
from lit_tasks.media.audio import read_audio
from lit_tasks.voice import flow, spectra, synthesis
from lit_tasks.voice.module import mel_distance
from lit_tasks.voice.networks import velocity
from lit_tasks.voice.networks.layers import Dropout
from lit_tasks.voice.networks.vocoders import BigVGAN, HiFiGAN
from lit_tasks.voice.versions import VERSIONS
from lit_tasks.voice.vocoding import in_pieces
from tests.helpers import AUDIO, relative_error
from tests.voice.helpers import built

seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def loss_and_gradients(task, batch, shortcut):
    task.zero_grad()
    torch.manual_seed(1)
    features, mel = task.network(batch)
    draws = flow.random_draws(mel, shortcut)
    loss = flow.attempt(task.network.velocity, features, mel, batch.mel_lengths, batch.frames, draws).loss()
    loss.backward()
    return loss, torch.cat([each.grad.flatten() for each in task.parameters() if each.requires_grad])


@pytest.mark.parametrize("shortcut", [False, True])
def test_skipping_padding_changes_nothing(experiment, shortcut, monkeypatch):
    task, batch = built(experiment)
    assert len(velocity.similar_lengths(batch.frames, 64)) > 1
    lean = loss_and_gradients(task.eval(), batch, shortcut)
    monkeypatch.setattr(velocity, "similar_lengths", lambda frames, worth: [slice(None)])
    forward = task.network.velocity.forward
    monkeypatch.setattr(task.network.velocity, "forward", lambda *inputs, reach=0: forward(*inputs, reach=1000))
    for ours, padded in zip(lean, loss_and_gradients(task, batch, shortcut), strict=True):
        assert relative_error(ours, padded) < 1e-5


def test_recomputing_blocks_keeps_the_gradients_dropout_included(experiment):
    plain, recomputed = (
        loss_and_gradients(*built(experiment, gradient_checkpointing=option), True) for option in (False, True)
    )
    assert relative_error(recomputed[1], plain[1]) < 1e-6


def test_under_autocast_the_shortcut_branch_reaches_the_adapters(experiment):
    task, batch = built(experiment)
    exact = loss_and_gradients(task.eval(), batch, True)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = loss_and_gradients(task, batch, True)
    assert torch.cosine_similarity(exact[1], mixed[1], 0) > 0.99


@pytest.mark.parametrize("onednn", sorted({False, torch.backends.mkldnn.is_available()}))
@pytest.mark.parametrize(("frozen", "held"), [(False, torch.float32), (True, torch.float32), (True, torch.float16)])
@pytest.mark.parametrize("rows", [(), (1,), (3, 17)])
def test_our_product_and_its_gradients_are_torchs(rows, frozen, held, onednn, monkeypatch):
    def results(product, dtype):
        torch.manual_seed(0)
        x = torch.randn(*rows, 256, requires_grad=True)
        weight, bias = (torch.randn(shape).half().to(dtype).requires_grad_(not frozen) for shape in ((512, 256), 512))
        output = product(x, weight, bias).add_(1)  # an adapter adds in place
        return output, *torch.autograd.grad(output, [x] if frozen else [x, weight, bias], torch.randn(output.shape))

    monkeypatch.setattr(products, "_is_amd", lambda: onednn)
    expected = results(torch.nn.functional.linear, torch.float32)
    for ours, torchs in zip(results(products.linear, held), expected, strict=True):
        assert ours.shape == torchs.shape and relative_error(ours, torchs) < 1e-5


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
@pytest.mark.parametrize("rows", [(), (0,), (1, 1), (4, 1), (2, 8), (17,)])
def test_the_product_of_few_rows_is_torchs_linear(rows, monkeypatch):
    monkeypatch.setattr(products, "_is_amd", lambda: True)
    torch.manual_seed(0)
    x, weight, bias = torch.randn(*rows, 512)[..., ::2], torch.randn(256, 512).T, torch.randn(512)
    for given_bias in (bias, None):
        with torch.no_grad():
            ours = products.linear(x, weight, given_bias)
        torch.testing.assert_close(ours, torch.nn.functional.linear(x, weight, given_bias), atol=1e-4, rtol=1e-5)


def test_dropout_has_the_right_rate_and_scale():
    torch.manual_seed(0)
    ones = torch.ones(999, 401, requires_grad=True)
    values = Dropout()(ones)
    values.backward(torch.full_like(ones, 2))
    values = values.detach()
    assert torch.equal(ones.grad, 2 * values)
    assert values.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert (values == 0).float().mean() == pytest.approx(0.1, abs=0.002)


@seeded
@given(st.lists(st.integers(1, 2000), min_size=1, max_size=12), st.integers(1, 3000))
def test_groups_cover_a_batch_in_order(frames, worth):
    assert [length for group in velocity.similar_lengths(frames, worth) for length in frames[group]] == frames


@seeded
@given(st.integers(1, 100 * 32_000))
def test_passages_cover_a_recording_within_20_seconds(samples):
    spans = list(synthesis.passages(np.sin(np.arange(samples, dtype="f4") / 1e4)))
    assert spans[0][0] == 0 and 0 <= spans[-1][1] - samples < 5120
    assert all(a[1] == b[0] for a, b in pairwise(spans)) and all(0 < b - a <= 20 * 32_000 for a, b in spans)


def test_a_long_recording_is_cut_in_its_pause():
    wave = np.ones(30 * 32_000, "f4")
    wave[int(15.8 * 32_000) : int(16.2 * 32_000)] = 0
    assert list(synthesis.passages(wave))[1][0] == 16 * 32_000


def test_each_window_is_prompted_by_the_end_of_the_one_before(experiment):
    network = built(experiment)[0].eval().network
    prompt, features = (
        synthesis.Prompt(None, torch.randn(1, 16, 400), torch.randn(1, 100, 400)),
        torch.randn(1, 16, 700),
    )
    prompts = []
    network.velocity.register_forward_pre_hook(lambda module, inputs: prompts.append(inputs[1][0].T))
    mel = synthesis.continue_from(network, prompt, features, synthesis.Sampling(1))
    assert mel.shape == (100, 700) and [each.shape[1] for each in prompts] == [1000, 500]
    assert torch.equal(prompts[0][:, :400], prompt.mel[0]) and torch.equal(prompts[1][:, :400], mel[:, 200:600])


@pytest.mark.parametrize("kind", [BigVGAN, HiFiGAN])
def test_vocoding_in_pieces_equals_one_pass(kind):
    torch.manual_seed(0)
    vocoder, bands = kind(64).requires_grad_(False), torch.randn(100, 160)
    assert relative_error(in_pieces(vocoder, bands, 80), vocoder(bands[None])[0, 0]) < 1e-5


@pytest.mark.parametrize("version", VERSIONS.values(), ids=VERSIONS)
def test_griffin_lim_gives_back_the_mel_in_time(version):
    mel = spectra.mel(torch.from_numpy(read_audio(AUDIO / "plain_16k.wav", version.mel_rate)), version)[:70]
    whole = spectra.mel(torch.from_numpy(read_audio(AUDIO / "plain_16k.wav", version.mel_rate)), version)
    again = spectra.mel(spectra.griffin_lim(spectra.log_mel(whole), version), version)[:70]
    assert again.shape == mel.shape and mel_distance(again, mel) < 0.15 < mel_distance(again[:, 1:], mel)
