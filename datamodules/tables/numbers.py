"""Read a column of numbers in any locale's spelling, and refuse what could be two different numbers."""

import re
import unicodedata

from datamodules.tables.grid import Exact

DECIMAL_MARKS = ("point", "comma")
# Squares of anything larger overflow float32.
LARGEST = 1e18


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}([{thousands} '’])\d{{3}}(?:\1\d{{3}})*"
    return re.compile(rf"(?:(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?", re.ASCII)


_PATTERNS = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}


def readings(cell: str) -> dict[str, float]:
    """Return the cell's value under each decimal mark that makes it a number."""
    if isinstance(cell, Exact):
        return dict.fromkeys(DECIMAL_MARKS, float(cell))
    # Full-width digits and no-break spaces are the plain ones, but a superscript or a fraction is not a digit.
    text = "".join(c if unicodedata.category(c) == "No" else unicodedata.normalize("NFKC", c) for c in cell)
    text = re.sub("[−–]", "-", text)
    negative = re.fullmatch(r"-(.*)|\((.*)\)|(.*)-", text)
    digits = negative[negative.lastindex or 0] if negative else text.removeprefix("+")
    values = {}
    for mark, pattern in _PATTERNS.items():
        if pattern.fullmatch(digits):
            bare = re.sub("[ '’,]", "", digits) if mark == "point" else re.sub("[ '’.]", "", digits).replace(",", ".")
            values[mark] = -float(bare) if negative else float(bare)
    return values


def marks_shown(cells: list[str]) -> set[str]:
    """Return the decimal marks that some cell cannot be read without."""
    return {mark for values in map(readings, cells) if len(values) == 1 for mark in values}


def read_numbers(cells: list[str], decimal: str | None, commas_likely: bool) -> list[float | str]:
    """Return each cell's value, or the reason why it has none.

    Args:
        cells: A whole column, since any of its cells may show which mark is the decimal one.
        decimal: The mark, if the user named it.
        commas_likely: Whether something outside the column hints at decimal commas, so that 1.250 may be 1250.
    """
    options = [readings(cell) for cell in cells]
    shown = [mark for values in options if len(values) == 1 for mark in values]
    usual = decimal or max(DECIMAL_MARKS, key=shown.count)
    settled = decimal is not None or len(set(shown)) == 1

    def read(cell: str, values: dict[str, float]) -> float | str:
        if not values:
            return f"{cell!r} is not a number" if cell else "the value is empty"
        if usual not in values:
            return f"{cell!r} does not use the decimal {usual} of this column"
        plain_point = not shown and "," not in cell and not commas_likely
        if len(set(values.values())) > 1 and not settled and not plain_point:
            return f"{cell!r} could be {values['point']:g} or {values['comma']:g}; set --data.decimal to point or comma"
        return values[usual] if abs(values[usual]) <= LARGEST else f"{cell!r} is beyond the limit of {LARGEST:g}"

    return [read(cell, values) for cell, values in zip(cells, options, strict=True)]
