"""What a language's front end returns."""

from collections.abc import Sequence
from typing import NamedTuple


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


def unread(words: Sequence[str], language: str) -> list[str]:
    return [f"{language} has no phonemes for {' '.join(words)[:60]!r}, which is left out"] if words else []
