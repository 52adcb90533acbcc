"""Text files as people save them, and text that stays text in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable

from schedule_model.text import decode_unicode, read_limited, read_text, unix_lines

__all__ = ["csv_text", "decode_unicode", "read_limited", "read_text", "unix_lines", "without_formula_guard"]

_FORMULA = re.compile(r"(?![+-]?\d+(\.\d+)?$)'*[=+\-@\t\r]")


def csv_text(rows: Iterable[Iterable[str | float]]) -> str:
    """Format rows, with an apostrophe before each text that a spreadsheet would run as a formula."""
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows(
        ["'" + cell if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row] for row in rows
    )
    return out.getvalue()


def without_formula_guard(cell: str) -> str:
    """Undo what `csv_text` did to a cell."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell
