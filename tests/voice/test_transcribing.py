import shutil
import tracemalloc
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

from datamodules import prepare_voice
from datamodules.voice.cutting import find_clips
from lit_tasks import UserError
from tests.helpers import AUDIO, rows_of, write
from tests.voice.recordings import joined, write_whisper

RATE = 16_000
LIST = Path("out/clips.list")


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="session")
def speech():
    return soundfile.read(AUDIO / "plain_16k.wav", dtype="float32")[0]


@pytest.fixture
def prepare(run, encoder, speech):
    Path("raw").mkdir()
    soundfile.write("raw/my talk.mp3", joined([speech] * 6, RATE, (1.5, 2))[0], RATE)
    return lambda *arguments, **how: run("prepare", "--output", "out", "--encoder", encoder, *arguments, **how).err


def lines():
    return LIST.read_text(encoding="utf-8").splitlines()


def trained():
    rows = [line.split("\t") for line in Path("out/2-name2text.txt").read_text(encoding="utf-8").splitlines()]
    return {row[0]: row[-1] for row in rows}


def corrected(line, text):
    return f"{line.rpartition('|')[0]}|{text}"


def word(seconds):
    return 0.2 * np.sin(2 * np.pi * 200 * np.arange(int(seconds * RATE)) / RATE)


@pytest.mark.parametrize("noise_db", [-15, -25, -300])
@pytest.mark.parametrize("pauses", [(0.2, 0.4), (0.3, 6)])
def test_cuts_fall_in_pauses_and_keep_every_word(pauses, noise_db):
    closure = np.zeros(RATE // 12)
    words = [np.concatenate([word(0.15), closure, word(each)]) for each in np.random.default_rng(1).uniform(0.1, 4, 25)]
    samples, places = joined(words, RATE, pauses, noise_db)
    spans = find_clips(np.array_split(samples, 37), RATE, len(samples))
    assert all(2 * RATE <= stop - start <= 12 * RATE and not forced for start, stop, forced in spans)
    assert all(sum(span.start <= start and stop <= span.stop for span in spans) == 1 for start, stop in places)
    assert all(first.stop <= second.start for first, second in pairwise(spans))


def test_memory_does_not_grow_with_the_samples(speech):
    minute = joined([speech] * 22, RATE)[0]
    tracemalloc.start()
    try:
        spans = find_clips((block for _ in range(10) for block in np.array_split(minute, 60)), RATE, 10 * len(minute))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert spans[-1].stop > 9.9 * len(minute) and peak < minute.nbytes


def test_corrections_outlast_every_later_run(prepare, whisper, speech):
    assert "has 6 clips" in prepare("raw", "--transcribe", whisper)
    first, deleted, *rest = lines()
    assert first.startswith("clips/my_talk-") and "|voice|en|" in first
    mine = [corrected(first, "A naïve correction."), *rest]
    write(LIST, "\r\n".join(mine), "utf-16")
    for arguments in [["raw"], [LIST], ["raw", LIST], ["raw", "--transcribe", whisper]]:
        assert "has 5 clips" in (said := prepare(*arguments)) and "of which 0 are new" in said and "Dropped" not in said
        assert "A naive correction." in trained().values()
    assert Path(deleted.partition("|")[0]).name in said and "line 1: the text differs" in said

    Path("raw/my talk.mp3").rename("raw/renamed.mp3")
    soundfile.write("raw/more.flac", speech[: 3 * RATE // 2], RATE)
    assert "has 6 clips" in (said := prepare("raw", "--transcribe", whisper)) and "of which 1 are new" in said
    assert lines()[:-1] == mine and lines()[-1].startswith("clips/more-")
    assert "5 line(s) are left out" in prepare("raw/more.flac", "--encoding", "cp1252") and len(trained()) == 1
    assert "has 6 clips" in prepare(LIST, "--encoding", "cp1252") and "A naive correction." in trained().values()

    LIST.unlink()
    assert "has 7 clips" in prepare("raw", "--transcribe", whisper) and deleted in lines()


def test_an_interrupted_transcription_goes_on(prepare, whisper):
    prepare("raw", "--transcribe", whisper)
    whole, (record,) = lines(), Path("out/lit-tasks/cuts").iterdir()
    # As a kill leaves them, between the third line and the note of it.
    write(record, record.read_text(encoding="utf-8").replace('"listed": 6', '"listed": 2'))
    write(LIST, "\n".join(begun := [*whole[:2], corrected(whole[2], "Mine.")]))
    assert "--transcribe" in prepare("raw", status=1)
    prepare("raw", "--transcribe", whisper)
    assert lines() == [*begun, *whole[3:]]


def test_each_kind_of_recording_is_used_or_named(prepare, whisper, speech):
    write("raw/my talk.txt", "All of it.")
    shutil.copy("raw/my talk.mp3", "raw/twin.mp3")
    shutil.copy(AUDIO / "plain_16k.wav", "raw/given.wav")
    write("raw/given.txt", "Something else entirely.")
    soundfile.write("raw/hiss.wav", np.random.default_rng(0).normal(0, 0.1, 5 * RATE), RATE)
    soundfile.write("raw/breathless.wav", joined([word(15)], RATE, (2, 3))[0][:, None] * [1, -0.8], RATE)
    Path("raw/old/5-wav32k").mkdir(parents=True)
    shutil.copy(AUDIO / "plain_16k.wav", "raw/old/5-wav32k/a.wav")
    said = prepare("raw", "--transcribe", whisper)
    assert "my talk.mp3 is too long for one clip, so its transcript is not used" in said
    assert "given.wav: the text differs by" in said and trained()["given.wav"] == "Something else entirely."
    assert "breathless.wav has channels that cancel" in said and "without a clear pause" in said
    reasons = {row["clip"]: row["reason"] for row in rows_of("out/dropped.csv")}
    assert "clip of the experiment" in reasons.pop("old/5-wav32k/a.wav")
    assert "no speech" in reasons.pop("hiss.wav") and "same recording" in reasons.pop("twin.mp3") and not reasons


def test_without_the_option_recordings_are_told_of_it(prepare):
    shutil.copy(AUDIO / "plain_16k.wav", "raw")
    said = prepare("raw", status=1)
    assert "--transcribe openai/whisper-base cuts it" in said and "--transcribe openai/whisper-base transcribes" in said


def test_models_that_cannot_transcribe(prepare, whisper, encoder):
    shutil.copytree(whisper, "mute", ignore=shutil.ignore_patterns("tokenizer*"))
    for model, language, message in [
        ("nowhere", None, "could not be loaded"),
        (encoder, None, "is a hubert model"),
        ("mute", None, "tokenizer"),
        (whisper, "ko", "does not know the language 'ko'"),
    ]:
        with pytest.raises(UserError, match=message):
            prepare_voice("raw", "out", encoder, transcribe=model, language=language)
    assert not LIST.exists()


def test_flawed_clips_are_trained_on_with_a_warning(prepare, speech):
    words = "And Mister John Dashwood had."
    phone = soxr.resample(soxr.resample(speech, RATE, 8000), 8000, 48_000)
    clips = {
        "is clipped": (np.clip(speech * 20, -1, 1), RATE, words),
        "is clipped,": (np.clip(speech * 20, -1, 1) / 3, RATE, words),
        "steady noise": (np.random.default_rng(0).normal(0, 0.1, 2 * RATE), RATE, words),
        "no treble": (phone, 48_000, words),
        "cancel": (speech[:, None] * [1, -0.9], RATE, words),
        "text is too long": (speech, RATE, words * 4),
        "text is too short": (np.tile(speech, 4), RATE, "Hello."),
        "fine": (*soundfile.read(AUDIO / "right_channel_only.wav"), words),
    }
    for number, (samples, rate, _) in enumerate(clips.values()):
        soundfile.write(f"{number}.wav", samples, rate)
    said = prepare(write("a.list", "".join(f"{n}.wav|me|en|{text}\n" for n, (*_, text) in enumerate(clips.values()))))
    for number, flaw in enumerate(clips, 1):
        warnings = [line for line in said.splitlines() if line.startswith(f"Warning: a.list, line {number}:")]
        assert [flaw in warning for warning in warnings] == [True] * (flaw != "fine")
    assert len(trained()) == len(clips)
