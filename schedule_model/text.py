"""Text files as people save them."""

import codecs
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from schedule_model.errors import UserError

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_ASCII_RUN = re.compile(rb"[\x01-\x7f]{36,}")


def _to_stderr(message: str) -> None:
    print(message, file=sys.stderr)


def read_limited(path: Path, megabytes: int, kind: str) -> bytes:
    if not path.exists() or path.is_dir():
        raise UserError(f"The {kind} {path} {'is a folder' if path.is_dir() else 'does not exist'}.")
    most, size = megabytes * 2**20, path.stat().st_size
    with path.open("rb") as file:
        # A read reserves all that it asks for, so only a pipe, which has no size, is asked for the limit.
        data = file.read(size if size and path.is_file() else most + 1) if size <= most else None
    if data is None or len(data) > most:
        raise UserError(f"{path} is larger than {megabytes} MB, the limit for a {kind}.")
    return data


def read_text(
    path: Path,
    kind: str,
    megabytes: int = 8,
    encoding: str | None = None,
    option: str | None = None,
    note: Callable[[str], None] = _to_stderr,
) -> str:
    """Read a file in any encoding, with any line ends."""
    return decode(read_limited(path, megabytes, kind), path, encoding, option, note)


def decode(data: bytes, path: Path, encoding: str | None, option: str | None, note: Callable[[str], None]) -> str:
    """
    Args:
        data: The file's content.
        path: Its name in messages.
        encoding: That of a file without a byte order mark; by default it is detected.
        option: The flag that gives the encoding, if there is one.
        note: Is told of a detected encoding other than Unicode.
    """
    declared = next((name for mark, name in _MARKS if data.startswith(mark)), encoding)
    name = declared or _detect(data)
    fix = "save the file as UTF-8" + (f", or give its encoding with {option}" if option else "")
    if name is None:
        raise UserError(f"{path} is not a text file. If it is meant to be one, {fix}.")
    try:
        text = unix_lines(data.decode(name)).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = unix_lines(error.object[: error.start].decode(name, "replace")).count("\n") + 1
        raise UserError(f"{path}, line {line} is not {name} text. Correct it, or {fix}.") from error
    except (LookupError, ValueError) as error:
        raise UserError(f"{option} {name} is not a known encoding. Common ones are gbk, cp932 and cp1252.") from error
    if not declared and not name.startswith("utf") and (first := re.search(r"[^\0-\x7f]", text)):
        at = first.start()
        line, start = text.count("\n", 0, at) + 1, max(text.rfind("\n", 0, at) + 1, at - 40)
        shown, name = text[start : at + 40].partition("\n")[0], name.replace("gb18030", "gb18030 (GBK)")
        note(f"{path} is read as {name}, so line {line} has {shown!r}. If that is wrong, {fix}.")
    return text


def _detect(data: bytes) -> str | None:
    import chardet

    # chardet scores only the first 16 KB, so runs of ASCII are shortened, by whole UTF-32 units.
    sample = _ASCII_RUN.sub(lambda run: run[0][:16] + run[0][-16 - len(run[0]) % 4 :], data)
    return chardet.detect(
        sample,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=len(sample.rstrip(b"\0\x1a")) or 1,  # padding and DOS's end mark would pass for binary data
        prefer_superset=True,
        compat_names=False,
    )["encoding"]


def unix_lines(text: str) -> str:
    return re.sub(r"(?<!\r)\r++\n", "\n", text).replace("\r", "\n")


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that refuses a repeated key, where JSON readers silently keep the last."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"{key[:80]!r} is set twice")
        values[key] = value
    return values
