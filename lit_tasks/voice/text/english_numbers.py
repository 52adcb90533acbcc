"""Spell out English numbers, signs and abbreviations, with the habits of GPT-SoVITS where those are right."""

import functools
import re
import unicodedata
from typing import Any

from lit_tasks.voice.text.rules import Rule, rewrite

_SIGNS = {"+": "plus", "-": "minus", "×": "times", "*": "times", "x": "by", "÷": "divided by", "=": "equals"}
_SIGNS |= {"&": "and", "@": "at", "%": "percent", "°": "degrees", "±": "plus or minus"}
_SIGNS |= {"<": "is less than", ">": "is greater than"}
# The plural's "s" goes where the braces are.
_UNITS = {
    "km/h": "kilometer{} per hour",
    "mph": "mile{} per hour",
    "km": "kilometer{}",
    "cm": "centimeter{}",
    "mm": "millimeter{}",
    "min": "minute{}",
    "ms": "millisecond{}",
    "ml": "milliliter{}",
    "mg": "milligram{}",
    "kg": "kilogram{}",
    "lbs": "pound{}",
    "lb": "pound{}",
    "oz": "ounce{}",
    "MB": "megabyte{}",
    "GB": "gigabyte{}",
    "TB": "terabyte{}",
    "m": "meter{}",
    "g": "gram{}",
    "ft": "feet",
    "L": "liter{}",
    "tbsp": "tablespoon{}",
    "tsp": "teaspoon{}",
    "h": "hour{}",
    "s": "second{}",
    "°C": "degree{} celsius",
    "°F": "degree{} fahrenheit",
}
_MONEY = {
    "£": ("pound", "pounds", "penny", "pence"),
    "$": ("dollar", "dollars", "cent", "cents"),
    "€": ("euro", "euros", "cent", "cents"),
    "₹": ("rupee", "rupees", "paisa", "paise"),
}
_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion"}
_TITLES = {"Mr": "Mister", "Mrs": "Mrs", "Ms": "Ms", "Dr": "Doctor", "Prof": "Professor", "Mt": "Mount", "St": "Saint"}
_SHORT = {"St": "Street", "Dr": "Drive", "Ave": "Avenue", "Rd": "Road", "Jr": "Junior", "Sr": "Senior"}
_SHORT |= {"vs": "versus", "approx": "approximately", "e.g": "for example", "i.e": "that is"}
_MONTHS = "January February March April May June July August September October November December"
_MONTH = "|".join(f"{name}|{name[:3]}\\.?" for name in _MONTHS.split()) + r"|Sept\.?"
_ROMAN = r"(?=[IVX]{2})(X{0,3})(IX|IV|V?I{0,3})\b"
_NUMBER = r"\d+(?:,\d{3})*(?:\.\d+)?"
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


def _ordinal(digits: str | int) -> str:
    return _engine().ordinal(_words(digits))


def _integer(digits: str) -> str:
    if digits[0] == "0":
        return _digit_by_digit(digits)
    if len(digits) != 4 or not 1000 < (number := int(digits)) < 3000 or 2000 <= number < 2010:
        return _words(digits)
    if number % 100 == 0:
        return f"{_words(number // 100)} hundred"
    return _words(number, zero="oh", group=2).replace(", ", " ")


def _amount(number: str) -> str:
    """Read a number that cannot be a year."""
    whole, _, decimals = number.replace(",", "").partition(".")
    return " ".join([*[_words(whole or 0)] * bool(whole), *[f"point {_digit_by_digit(decimals)}"] * bool(decimals)])


def _time(match: re.Match[str]) -> str:
    hour, minute, half = int(match[1]), int(match[2] or 0), (match[3] or "").lower()
    minutes = f" {'oh ' * (minute < 10)}{_words(minute)}" if minute else "" if half else " o'clock"
    half = half or ("p" if hour > 12 else "" if hour else "a")
    return _words(hour % 12 or 12) + minutes + (f" {half}.m." if half else "")


def _date(month: str, day: str, year: str) -> str:
    return f"{_MONTHS.split()[int(month) - 1]} {_ordinal(day)}, {_integer(year)}"


def _day(match: re.Match[str]) -> str:
    return f"{next(name for name in _MONTHS.split() if name[:3] == match[1][:3])} {_ordinal(match[2])}"


def _money(match: re.Match[str]) -> str:
    one, many, small_one, small_many = _MONEY[match[1]]
    whole, _, small = match[2].replace(",", "").partition(".")
    if match[3] or len(small) > 2:
        scale = (match[3] or "").strip().lower()
        return f"{_amount(match[2])} {_SCALES.get(scale, scale)} {many}"
    whole, small = whole.lstrip("0"), small.ljust(2, "0").lstrip("0")
    parts = [f"{_words(whole)} {one if whole == '1' else many}"] if whole else []
    parts += [f"{_words(small)} {small_one if small == '1' else small_many}"] if small else []
    return " and ".join(parts) or f"zero {many}"


def _fraction(match: re.Match[str]) -> str:
    above, below, many = _words(match[1]), match[2], match[1] != "1"
    return f"{above} " + (("halves" if many else "half") if below == "2" else _ordinal(below) + "s" * many)


def _roman(tens: str, ones: str) -> int:
    return 10 * len(tens) + {"IX": 9, "IV": 4}.get(ones, 5 * ones.count("V") + ones.count("I"))


def _groups(match: re.Match[str], between: str) -> str:
    return between.join(map(_integer, re.findall(r"\d+", match[0])))


_RULES = [
    Rule(r"(?<=\w )([A-Z][a-z]+|\d+(?:st|nd|rd|th)) St\.(?= [A-Z])", r"\1 Street.", is_guess=True),
    Rule(rf"\b({'|'.join(_TITLES)})\.?(?= [A-Z])", lambda match: _TITLES[match[1]]),
    Rule(
        rf"\b({'|'.join(map(re.escape, _SHORT))}|E\.g|I\.e)\b(?:\.(?!$))?",
        lambda match: _SHORT.get(match[1]) or _SHORT[match[1].lower()],
    ),
    Rule(r"(?:\bNo\. ?|#)(?=\d)", "number "),
    Rule(r"(?<=\bwww)\.|(?<=\w)\.(?=(?:com|org|net|edu|gov|io|ai|co|uk)\b)", " dot "),
    Rule(
        rf"\b((?i:War|Part|Chapter|Act|Volume|Book|Phase|Type)) {_ROMAN}",
        lambda match: f"{match[1]} {_words(_roman(match[2], match[3]))}",
    ),
    Rule(
        rf"\b([A-Z][a-z]+) {_ROMAN}",
        lambda match: f"{match[1]} the {_ordinal(_roman(match[2], match[3]))}",
        is_guess=True,
    ),
    Rule(r"^(\d{1,2})\. (?=\S)", lambda match: f"{_ordinal(match[1])}, "),
    Rule(r"(\d?) ?([¼-¾⅐-⅞])", lambda match: f"{match[1]}{' and' * len(match[1])} {_slashed(match[2])}"),
    Rule(r"\b(\d{4})-(0[1-9]|1[0-2])-([0-3]\d)\b", lambda match: _date(match[2], match[3], match[1])),
    Rule(r"\b(0?[1-9]|1[0-2])/([0-3]?\d)/(\d{4})\b", lambda match: _date(*match.groups()), is_guess=True),
    Rule(rf"\b({_MONTH}) ([12]?\d|3[01])(?:st|nd|rd|th)?\b(?![,.:]\d)", _day),
    Rule(
        r"(?:\b1-)?(?:\(\d{3}\) ?|\b\d{3}[-.])\d{3}[-.]\d{4}\b"
        r"|(?:(?<=[Cc]all )|(?<=[Dd]ial ))\d{3}(?:-\d{4})?\b(?!,\d)",
        lambda match: ", ".join(map(_digit_by_digit, re.findall(r"\d+", match[0]))),
    ),
    Rule(
        r"(?i)\b((?:pin|code|zip|extension|room|flight)(?: is|:)? )(\d{3,})\b(?![,.]\d)",
        lambda match: match[1] + _digit_by_digit(match[2]),
        is_guess=True,
    ),
    Rule(r"(?<!\d)\d+(?:\.\d+){2,}", lambda match: _groups(match, " point ")),
    Rule(r"(?<=\d:\d\d)-(?=\d)|(?<=\d)-(?=\d\d?:\d\d)", " to "),
    Rule(r"(?<!\d)\d+(?:[-/:]\d+){2,}", lambda match: _groups(match, " "), is_guess=True),
    Rule(r"(?<=\d) ?- ?(?=[\d.]+ ?=)", " minus "),
    Rule(r"(?<=\d) ?([+×*x÷=<>]) ?(?=-?\d)", lambda match: f" {_SIGNS[match[1]]} "),
    Rule(r"(?<![\d.:])(\d+) - (\d+)(?![\d:])", r"\1 to \2", is_guess=True),
    Rule(r"(?<![\d.])(\d{3})-(\d{4})\b", r"\1 to \2", is_guess=True),
    Rule(rf"([{''.join(_MONEY)}])({_NUMBER})[-–](?=\d)", r"\2 to \1"),
    Rule(r"(\d(?:%| ?[apAP]\.?[mM]\.?)?)(?: ?[–~] ?|-| - )(?=[£$€]?\d)", r"\1 to "),
    Rule(r"(?<![^\s(])[-−](?=[£$€]?\d)", "negative "),
    Rule(r"(?<![\d.])(1[0-2]|0?[1-9])(?:[:.]([0-5]\d))? ?([apAP])(?:\.[mM]\b\.?|[mM]\b(?:\.$)?)", _time),
    Rule(r"\b([01]?\d|2[0-3]):([0-5]\d)\b()", _time),
    Rule(r"(?<!\d)(\d+):(\d+)", r"\1 to \2", is_guess=True),
    Rule(r"(?<![\d.,])(\d+(?:\.\d+)?) ?([€£])(?!\d)", r"\2\1"),
    Rule(rf"([{''.join(_MONEY)}]) ?({_NUMBER}|\.\d+)((?i: (?:thousand|[mb]illion|trillion)|k|m|bn?)\b)?", _money),
    Rule(
        r"(?:'|(?<=the )|(?<=my )|(?<=his )|(?<=er )|(?<=eir )|(?<=our )|(?<=ly )|(?<=late )|\b(?=\d{4}))"
        r"(\d{1,3}0)'?s\b",
        lambda match: re.sub("y$", "ie", _integer(match[1])) + "s",
    ),
    Rule(r"\b(\d)'(\d\d?)(?:\"|'')", r"\1 foot \2"),
    Rule(r"(?<=\d) (?=[1-7]/[2348]\b)", " and "),
    Rule(
        rf"(?<![\d./])({_NUMBER}) ?({'|'.join(_UNITS)})\b(?!')",
        lambda match: f"{_amount(match[1])} {_UNITS[match[2]].format('s' * (match[1] != '1'))}",
    ),
    Rule(r"(?<=[A-Za-z])(?=\d)|(?<=\d)(?!(?:st|nd|rd|th)\b)(?=[A-Za-z])", " "),
    Rule(r"(?<![\d.])([1-9])/([2-9]|10|16|100)\b(?:(?:rd|th)s?\b)?", _fraction),
    Rule(r"(?<!\d)\d+/\d+", lambda match: _groups(match, " "), is_guess=True),
    Rule(r"(?<!\d)(\d+(?:,\d{3})*)(?:st|nd|rd|th)", lambda match: _ordinal(match[1].replace(",", ""))),
    Rule(r"(?<!\d)\d+(?:,\d{3}(?!\d))+(?:\.\d+)?|(?<!\d)\d+\.\d+|(?<= )\.\d+", lambda match: _amount(match[0])),
    Rule(r"(?<!\d)[1-9]\d{6,}(?<!000)(?!\d)", lambda match: _integer(match[0]), is_guess=True),
    Rule(r"\d+", lambda match: _integer(match[0])),
    Rule(r"[&@%+=×÷°±]", lambda match: f" {_SIGNS[match[0]]} "),
]


def _slashed(fraction: str) -> str:
    return unicodedata.normalize("NFKC", fraction).replace("⁄", "/")


def spell_numbers(text: str) -> tuple[str, list[str]]:
    return rewrite(text, _RULES)
