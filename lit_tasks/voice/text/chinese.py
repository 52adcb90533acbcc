"""The normalisation that Mandarin and Cantonese share."""

import functools
import re
from collections.abc import Callable, Mapping

import opencc

from lit_tasks.voice.text.chinese_numbers import spell_numbers
from lit_tasks.voice.text.pronunciations import cut_at
from lit_tasks.voice.text.reading import Reading, unread
from lit_tasks.voice.text.scripts import HAN
from lit_tasks.voice.text.symbols import PUNCTUATION, without_repeated_punctuation

_MARKS = str.maketrans(
    dict.fromkeys("：；，·、/^:;", ",") | dict.fromkeys("~～", "…") | {"。": ".", "！": "!", "？": "?", "—": "-"}
)


@functools.cache
def _simplifier() -> opencc.OpenCC:
    return opencc.OpenCC("t2s")


def _simplified(text: str, is_known: Callable[[str], bool]) -> str:
    """Keep a character whose simplified form is a rare one, or has no reading."""
    pairs = zip(text, _simplifier().convert(text), strict=True)
    return "".join(new if new == old or ("一" <= new <= "龥" and is_known(new)) else old for old, new in pairs)


def read_characters(
    text: str,
    language: str,
    is_known: Callable[[str], bool],
    pronounce: Callable[[str], list[list[str]]],
    given: Mapping[str, list[str]],
) -> Reading:
    """
    Args:
        is_known: Whether the language has a reading for a character.
        pronounce: Gives the phonemes of each character and mark of a normalised text.
        given: The user's phonemes for some words.
    """
    given = {_simplified(word, is_known): phonemes for word, phonemes in given.items()}
    text, warnings = spell_numbers(re.sub(f"[{HAN}]+", lambda match: _simplified(match[0], is_known), text))
    text = re.sub(f"([{HAN}])々", r"\1\1", text.replace("...", "…").translate(_MARKS))
    readable = {*PUNCTUATION, *"".join(given), *filter(is_known, set(re.findall(f"[{HAN}]", text)))}
    normalized = without_repeated_punctuation("".join(each for each in text if each in readable))
    dropped = "".join(" " if each in readable else each for each in text)
    sounds, start = pronounce(normalized), 0
    for piece, word in cut_at(given, normalized):
        for place in range(len(word)):
            sounds[start + place] = given[word][2 * place : 2 * place + 2]
        start += len(piece)
    phonemes = [symbol for sound in sounds for symbol in sound]
    return Reading(phonemes, normalized, list(map(len, sounds)), warnings + unread([dropped], language))
