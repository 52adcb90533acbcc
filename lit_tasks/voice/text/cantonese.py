"""Cantonese to initials and toned finals, by ToJyutping."""

from collections.abc import Mapping

import ToJyutping

from lit_tasks.voice.text.chinese import read_characters
from lit_tasks.voice.text.reading import Reading
from lit_tasks.voice.text.syllables import from_jyutping


def read(text: str, given: Mapping[str, list[str]]) -> Reading:
    return read_characters(text, "Cantonese", _is_known, _pronounce, given)


def _is_known(character: str) -> bool:
    return bool(ToJyutping.get_jyutping_list(character)[0][1])


def _pronounce(text: str) -> list[list[str]]:
    return [from_jyutping(jyutping or "") or [character] for character, jyutping in ToJyutping.get_jyutping_list(text)]
