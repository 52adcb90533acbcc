import importlib.util

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_tasks import UserError
from lit_tasks.voice.text import LANGUAGES, read_aloud
from lit_tasks.voice.text.scripts import split_runs
from lit_tasks.voice.text.symbols import IDS, SYMBOLS
from tests.voice.helpers import listing
from tests.voice.readings import READINGS


def test_the_symbols_are_the_originals():
    assert list(SYMBOLS) == listing("symbols")


# The original adds a.m., and loses the percent, the apostrophe and the English word.
CORRECTED = {
    'He said "hello" at 4:30.': (
        "HH IY1 S EH1 D HH AH0 L OW1 AE1 T F AO1 R TH ER1 D IY2 .",
        "He said hello at four thirty.",
    ),
    "We grew 50% in a year.": (
        "W IY1 G R UW1 F IH1 F T IY0 P ER0 S EH1 N T IH0 N AH0 Y IH1 R .",
        "We grew fifty percent in a year.",
    ),
    "don’t stop": ("D OW1 N T S T AA1 P", "don't stop"),
    "我们用GPU训练。": ("w o3 m en5 y ong4 JH IY1 P IY1 Y UW1 x vn4 l ian4 .", "我们用G P U训练."),
}


@pytest.mark.parametrize("case", listing("phonemes"), ids=lambda case: case["text"])
def test_lines_are_read_as_the_original_reads_them(case):
    reading = read_aloud(case["text"], case["language"])
    if case["text"] in CORRECTED:
        assert (" ".join(reading.phonemes), reading.normalized) == CORRECTED[case["text"]]
    else:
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


@pytest.mark.parametrize(("language", "text", "spoken"), READINGS)
def test_everyday_lines_are_read_as_people_say_them(language, text, spoken):
    reading = read_aloud(text, language)
    assert (reading.normalized, reading.warnings) == (spoken, [])


def test_the_stops_of_initials_are_no_pauses():
    assert (
        read_aloud("at 9 a.m. in the U.S. today", "en").phonemes
        == read_aloud("at 9 A M in the U S today", "en").phonemes
    )


@pytest.mark.parametrize(
    ("language", "text", "runs"),
    [
        ("zh", "我用Python写了3个脚本，效果very good。", "zh:我用|en:Python|zh:写了3个脚本，效果|en:very good。"),
        ("zh", "Room 101在二楼。", "en:Room 101|zh:在二楼。"),
        ("zh", "用iPhone，3天跑了5km", "zh:用|en:iPhone，|zh:3天跑了5km"),
        ("zh", "5G网络", "zh:5|en:G|zh:网络"),
        ("ja", "私はiPhoneを2台", "ja:私は|en:iPhone|ja:を2台"),
        ("ko", "저는 coffee를", "ko:저는 |en:coffee|ko:를"),
        ("en", "Hi, 朋友.", "en:Hi, 朋友."),
        ("auto", "你好。Hi. 東京は町。안녕.", "zh:你好。|en:Hi. |ja:東京は町。|ko:안녕."),
    ],
)
def test_a_line_is_divided_by_script(language, text, runs):
    assert "|".join(map(":".join, split_runs(text, language))) == runs


def test_a_mixed_line_counts_each_characters_phonemes():
    reading = read_aloud("我用iPhone拍的。", "zh")
    assert " ".join(reading.phonemes) == "w o3 y ong4 AY1 F OW2 N p ai1 d e5 ."
    assert reading.per_character == [2, 2, 4, 0, 0, 0, 0, 0, 2, 2, 1]


def test_a_homograph_after_to_is_a_verb():
    assert " ".join(read_aloud("to use the use", "en").phonemes) == "T UW1 Y UW1 Z DH AH0 Y UW1 S"


def test_korean_follows_its_sound_changes():
    assert "".join(read_aloud("국물이 같이 좋아요", "ko").phonemes) == "ㄱㅜㅇㅁㅜㄹㅣ空ㄱㅏㅊㅣ空ㅈㅗㅇㅏㅇㅣㅗ."
    assert "".join(read_aloud("각 그림이 된", "ko").phonemes) == "ㄱㅏㄱ空ㄲㅡㄹㅣㅁㅣ空ㄷㅗㅣㄴ."


@pytest.mark.parametrize(
    ("text", "language", "warning"),
    [
        ("up ¥50", "en", "¥"),
        ("on 3/4/2021", "en", "March fourth"),
        ("the IT desk", "en", "'I T'"),
        ("a zorblat", "en", "zorblat"),
        ("我&你", "zh", "&"),
        ("总共110。", "zh", "幺幺零"),
        ("用iPhone15拍", "zh", "read in English"),
        ("好привет", "yue", "привет"),
        ("はい★", "ja", "★"),
        ("はい、々あ", "ja", "々"),
        ("住在1203室", "zh", "幺二零三"),
        ("等^再说", "zh", "SP3"),
        ("say 你好", "en", "你好"),
        ("漢가", "ko", "漢"),
    ],
)
def test_what_is_dropped_or_guessed_is_warned_of(text, language, warning):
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
