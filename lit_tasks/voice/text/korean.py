"""Korean to the jamo of its pronounced form, by ko-pron."""

import re
import unicodedata

from ko_pron import romanise

from lit_tasks.voice.text.reading import Reading, unread
from lit_tasks.voice.text.symbols import IDS

_GLIDES = dict(
    zip(
        "ㅘㅙㅚㅝㅞㅟㅢㅑㅒㅕㅖㅛㅠ",
        re.findall("..", "ㅗㅏㅗㅐㅗㅣㅜㅓㅜㅔㅜㅣㅡㅣㅣㅏㅣㅐㅣㅓㅣㅔㅣㅗㅣㅜ"),
        strict=True,
    )
)
_MARKS = dict.fromkeys("：；，·、", ",") | {"。": ".", "！": "!", "？": "?", " ": "空"}


def read(text: str) -> Reading:
    lost = re.findall(r"[^\W_가-힣]+", text)
    spoken = re.sub("[가-힣]+", lambda word: romanise(word[0], "ph"), re.sub(r"[^\W_가-힣]", "", text).strip())
    letters = "".join(_GLIDES.get(letter, letter) for letter in map(_letter, unicodedata.normalize("NFD", spoken)))
    phonemes = [
        _MARKS.get(letter, letter if letter in IDS else "停") for letter in re.sub("(?<=[ㄱ-ㅣ])$", ".", letters)
    ]
    return Reading(phonemes, text, warnings=unread(lost, "Korean"))


def _letter(character: str) -> str:
    """Give a jamo its free-standing form, which is the same at either end of a syllable."""
    name = re.fullmatch(r"HANGUL \w+SEONG (.*)", unicodedata.name(character, ""))
    return unicodedata.lookup(f"HANGUL LETTER {name[1]}") if name else character
