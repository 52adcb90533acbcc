"""The error for whatever the user can fix, and helpers that word it."""

import math
import re
from collections.abc import Sequence
from typing import Any

from schedule_model.errors import UserError, first_line, hub_failure, listed, suggestion

__all__ = [
    "UserError",
    "check_choice",
    "check_range",
    "first_line",
    "hub_failure",
    "install_hint",
    "listed",
    "suggestion",
]


class UnreadableFile(UserError):
    """An input that cannot be used. `reason` completes a sentence that starts with the file's name."""

    def __init__(self, path: object, reason: str = "") -> None:
        # DataLoader re-raises a worker's error from its message alone.
        super().__init__(f"{path} {reason}".strip())
        self.reason = reason


class StoppedOnRequest(SystemExit):
    """Every rank has agreed to end, and the run is saved."""


def plain_message(error: BaseException) -> str:
    """An error from a loader's worker, or from a forked rank, arrives wrapped in that process's traceback."""
    return re.split(r"(?:Unreadable[A-Z][a-z]+|errors\.UserError): ", str(error))[-1].strip()


def install_hint(package: str, extra: str) -> str:
    return f"run `pip install {package}` (the '{extra}' extra of lit-tasks)"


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
