"""Real speech through a real Whisper. Run with `make test-real`; see docs/voice.md."""

import re
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch
from torchaudio.functional import edit_distance

from datamodules.voice.cutting import find_clips
from lit_tasks.voice.text import read_aloud
from tests.helpers import write
from tests.voice.recordings import joined

pytestmark = pytest.mark.real
RATE = 22_050


@pytest.fixture(scope="module")
def texts(real_data):
    rows = (line.split("|") for line in (real_data / "ljspeech/metadata.csv").read_text(encoding="utf-8").splitlines())
    return {real_data / f"ljspeech/{name}.flac": text for name, text in rows}


@pytest.fixture(scope="module")
def recordings(texts):
    return [soundfile.read(path)[0] for path in texts]


def words(texts):
    spelled = " ".join(read_aloud(text, "en").normalized for text in texts)
    return re.findall("[a-z]+", spelled.lower().replace("'", ""))


def test_a_long_recording_is_transcribed(run, encoder, texts, recordings):
    soundfile.write("talk.flac", joined(recordings, RATE)[0], RATE)
    said = run("prepare", "talk.flac", "--transcribe=openai/whisper-base", "--output=out", "--encoder", encoder).err
    rows = [line.split("|") for line in Path("out/clips.list").read_text(encoding="utf-8").splitlines()]
    assert "Dropped" not in said and {row[2] for row in rows} == {"en"}
    assert all("is a guess" in line for line in said.splitlines() if line.startswith("Warning"))  # of rare names
    assert all(2 <= soundfile.info(Path("out", row[0])).duration <= 12 for row in rows)
    wrong, count = edit_distance(expected := words(texts.values()), words(row[3] for row in rows)), len(expected)
    print(f"{len(rows)} clips, and {wrong} of {count} words wrong")
    assert wrong <= 0.06 * count


def test_no_cut_is_inside_a_word(recordings):
    """Where a cut is within a sentence, another recogniser says which letters come before and after it."""
    from transformers import AutoModelForCTC, AutoTokenizer

    name = "facebook/wav2vec2-base-960h"
    model, tokenizer = AutoModelForCTC.from_pretrained(name).eval(), AutoTokenizer.from_pretrained(name)
    samples, places = joined(recordings, RATE)
    spans = find_clips([samples], RATE, len(samples))
    assert all(any(span.start < stop and start < span.stop for span in spans) for start, stop in places)
    clean = joined(recordings, RATE, noise_db=-300)[0]
    inner = {cut for span in spans for cut in span[:2] if any(start < cut < stop for start, stop in places)}
    assert inner
    for cut in inner:
        near = soxr.resample(clean[cut - 3 * RATE // 2 : cut + 3 * RATE // 2], RATE, 16_000)
        with torch.no_grad():
            frames = model(torch.from_numpy(near / near.std())[None]).logits[0].argmax(1).numpy()
        before, after = (half[half != tokenizer.pad_token_id] for half in np.array_split(frames, 2))
        assert tokenizer.word_delimiter_token_id in (before[-1], after[0]), f"at {cut / RATE:.2f} s"


def test_swapped_transcripts_are_found(run, encoder, texts):
    paths = list(texts)[2:6]
    given = [texts[paths[place]] for place in (0, 2, 1, 3)]
    write("a.list", "".join(f"{path}|lj|en|{text}\n" for path, text in zip(paths, given, strict=True)))
    said = run("prepare", "a.list", "--transcribe=openai/whisper-tiny", "--output=out", "--encoder", encoder).err
    assert re.findall(r"line (\d): the text differs", said) == ["2", "3"]
