"""Against the original's outputs, at full size. The two largest networks take the `real` marker for their time."""

import math

import pytest
import torch

from datamodules.voice.buckets import batches_of_size
from lit_tasks.voice import adapters, encoder, files, flow, spectra
from lit_tasks.voice.networks.layers import frame_mask
from lit_tasks.voice.networks.vocoders import BigVGAN
from lit_tasks.voice.versions import VERSIONS
from lit_tasks.voice.vocoding import load_vocoder
from tests.helpers import relative_error
from tests.reference.weights import stand_in
from tests.voice.helpers import (
    REFERENCE,
    arrays,
    assert_matches,
    full_network,
    listing,
    outputs_of,
    reference_batch,
    stand_in_base,
)

both_versions = pytest.mark.parametrize("version", VERSIONS)
CONTENT = {name: f"enc_p.{name}" for name in ("encoder_ssl", "encoder_text", "mrte", "encoder2")}


@pytest.fixture(scope="module")
def front():
    return stand_in_base(lambda key: not key.startswith("cfm."))


@pytest.fixture(scope="module")
def whole():
    return stand_in_base()


def shapes(weights):
    return [(key, list(tensor.shape)) for key, tensor in weights.items()]


def test_the_keys_are_the_originals_and_the_same_parts_train():
    network = full_network("v4", {})
    assert shapes(network.state_dict()) == list(listing("model.keys").items())
    assert sum(parameter.numel() for parameter in network.parameters()) == 382_821_064
    adapters.add_lora(network, 32)
    assert shapes(adapters.lora_weights(network)) == list(listing("lora_r32.keys").items())
    trained = [parameter.numel() for parameter in network.parameters() if parameter.requires_grad]
    assert (len(trained), sum(trained)) == (233, 35_537_408)


def test_the_originals_container_opens_without_unrestricted_pickle():
    path = REFERENCE / "container_v4.bin"
    content = files.read_weights(path)
    assert files.mark_of(path) == "v4" and list(content) == ["weight", "config", "info", "lora_rank"]
    assert [tensor.dtype for tensor in content["weight"].values()] == [torch.float16] * 3
    assert content["config"].data.sampling_rate == 32_000


def test_preparation():
    audio = arrays("audio")
    for number in (0, 1):
        stored = encoder.stored_pcm(audio[f"source_pcm_{number}"].numpy().astype("f4") / 32768)
        assert abs(stored.astype(int) - audio[f"pcm_{number}"].numpy()).max() <= 1
    source, stored = ((audio[name] / 32768).numpy() for name in ("source_pcm_0", "pcm_0"))
    assert relative_error(encoder.encoder_input(source), audio["hubert_input_0"]) < 1e-4
    assert relative_error(spectra.resample_as_ffmpeg(stored, 32_000, 24_000), audio["wave24_0"]) < 1e-4


@both_versions
def test_batches(webui, version):
    batch, expected = reference_batch(webui, version), arrays("batch")
    assert torch.equal(batch.speech, expected["ssl"]) and torch.equal(batch.text, expected["text"])
    assert relative_error(batch.spectrum, expected["spec"][:, :704]) < 1e-4
    assert relative_error(batch.mel, expected[f"mel_{version}"]) < 1e-4
    assert batch.frames == batch.mel_lengths.tolist() == expected[f"mel_lengths_{version}"].tolist()
    assert torch.equal(batch.lengths, expected["spec_lengths"])
    assert torch.equal(batch.text_lengths, expected["text_lengths"])


def test_the_sampler():
    expected = listing("sampler")
    for case in expected["cases"]:
        arguments = (case[name] for name in ("batch_size", "rank", "world_size", "epoch"))
        assert batches_of_size(expected["lengths"], *arguments) == case["batches"]


def test_the_content_encoder(front):
    network, given = full_network("v3", front), arrays("content")
    masks = frame_mask(given["unit_lengths"], 24), frame_mask(given["text_lengths"], 11)
    _, seen = outputs_of(
        network, CONTENT, lambda: network.enc_p(given["units"], masks[0], given["text"], masks[1], given["style"])
    )
    assert_matches(seen, given)


def first_utterance(network, batch, speed=1.0):
    length = batch.lengths[0]
    with torch.no_grad():
        style = network.style(batch.spectrum[:1, :, :length])
        return network.utterance(network.codes(batch.speech)[:1, : length // 2], batch.text[:1], style, speed)


@both_versions
def test_style_units_and_features(front, webui, version):
    network, batch, expected = full_network(version, front), reference_batch(webui, version), arrays(f"model_{version}")
    watched = {"style": "ref_enc"}
    if version == "v3":
        watched |= CONTENT | {"ref_temporal_s": "ref_enc.temporal", "ssl_proj_s": "ssl_proj", "bridge_s": "bridge"}
        assert_matches({"decode_features_fast_s": first_utterance(network, batch, 1.25)}, expected)
    (features, _), seen = outputs_of(network, watched, lambda: network(batch))
    assert torch.equal(network.codes(batch.speech), expected["codes"])
    assert_matches(seen | {"features": features, "decode_features_s": first_utterance(network, batch)}, expected)


def attempt(network, batch, expected, branch):
    halvings = expected["draw_k"] if branch == "shortcut" else None
    draws = flow.Draws(expected["draw_prompt"], expected["draw_t"], expected["draw_x0"], halvings)
    return flow.attempt(network.velocity, *network(batch), batch.mel_lengths, batch.frames, draws)


def assert_matches_on_real_frames(ours, reference, batch):
    """Training skips the padded frames, which no loss reads."""
    real = frame_mask(batch.mel_lengths, ours.shape[1]).mT
    assert relative_error(ours * real, reference * real) < 1e-4


@pytest.mark.real
@both_versions
def test_the_velocity_network_and_both_losses(whole, webui, version):
    network, batch, expected = full_network(version, whole), reference_batch(webui, version), arrays(f"model_{version}")
    calls = []
    hook = network.velocity.register_forward_pre_hook(lambda module, inputs: calls.append(inputs))
    with torch.no_grad():
        plain, shortcut = (attempt(network, batch, expected, branch) for branch in ("flow", "shortcut"))
    hook.remove()
    assert torch.equal(plain.scored[..., 0].int().argmax(1), expected["prompt_lengths"])
    assert_matches({"loss_flow": plain.loss(), "loss_shortcut": shortcut.loss()}, expected)
    assert_matches_on_real_frames(shortcut.target, expected["shortcut_target"], batch)
    assert_matches_on_real_frames(shortcut.prediction, expected["shortcut_velocity"], batch)

    watched = {"time_embed": "time_embed", "d_embed": "d_embed", "input_embed_s": "input_embed"}
    watched |= {f"block{number}_s": f"transformer_blocks.{number}" for number in (0, 10, 21)}
    watched |= {"block0_attn_s": "transformer_blocks.0.attn"}
    velocity, seen = outputs_of(network.velocity, watched, lambda: network.velocity(*calls[0], reach=100))
    inner = seen | {"text_embed_s": calls[0][2]} if version == "v3" else {}
    assert_matches(inner | {"velocity": velocity}, expected, channels=-1)


@pytest.mark.real
@both_versions
def test_lora_losses_and_gradients(whole, webui, version):
    network, batch, expected = full_network(version, whole), reference_batch(webui, version), arrays(f"model_{version}")
    adapters.add_lora(network, 32)
    for key, tensor in adapters.lora_weights(network.eval()).items():
        if ".lora_" in key:
            tensor.copy_(stand_in(key, tensor.shape))
    for branch in ("flow", "shortcut"):
        network.zero_grad()
        result = attempt(network, batch, expected, branch)
        result.loss().backward()
        assert_matches({f"lora_loss_{branch}": result.loss()}, expected)
        if branch == "flow":
            assert_matches_on_real_frames(result.prediction, expected["lora_velocity"], batch)
        gradients = {name: each.grad for name, each in network.named_parameters() if each.grad is not None}
        names = [name.replace("base_model.model.", "") for name in expected["lora_grad_names"]]
        assert sorted(gradients) == sorted(names)
        for place, name in enumerate(names):
            norm, head = expected[f"lora_grad_norms_{branch}"][place], expected[f"lora_grad_heads_{branch}"][place]
            assert relative_error(gradients[name].norm(), norm) < 1e-3, name
            assert relative_error(gradients[name].flatten()[:8], head) < 1e-3, name


@pytest.mark.real
@both_versions
def test_sampling(whole, webui, version):
    network, batch, expected = full_network(version, whole), reference_batch(webui, version), arrays(f"model_{version}")
    features = first_utterance(network, batch)
    given = features, batch.mel[:1, :, :30], expected["draw_x0"][:1, :, : features.shape[2]]
    samples = {"sample": (4, 0.0), "sample_guided": (2, 0.5)}
    assert_matches({name: flow.sample(network.velocity, *given, *how) for name, how in samples.items()}, expected)


def test_bigvgan_constructs_the_originals_filter():
    assert relative_error(BigVGAN(64).activation_post.upsample.filter, arrays("vocoder_v3")["filter"]) < 1e-6


@pytest.mark.parametrize("version", [pytest.param("v3", marks=pytest.mark.real), "v4"])
def test_the_vocoders(version, tmp_path):
    expected = arrays(f"vocoder_{version}")
    weights = {
        key: expected["filter"] if key.endswith(".filter") else stand_in(key, shape)
        for key, shape in listing(f"vocoder_{version}.keys").items()
    }
    weights["conv_post.weight_g" if version == "v3" else "conv_post.weight"] *= expected["output_gain"]
    torch.save({"generator": weights} if version == "v3" else weights, tmp_path / "vocoder.pt")
    vocoder = load_vocoder(tmp_path / "vocoder.pt", VERSIONS[version])
    watched = {"conv_pre_s": "conv_pre", "resblock0_s": "resblocks.0"} | {f"up{i}_s": f"ups.{i}" for i in range(3)}
    if version == "v3":
        watched["activation0_s"] = "resblocks.0.activations.0"
    wave, seen = outputs_of(vocoder, watched, lambda: vocoder(expected["mel"]))
    assert_matches(seen | {"wave": wave}, expected)
    facts = VERSIONS[version]
    assert math.prod(vocoder.strides) * facts.mel_rate == facts.hop * facts.output_rate
