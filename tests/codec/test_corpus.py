"""`encode` on many files: lists, batches, resuming, the manifest, channels and levels."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from lit_tasks import UserError
from lit_tasks.codec import encoding
from tests.codec.parts import started
from tests.helpers import write

each_format = pytest.mark.parametrize("format", ["ltc", "npy"])


@pytest.fixture(scope="module")
def codec():
    return started()


def record(path, length, channels=1, level=0.2):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    audio = np.random.default_rng(length).normal(0, level, (length, channels)).astype("f4")
    soundfile.write(path, audio, 8000, "FLOAT")
    return torch.tensor(audio.T)[:, None]


@pytest.fixture
def clips():
    """Enough for two batches, with a long file among them."""
    lengths = [161_000 if number == 36 else 50 + 37 * number for number in range(40)]
    return {
        f"{number % 2}/{number:02}": record(f"in/{number % 2}/{number:02}.wav", length)
        for number, length in enumerate(lengths)
    }


def manifest(folder="out"):
    return [json.loads(line) for line in Path(folder, "manifest.jsonl").read_text(encoding="utf-8").splitlines()]


def stamps(paths):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


@pytest.mark.parametrize("devices", [(), ("cpu", "cpu")])
def test_each_clip_gets_its_own_codes_and_a_line_in_the_manifest(codec, clips, devices):
    written = codec.encode_files("in", "out", format="npy", devices=devices)
    assert written == [Path(f"out/{name}.npy") for name in sorted(clips)]
    for name, row in zip(sorted(clips), manifest(), strict=True):
        codes, alone = np.load(f"out/{name}.npy"), codec.encode(clips[name])[0].numpy()
        assert (
            codes.shape == alone.shape and (codes != alone).sum() <= codes.size // 2000
        )  # a near tie, in the long one
        assert (row["codes"], row["source"]) == (f"{name}.npy", str(Path(f"in/{name}.wav").resolve()))
        assert (row["duration"], row["frames"]) == (clips[name].shape[-1] / 8000, codes.shape[1])
        assert row["fingerprint"] == codec.generator.fingerprint()[:12].hex()


def test_a_list_is_read_as_fit_reads_it(run, coded):
    for name in ("audio/a.wav", "audio/b.wav", "lists/c.wav"):
        record(name, 500)
    write("lists/all.txt", "../audio/a.wav|Some text\r\nid c.wav\r\ngone.wav\r\n..\\audio\\a.wav\r\n", "utf-8-sig")
    model = f"--ckpt_path={coded / 'checkpoints/best.ckpt'}"
    said = run("encode", model, "--input=lists/all.txt", "--output=out", "--format=npy", "--device=cpu,cpu").err
    assert [row["codes"] for row in manifest()] == ["audio/a.npy", "lists/c.npy"]
    assert "line 3: gone.wav does not exist" in said and "name a recording again" in said and "skipped 1" in said
    assert "--device gpu7" in run("encode", model, "--input=audio", "--output=other", "--device=cpu,gpu7", status=1).err


@each_format
def test_an_interrupted_job_goes_on_and_redoes_only_what_has_changed(codec, clips, format, monkeypatch):
    def interrupt(job, seconds):
        if len(job.finished) == 10:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(encoding.Job, "advance", interrupt)
        codec.encode_files("in", "out", format=format)
    first = stamps(sorted(Path("out").rglob(f"*.{format}")))
    with next(Path("out").glob("*manifest.jsonl")).open("ab") as file:
        file.write(b'{"codes": "half a li')
    done = stamps(codec.encode_files("in", "out", format=format))
    assert len(first) == 10 and len(done) == 40 and first.items() <= done.items()

    damaged, deleted, replaced = list(done)[:3]
    damaged.write_bytes(damaged.read_bytes()[:-1])
    deleted.unlink()
    record(source := Path("in", *replaced.parts[1:]).with_suffix(".wav"), 77)
    os.utime(source, (1, 1))
    again = stamps(codec.encode_files("in", "out", format=format))
    assert {path for path in done if again[path] != done[path]} == {damaged, deleted, replaced}
    for path, clean in zip(again, codec.encode_files("in", "clean", format=format), strict=True):
        assert path.read_bytes() == clean.read_bytes() or path.stem == "36"
    assert not stamps(codec.encode_files("in", "out", 3, format)).items() & again.items()


def test_another_models_codes_are_refused(codec):
    record("in/deep/a.wav", 500)
    (codes,) = codec.encode_files("in", "out", format="npy")
    shutil.copy(codes, "out/renamed.npy")
    other = started(width=6)
    for source in ("out", codes, "out/renamed.npy"):
        with pytest.raises(UserError, match=r"another model|None of the 2"):
            other.decode_files(source, "heard")
    with pytest.raises(UserError, match="out holds the codes of another model"):
        other.encode_files("in", "out", format="npy")
    assert not Path("heard").exists() and len(codec.decode_files("out", "heard")) == 2


def test_another_programs_manifest_is_left_alone(codec):
    record("in/a.wav", 500)
    theirs = write("in/manifest.jsonl", '{"audio_filepath": "a.wav"}\n')
    with pytest.raises(UserError, match="did not write it"):
        codec.encode_files("in", "in", format="npy")
    codec.encode_files("in/a.wav", "in/a.npy")
    assert codec.decode_files("in/a.npy", "a.wav") and theirs.read_bytes() == b'{"audio_filepath": "a.wav"}\n'


def test_a_damaged_manifest_is_named(codec):
    record("in/a.wav", 500)
    codec.encode_files("in", "out", format="npy")
    write("out/manifest.jsonl", "{oops\n" + json.dumps(manifest()[0]) + "\n")
    with pytest.raises(UserError, match=r"manifest\.jsonl, line 1 is damaged"):
        codec.decode_files("out", "heard")


@each_format
@pytest.mark.parametrize(("length", "channels"), [(501, 1), (501, 3), (90_000, 2)])
def test_kept_channels_are_each_coded_by_themselves(codec, format, length, channels):
    audio = record("a.wav", length, channels)
    (codes,) = codec.encode_files("a.wav", f"a.{format}", channels="keep")
    heard = soundfile.read(codec.decode_files(codes, "heard.wav")[0], always_2d=True)[0][:length]
    assert (np.abs(heard.T - codec(audio)[:, 0].clamp(-1, 1).numpy()) > 1e-4).mean() < 0.002
    assert format == "ltc" or np.load(codes).shape == (channels, 3, -(-length // 8))


def test_mixing_down_says_so(run, coded):
    left = record("in/wide.wav", 4000)[0, 0]
    soundfile.write("in/wide.wav", np.stack([left, -left], 1), 44100)
    model = f"--ckpt_path={coded / 'checkpoints/best.ckpt'}"
    said = run("encode", model, "--input=in", "--output=out").err
    assert "averaged to mono" in said and "wide.wav cancel" in said
    assert "averaged" not in run("encode", model, "--input=in", "--output=out", "--channels=keep").err
    run("decode", model, "--input=out", "--output=heard")
    assert soundfile.read("heard/wide.wav")[0].shape == (4000, 2)
    assert "averaged to mono" in run("predict", model, "--input=in", "--output=predicted").err


@each_format
def test_a_stored_level_codes_quiet_audio_as_it_does_loud(codec, format):
    (
        record("in/loud.wav", 800, level=0.2),
        record("in/quiet.wav", 800, level=0.2 / 32),
        record("in/none.wav", 80, level=0),
    )
    codec.encode_files("in", "out", format=format, level=-20)
    loud, _, quiet = (soundfile.read(path)[0] for path in codec.decode_files("out", "heard"))
    assert np.abs(32 * quiet - loud).max() < 32 / 32768 < loud.std() / 10
