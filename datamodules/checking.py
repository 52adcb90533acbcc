"""Decode every file once before it is needed, and remember the good ones for the next run."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

from datamodules.cache import cache_folder
from lit_tasks.errors import UnreadableFile, UserError
from lit_tasks.runtime.atomic import write_text
from lit_tasks.runtime.console import progress, say

_CACHE_VERSION = 1
_SECONDS_BETWEEN_SAVES = 30
_QUEUED_AT_ONCE = 1024

# A good file's facts, or what is wrong with a bad one.
Outcome = list[Any] | str


def check_files(
    paths: Iterable[Path], inspect: Callable[[Path], Sequence[Any]], source: Path, unit: str
) -> dict[Path, Outcome]:
    """Call `inspect` on each file that is new or has changed.

    Args:
        paths: The files.
        inspect: Returns a file's facts as JSON values, or raises `UnreadableFile`.
        source: The data set, which has a memory of its own.
        unit: What one file is called, such as "image".
    """
    memory = _Memory(cache_folder() / f"checked-{unit}s-{_CACHE_VERSION}" / f"{short_hash(os.fsencode(source))}.json")
    stamps = {path: _stamp(path) for path in paths}
    results: dict[Path, Outcome] = {p: found for p, s in stamps.items() if (found := memory.recall(p, s))}
    fresh = [path for path in stamps if path not in results]
    outcomes = _inspect_all(fresh, inspect)
    for path in progress(fresh, f"Checking {unit}s", len(fresh), unit):
        results[path] = outcome = next(outcomes)
        if isinstance(outcome, list):
            memory.remember(path, stamps[path], outcome)
    outcomes.close()
    memory.save()
    return results


def short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def hash_number(digest: str) -> int:
    """Shorten a hash to what `Task.trained_on` holds."""
    return int(digest[:15], 16)


def _inspect_all(paths: list[Path], inspect: Callable[[Path], Sequence[Any]]) -> Generator[Outcome, None, None]:
    def outcome(path: Path) -> Outcome:
        try:
            return list(inspect(path))
        except UnreadableFile as error:
            return error.reason

    # The decoders and hashlib release the GIL, so threads use every core and need no spawning.
    remaining = iter(paths)
    pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1))
    try:
        while chunk := list(islice(remaining, _QUEUED_AT_ONCE)):
            yield from pool.map(outcome, chunk)
    finally:
        pool.shutdown(cancel_futures=True)


def _stamp(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class _Memory:
    """The facts of one data set's good files, each valid while the file's size and times stay the same."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._saved_at, self._changed, self._writable = time.monotonic(), False, True
        try:
            self._known = dict(json.loads(self._file.read_text(encoding="utf-8")))
        except (OSError, ValueError, TypeError):
            self._known = {}  # nothing is lost: the files are decoded again

    def recall(self, path: Path, stamp: str) -> list[Any] | None:
        entry = self._known.get(str(path))
        return entry[1:] if entry and entry[0] == stamp else None

    def remember(self, path: Path, stamp: str, facts: list[Any]) -> None:
        self._known[str(path)], self._changed = [stamp, *facts], True
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        if self._changed and self._writable:
            try:
                write_text(self._file, json.dumps(self._known))
            except UserError:
                self._writable = False
                say(f"The check cannot be remembered in {self._file.parent}. LIT_TASKS_CACHE names another folder.")
        self._saved_at, self._changed = time.monotonic(), False
