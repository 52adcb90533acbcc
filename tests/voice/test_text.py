import importlib.util

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_tasks import UserError
from lit_tasks.voice.text import LANGUAGES, read_aloud
from lit_tasks.voice.text.symbols import IDS, SYMBOLS
from tests.voice.helpers import listing


def test_the_symbols_are_the_originals():
    assert list(SYMBOLS) == listing("symbols")


@pytest.mark.parametrize("case", listing("phonemes"), ids=lambda case: case["text"])
def test_lines_are_read_as_the_original_reads_them(case):
    reading = read_aloud(case["text"], case["language"])
    assert " ".join(reading.phonemes) == case["phones"]
    assert (reading.normalized, reading.per_character) == (case["normalized"], case["word2ph"])


@pytest.mark.parametrize(
    ("text", "language", "spoken"),
    [
        ("3. Add 1/2 or 3/4 of 2tsp", "en", "third, Add one half or three fourths of two teaspoons"),
        ("At -3°C, 2 + 2 = 4", "en", "At negative three degrees celsius, two plus two equals four"),
        ("1,000,000 in 1900 and 2005", "en", "one million in nineteen hundred and two thousand five"),
        ("£1.50 or $0.01 at 13:00", "en", "one pound and fifty pence or one cent at one o'clock p.m."),
        ("The 101st café", "en", "The one hundred first cafe"),
        ("2024년에 3개, 20명과 10,500원, 2.5초", "ko", "이천이십사년에 세개, 스무명과 만오백원, 이점오초"),
        ("2024年3月5日8:05，2個人花了3.5元", "zh", "二零二四年三月五日八点零五分,两个人花了三点五元"),
    ],
)
def test_numbers_are_spelled_out(text, language, spoken):
    assert read_aloud(text, language).normalized == spoken


def test_a_homograph_after_to_is_a_verb():
    assert " ".join(read_aloud("to use the use", "en").phonemes) == "T UW1 Y UW1 Z DH AH0 Y UW1 S"


def test_korean_follows_its_sound_changes():
    assert "".join(read_aloud("국물이 같이 좋아요", "ko").phonemes) == "ㄱㅜㅇㅁㅜㄹㅣ空ㄱㅏㅊㅣ空ㅈㅗㅇㅏㅇㅣㅗ."
    assert "".join(read_aloud("각 그림이 된", "ko").phonemes) == "ㄱㅏㄱ空ㄲㅡㄹㅣㅁㅣ空ㄷㅗㅣㄴ."


@pytest.mark.parametrize(
    ("text", "language", "warning"),
    [
        ("up 50%", "en", "%"),
        ("用GPU训练", "zh", "GPU"),
        ("等^再说", "zh", "SP3"),
        ("say 你好", "en", "你好"),
        ("GPU가", "ko", "GPU"),
    ],
)
def test_what_the_original_loses_silently_is_warned_of(text, language, warning):
    (said,) = read_aloud(text, language).warnings
    assert warning in said


@pytest.mark.parametrize("text", ["", "...", "你好"])
def test_a_line_with_nothing_to_say_is_refused(text):
    with pytest.raises(UserError, match="nothing to pronounce in the language 'en'"):
        read_aloud(text, "en")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install pyopenjtalk-plus.*'japanese' extra"):
        read_aloud("はい", "ja")


@pytest.mark.parametrize("language", LANGUAGES)
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.text("0123456789$£.,:/-' \tAbs°不一儿的嗯好はー々。的한글", max_size=20) | st.text(max_size=8))
def test_any_text_gives_known_symbols_or_a_refusal(language, text):
    try:
        reading = read_aloud(text, language)
    except UserError as error:
        assert "nothing to pronounce" in str(error)
    else:
        assert set(reading.phonemes) <= IDS.keys() and not set(reading.normalized) & set("\t\n")
        assert reading.per_character is None or sum(reading.per_character) == len(reading.phonemes)
