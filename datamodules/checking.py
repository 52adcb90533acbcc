"""Decode every file once before it is needed, and remember the good ones for the next run.

Whatever is kept in the cache has a checksum, and is made again if that does not match.
"""

import contextlib
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock

from lit_tasks.console import progress, say
from lit_tasks.errors import UnreadableFile, UserError
from lit_tasks.files import cache_folder, write_bytes

_CACHE_VERSION = 4
_SECONDS_BETWEEN_SAVES = 30
_QUEUED_AT_ONCE = 1024

# A good file's facts, or what is wrong with a bad one.
Outcome = list[Any] | str


def check_files(
    paths: Sequence[str], inspect: Callable[[Path], Sequence[Any]], source: Path, unit: str
) -> Iterator[Outcome]:
    """Yield each file's outcome in turn. `inspect` is called on those that are new or have changed.

    Args:
        paths: The files.
        inspect: Returns a file's facts as JSON values, or raises `UnreadableFile`.
        source: The data set, which has a memory of its own.
        unit: What one file is called, such as "image".
    """
    memory = _Memory(cache_folder() / f"checked-{unit}s-{_CACHE_VERSION}" / f"{short_hash(os.fsencode(source))}.json")
    fresh = [path for path in dict.fromkeys(paths) if not memory.is_current(path)]
    outcomes, faults = _inspect_all(fresh, inspect), {}
    for path in progress(fresh, f"Checking {unit}s", len(fresh), unit):
        stamp, outcome = next(outcomes)
        if isinstance(outcome, list):
            memory.remember(path, stamp, outcome)
        else:
            faults[path] = outcome
    outcomes.close()
    memory.save()
    return (faults[path] if path in faults else memory.recall(path) for path in paths)


def short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def hash_number(digest: str) -> int:
    """Shorten a hash to what `Task.trained_on` holds."""
    return int(digest[:15], 16)


def ensure_generated(root: Path, files: Sequence[Path], make: Callable[[], object]) -> None:
    """Have `make` write these files under `root` in the cache, unless they are as it last left them."""
    record, lock = root.with_suffix(".sha256"), root.with_suffix(".lock")

    def checksum() -> bytes:
        return short_hash(" ".join(short_hash(_read_cached(file)) for file in files).encode()).encode()

    if _read_cached(record) == checksum():
        return
    _make_way(lock)
    try:
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError, NotImplementedError):  # some file systems have no locks
                held.enter_context(FileLock(lock))
            if _read_cached(record) != checksum():  # another process may have been at it
                for file in files:
                    _make_way(file)
                    file.unlink(missing_ok=True)
                make()
                write_cached(record, checksum())
    except OSError as error:
        raise UserError(
            f"Could not write in {root}: {error.strerror}. LIT_TASKS_CACHE names another folder."
        ) from error


def write_cached(path: Path, data: bytes) -> None:
    _make_way(path)
    write_bytes(path, data)


def _make_way(path: Path) -> None:
    """Delete a folder where the cache needs this file, and a file where it needs one of its folders."""
    with contextlib.suppress(OSError):  # the write that follows says what is wrong
        for folder in path.relative_to(cache_folder()).parents[:-1]:
            if os.path.lexists(place := cache_folder() / folder) and not place.is_dir():
                place.unlink()
        if path.is_dir():
            shutil.rmtree(path)


def _read_cached(path: Path) -> bytes:
    try:
        return path.read_bytes() if path.is_file() else b""
    except OSError:
        return b""


def _with_checksum(value: bytes) -> bytes:
    """Wrap a JSON value in an object whose one key is its hash."""
    return b'{"%s": %s}' % (short_hash(value).encode(), value)


def _inspect_all(
    paths: list[str], inspect: Callable[[Path], Sequence[Any]]
) -> Generator[tuple[str, Outcome], None, None]:
    def outcome(path: str) -> tuple[str, Outcome]:
        stamp = _stamp(path)  # first, so that a change during the reading shows next time
        try:
            return stamp, list(inspect(Path(path)))
        except UnreadableFile as error:
            return stamp, error.reason

    # The decoders and hashlib release the GIL, so threads use every core and need no spawning.
    remaining = iter(paths)
    pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1))
    try:
        while chunk := list(islice(remaining, _QUEUED_AT_ONCE)):
            yield from pool.map(outcome, chunk)
    finally:
        pool.shutdown(cancel_futures=True)


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class _Memory:
    """The facts of one data set's good files, each valid while the file's size and times stay the same."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._saved_at, self._changed, self._writable = time.monotonic(), False, True
        data = _read_cached(file)
        entries = data.partition(b" ")[2][:-1]
        self._known: dict[str, list[Any]] = dict(json.loads(entries)) if data == _with_checksum(entries) else {}

    def is_current(self, path: str) -> bool:
        return bool(entry := self._known.get(path, [])) and entry[0] == _stamp(path)

    def recall(self, path: str) -> list[Any]:
        return self._known[path][1:]

    def remember(self, path: str, stamp: str, facts: list[Any]) -> None:
        self._known[path], self._changed = [stamp, *facts], True
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        if self._changed and self._writable:
            try:
                write_cached(self._file, _with_checksum(json.dumps([*self._known.items()]).encode()))
            except UserError:
                self._writable = False
                say(f"The check cannot be remembered in {self._file.parent}. LIT_TASKS_CACHE names another folder.")
        self._saved_at, self._changed = time.monotonic(), False
