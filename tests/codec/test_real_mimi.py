"""The published Mimi on real speech. Run with `make test-real`; see docs/development.md."""

import shutil
from pathlib import Path

import numpy as np
import pystoi
import pytest
import soundfile
import soxr
import torch
from transformers import MimiModel

import cli
import lit_tasks
from lit_tasks.codec.metrics import ClipMetrics
from lit_tasks.media.audio import read_audio

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def work(tmp_path_factory, real_data, cache):
    """The clips, with the last four held out, and those four's bitstreams from the untuned model."""
    folder, files = tmp_path_factory.mktemp("mimi"), sorted(real_data.glob("ljspeech/*.flac"))
    for file in files:
        (split := folder / "clips" / ("val" if file in files[-4:] else "train")).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, split)
    assert cli.main(["import", "kyutai/mimi", f"--output={folder / 'mimi.ckpt'}"]) == 0
    files = [f"--input={folder / 'clips/val'}", f"--output={folder / 'codes'}", "--bandwidth=1.1"]
    assert cli.main(["encode", f"--ckpt_path={folder / 'mimi.ckpt'}", *files]) == 0
    yield folder
    shutil.rmtree(folder)


def scores_through_the_bitstream(run, work, checkpoint):
    """At 16 kHz and weighted by length. STOI and PESQ are scored without our code."""
    import pesq

    run("decode", "--ckpt_path", checkpoint, "--input", work / "codes", "--output=heard")
    rows, lengths = [], []
    for file in sorted(work.glob("clips/val/*")):
        real, fake = (
            soxr.resample(*soundfile.read(each, dtype="float32"), 16000) for each in (file, f"heard/{file.stem}.wav")
        )
        mel = ClipMetrics(16000, pesq=False)(torch.tensor(real), torch.tensor(fake))["mel_distance"]
        rows.append([mel, pystoi.stoi(real, fake, 16000), pesq.pesq(16000, real, fake, "wb")])
        lengths.append(len(real))
    print("Mel distance, STOI and PESQ:", means := np.average(rows, 0, lengths))
    return means


def tensor_of(file):
    return torch.tensor(read_audio(file, 24000))[None, None]


@torch.no_grad()
def test_untuned_it_has_its_published_score_and_transformers_tokens(run, work):
    assert scores_through_the_bitstream(run, work, work / "mimi.ckpt")[1] == pytest.approx(0.923, abs=0.005)
    bits = sum(8 * (path.stat().st_size - 35) for path in work.glob("codes/*.ltc"))
    assert bits / sum(soundfile.info(file).duration for file in work.glob("clips/val/*")) == pytest.approx(
        1100, rel=0.01
    )

    shutil.copytree(work / "clips/val", "files")
    joined = np.concatenate([soundfile.read(file)[0] for file in sorted(work.glob("clips/train/*"))])
    soundfile.write("files/long.flac", joined, 22050)
    assert len(joined) > 3 * 60 * 22050
    run(
        "encode",
        "--ckpt_path",
        work / "mimi.ckpt",
        "--input=files",
        "--output=tokens",
        "--format=npy",
        "--bandwidth=1.1",
    )
    theirs = MimiModel.from_pretrained("kyutai/mimi").eval()
    for file in sorted(Path("files").iterdir()):
        expected = theirs.encode(tensor_of(file), num_quantizers=8).audio_codes[0].numpy()
        print(file.name, share := (np.load(f"tokens/{file.stem}.npy") == expected).mean())
        assert share >= 0.995


def test_sixty_steps_lower_the_mel_distance_and_keep_every_token(run, work):
    short = ["--trainer.max_steps=60", "--data.epoch_size=120", "--data.val_segments=3"]
    run("fit", "--config=codec-mimi", "--data.root", work / "clips", *short, "--trainer.default_root_dir", work / "run")
    mel, stoi, pesq = scores_through_the_bitstream(run, work, best := work / "run/checkpoints/best.ckpt")
    assert mel <= 0.23 and stoi >= 0.92 and pesq >= 2.2

    tuned = lit_tasks.load(best)
    for again in tuned.encode_files(work / "clips/val", "again", 1.1):
        assert again.read_bytes() == (work / "codes" / again.name).read_bytes()
    tuned.export("safetensors", Path("export"))
    codes = tuned.encode(tensor_of(max(work.glob("clips/val/*"))), 1.1)
    with torch.no_grad():
        heard = MimiModel.from_pretrained("export").eval().decode(codes).audio_values
    print("Largest difference from transformers:", difference := (tuned.decode(codes) - heard).abs().max())
    assert difference < 1e-4
    shutil.rmtree("export")
