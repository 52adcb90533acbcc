"""Text files as people save them, and text that stays text in a spreadsheet."""

import csv
import io
import os
import re
from collections.abc import Iterable
from pathlib import Path

from schedule_model.atomic import PathLike, remove_unfinished, replacing, write_bytes, write_text
from schedule_model.text import read_limited, read_text, unix_lines

__all__ = [
    "PathLike",
    "cache_folder",
    "csv_text",
    "read_limited",
    "read_text",
    "remove_unfinished",
    "replacing",
    "unix_lines",
    "without_formula_guard",
    "write_bytes",
    "write_text",
]

_FORMULA = re.compile(r"(?![+-]?\d+(\.\d+)?$)'*[=+\-@\t\r]")


def cache_folder() -> Path:
    """Return where results that can be made again are kept between runs."""
    import platformdirs

    chosen = os.environ.get("LIT_TASKS_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("lit-tasks", False, opinion=False)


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


__all__ = ["PathLike", "remove_unfinished", "replacing", "write_bytes", "write_text"]
