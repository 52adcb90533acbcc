"""codec-small on real speech. Run with `make test-real`; see docs/development.md."""

from pathlib import Path

import numpy as np
import pystoi
import pytest
import soundfile

from tests.asterisk import write_split
from tests.helpers import metrics

pytestmark = pytest.mark.real


def test_codec_small_learns_one_speaker(run):
    prompts = write_split(Path("prompts"))
    run("fit", "--config", "codec-small", "--data.root", prompts, "--trainer.default_root_dir", "run")
    scores = metrics("run")
    assert scores["val/stoi"] >= 0.78 and scores["val/mel_distance"] <= 0.38 and scores["val/codebook_usage"] >= 0.9

    # The same again through the bitstream, scored without our code.
    model = ["--ckpt_path", "run/checkpoints/best.ckpt"]
    run("encode", *model, "--input", prompts / "val", "--output", "codes")
    run("decode", *model, "--input", "codes", "--output", "heard")
    true, heard = (
        np.concatenate([soundfile.read(path)[0] for path in sorted(folder.rglob("*.wav"))])
        for folder in (prompts / "val", Path("heard"))
    )
    assert pystoi.stoi(true, heard, 16000) >= 0.78
    bits = sum(8 * (path.stat().st_size - 35) for path in Path("codes").rglob("*.ltc"))
    assert bits / (len(true) / 16000) == pytest.approx(3200, rel=0.005)


def test_ljspeech_trains_as_it_stands(run, real_data):
    short = ["--trainer.max_steps", 100, "--model.discriminator_start", 91]
    run(
        "fit",
        "--config",
        "codec-small",
        "--data.root",
        real_data / "ljspeech",
        *short,
        "--trainer.default_root_dir",
        "run",
    )
    assert metrics("run")["val/mel_distance"] < 0.7 * metrics("run")["baseline/mel_distance"]
