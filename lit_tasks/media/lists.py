"""Find the recordings in a folder tree or a list file."""

import itertools
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from lit_tasks.errors import UserError
from lit_tasks.files import read_text
from lit_tasks.media.audio import is_audio_name
from lit_tasks.media.files import files_under, readable_name, spellings

MAX_FILES = 5_000_000
_LIST_SUFFIXES = (".txt", ".list", ".lst", ".scp", ".m3u", ".m3u8", ".csv", ".tsv", ".flist")
_LIST_MEGABYTES = 512

Named = tuple[Path, str]
Tell = Callable[[str], None]


def is_list(source: Path) -> bool:
    return source.suffix.lower() in _LIST_SUFFIXES and not source.is_dir()


def recordings_at(source: Path, option: str, fault: Tell, note: Tell) -> list[Named]:
    """Return each recording's path, and its name for messages. `source` is a folder, a list or one recording."""
    if not source.exists():
        raise UserError(f"{option} {source} does not exist.")
    found: Iterable[Named] = [(source, readable_name(source.name))]
    if source.is_dir():
        paths = files_under(source, is_audio_name, [])
        found = ((path, readable_name(path.relative_to(source).as_posix())) for path in paths)
    elif is_list(source):
        found = _listed(source, fault, note)
    recordings = list(itertools.islice(found, MAX_FILES + 1))
    if len(recordings) > MAX_FILES:
        raise UserError(f"{source} has more than {MAX_FILES:,} recordings, which is the limit.")
    return recordings


def _listed(source: Path, fault: Tell, note: Tell) -> Iterable[Named]:
    text = read_text(source, "file list", _LIST_MEGABYTES, note=note)
    for number, line in enumerate(text.split("\n"), 1):
        if not (line := line.strip()).strip(',;|\t "'):
            continue
        # A whole line is a path; else the first of its fields that is one, as in `path|text` or Kaldi's `id path`.
        fields = [line, *re.split(r"[|\t]", line), *re.split(r"[,;]", line), line.split(None, 1)[-1]]
        names = [name for field in fields if is_audio_name(name := field.strip().strip('"'))]
        path = next((path for name in names if (path := _existing(source.parent, name))), None)
        where = f"{source.name}, line {number}"
        if path is not None:
            yield path, f"{readable_name(path.name)} ({where})"
        elif names and not line.startswith("#"):
            fault(f"{where}: {min(names, key=len)} does not exist")
        elif number == 1 and re.search(r"(?i)path|file|audio|wav", line) and not re.search(r"[/\\.]", line):
            note(f"{where} is taken as a header.")
        elif not line.startswith("#"):
            fault(f"{where}: {line[:80]!r} names no audio file")


def _existing(folder: Path, name: str) -> Path | None:
    for spelling in spellings(name):
        try:
            if (path := folder / Path(spelling).expanduser()).is_file():
                return path
        except (OSError, RuntimeError, ValueError):  # too long for a name, or ~ of no user
            continue
    return None
