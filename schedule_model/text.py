"""Text files as people save them."""

import codecs
import re
from pathlib import Path

from schedule_model.errors import UserError

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_limited(path: Path, megabytes: int, kind: str) -> bytes:
    if not path.exists() or path.is_dir():
        raise UserError(f"The {kind} {path} {'is a folder' if path.is_dir() else 'does not exist'}.")
    with path.open("rb") as file:
        data = file.read(megabytes * 2**20 + 1) if path.stat().st_size <= megabytes * 2**20 else None
    if data is None or len(data) > megabytes * 2**20:
        raise UserError(f"{path} is larger than {megabytes} MB, the limit for a {kind}.")
    return data


def decode_unicode(data: bytes) -> str | None:
    """Decode UTF-8, -16 or -32. Return None for anything else, which the bytes alone cannot identify."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    start = data[:200]
    if encoding == "utf-8" and start.count(0) > len(start) / 4:
        encoding = "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return None


def read_text(path: Path, kind: str, megabytes: int = 8) -> str:
    """Read a Unicode file with any line ends."""
    text = decode_unicode(read_limited(path, megabytes, kind))
    if text is None:
        raise UserError(f"The {kind} {path} is not Unicode text. Save it with the encoding UTF-8.")
    return unix_lines(text)


def unix_lines(text: str) -> str:
    return re.sub(r"\r*\n|\r", "\n", text)
