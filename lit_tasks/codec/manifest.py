"""The record of a folder of codes: a line of JSON for each file. docs/formats.md lists its fields."""

import json
import threading
import zlib
from pathlib import Path
from typing import Any

from lit_tasks.errors import UserError
from lit_tasks.files import read_text, sample_of, write_text

VERSION = 1
# A bitstream describes itself, so its record serves only to resume, and is hidden.
NAMES = {"npy": "manifest.jsonl", "ltc": ".manifest.jsonl"}
_MEGABYTES = 4096

Row = dict[str, Any]


def is_manifest(sample: bytes) -> bool:
    """Other programs use the same name."""
    text = sample.replace(b"\0", b"")  # a Windows shell saves UTF-16
    return b'"codes"' in text and b'"fingerprint"' in text


def checksum(path: Path) -> int | None:
    return zlib.crc32(path.read_bytes()) if path.is_file() else None


class Manifest:
    """Rows are appended as their files are finished, so a killed job leaves at most half a line.

    Attributes:
        rows: By their file's path within the folder.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        self.rows = self._read()

    def _read(self) -> dict[str, Row]:
        lines = read_text(self.path, "manifest", _MEGABYTES).split("\n") if is_manifest(sample_of(self.path)) else []
        rows = {}
        for number, line in enumerate(lines, 1):
            try:
                row = json.loads(line)
                rows[str(row["codes"])] = row | {"fingerprint": str(row["fingerprint"])}
            except (ValueError, TypeError, KeyError, RecursionError) as error:
                if line.strip() and number < len(lines):
                    raise UserError(f"{self.path}, line {number} is damaged. Mend that line, or delete it.") from error
            else:
                if str(row.get("version", VERSION)) != str(VERSION):
                    raise UserError(f"{self.path}, line {number} has version {row['version']}. Upgrade lit-tasks.")
        return rows

    def name_of(self, file: Path) -> str:
        return file.relative_to(self.path.parent).as_posix()

    def row_of(self, file: Path) -> Row | None:
        """Return a file's row, unless the file has changed since."""
        row = self.rows.get(self.name_of(file))
        return row if row is not None and file.is_file() and row.get("crc32") == checksum(file) else None

    def add(self, file: Path, facts: Row) -> None:
        row: Row = {"codes": self.name_of(file)} | facts | {"crc32": checksum(file), "version": VERSION}
        with self._lock, self.path.open("ab") as stream:
            self.rows[row["codes"]] = row
            stream.write(json.dumps(row).encode() + b"\n")

    def tidy(self) -> None:
        """Leave one whole line for each file that exists, in order. Another job may have added rows of its own."""
        if self.path.is_file():
            self.rows = self._read() | self.rows
            kept = (row for name, row in sorted(self.rows.items()) if (self.path.parent / name).is_file())
            write_text(self.path, "".join(json.dumps(row) + "\n" for row in kept))
