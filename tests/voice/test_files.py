"""Bases, LoRA files and checkpoints: what is written, what is taken, and what is refused."""

import argparse
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import lit_tasks
from lit_tasks import UserError
from lit_tasks.voice import adapters, files
from lit_tasks.voice.base import load_base
from lit_tasks.voice.versions import VERSIONS
from tests.helpers import checkpoint, differing, relative_error, write
from tests.voice.helpers import FIT, built, voice


def save_base(path, change=lambda weights: None):
    weights = dict(load_base("demo", VERSIONS["v4"], "tiny").network.state_dict())
    change(weights)
    torch.save({"weight": weights}, path)
    return path


def another(weights):
    weights["cfm.estimator.proj_out.bias"] += 1


def velocity(task, batch):
    with torch.no_grad():
        features, mel = task.eval().network(batch)
        network, time = task.network.velocity, torch.full((len(mel),), 0.5)
        return network(mel.mT, mel.mT, network.text_embed(features.mT), batch.mel_lengths, batch.frames, time, time)


def test_a_lora_file_is_laid_out_as_the_originals(tuned):
    path = tuned / "SoVITS_weights_v4/singer_e3_s12_l32.pth"
    data = path.read_bytes()
    Path("plain.pth").write_bytes(b"PK" + data[2:])
    content = torch.load("plain.pth", weights_only=True)
    assert data[:2] == b"04" and list(content) == ["weight", "config", "info", "lora_rank"]
    assert (content["info"], content["lora_rank"]) == ("3epoch_12iteration", 32)
    expected = adapters.lora_weights(lit_tasks.load(tuned / "checkpoints/last.ckpt").network)
    assert not differing(content["weight"], {key: value.half() for key, value in expected.items()})
    assert {value.dtype for value in content["weight"].values()} == {torch.float16}
    assert "/" not in repr(content["config"]), "an export names no local path"


@pytest.mark.parametrize(
    ("format", "option"), [("gpt-sovits", "init_from"), ("safetensors", "init_from"), ("merged", "base")]
)
def test_every_export_gives_the_tuned_network_back(experiment, format, option):
    # In float16, as the published bases are, so that a merged file rounds only what was tuned.
    base = save_base("base.pth", lambda weights: weights.update({key: weights[key].half() for key in weights}))
    task, batch = built(experiment, lora_rank=8, base=base)
    (path,) = task.export(format, Path("out"))
    again = voice(**{"base": base, option: path})
    again.build()
    untuned = voice(base=base)
    untuned.build()
    errors = [relative_error(velocity(other, batch), velocity(task, batch)) for other in (again, untuned)]
    assert errors[0] <= (0 if format == "safetensors" else 2e-3) < errors[1] / 2


def test_a_run_starts_from_the_originals_resume_checkpoint(experiment):
    task, batch = built(experiment, lora_rank=8)
    weights = {key.replace("cfm.", "cfm.base_model.model."): value for key, value in task.network.state_dict().items()}
    Path("logs_s2_v4_lora_8").mkdir()
    torch.save({"model": weights, "optimizer": {}, "iteration": 2}, path := Path("logs_s2_v4_lora_8/G_233.pth"))
    (again := voice(init_from=path)).build()
    assert torch.equal(velocity(again, batch), velocity(task, batch))
    for options, message in [
        ({"version": "v3"}, "is for v4"),
        ({"lora_rank": 4}, "has 8"),
        ({"base": save_base("other.pth", another)}, "tuned on another base"),
    ]:
        with pytest.raises(UserError, match=message):
            voice(init_from=path, **options).build()


def test_a_lora_file_must_be_whole_and_meet_its_own_base(tuned):
    path = tuned / "SoVITS_weights_v4/singer_e3_s12_l32.pth"
    with pytest.raises(UserError, match="tuned on another base"):
        voice(init_from=path, base=save_base("other.pth", another)).build()
    with pytest.raises(UserError, match="is no base"):
        voice(base=path).build()
    content = files.read_weights(path)
    content["weight"]["misspelt"] = content["weight"].popitem()[1]
    torch.save(content, "misspelt.pth")
    with pytest.raises(UserError, match=r"lacks 1 of .*lora_B"):
        voice(init_from="misspelt.pth").build()
    Path("cut.pth").write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="is damaged"):
        voice(init_from="cut.pth").build()


def marked(path, mark):
    Path(path).write_bytes(mark + Path(path).read_bytes()[2:])
    return path


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "gone.pth", "does not exist"),
        (lambda: write("pointer.pth", "version 1\noid sha256:00"), "is damaged"),
        (lambda: save_base("base.pth", lambda weights: weights.pop("bridge.0.bias")), "lacks 1 of"),
        (lambda: save_base("base.pth", lambda weights: weights["wns1.pre.bias"].div_(0)), "not finite"),
        (lambda: save_base("base.pth", lambda weights: weights.update({"bridge.0.bias": torch.ones(3)})), r"as \[3\]"),
        (lambda: save_base("s2Gv3.pth"), "is a v3 model, and this is a v4 run"),
        (lambda: marked(save_base("base.pth"), b"02"), "is a v3 model"),
        (lambda: marked(save_base("base.pth"), b"05"), "is a v2Pro model"),
        (lambda: save_base("base.pth", lambda weights: weights.update(x=argparse.Namespace())), "more than tensors"),
        (
            lambda: marked(save_base("b.pth", lambda weights: weights.update(x=argparse.Namespace())), b"04"),
            "more than",
        ),
    ],
)
def test_a_wrong_base_is_refused(make, message):
    with pytest.raises(UserError, match=message):
        voice(base=make()).build()


def test_a_checkpoint_needs_its_own_base_wherever_that_is(run, experiment):
    options = ["--data.root", experiment, "--model.base", save_base("base.pth"), "--trainer.default_root_dir=run"]
    run(*FIT, *options, "--trainer.max_epochs=1")
    assert str(Path("base.pth").absolute()) in Path("run/config.yaml").read_text(encoding="utf-8")
    shutil.move("base.pth", "moved.pth")
    last = ["--ckpt_path", "run/checkpoints/last.ckpt"]
    resume, export = ["fit", *last, "--trainer.max_epochs=2"], ["export", *last, "--format=safetensors", "--output=o"]
    assert "leaves out its base" in run(*resume, status=1).err and "--base" in run(*export, status=1).err
    assert "not the base that" in run(*resume, "--model.base", save_base("other.pth", another), status=1).err
    assert safetensors.torch.load_file(run(*export, "--base", "moved.pth").out.strip())
    run(*resume, "--model.base", "moved.pth")
    assert checkpoint("run")["global_step"] == 8
    assert "is an input" in run("export", *last, "--format=merged", "--output=moved.pth", status=1).err


def test_a_failed_resume_stops_the_run(run, tuned):
    shutil.copytree(tuned, "run")
    content, path = checkpoint("run"), Path("run/checkpoints/last.ckpt")
    del content["state_dict"]["network.bridge.0.bias"]
    torch.save(content, path)
    before = path.read_bytes()
    assert "lacks 1 of" in run("fit", "--ckpt_path", path, "--trainer.max_epochs=9", status=1).err
    assert path.read_bytes() == before


def test_importing_a_resume_checkpoint(run, tuned):
    task = lit_tasks.load(tuned / "checkpoints/last.ckpt")
    weights = {key.replace("cfm.", "cfm.base_model.model.", 1): each for key, each in task.network.state_dict().items()}
    base = save_base("s2Gv4.pth")
    torch.save(
        {"model": weights, "optimizer": {}, "iteration": 2, "config": {"lit_tasks": {"size": "tiny"}}}, "G_8.pth"
    )
    run("import", "G_8.pth", "--base", base, "--output", "voice.ckpt")
    assert not differing(lit_tasks.load("voice.ckpt").network.state_dict(), task.network.state_dict())


OLDER = ["enc_p.text_embedding.weight", "dec.conv_pre.bias", "quantizer.vq.layers.0._codebook.embed"]


@pytest.mark.parametrize(
    ("wrapper", "keys", "mark", "named"),
    [
        ("weight", OLDER, b"05", "v2Pro model, and only v3 and v4"),
        ("model", OLDER, b"PK", "GPT-SoVITS v2 model"),
        ("model", ["discriminators.0.convs.0.bias"], b"PK", "a discriminator"),
        ("generator", ["conv_pre.bias", "resblocks.0.convs1.0.bias"], b"PK", "a HiFi-GAN vocoder"),
        ("generator", ["conv_pre.bias", "resblocks.0.convs1.0.bias", "activation_post.act.beta"], b"PK", "a BigVGAN"),
        ("model", ["feature_extractor.conv_layers.0.conv.weight"], b"PK", "as --encoder"),
        (
            "model",
            ["bert.embeddings.word_embeddings.weight", "bert.encoder.layer.0.output.dense.bias"],
            b"PK",
            "a BERT",
        ),
    ],
)
def test_other_files_of_the_original_are_named(run, wrapper, keys, mark, named):
    torch.save({wrapper: dict.fromkeys(keys, torch.zeros(732))}, path := Path("other.pth"))
    path.write_bytes(mark + path.read_bytes()[2:])
    assert named in run("import", path, "--output", "voice.ckpt", status=1).err


def test_a_git_lfs_pointer_is_named():
    Path("s2Gv4.pth").write_bytes(b"version https://git-lfs.github.com/spec/v1\nsize 769000000\n")
    with pytest.raises(UserError, match="Git LFS pointer: the weights were not downloaded"):
        voice(base="s2Gv4.pth").build()


def test_importing_a_lora_file(run, tuned, experiment):
    path = tuned / "SoVITS_weights_v4/singer_e3_s12_l32.pth"
    assert "needs its base" in run("import", path, "--output", "voice.ckpt", status=1).err
    run("import", path, "--base", save_base("base.pth"), "--output", "voice.ckpt")
    again = Path(run("export", "--ckpt_path", "voice.ckpt", "--format", "gpt-sovits", "--output", "out").out.strip())
    assert again.name == path.name
    assert not differing(files.read_weights(again)["weight"], files.read_weights(path)["weight"])
    assert "val/loss" in run("validate", "--ckpt_path", "voice.ckpt", "--data.root", experiment).out
    assert "--model.init_from" in run("fit", "--ckpt_path", "voice.ckpt", "--data.root", experiment, status=1).err
