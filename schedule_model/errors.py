"""The error for whatever the user can fix, and helpers that word it."""

import difflib
from collections.abc import Iterable
from typing import Any


class UserError(ValueError):
    """A fault in the user's data, options or machine. The command line prints it without a traceback."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" if one of the known words is close, else nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def listed(names: Iterable[Any], most: int = 12) -> str:
    words = [repr(name) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
