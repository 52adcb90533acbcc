"""Stream the values of an .xlsx workbook.

openpyxl's own reader keeps every row's format, pads rows to their last formatted cell, and loads other parts whole.
"""

import functools
import io
import posixpath
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.parsers import expat

from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format, is_timedelta_format
from openpyxl.utils import column_index_from_string
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel, from_ISO8601

from lit_tasks.errors import UserError

_LIMITS = {
    "bytes unpacked": 512 * 2**20,
    "XML tags": 50_000_000,
    "values": 10_000_000,
    "cells": 10_000_000,
    "shared strings": 10_000_000,
    "styles": 1_000_000,
    "sheets and other parts": 10_000,
}
_LONGEST_CELL = 2**17  # as in a CSV file; Excel allows a quarter of it
_LONGEST_TOKEN = 2**20
_DEEPEST = 64
_CHUNK = 2**16

# The parent's name, and the element's own name, attributes and text.
_Element = tuple[str, str, dict[str, str], str]


class Workbook:
    """
    Attributes:
        sheets: The part of the archive that holds each worksheet, by its name.
    """

    def __init__(self, data: bytes, path: Path) -> None:
        self._archive, self._path = zipfile.ZipFile(io.BytesIO(data)), path
        self._spent: Counter[str] = Counter()
        self._epoch = WINDOWS_EPOCH
        self.sheets: dict[str, str] = {}
        main = dict(self._links("").values())["officeDocument"]
        links = self._links(main)
        for parent, name, attributes, _ in self._elements(main):
            if name == "workbookPr" and attributes.get("date1904") in ("1", "true"):
                self._epoch = MAC_EPOCH
            elif parent == "sheets":
                link = next((value for key, value in attributes.items() if key.endswith(":id")), "")
                kind, part = links.pop(link) if link else ("", "")
                if kind == "worksheet":
                    self.sheets[attributes["name"]] = part
        if not self.sheets:
            raise ValueError("it has no worksheet")
        present = set(self._archive.namelist())
        parts = {kind: part for kind, part in links.values() if part in present}
        self._strings = list(self._shared_strings(parts["sharedStrings"])) if "sharedStrings" in parts else []
        self._formats = list(self._number_formats(parts["styles"])) if "styles" in parts else []

    def rows(self, sheet: str) -> Iterator[tuple[int, list[object]]]:
        """Yield the number of each row that has values, and its cells up to the last of them."""
        number, column, stored, inline = 0, 0, "", ""
        cells: list[object] = []
        for parent, name, attributes, own in self._elements(self.sheets[sheet]):
            if name == "c":
                letters = attributes.get("r", "").rstrip("0123456789")
                column = column_index_from_string(letters) if letters else column + 1
                if text := inline if attributes.get("t") == "inlineStr" else stored:
                    self._spend("cells", max(column - len(cells), 1))
                    cells += [None] * (column - len(cells))
                    cells[column - 1] = self._value(text, attributes)
                stored = inline = ""
            elif name == "v" and parent == "c":
                stored = own
            elif name == "t" and parent in ("is", "r"):
                inline = _joined(inline, own)
            elif parent == "sheetData":
                number = int(float(attributes.get("r", number + 1)))
                if cells:
                    yield number, cells
                column, cells = 0, []

    def _value(self, text: str, attributes: dict[str, str]) -> object:
        kind = attributes.get("t", "n")
        if kind == "s":
            text = self._strings[int(text)]
            self._spend("bytes unpacked", len(text))  # one long text may fill any number of cells
        elif kind == "b":
            return bool(int(text))
        elif kind == "d":
            return from_ISO8601(text)
        elif kind == "n":
            number = int(text) if text.lstrip("-").isdecimal() else float(text)
            style = int(attributes.get("s") or 0)
            is_date, is_duration = self._formats[style] if style < len(self._formats) else (False, False)
            try:
                return from_excel(number, self._epoch, is_duration) if is_date else number
            except (OverflowError, ValueError):
                return "#VALUE!"
        return text

    def _shared_strings(self, part: str) -> Iterator[str]:
        text = ""
        for parent, name, _, own in self._elements(part):
            if name == "t" and parent != "rPh":  # a phonetic guide is not part of the text
                text = _joined(text, own)
            elif name == "si":
                self._spend("shared strings", 1)
                yield text.replace("_x005F_", "_")
                text = ""

    def _number_formats(self, part: str) -> Iterator[tuple[bool, bool]]:
        """Yield whether each cell style shows a date or a time, and whether it shows a duration."""
        codes = dict(BUILTIN_FORMATS)
        meaning = functools.lru_cache(lambda code: (is_date_format(code), is_timedelta_format(code)))
        for parent, _, attributes, _ in self._elements(part):
            self._spend("styles", parent in ("numFmts", "cellXfs"))
            if parent == "numFmts":
                codes[int(attributes["numFmtId"])] = attributes["formatCode"][:255]
            elif parent == "cellXfs":
                yield meaning(codes.get(int(attributes.get("numFmtId", 0))))

    def _links(self, part: str) -> dict[str, tuple[str, str]]:
        """Return the kind and the name of each part that this one refers to, by its id."""
        folder, name = posixpath.split(part)
        links = {}
        for parent, _, attributes, _ in self._elements(posixpath.join(folder, "_rels", f"{name}.rels")):
            if parent == "Relationships":
                self._spend("sheets and other parts", 1)
                target = posixpath.normpath(posixpath.join(folder, attributes["Target"])).lstrip("/")
                links[attributes["Id"]] = posixpath.basename(attributes["Type"]), target
        return links

    def _elements(self, part: str) -> Iterator[_Element]:
        """Yield each element as it closes, and keep none."""
        opened: list[tuple[str, dict[str, str]]] = [("", {})]
        closed: list[_Element] = []
        text = ""

        def start(name: str, attributes: dict[str, str]) -> None:
            nonlocal text
            text = ""
            opened.append((name.rpartition(":")[2], attributes))

        def characters(more: str) -> None:
            nonlocal text
            text = _joined(text, more, _LONGEST_TOKEN)

        def end(_: str) -> None:
            name, attributes = opened.pop()
            closed.append((opened[-1][0], name, attributes, text))

        def refuse_entities(*_: object) -> None:
            raise ValueError(f"{part} declares a document type")

        parser = expat.ParserCreate()
        parser.StartElementHandler, parser.CharacterDataHandler, parser.EndElementHandler = start, characters, end
        parser.StartDoctypeDeclHandler, parser.buffer_text = refuse_entities, True
        # Unpacking is far quicker than parsing, so a part is measured first.
        self._spend("bytes unpacked", self._archive.getinfo(part).file_size)
        for chunk in self._chunks(part):
            self._spend("XML tags", chunk.count(b"<"))
            self._spend("values", chunk.count(b"</v>") + chunk.count(b"</is>"))
        for count, chunk in enumerate(self._chunks(part)):
            parser.Parse(chunk)
            if len(opened) > _DEEPEST or count * _CHUNK - parser.CurrentByteIndex > _LONGEST_TOKEN:
                raise ValueError(f"{part} has tags that are too deep or too long")
            yield from closed
            closed.clear()
        parser.Parse(b"", True)
        yield from closed

    def _chunks(self, part: str) -> Iterator[bytes]:
        # zipfile stops at the declared size, but only with these methods does it unpack a little at a time.
        if self._archive.getinfo(part).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{part} is not packed as a workbook's parts are")
        with self._archive.open(part) as file:
            while chunk := file.read(_CHUNK):
                yield chunk

    def _spend(self, what: str, amount: int) -> None:
        self._spent[what] += amount
        if self._spent[what] > _LIMITS[what]:
            raise UserError(
                f"{self._path} has more than {_LIMITS[what]:,} {what}, the limit for a workbook. "
                "Copy the columns that are needed to a new one, or save them as CSV."
            )


def _joined(text: str, more: str, most: int = _LONGEST_CELL) -> str:
    if len(text) + len(more) > most:
        raise ValueError(f"it has a text of more than {most:,} characters")
    return text + more
