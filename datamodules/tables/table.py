"""Find a table's header, its column of images, and the other columns by name."""

import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from datamodules.findings import Findings
from datamodules.split_names import SPLIT_NAMES
from datamodules.tables import records
from datamodules.tables.finder import UPLOAD, ImageFinder, SubfolderFinder
from datamodules.tables.grid import Grid, Row, read_grid
from datamodules.tables.numbers import readings
from datamodules.vision.folders import refuse_archive
from datamodules.vision.sample import Sample
from lit_tasks.errors import UserError, listed, suggestion
from lit_tasks.media.images import is_image_name

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", *records.SUFFIXES)
_IMAGE_HEADER = re.compile(r"image|img|photo|foto|pic|bild|file|datei|path|pfad|name|(\b|_)id\b|图|画像|文件|파일")
_INDEX_HEADER = re.compile(r"|unnamed: 0|index|idx|#|no\.?|nr\.?|row|id")
_SPLIT_HEADERS = ("split", "set", "subset", "partition")
_LABEL_STUDIO_HEADERS = {"annotation_id", "annotator", "created_at", "updated_at", "lead_time", "id", "agreement"}
_SAMPLED_ROWS = 1000


@dataclass(frozen=True)
class TableFormat:
    """What the user said about a table's format."""

    encoding: str | None = None
    sheet: str | None = None
    image_column: str | None = None


def is_table_name(name: str) -> bool:
    return name.lower().endswith(_TABLE_SUFFIXES)


def folded(name: str) -> str:
    """Drop the differences of case, width and spacing that people do not mean."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def read_table(path: Path, root: Path | None, format: TableFormat, findings: Findings, search: bool = True) -> "Table":
    """With `search`, a table none of whose images is where it says is tried against the subfolders."""
    refuse_archive(path)
    if root is not None and not root.is_dir():
        refuse_archive(root)
        raise UserError(f"--data.root {root} is not a folder.")
    finder = ImageFinder(path.parent, root)
    notes: list[str] = []
    grid = read_grid(path, finder, format.encoding, format.sheet, notes.append)
    # A pipe cannot be read again.
    if search and path.is_file() and not any(finder.find(cell) for row in _spread(grid.rows) for cell in row.cells):
        finder, notes = SubfolderFinder(path, root), []
        grid = read_grid(path, finder, format.encoding, format.sheet, notes.append)
    for note in notes:
        findings.note(note)
    if not grid.rows:
        raise UserError(f"The table {path} is empty.")
    table = Table(path, grid, finder, format.image_column, findings)
    if isinstance(finder, SubfolderFinder):
        folders = sorted({str(image.parent) for _, image in table.some_images()})
        names = (Path(os.path.relpath(folder, root or path.parent)).as_posix() for folder in folders)
        if folders:
            findings.note(f"The images of {path.name} are found in {listed(names, 5)}.")
    return table


def _spread(rows: list[Row]) -> list[Row]:
    return rows[:: max(len(rows) // _SAMPLED_ROWS, 1)] + rows[:50]


class Table:
    """A table whose rows each name an image.

    Attributes:
        header: The columns' names; empty if the table has none.
        rows: The rows of data.
        image_column: The place of the column of images, from 0.
        separator: What parts the cells; None in a workbook or JSON.
    """

    def __init__(
        self,
        path: Path,
        grid: Grid,
        finder: ImageFinder,
        image_column: str | None,
        findings: Findings,
    ) -> None:
        self.path, self.separator, self.findings, self._finder = path, grid.separator, findings, finder
        self.header: list[str] = grid.rows[0].cells if grid.starts_with_header else []
        self.image_column = self._choose_image_column(grid.rows, image_column)
        self.rows = grid.rows[1:] if grid.starts_with_header else self._take_header(grid.rows)
        self._uploads: dict[Path, str] = {}
        # The tables in train/ and val/ often have one name.
        self._shown = f"{path.parent.name}/{path.name}" if path.parent.name.lower() in SPLIT_NAMES else path.name
        filled = Counter(column for row in self.rows for column, cell in enumerate(row.cells) if cell)
        self._width = max(self._usual_width(filled), self.image_column + 1)
        self._filled = sorted(column for column in filled if column < self._width)
        self._split_column = next(filter(self._holds_splits, self._filled), None)

    def _usual_width(self, filled: Counter[int]) -> int:
        """Say how many cells a row may have. Any more are the overflow of a separator that was not quoted."""
        if self.separator is None:
            return max(max(filled) + 1, len(self.header))
        if not self.header:
            usual = [column for column, count in filled.items() if count * 2 > len(self.rows)]
            return max(usual if len(usual) > 1 else filled) + 1
        width = max(column for column, name in enumerate(self.header) if name) + 1
        # A nameless last column may hold notes or a row counter, but other digits could be the 5 of 1,5.
        for column in range(width, len(self.header)):
            digits = [int(row[column]) for row in self.rows if row[column].isdecimal()]
            if digits and (len(digits) < len(self.rows) or digits != sorted(set(digits)) or digits[0] > 1):
                break
            width = column + 1
        return width

    def _choose_image_column(self, rows: list[Row], wanted: str | None) -> int:
        sample = _spread(rows)
        width = max(len(row.cells) for row in sample)
        # One stray cell far to the right must not make every row that wide.
        columns: list[list[str]] = [[] for _ in range(width)]
        for row in sample:
            for cells, cell in zip(columns, row.cells, strict=False):
                cells.append(cell)
        files = [len({tuple(found) for cell in cells if (found := self._finder.find(cell))}) for cells in columns]
        if wanted is not None:
            named = [c for row in rows[:50] for c, cell in enumerate(row.cells) if folded(cell) == folded(wanted)]
            if not named and not (wanted.isdecimal() and 1 <= int(wanted) <= width):
                raise UserError(f"--data.image_column: {self.path} has no column '{wanted}'.")
            candidates = named[:1] or [int(wanted) - 1]
        else:
            # Full file names count before bare ids, which a column of counts could resemble.
            full = [c for c in range(width) if sum(map(is_image_name, columns[c])) > files[c] / 2]
            among = [c for c in full if files[c]] or full or range(width)
            most = max(files[c] for c in among)
            candidates = [c for c in among if files[c] >= 0.8 * most]
            # Beside a column of files, addresses say only where those came from.
            candidates = [c for c in candidates if not any("://" in cell for cell in columns[c])] or candidates
        if not files[candidates[0]]:
            raise self._no_images(rows, candidates[0])
        if len(candidates) > 1:
            hinted = [c for c in candidates if any(self._is_image_header(row[c]) for row in rows[:50])]
            if len(hinted) != 1:
                raise UserError(
                    f"In {self.path}, columns {listed(c + 1 for c in candidates)} could each name the images. "
                    "Choose one with --data.image_column."
                )
            return hinted[0]
        return candidates[0]

    def _no_images(self, rows: list[Row], column: int) -> UserError:
        header = next((place for place, row in enumerate(rows[:50]) if self._is_image_header(row[column])), 0)
        named = [row for row in rows if is_image_name(row[column])] or rows[header + 1 :]
        if not named:
            return UserError(f"The table {self.path} has no rows that name an image, only {listed(rows[-1].cells)}.")
        row = named[0]
        return UserError(
            f"None of the images in {self.path} exists; the first is {row[column]} on line {row.line}. Paths are "
            "relative to the table's folder. If the images are elsewhere, give their folder with --data.root."
        )

    def _is_image_header(self, cell: str) -> bool:
        return bool(_IMAGE_HEADER.search(folded(cell))) and not self._names_image(cell)

    def _names_image(self, cell: str) -> bool:
        return is_image_name(cell) or bool(self._finder.find(cell))

    def _take_header(self, rows: list[Row]) -> list[Row]:
        """Keep the header, and return the rows of data."""
        column = self.image_column
        start = next(place for place, row in enumerate(rows) if self._names_image(row[column]))
        worded = [p for p in range(start) if rows[p][column] and not self._resembles_data(rows[p], rows[start:])]
        hinted = [place for place in worded if self._is_image_header(rows[place][column])]
        width = sum(map(bool, rows[start].cells))
        full = [place for place in hinted or worded if sum(map(bool, rows[place].cells)) >= min(width, 2)]
        at = full[-1] if full else None
        if at is not None:
            self.header = [cell.removeprefix("# ") for cell in rows[at].cells]
        top = at if at is not None else next((p for p in range(start) if sum(map(bool, rows[p].cells)) >= width), start)
        hashes_are_data = all(row.cells[0].startswith("#") for row in rows[start:])  # ids, or colours
        data: list[Row] = []
        ignored = rows[:top]
        for place in range(top + (at is not None), len(rows)):
            row = rows[place]
            comment = row.cells[0].startswith("#") and not hashes_are_data and not self._finder.find(row.cells[0])
            units = place < start and not row[column] and not any(re.match(r"[-+.,]?\d", cell) for cell in row.cells)
            (ignored if comment or units or row.cells == self.header else data).append(row)
        if ignored:
            shown = listed((f"{row.line}: {' '.join(filter(None, row.cells))[:40]}" for row in ignored), 5)
            self.findings.note(f"In {self.path.name}, these lines are titles, units or comments, not data: {shown}.")
        return data

    def _resembles_data(self, row: Row, data: list[Row]) -> bool:
        """Tell a row whose image is missing from a header, so that it is reported rather than lost."""
        cell = row[self.image_column]
        if re.fullmatch(rf"(({_IMAGE_HEADER.pattern})s?[_ ]?)+", folded(cell)):
            return False
        others = [(column, other) for column, other in enumerate(row.cells) if other and column != self.image_column]
        usual = [
            readings(other) or any(below[column] == other for below in data[:_SAMPLED_ROWS] if below.cells != row.cells)
            for column, other in others
        ]
        return bool(usual and all(usual)) or bool(re.search(r"\d", cell) and not _IMAGE_HEADER.search(folded(cell)))

    def _holds_splits(self, column: int) -> bool:
        values = {folded(row[column]) for row in self.rows}
        known = {SPLIT_NAMES[value] for value in values if value in SPLIT_NAMES}
        if folded(self.name(column)) not in _SPLIT_HEADERS:
            return len(self._filled) > 2 and len(known) > 1 and values <= SPLIT_NAMES.keys()
        if not known and folded(self.name(column)) == "split":
            self.findings.warn(f"the column 'split' of {self.path.name} has no train, val or test, and is not used.")
        return bool(known)

    def name(self, column: int) -> str:
        named = column < len(self.header) and self.header[column]
        return " ".join(self.header[column].split()) if named else f"column {column + 1}"

    def has(self, name: str) -> bool:
        return any(folded(self.name(column)) == folded(name) for column in range(self._width))

    def column(self, wanted: str | int, option: str) -> int:
        """Find a column by its name, or else by its number from 1."""
        name, names = str(wanted), [self.name(column) for column in range(self._width)]
        found = [c for c, own in enumerate(names) if own == name]
        found = found or [c for c, own in enumerate(names) if folded(own) == folded(name)]
        if not found and name.isdecimal() and 1 <= int(name) <= self._width:
            found = [int(name) - 1]
        if not found:
            raise UserError(
                f"--data.{option}: {self.path} has no column '{name}'.{suggestion(name, names)} "
                f"It has {listed(names, 30)}."
            )
        if len(found) > 1:
            raise UserError(
                f"--data.{option}: {self.path} has {len(found)} columns '{name}'. Give the column's number."
            )
        if found[0] == self.image_column and option != "group":
            raise UserError(f"--data.{option}: '{name}' is the column of images in {self.path}.")
        return found[0]

    def columns(self, wanted: str | int | list[str], option: str) -> list[int]:
        """Find one column, a list of them, or several written as a,b."""
        if isinstance(wanted, str) and not self.has(wanted):
            wanted = [name.strip() for name in wanted.split(",")]
        found = [self.column(name, option) for name in (wanted if isinstance(wanted, list) else [wanted])]
        if not found or len(set(found)) < len(found):
            raise UserError(f"--data.{option} must name one or more different columns, and is {wanted}.")
        return found

    def spare_columns(self, group: int | None) -> list[int]:
        """List the columns that could hold labels: not the images, the split, the group or a row counter."""
        spare = [c for c in self._filled if c not in (self.image_column, self._split_column, group)]
        if self.has("annotation_id") and self.has("lead_time"):
            spare = [column for column in spare if folded(self.name(column)) not in _LABEL_STUDIO_HEADERS]
        return [column for column in spare if not self._counts_rows(column)]

    def _counts_rows(self, column: int) -> bool:
        if not self.header or not _INDEX_HEADER.fullmatch(folded(Row(0, self.header)[column])):
            return False
        return len({row[column] for row in self.rows}) * 2 > len(self.rows)

    def some_images(self) -> list[tuple[Row, Path]]:
        """Return rows from all over the table with their images, leaving out those that have none or several."""
        found = ((row, self._finder.find(row[self.image_column])) for row in _spread(self.rows))
        return list({images[0]: (row, images[0]) for row, images in found if len(images) == 1}.values())

    def where(self, row: Row) -> str:
        return f"{self._shown}, line {row.line}"

    def cell_fault(self, row: Row, column: int, problem: str) -> None:
        self.findings.fault(f"{self.where(row)}, column '{self.name(column).removeprefix('column ')}': {problem}")

    def sample(self, row: Row, group: int | None = None) -> Sample | None:
        """Return a row's image, split and group, or report what is wrong with them."""
        cell, found = row[self.image_column], self._finder.find(row[self.image_column])
        split = None if self._split_column is None else SPLIT_NAMES.get(folded(row[self._split_column]))
        if any(row.cells[self._width :]):
            problem = f"it has more cells than the other rows: {listed(row.cells)}. A separator may need quoting"
        elif not cell:
            problem = "it names no image"
        elif not found:
            problem = f"there is no image {cell}" if cell.isprintable() else f"there is no image {cell!r}"
        elif len(found) > 1:
            apart = len({path.parent for path in found}) > 1
            names = listed((f"{path.parent.name}/{path.name}" if apart else path.name for path in found), 5)
            problem = f"{cell} could be any of {names}" + ("; --data.root chooses a folder" if apart else "")
        elif UPLOAD.search(cell) and (other := self._uploads.setdefault(found[0], cell)) != cell:
            problem = f"{cell} and {other} were uploaded under one name, and {found[0].name} could be either"
        elif self._split_column is not None and split is None:
            problem = f"its split {row[self._split_column]!r} is not train, val or test"
        elif group is not None and not row[group]:
            problem = f"its group '{self.name(group)}' is empty"
        else:
            own_group = None if group is None else folded(row[group])
            return Sample(str(found[0]), cell, (), split, self.where(row), own_group)
        self.findings.fault(f"{self.where(row)}: {problem}")
        return None
