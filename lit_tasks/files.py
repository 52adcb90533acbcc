"""Paths, local or at any fsspec address; writing whole files there; and text that stays text in a spreadsheet."""

import csv
import io
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from lit_tasks.errors import UserError, first_line
from schedule_model import atomic
from schedule_model.atomic import PathLike, remove_unfinished
from schedule_model.outputs import (
    CHECKPOINTS,
    CONFIG,
    LOGS,
    MARK,
    METRICS,
    REPORT,
    RUN_FILES,
    SPLIT,
    SUSPECTS,
    TEST_REPORT,
    check_outputs,
    check_replaceable,
    is_export,
    is_run_folder,
    sample_of,
    spare_inputs,
)
from schedule_model.text import read_limited, read_text, unix_lines

__all__ = [
    "CHECKPOINTS",
    "CONFIG",
    "LOGS",
    "MARK",
    "METRICS",
    "REPORT",
    "RUN_FILES",
    "SPLIT",
    "SUSPECTS",
    "TEST_REPORT",
    "PathLike",
    "check_outputs",
    "check_replaceable",
    "is_export",
    "is_run_folder",
    "read_limited",
    "read_text",
    "remove_unfinished",
    "sample_of",
    "spare_inputs",
    "unix_lines",
]

_FORMULA = re.compile(r"(?![+-]?\d+(\.\d+)?$)'*[=+\-@\t\r]")


def as_path(address: Any) -> Path:
    """Return a local path, or for an address such as s3://bucket/run, an object with the same methods."""
    if "://" not in str(address):
        return Path(address).expanduser()
    from upath import UPath

    try:
        path: Any = UPath(address)
        return Path(path.path) if path.protocol in ("file", "local") else path.fs and path
    except (ImportError, ValueError) as error:
        raise UserError(f"{address} cannot be reached: {first_line(error)}") from error


def output_path(output: PathLike) -> Path:
    path = as_path(output)
    if path.suffix.lower() == ".ckpt":
        raise UserError(f"--output {path} is named as a checkpoint, and could replace one. Choose another name.")
    return path


def is_local(path: Path) -> bool:
    return isinstance(path, Path)


def same_place(first: Any, second: Any) -> bool:
    return len({os.path.realpath(path) if is_local(path) else str(path) for path in map(as_path, (first, second))}) == 1


def cache_folder() -> Path:
    """Return where results that can be made again are kept between runs."""
    import platformdirs

    chosen = os.environ.get("LIT_TASKS_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("lit-tasks", False, opinion=False)


@contextmanager
def replacing(address: PathLike) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `address` once it is complete."""
    path: Any = as_path(address)
    if is_local(path):
        with atomic.replacing(path) as file:
            yield file
        return
    with tempfile.TemporaryFile() as file:
        yield file
        file.seek(0)
        staged = path.with_name(atomic.unfinished_name(path.name))
        try:
            path.fs.makedirs(path.parent.path, exist_ok=True)
            with staged.open("wb") as remote:
                shutil.copyfileobj(file, remote)
            path.fs.mv(staged.path, path.path)
        except Exception as error:  # each file system has errors of its own
            raise UserError(f"Could not write {path}: {first_line(error)}") from error


def write_bytes(path: PathLike, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 without a byte order mark, and leave line ends as they are on every system."""
    write_bytes(path, text.encode("utf-8", "surrogateescape"))


def csv_text(rows: Iterable[Iterable[str | float]]) -> str:
    """Format rows, with an apostrophe before each text that a spreadsheet would run as a formula."""
    lines = []
    for row in rows:
        guarded = ["'" + cell if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row]
        csv.writer(line := io.StringIO()).writerow(guarded)  # with its own line end, it quotes a carriage return too
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


def without_formula_guard(cell: str) -> str:
    """Undo what `csv_text` did to a cell."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell
