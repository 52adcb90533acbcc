"""Decode every photo once before it is needed, and remember the good ones for the next run."""

import hashlib
import json
import os
import time
from collections import defaultdict
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from datamodules.cache import cache_folder
from datamodules.findings import Findings
from datamodules.vision.sample import Sample
from lit_tasks.errors import UserError
from lit_tasks.media.images import UnreadableImage, decode_image, read_image_bytes
from lit_tasks.runtime.atomic import write_text
from lit_tasks.runtime.console import progress, say

_CACHE_VERSION = 1
# A JPEG decoded at this size is still read to its last byte, several times faster.
_CHECKED_SIZE = 256
_SECONDS_BETWEEN_SAVES = 30
_QUEUED_AT_ONCE = 1024


def readable(samples: list[Sample], source: Path, findings: Findings) -> list[Sample]:
    """Return the samples that decode, with their hashes filled in, and report the rest as faults."""
    memory = _Memory(source)
    stamps = {sample.path: _stamp(sample.path) for sample in samples}
    results: dict[Path, list[str] | str] = {p: found for p, s in stamps.items() if (found := memory.recall(p, s))}
    fresh = [path for path in stamps if path not in results]
    outcomes = _inspect_all(fresh)
    for path in progress(fresh, "Checking images", len(fresh), "image"):
        results[path] = outcome = next(outcomes)
        if isinstance(outcome, list):
            memory.remember(path, stamps[path], outcome)
    outcomes.close()
    memory.save()
    good = []
    for sample in samples:
        result = results[sample.path]
        if isinstance(result, str):
            findings.fault(f"{sample} {result}")
        else:
            sample.digest, sample.look = result
            good.append(sample)
    return good


def _inspect_all(paths: list[Path]) -> Generator[list[str] | str, None, None]:
    # Pillow and hashlib release the GIL, so threads use every core and need no spawning.
    remaining = iter(paths)
    pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1))
    try:
        while chunk := list(islice(remaining, _QUEUED_AT_ONCE)):
            yield from pool.map(_inspect, chunk)
    finally:
        pool.shutdown(cancel_futures=True)


def _inspect(path: Path) -> list[str] | str:
    """Return the hashes of the file and of its pixels, or what is wrong with it."""
    try:
        data = read_image_bytes(path)
        image = decode_image(data, path, _CHECKED_SIZE)
    except UnreadableImage as error:
        return error.reason
    return [_hash(data), _hash(repr(image.size).encode() + image.tobytes())]


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _stamp(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class _Memory:
    """The hashes of one data set's good files, each valid while the file's size and times stay the same."""

    def __init__(self, source: Path) -> None:
        self._file = cache_folder() / f"checked-images-{_CACHE_VERSION}" / f"{_hash(os.fsencode(source))}.json"
        self._saved_at, self._changed, self._writable = time.monotonic(), False, True
        try:
            self._known = dict(json.loads(self._file.read_text(encoding="utf-8")))
        except (OSError, ValueError, TypeError):
            self._known = {}  # nothing is lost: the files are decoded again

    def recall(self, path: Path, stamp: str) -> list[str] | None:
        entry = self._known.get(str(path))
        return entry[1:] if entry and entry[0] == stamp else None

    def remember(self, path: Path, stamp: str, hashes: list[str]) -> None:
        self._known[str(path)], self._changed = [stamp, *hashes], True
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


def copies(samples: list[Sample]) -> list[list[Sample]]:
    """Return each set of samples that show the very same pixels."""
    alike = defaultdict(list)
    for sample in samples:
        alike[sample.look].append(sample)
    return [same for same in alike.values() if len(same) > 1]
