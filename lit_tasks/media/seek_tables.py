"""Where a long recording's packets are, kept in the cache.

FFmpeg finds a time in an MP3 or ADTS file by reading all that comes before it, and in WMA or WebM only roughly.
"""

import contextlib
import hashlib
import os
import zlib
from pathlib import Path

import numpy as np

from lit_tasks.errors import UserError
from lit_tasks.files import cache_folder, write_bytes


def stamp(path: Path) -> bytes:
    status = path.stat()
    return b"%d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def save(path: Path, table: np.ndarray) -> None:
    """Each row is a packet's byte offset or timestamp, and the number of samples that come before it."""
    data = table.astype("<i8").tobytes()
    with contextlib.suppress(UserError):  # it can be made again
        write_bytes(_place(path), _checksum(path, data) + data)


def load(path: Path) -> np.ndarray | None:
    """Return None if there is no table, if it is damaged, or if the recording has changed."""
    try:
        content = _place(path).read_bytes()
    except OSError:
        return None
    data = content[8:]
    return np.frombuffer(data, "<i8").reshape(-1, 2) if content[:8] == _checksum(path, data) else None


def _place(path: Path) -> Path:
    return cache_folder() / "seek-tables-1" / hashlib.sha256(os.fsencode(path.absolute())).hexdigest()[:24]


def _checksum(path: Path, data: bytes) -> bytes:
    return b"%08x" % zlib.crc32(data, zlib.crc32(stamp(path)))
