"""Write a file whole or not at all."""

import os
import re
import secrets
import shutil
import signal
import stat
import tempfile
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from schedule_model.errors import UserError

PathLike = str | os.PathLike[str]
_UNFINISHED = ".unfinished"
_NAME_KEPT = 50
_RETRY_SECONDS = 15


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is complete. A link, pipe or device is written through."""
    target = Path(path)
    try:
        with _staging(target) as file:
            yield file
    except (OSError, RuntimeError) as error:
        # torch.save buries a failed write under a RuntimeError about its zip container.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        spared = " The previous file is intact." if os.path.isfile(target) else ""  # noqa: PTH113
        raise UserError(
            f"Could not write {target}: {cause.strerror or cause}.{spared} Free some space, or choose another place."
        ) from error


def _staging(target: Path) -> AbstractContextManager[BinaryIO]:
    if re.fullmatch(r"[\w+:]{2,}:", next(iter(target.parts), "")) and not target.drive:
        raise UserError(f"Could not write {target}: this output must be on a local disk.")
    real = Path(os.path.realpath(target)) if target.is_symlink() else target
    try:
        status = target.stat()
    except FileNotFoundError:
        return _beside(real, None)
    if stat.S_ISDIR(status.st_mode):
        raise UserError(f"Could not write {target}: it is a folder. Name a file.")
    return _through(target) if is_stream(status) else _beside(real, status)


def is_stream(status: os.stat_result) -> bool:
    """Whether this is a pipe, a device, or the file that the shell has opened as our own output."""
    with suppress(OSError):
        if any(os.path.samestat(status, os.fstat(number)) for number in (1, 2)):
            return True
    return not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode))


@contextmanager
def _through(target: Path) -> Iterator[BinaryIO]:
    with tempfile.TemporaryFile() as file:  # writers seek
        yield file
        file.seek(0)
        with target.open("ab") as stream:
            shutil.copyfileobj(file, stream)


@contextmanager
def _beside(target: Path, before: os.stat_result | None) -> Iterator[BinaryIO]:
    staged = target.with_name(unfinished_name(target.name))
    target.parent.mkdir(parents=True, exist_ok=True)
    with _removed_afterwards(staged):
        with staged.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if before is not None:
            with suppress(OSError):  # some file systems have no modes
                staged.chmod(stat.S_IMODE(before.st_mode))
        _rename(staged, target)


def _rename(staged: Path, target: Path) -> None:
    """Windows refuses while any program has either file open, as a virus scanner or a sync client briefly does."""
    deadline = time.monotonic() + _RETRY_SECONDS
    while True:
        try:
            staged.replace(target)
            return
        except PermissionError as error:
            if time.monotonic() > deadline:
                raise UserError(
                    f"Could not replace {target}: another program has it open, or it is protected. "
                    "The previous file is intact. Close that program, or choose another place."
                ) from error
            time.sleep(0.1)


@contextmanager
def _removed_afterwards(staged: Path) -> Iterator[None]:
    """Also when a signal ends the process, which runs no `finally`."""

    def remove() -> None:
        with suppress(OSError):
            staged.unlink()

    def remove_and_end(number: int, frame: Any) -> None:
        remove()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    fatal = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    in_main = threading.current_thread() is threading.main_thread()
    taken = [number for number in fatal if in_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, remove_and_end)
    try:
        yield
    finally:
        remove()
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def unfinished_name(name: str) -> str:
    return f".{name[:_NAME_KEPT]}.{secrets.token_hex(4)}{_UNFINISHED}"


def write_bytes(path: PathLike, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 without a byte order mark, and leave line ends as they are on every system."""
    write_bytes(path, text.encode("utf-8", "surrogateescape"))


def remove_unfinished(folder: Path, names: Collection[str] | None = None) -> None:
    """Delete what a killed writer left behind, of all files or of those with these names."""
    starts = None if names is None else {name[:_NAME_KEPT] for name in names}
    for leftover in folder.glob(f".*{_UNFINISHED}"):
        if starts is None or leftover.name[1:].rsplit(".", 2)[0] in starts:
            leftover.unlink(missing_ok=True)
