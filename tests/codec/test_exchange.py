"""Weights to and from AcademiCodec and transformers."""

import math
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import EncodecConfig, EncodecModel
from transformers.models.encodec.modeling_encodec import EncodecResidualVectorQuantizer

import lit_tasks
from lit_tasks import UserError
from lit_tasks.codec.formats.common import renamed, their_bandwidth
from lit_tasks.codec.formats.names import academicodec_names
from lit_tasks.codec.networks.architecture import Architecture
from tests.codec.parts import stand_in, started, stored
from tests.helpers import checkpoint, differing, relative_error

DATA = ["--data.demo", True, "--data.batch_size", 1, "--data.segment_seconds", 0.1, "--data.val_seconds", 0.1]
DATA += ["--data.val_segments", 1]
FAMILIES = ("stft_disc", "msd", "mpd")


def prefixed(state):
    return {f"module.{key}": value for key, value in state.items()}


def optimizer_after(steps, shapes):
    layout = stored("optimizer_layout")
    state = {
        place: {"step": torch.tensor(float(steps)), "exp_avg": torch.full(shape, 1e-3), "exp_avg_sq": torch.ones(shape)}
        for place, shape in enumerate(shapes)
    }
    return {"state": state, "param_groups": [layout["param_group"] | {"params": list(state)}]}


@pytest.mark.slow
def test_a_latest_pth_resumes_past_warm_up_and_goes_back_whole(run):
    layout, generator = stored("optimizer_layout"), stand_in("encodec_24k_32d")
    latest = {"soundstream": prefixed(generator), "epoch": 6} | {name: prefixed(stand_in(name)) for name in FAMILIES}
    sizes = [value.shape for key, value in generator.items() if "codebook" not in key]
    latest["optimizer_g"] = optimizer_after(700, sizes)
    sizes = [stand_in(family)[key].shape for family, key in (name.split(".", 1) for name in layout["discriminators"])]
    latest["optimizer_d"] = optimizer_after(700, sizes)
    torch.save(latest | dict.fromkeys(("lr_scheduler_g", "lr_scheduler_d"), layout["scheduler"]), "latest.pth")

    assert "--sample_rate" in run("import", "latest.pth", "--output", "a.ckpt", status=1).err
    run("import", "latest.pth", "--output", "a.ckpt", "--sample_rate", 24000)
    run("export", "--ckpt_path", "a.ckpt", "--format", "academicodec", "--output", "back/latest.pth")
    back = torch.load("back/latest.pth", weights_only=True)
    assert back["epoch"] == 6 and not any(differing(back[name], latest[name]) for name in ("soundstream", *FAMILIES))
    for name in ("optimizer_g", "optimizer_d"):
        torch.testing.assert_close(back[name]["state"], latest[name]["state"])
        assert back[name]["param_groups"][0]["lr"] == pytest.approx(3e-4 * 0.999**7)

    going_on = ["--config", "encodec-24k-32d", "--ckpt_path", "a.ckpt", "--model.lr", 1e-4, "--trainer.max_steps", 701]
    run("fit", *going_on, *DATA, "--trainer.default_root_dir", "run")
    saved = checkpoint("run")
    assert (
        saved["lit_tasks"]["history"][0]["epoch"] == 7
        and "train/discriminator_loss" in saved["lit_tasks"]["history"][0]
    )
    for optimizer in saved["optimizer_states"]:
        assert optimizer["state"][0]["step"] == 701 and optimizer["param_groups"][0]["lr"] == pytest.approx(
            1e-4 * 0.999**7
        )


@pytest.mark.parametrize("way", ["init_from", "ckpt_path"])
def test_training_goes_on_from_a_generator_alone(run, way):
    source = started()
    source.export("academicodec", Path("best_3.pth"))
    if way == "init_from":
        start = ["--config", "codec", "--model.init_from", "best_3.pth", "--model.sample_rate", 8000]
        assert "is 16 here and 4 in" in run("fit", *start, *DATA, "--model.width", 16, status=1).err
    else:
        run("import", "best_3.pth", "--output", "a.ckpt", "--sample_rate", 8000)
        start = ["--config", "codec", "--ckpt_path", "a.ckpt"]
    options = [*DATA, "--data.segment_seconds", 0.3, "--model.lr", 1e-6]
    run("fit", *start, *options, "--trainer.max_steps", 2, "--trainer.default_root_dir", "run")
    Path("best_3.pth").unlink()
    run("fit", "--ckpt_path", "run/checkpoints/last.ckpt", "--trainer.max_steps", 3)
    tuned = lit_tasks.load("run/checkpoints/last.ckpt").generator
    torch.testing.assert_close(list(tuned.parameters()), list(source.generator.parameters()), atol=1e-4, rtol=0)
    before, after = (generator.quantizer.codebooks[0].embed for generator in (source.generator, tuned))
    assert 0 < (after - before).norm() < 0.2 * before.norm()


def test_a_generator_goes_back_under_its_own_keys(run):
    torch.save(stand_in("encodec_24k_32d"), "best_9.pth")
    run("import", "best_9.pth", "--output", "a.ckpt", "--sample_rate", 24000)
    export = ["export", "--ckpt_path", "a.ckpt", "--format", "academicodec", "--output"]
    assert "--sr 24000 --ratios 2 2 2 4 --target_bandwidths 15" in run(*export, "out.pth").err
    run(*export, "plain.pth", "--plain_keys")
    for name, expected in (
        ("out.pth", prefixed(stand_in("encodec_24k_32d"))),
        ("plain.pth", stand_in("encodec_24k_32d")),
    ):
        assert not differing(exported := torch.load(name, weights_only=True), expected) and list(exported) == list(
            expected
        )


@pytest.mark.parametrize("options", [{"causal": True}, {"code_size": 2}, {"lstm_layers": 0}])
def test_what_academicodec_cannot_build_is_refused(options):
    with pytest.raises(UserError, match=f"AcademiCodec cannot build this codec: its {next(iter(options))}"):
        started(**options).export("academicodec", Path("out.pth"))


def test_incomplete_and_untrained_files_are_named(run):
    started().export("academicodec", Path("good.pth"), plain_keys=True)
    weights = torch.load("good.pth")
    torch.save({key: value for key, value in weights.items() if "decoder.model.0" not in key}, "part.pth")
    assert "'decoder.0.bias'" in run("import", "part.pth", "--output", "a.ckpt", "--sample_rate", 8000, status=1).err
    torch.save(weights | {"quantizer.vq.layers.2._codebook.inited": torch.zeros(1)}, "young.pth")
    run("import", "young.pth", "--output", "a.ckpt", "--sample_rate", 8000)
    assert lit_tasks.load("a.ckpt").encode(torch.zeros(1, 1, 8), 6).shape == (1, 2, 1)
    with pytest.raises(UserError, match="first 2 reach 6 kbit/s"):
        lit_tasks.load("a.ckpt").encode(torch.zeros(1, 1, 8))


def agree(ours, theirs, length):
    audio = torch.randn(2, 1, length) / 2
    with torch.no_grad():
        codes = theirs.encode(audio, bandwidth=theirs.config.target_bandwidths[-1]).audio_codes
        heard = theirs.decode(codes, [None]).audio_values
    assert torch.equal(ours.encode(audio), codes[0]) and relative_error(ours.decode(codes[0]), heard) < 1e-4
    return codes


def test_the_public_encodec_architecture_computes_as_in_transformers(run):
    torch.manual_seed(0)
    theirs = EncodecModel(EncodecConfig()).eval()
    latents = theirs.encoder(torch.randn(1, 1, 9600) / 2).detach()[0].T
    for place, layer in enumerate(theirs.quantizer.layers):
        layer.codebook.embed.copy_(torch.randn(1024, 128) * latents.std(0) + (0 if place else latents.mean(0)))
    theirs.save_pretrained("public")
    run("import", "public", "--output", "a.ckpt")
    ours = lit_tasks.load("a.ckpt")
    assert (ours.sample_rate, ours.bandwidths) == (24000, [1.5, 3, 6, 12, 24])
    assert len(agree(ours, theirs, 5001).unique()) > 100
    agree(ours, theirs, 100)

    start = ["--config", "codec", "--model.init_from", "public", "--model.bandwidths", "[1.5,3]"]
    run("fit", *start, *DATA, "--trainer.max_steps", 1, "--trainer.default_root_dir", "run")
    tuned = lit_tasks.load("run/checkpoints/last.ckpt").generator.quantizer.codebooks
    unmoved = torch.isclose(tuned[0].embed, theirs.quantizer.layers[0].codebook.embed, rtol=1e-2).all(1)
    assert len(tuned) == 4 and unmoved.sum() >= 1024 - 8  # the step had 8 frames


def test_the_encodec_packages_own_file_is_read_as_causal(run):
    import encodec

    torch.manual_seed(0)
    theirs, audio = encodec.EncodecModel.encodec_model_24khz(pretrained=False).eval(), torch.randn(1, 1, 4800) / 2
    with torch.no_grad():
        latents = theirs.encoder(torch.randn(1, 1, 9600) / 2)[0].T
        for place, layer in enumerate(theirs.quantizer.vq.layers):
            layer._codebook.embed.copy_(torch.randn(1024, 128) * latents.std(0) + (0 if place else latents.mean(0)))
            layer._codebook.inited.fill_(1)
        theirs.set_target_bandwidth(6.0)
        expected = theirs.encode(audio)[0][0]
    torch.save(theirs.state_dict(), "encodec_24khz.th")
    assert "read as causal" in run("import", "encodec_24khz.th", "--output", "a.ckpt").err
    assert torch.equal(lit_tasks.load("a.ckpt").encode(audio, 6), expected) and len(expected[0, 0].unique()) > 5
    torch.save(encodec.EncodecModel.encodec_model_48khz(pretrained=False).state_dict(), "stereo.th")
    assert "facebook/encodec_48khz" in run("import", "stereo.th", "--output", "b.ckpt", status=1).err


def test_a_file_that_may_be_causal_says_so_and_can_be_read_as_such(run):
    source, audio = started(causal=True, padding="reflect"), torch.randn(1, 1, 200) / 4
    torch.save(renamed(source.generator.state_dict(), academicodec_names(source.generator)), "own.pth")
    assert "--causal true" in run("import", "own.pth", "--sample_rate", 8000, "--output", "a.ckpt").err
    assert (
        "Warning" not in run("import", "own.pth", "--sample_rate", 8000, "--causal", "true", "--output", "b.ckpt").err
    )
    for codec in (lit_tasks.load("b.ckpt"), lit_tasks.Codec(init_from="own.pth", sample_rate=8000, causal=True)):
        assert torch.equal(codec.encode(audio), source.encode(audio))


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.sampled_from([8000, 22050, 24000, 44100]), st.integers(2, 2000), st.integers(1, 15), st.integers(1, 64))
def test_a_bandwidth_for_other_programs_gives_all_codebooks_at_any_frame_rate(rate, hop, bits, count):
    shape = Architecture(rate, (hop,), (bits * rate / hop * count / 1000,), codebook_size=2**bits)
    kbps = float(f"{their_bandwidth(shape, count, bits):.9g}")
    config = EncodecConfig(sampling_rate=rate, upsampling_ratios=[hop], codebook_size=2**bits, target_bandwidths=[kbps])
    assert shape.codebooks == config.num_quantizers == count
    assert EncodecResidualVectorQuantizer.get_num_quantizers_for_bandwidth(config, kbps) == count
    assert math.floor(kbps / (bits * config.frame_rate / 1000)) == count  # as AcademiCodec encodes


def test_the_flags_for_academicodec_build_and_use_every_codebook(capsys):
    started(ratios=[3, 4], bandwidths=[14]).export("academicodec", Path("out.pth"))
    built, used = map(float, re.search(r"bandwidths (\S+) --target_bw (\S+)", capsys.readouterr().err).groups())
    assert 1000 * built // (667 * 10) == math.floor(used / (3 * 667 / 1000)) == 7


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"ratios": [3, 4], "bandwidths": [2, 14]}])
def test_transformers_loads_the_safetensors_export(options):
    ours = started(**options)
    ours.export("safetensors", Path("out"))
    theirs, report = EncodecModel.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    agree(ours, theirs.eval(), 203)
    assert lit_tasks.Codec(init_from="out").built().fingerprint() == ours.generator.fingerprint()
