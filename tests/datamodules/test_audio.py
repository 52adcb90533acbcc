import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import AudioFolderDataModule
from datamodules.audio.clips import Clip
from datamodules.audio.segments import fixed_segments, hold_out
from datamodules.sampling import Draw
from lit_tasks import UserError
from lit_tasks.media.audio import AudioInfo, read_audio
from tests.codec.parts import FIT
from tests.helpers import AUDIO, AUDIO_SECONDS, BAD_AUDIO, metrics, rows_of, write

LENGTHS = st.lists(st.integers(2, 10**7) | st.integers(2, 10**4), min_size=1, max_size=30)


def ready(root, **options):
    data = AudioFolderDataModule(root, **options)
    data.setup("fit")
    return data


def clips_of(lengths):
    return [
        Clip(Path(str(n)), str(n), AudioInfo(8000, size, 1, str(n), False, 1), 0, size)
        for n, size in enumerate(lengths)
    ]


def steady(path, level, seconds):
    soundfile.write(write(path, ""), np.full(int(24000 * seconds), level), 24000, "FLOAT")


def test_the_awkward_files_train_and_the_bad_ones_are_named_once(run):
    both = ["--data.root", AUDIO, "--data.val_root", AUDIO, "--data.val_segments", 99, "--data.epoch_size", "null"]
    options = [*both, "--data.sampling", "file"]
    said = run(*FIT, *options, "--trainer.default_root_dir", "run").err
    assert f"in {len(AUDIO_SECONDS)} file(s) for training" in said and "truncated.wav is shorter" in said
    assert np.isfinite(list(metrics("run").values())).all()
    report = Path("run/report.html").read_text(encoding="utf-8")
    assert "2 of them have too little sound for STOI" in report and "plain_16k.txt" not in report
    assert sorted(fault.split()[0] for fault in ready(AUDIO).findings.skipped) == sorted(BAD_AUDIO)
    with pytest.raises(UserError, match="3 problem"):
        ready(AUDIO, skip_bad=False)


def test_crops_stay_inside_their_files_and_short_ones_are_padded():
    data = ready(AUDIO, val_root=AUDIO / "silent.wav", sampling="file")
    names = [clip.name for clip in data.clips["train"]]
    crop = lambda name, epoch=0: data.dataset("train")[Draw(names.index(name), epoch)][0].numpy()  # noqa: E731
    assert np.array_equal(crop("exactly_one_segment.wav"), read_audio(AUDIO / "exactly_one_segment.wav", 24000))
    assert crop("very_short.wav")[:120].any() and not crop("very_short.wav")[120:].any()
    assert all(crop("truncated.wav", epoch)[-20:].all() for epoch in range(20))
    assert len({crop("voice_memo.m4a", epoch).tobytes() for epoch in (0, 1, 2, 0)}) == 3


def test_segments_follow_duration_and_mix_at_full_level():
    steady("data/train/long.wav", 0.5, 9), steady("data/train/short.wav", 0.75, 1), steady("data/valid/a.wav", 0.1, 1)

    def levels(**options):
        dataset = ready("data", segment_seconds=0.01, **options).dataset("train")
        return torch.stack([dataset[Draw(item, 0)][0, 0] for item in range(len(dataset))])

    assert levels().tolist() == [0.5] * 900 + [0.75] * 100 and levels(sampling="file").tolist() == [0.5, 0.75]
    mixed = levels(mix_probability=0.3)
    assert set(mixed.tolist()) == {0.5, 0.75, 1, 1.25, 1.5} and (mixed >= 1).float().mean() == pytest.approx(
        0.3, abs=0.05
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "form", ["{}", '"{}"', "{}|speaker|en|Hello, you.", "id7 {}", "7,{},2.0", "7\t{}\tother.wav", "  {}  "]
)
def test_file_lists_as_people_save_them(form, encoding):
    names = [*["my clips/a, b.wav", "my clips/录音.wav"][form == "7,{},2.0" :], "my clips\\c.wav"]
    for level, name in enumerate(names, 1):
        steady(name.replace("\\", "/"), level / 10, 0.1)
    lines = ["# old.wav", "", *map(form.format, names), form.format("gone.wav")]
    data = ready(write("files.txt", "\r\n".join(lines), encoding))
    assert len(data.clips["train"] + data.clips["val"]) == len(names)
    assert data.findings.skipped == [f"files.txt, line {len(lines)}: gone.wav does not exist"]


def test_a_header_an_empty_row_and_a_split_accent_are_no_faults():
    steady("caf\u00e9.wav", 0.1, 1)
    data = ready(write("files.csv", "speaker,path\n,\n7,cafe\u0301.wav\n"), skip_bad=False)
    assert "files.csv, line 1 is taken as a header." in data.findings.notes


@settings(max_examples=60, deadline=None, derandomize=True)
@given(LENGTHS, st.floats(0.01, 0.5))
def test_a_split_parts_the_audio_without_loss_or_overlap(lengths, fraction):
    clips = clips_of(lengths)
    train, val = hold_out([*clips, dataclasses.replace(clips[0], name="copy")], fraction, 0)
    spans = [{(clip.info.digest, clip.start, clip.stop) for clip in side} for side in (train, val)]
    assert train and val and not spans[0] & spans[1] and all(start < stop for _, start, stop in spans[0] | spans[1])
    assert sum(stop - start for _, start, stop in spans[0] | spans[1]) == sum(lengths)
    assert {(c.info.digest, c.start, c.stop) for c in hold_out(clips[::-1], fraction, 0)[1]} == spans[1]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(LENGTHS, st.integers(1, 300))
def test_fixed_segments_never_overlap_and_cover_all_that_fits(lengths, most):
    spans = sorted((clip.info.digest, clip.start, clip.stop) for clip in fixed_segments(clips_of(lengths), 5, most))
    assert len(spans) <= most and all(0 < stop - start <= 40_000 for _, start, stop in spans)
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in zip(spans, spans[1:], strict=False))  # noqa: RUF007
    assert len(spans) == most or sum(stop - start for _, start, stop in spans) == sum(lengths)


def test_one_recording_is_split_in_time_and_scoring_avoids_what_was_trained_on(run):
    shutil.copy(AUDIO / "plain_16k.wav", write("one/a.wav", ""))
    run(*FIT, "--data.root", "one", "--trainer.default_root_dir", "run")
    assert [(row["split"], row["start_seconds"]) for row in rows_of("run/split.csv")] == [
        ("train", "0.0"),
        ("val", "1.8"),
    ]
    best = ["--ckpt_path", "run/checkpoints/best.ckpt"]
    assert "the 0.2 s in 1 file(s)" in run("validate", *best).err
    for name in ("RECORDER01.WAV", "stereo_44k.wav"):
        shutil.copy(AUDIO / name, "one")
    result = run("test", *best)
    assert "the 3.0 s in 2 file(s)" in result.err and "test/mel_distance/2kbps" in result.out
    assert "data differs" in run("fit", "--ckpt_path", "run/checkpoints/last.ckpt", status=1).err


@pytest.mark.parametrize(
    ("root", "message"),
    [
        (None, "--data.root"),
        ("nowhere", "does not exist"),
        (".", "no readable audio"),
        (AUDIO / "silent.wav", "silent"),
    ],
)
def test_no_usable_audio_is_an_error(root, message):
    with pytest.raises(UserError, match=message):
        ready(root)
