"""The error for whatever the user can mend, and helpers that word it."""

import difflib
import math
from collections.abc import Iterable, Sequence
from typing import Any


class UserError(ValueError):
    """A fault in the user's data, options or machine. The command line prints it without a traceback."""


class UnreadableFile(UserError):
    """An input that cannot be used. `reason` completes a sentence that starts with the file's name."""

    def __init__(self, path: object, reason: str = "") -> None:
        # DataLoader re-raises a worker's error from its message alone.
        super().__init__(f"{path} {reason}".strip())
        self.reason = reason


def install_hint(package: str, extra: str) -> str:
    return f"run `pip install {package}` (the '{extra}' extra of lit-tasks)"


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" if one of the known words is close, else nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def listed(names: Iterable[Any], most: int = 12) -> str:
    words = [repr(name) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def check_choice(option: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise UserError(f"--{option} is {value!r}; choose one of {listed(choices)}.")


def check_range(option: str, value: float | None, low: float, high: float = math.inf, ends: str = "[]") -> None:
    """Refuse a value outside the interval, whose `ends` are written as in mathematics. None passes."""
    if value is None:
        return
    above = value >= low if ends[0] == "[" else value > low
    below = value <= high if ends[1] == "]" else value < high
    if not (above and below and math.isfinite(value)):
        bounds = f"{'at least' if ends[0] == '[' else 'above'} {low:g}"
        if high < math.inf:
            bounds += f" and {'at most' if ends[1] == ']' else 'below'} {high:g}"
        raise UserError(f"--{option} is {value!r}; it must be {bounds}.")
