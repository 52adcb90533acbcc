"""What a language's front end returns, and its warnings."""

import itertools
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# Unicode files these under punctuation, though people say them.
_SAID = "#%&*/@\\§‰‱′″"


class Reading(NamedTuple):
    """
    Attributes:
        normalized: The text as it is read out.
        per_character: For Chinese, how many phonemes each of its characters has.
        warnings: Where the phonemes may not be what the speaker said.
        language: The code of the language that it was read in.
    """

    phonemes: list[str]
    normalized: str
    per_character: list[int] | None = None
    warnings: Sequence[str] = ()
    language: str = ""


def unread(dropped: Iterable[str], language: str) -> list[str]:
    """Warn of the letters, numbers and signs in what was dropped. Nobody says brackets or quotes."""
    words = ["".join(part) for each in dropped for said, part in itertools.groupby(each, _is_said) if said]
    return [f"{language} has no phonemes for {' '.join(words)[:60]!r}, which is left out"] if words else []


def guessed(written: str, spoken: str) -> str:
    return f"{written.strip()[:60]!r} is read as {spoken.strip()[:120]!r}, which is a guess"


def _is_said(character: str) -> bool:
    category = unicodedata.category(character)
    return character in _SAID or (category.startswith(("L", "N", "S", "Co")) and character not in "`´~～")
