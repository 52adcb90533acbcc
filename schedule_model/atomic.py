"""Write a file whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from schedule_model.errors import UserError

PathLike = str | os.PathLike[str]
_UNFINISHED = ".unfinished"


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Open a sibling of `path`, which takes its place once it is complete and on disk."""
    target = Path(path)
    if target.is_dir():
        raise UserError(f"Could not write {target}: it is a folder. Name a file.")
    staged = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}{_UNFINISHED}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with staged.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        staged.replace(target)
    except (OSError, RuntimeError) as error:
        # torch.save buries a failed write under a RuntimeError about its zip container.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        spared = " The previous file is intact." if target.is_file() else ""
        raise UserError(
            f"Could not write {target}: {cause.strerror or cause}.{spared} Free some space, or choose another place."
        ) from error
    finally:
        with suppress(OSError):
            staged.unlink()


def write_bytes(path: PathLike, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 without a byte order mark, and leave line ends as they are on every system."""
    write_bytes(path, text.encode("utf-8", "surrogateescape"))


def remove_unfinished(folder: Path) -> None:
    """Delete what a killed writer left behind."""
    for leftover in folder.glob(f".*{_UNFINISHED}"):
        leftover.unlink(missing_ok=True)
