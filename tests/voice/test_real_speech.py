"""Real speech through a real encoder. Run with `make test-real`; see docs/voice.md."""

import json
from pathlib import Path

import pytest
import torch
from torchaudio.functional import edit_distance

import cli
from lit_tasks.voice import files
from lit_tasks.voice.text import read_aloud
from tests.helpers import metrics
from tests.voice.asterisk import write_prompts
from tests.voice.helpers import CHECK_FROZEN, listing, stand_in_base

pytestmark = pytest.mark.real
ENCODER = "--encoder=facebook/wav2vec2-base-960h"


@pytest.fixture(scope="module")
def ljspeech(real_data):
    return real_data / "ljspeech"


@pytest.fixture(scope="module")
def prepared(ljspeech, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared") / "lj"
    assert cli.main(["prepare", str(ljspeech / "metadata.csv"), f"--output={folder}", ENCODER]) == 0
    assert len(list(folder.glob("5-wav32k/*"))) == 32
    return folder


def test_english_phonemes_agree_with_the_originals(ljspeech):
    cases = json.loads((ljspeech / "phonemes.json").read_text(encoding="utf-8"))
    pairs = [(read_aloud(case["text"], "en").phonemes, case["phones"].split()) for case in cases]
    assert sum(edit_distance(*pair) for pair in pairs) < 0.01 * sum(len(expected) for _, expected in pairs)


def test_the_full_size_trains_and_exports(run, prepared):
    torch.save({"weight": {key: value.half() for key, value in stand_in_base().items()}}, "s2Gv4.pth")
    brief = ["--trainer.max_steps=2", "--data.batch_size=1", "--data.val_fraction=0.01"]
    brief += ["--model.val_draws=1", "--model.sample_steps=1", "--trainer.default_root_dir=run"]
    run("fit", "--config", "voice-v4", "--data.root", prepared, "--model.base", "s2Gv4.pth", *brief)
    assert metrics("run")["val/loss"] < metrics("run")["baseline/loss"]
    path = Path("run/SoVITS_weights_v4/lj_e1_s2_l32.pth")
    weights = files.read_weights(path)["weight"]
    assert path.read_bytes()[:2] == b"04"
    assert [(key, list(value.shape)) for key, value in weights.items()] == list(listing("lora_r32.keys").items())
    assert all(value.any() for key, value in weights.items() if "lora_B" in key)


def test_a_small_base_from_one_speaker_adapts_to_another(run, prepared):
    """A third of benchmarks/voice_learning.py. So weak a base gains less in mel distance."""
    run("prepare", write_prompts(Path("prompts"), 240), "--output", "allison", ENCODER)
    fit = ["fit", "--config", "voice-small", "--trainer.check_val_every_n_epoch=2", "--trainer.max_epochs"]
    run(*fit, 4, "--model.mode=all", "--data.root=allison", "--trainer.default_root_dir=base")
    assert metrics("base")["val/loss"] < 0.5 * metrics("base")["baseline/loss"]
    base = ["--model.base=base/checkpoints/best.ckpt", "--model.val_samples=3", "--data.repeat_small=false"]
    said = run(*fit, 4, *base, CHECK_FROZEN, "--data.root", prepared, "--trainer.default_root_dir=tuned").out
    scores = metrics("tuned")
    assert "frozen tensors equal" in said
    assert scores["val/loss"] <= 0.85 * scores["baseline/loss"]
    assert scores["val/mel_distance"] <= 0.92 * scores["baseline/mel_distance"]
