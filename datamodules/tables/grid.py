"""Turn a file into rows of cells. What the file does not declare is settled by which reading finds the images."""

import csv
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from datamodules.tables.finder import ImageFinder
from datamodules.tables.records import is_json, read_records
from lit_tasks.errors import UserError, first_line, install_hint, listed
from lit_tasks.files import read_limited, without_formula_guard
from lit_tasks.media.images import EXTENSIONS, is_image_name
from schedule_model.text import decode

MAX_MEGABYTES = 512
MAX_COLUMNS = 20_000
MAX_JSON_CELLS = 50_000_000
_SAMPLED_ROWS = 300
_SPACES = " "
_SEPARATORS = ("\t", ";", "|", ",", _SPACES)
_EXTENSION = "|".join(re.escape(extension) for extension in sorted(EXTENSIONS))
_PATH_FIRST = re.compile(rf"(.*?(?:{_EXTENSION}))\s+(.*)", re.IGNORECASE)
_SWALLOWED_ROW = re.compile(rf"\n.*(?:{_EXTENSION})\b", re.IGNORECASE)


class Exact(str):
    """A number that a workbook or JSON stored as one, so that its point is a decimal point in any locale."""

    __slots__ = ()


@dataclass(slots=True)
class Row:
    line: int
    cells: list[str]

    def __getitem__(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass
class Grid:
    """The rows that are not blank, and the separator between their cells (None in a workbook or JSON)."""

    rows: list[Row]
    separator: str | None
    starts_with_header: bool = False


def read_grid(
    path: Path, finder: ImageFinder, encoding: str | None, sheet: str | None, note: Callable[[str], None]
) -> Grid:
    data = read_limited(path, MAX_MEGABYTES, "table")
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise UserError(f"{path} is an old or password-protected workbook. Save it as .xlsx or CSV.")
    if data.startswith(b"PK\x03\x04"):
        grid = _workbook(data, path, finder, sheet, note)
    elif sheet is not None:
        raise UserError(f"--data.sheet is set, but {path} is not a workbook.")
    else:
        text = decode(data, path, encoding, "--data.encoding", note)
        if is_json(path, text):
            grid = _json_grid(text, path)
        else:
            separator = _separator(text, finder)
            grid = Grid(list(_text_rows(text, separator, path)), separator)
    if any(len(row.cells) > MAX_COLUMNS for row in grid.rows):
        raise UserError(f"{path} has more than {MAX_COLUMNS:,} columns, which is the limit.")
    return grid


def _clean(cell: str) -> str:
    return without_formula_guard(unicodedata.normalize("NFC", cell).strip().strip("\0\ufeff\u200b").strip())


def _text_rows(text: str, separator: str, path: Path | None = None) -> Iterator[Row]:
    """Yield the rows. With the `path`, refuse quoting that would swallow some of them."""
    lines: Iterable[str] = io.StringIO(text, newline="\n")
    # Markdown's fence and Excel's separator hint are not rows.
    lines = ("" if re.fullmatch(r'```\w*\s*|"?sep=."?\W*', line) else line for line in lines)
    if separator == _SPACES:
        yield from (Row(number, _split_at_spaces(line)) for number, line in enumerate(lines, 1) if line.strip())
        return
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            swallows = reader.line_num > start and any(_SWALLOWED_ROW.search(c) or c.endswith("\n") for c in cells)
            if path is not None and swallows:
                raise csv.Error("a quotation mark opens here and does not close on its line")
            if any(cleaned := [_clean(cell) for cell in cells]):
                yield Row(start, cleaned)
            start = reader.line_num + 1
    except csv.Error as error:
        if path is not None:
            raise UserError(f"{path}, line {start}: {error}. Fix the quoting.") from error


def _split_at_spaces(line: str) -> list[str]:
    """Split `path value ...` or `value path`, keeping the spaces inside the path."""
    line = line.strip()
    if match := _PATH_FIRST.fullmatch(line):
        numbers = all(re.search(r"\d", word) for word in match[2].split())
        cells = [match[1].strip('"'), *(match[2].split() if numbers else [match[2]])]
    elif is_image_name(line):
        cells = line.split(None, 1)
    else:
        cells = line.rsplit(None, 1) if re.search(r"\d", line) else line.split()  # an id and its value, or a header
    return [_clean(cell) for cell in cells]


def _evidence(rows: Iterable[Row], finder: ImageFinder) -> tuple[int, int, int]:
    """Count the rows that name an existing image, that look as if they did, and that agree on their width."""
    sample = list(islice(rows, _SAMPLED_ROWS))
    found = [row for row in sample if any(finder.find(cell) for cell in row.cells)]
    plausible = found or [row for row in sample if any(map(is_image_name, row.cells))]
    widths = Counter(len(row.cells) for row in plausible or sample if len(row.cells) > 1)
    return len(found), len(plausible), max(widths.values(), default=0)


def _separator(text: str, finder: ImageFinder) -> str:
    if declared := re.match(r'"?sep=(.)', text):
        return declared[1]
    return max(_SEPARATORS, key=lambda separator: _evidence(_text_rows(text, separator), finder))


def _json_grid(text: str, path: Path) -> Grid:
    keys: dict[str, None] = {}
    rows: list[Row] = []
    for line, record in read_records(text, path, Exact):
        keys.update(dict.fromkeys(record))
        if len(keys) * len(rows) > MAX_JSON_CELLS:
            raise UserError(f"{path} has more than {MAX_JSON_CELLS:,} cells (rows times keys), which is the limit.")
        if any(cells := [_json_cell(record.get(key)) for key in keys]):
            rows.append(Row(line, cells))
    first = rows[0].cells if rows else []
    nested = any(re.search(rf'(?:{_EXTENSION})"', cell, re.IGNORECASE) for cell in first)
    if any(map(is_image_name, keys)) or (nested and not any(map(is_image_name, first))):
        raise UserError(
            f'{path} is not a table, which has one flat object for each image: {{"image": "1.jpg", "label": "cat"}}. '
            "From Label Studio, export JSON-MIN or CSV."
        )
    return Grid(rows and [Row(1, [_json_cell(key) for key in keys]), *rows], None, starts_with_header=True)


def _json_cell(value: object) -> str:
    if value is None or isinstance(value, Exact):
        return value or ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return _clean(text.encode(errors="backslashreplace").decode())  # JSON can spell half of a surrogate pair


def _workbook(data: bytes, path: Path, finder: ImageFinder, sheet: str | None, note: Callable[[str], None]) -> Grid:
    if find_spec("openpyxl") is None:
        raise UserError(f"{path} is a workbook. Save it as CSV, or {install_hint('openpyxl', 'excel')}.")
    from datamodules.tables.workbook import Workbook

    with_images: list[str] = []
    try:
        book = Workbook(data, path)
        if sheet is not None and sheet not in book.sheets:
            raise UserError(f"{path} has no sheet '{sheet}'; it has {listed(book.sheets)}.")
        names = list(book.sheets) if sheet is None else [sheet]
        for name in names:
            rest = _sheet_rows(book.rows(name))
            start = list(islice(rest, _SAMPLED_ROWS))
            if _evidence(start, finder)[1]:
                with_images.append(name)
            if name == (with_images or names)[0]:
                chosen, rows = name, [*start, *rest]
    except UserError:
        raise
    except Exception as error:  # a damaged workbook can fail in any way
        raise UserError(f"{path} is not a readable .xlsx workbook ({first_line(error)}). Save it as CSV.") from error
    if len(names) > 1:
        others = f" {listed(with_images[1:])} list images too; --data.sheet chooses." if with_images[1:] else ""
        note(f"{path.name} is read from the sheet '{chosen}'.{others}")
    return Grid(rows, None)


def _sheet_rows(rows: Iterable[tuple[int, list[object]]]) -> Iterator[Row]:
    for number, values in rows:
        if any(cells := ["" if value is None else _sheet_cell(value) for value in values]):
            yield Row(number, cells)


def _sheet_cell(value: object) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return Exact(repr(value).removesuffix(".0"))
    return _clean(str(value))
