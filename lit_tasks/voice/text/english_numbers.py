"""Spell out English numbers, in the order and with the habits of GPT-SoVITS."""

import functools
import re
from collections.abc import Callable
from typing import Any

_OPERATORS = {"+": "plus", "-": "minus", "×": "times", "÷": "divided by", "=": "equals"}
# The plural's "s" goes where the braces are.
_UNITS = {
    "km/h": "kilometer{} per hour",
    "km": "kilometer{}",
    "min": "minute{}",
    "m": "meter{}",
    "ft": "feet",
    "L": "liter{}",
    "tbsp": "tablespoon{}",
    "tsp": "teaspoon{}",
    "h": "hour{}",
    "s": "second{}",
    "°C": "degree{} celsius",
    "°F": "degree{} fahrenheit",
}
_MONEY = {"£": ("pound", "pounds", "penny", "pence"), "$": ("dollar", "dollars", "cent", "cents")}
_LONGEST_NUMBER = 30


@functools.cache
def _engine() -> Any:
    import inflect  # slow to import, and most lines have no digit

    return inflect.engine()


def _digit_by_digit(digits: str) -> str:
    return " ".join(map(_words, digits))


def _words(number: str | int, **options: Any) -> str:
    if len(str(number)) > _LONGEST_NUMBER:
        return _digit_by_digit(str(number))
    return _engine().number_to_words(int(number), andword="", **options)


def _ordinal(digits: str) -> str:
    return _engine().ordinal(_words(digits))


def _integer(digits: str) -> str:
    if len(digits) != 4 or not 1000 < (number := int(digits)) < 3000 or 2000 <= number < 2010:
        return _words(digits)
    if number % 100 == 0:
        return f"{_words(number // 100)} hundred"
    return _words(number, zero="oh", group=2).replace(", ", " ")


def _time(match: re.Match[str]) -> str:
    hour, minute = int(match[1]), int(match[2])
    minutes = _words(minute) if minute else "o'clock"
    return f"{_words(hour - 12 if hour > 12 else hour)} {minutes} {'a.m.' if hour < 12 else 'p.m.'}"


def _money(match: re.Match[str]) -> str:
    one, many, small_one, small_many = _MONEY[match[1]]
    whole, small = match[2].lstrip("0"), (match[3] or "").ljust(2, "0").lstrip("0")
    parts = [f"{whole} {one if whole == '1' else many}"] if whole else []
    parts += [f"{small} {small_one if small == '1' else small_many}"] if small else []
    return " and ".join(parts) or f"zero {many}"


def _fraction(match: re.Match[str]) -> str:
    above, below, many = _words(match[1]), match[2], match[1] != "1"
    if below == "1":
        return above
    return f"{above} " + (("halves" if many else "half") if below == "2" else _ordinal(below) + "s" * many)


_RULES: list[tuple[str, Callable[[re.Match[str]], str]]] = [
    (r"\b(\d{1,4})\. ", lambda match: f"{_engine().ordinal(int(match[1]))}, "),
    (r"(?<=\d) ([-+×÷=]) (?=-?\d)", lambda match: f" {_OPERATORS[match[1]]} "),
    (r"(?<!\S)-(?=\d)", lambda match: "negative "),
    (r"(?<=\d),(?=\d{3}(?!\d))", lambda match: ""),
    (r"\b([01]?\d|2[0-3]):([0-5]\d)\b", _time),
    (
        rf"(?<![\d.])(\d+(?:\.\d+)?)({'|'.join(_UNITS)})\b",
        lambda match: f"{match[1]} {_UNITS[match[2]].format('s' * (match[1] != '1'))}",
    ),
    (r"([£$])(?=\.?\d)(\d*)(?:\.(\d\d?)(?!\d))?", _money),
    (r"(?<!\d)(\d+)\.(\d+)", lambda match: f"{match[1]} point {_digit_by_digit(match[2])}"),
    (r"(?<!\d)(\d+)/(\d+)", _fraction),
    (r"(?<!\d)(\d+)(?:st|nd|rd|th)", lambda match: _ordinal(match[1])),
    (r"\d+", lambda match: _integer(match[0])),
]


def spell_numbers(text: str) -> str:
    for pattern, spell in _RULES:
        text = re.sub(pattern, spell, text, flags=re.ASCII)
    return text
