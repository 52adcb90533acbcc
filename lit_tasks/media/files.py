"""Walk a folder tree, and name the outputs of a job that mirrors it."""

import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from lit_tasks.errors import UserError

_SYSTEM_CLUTTER = {"__macosx", "@eadir", "$recycle.bin", "__pycache__", "thumbs.db", "desktop.ini", "icon\r"}


def readable_name(name: str) -> str:
    """Spell a file name as a person types it, although macOS splits accents off and the C locale garbles them."""
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace"))


def spellings(written: str) -> list[str]:
    """Return the ways in which a path from a list may be spelled on this disk."""
    # Windows writes other separators, and macOS may split an accent from its letter.
    portable = written.replace("\\", "/")
    return list(dict.fromkeys([written, portable, *(unicodedata.normalize(form, portable) for form in ("NFC", "NFD"))]))


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _SYSTEM_CLUTTER]
    return sorted(visible, key=lambda entry: entry.name)


def files_under(
    folder: Path, wanted: Callable[[str], bool], others: list[Path], avoided: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """Yield the files with wanted names at any depth, through links too, and add every other file to `others`."""
    real = folder.resolve()
    if real in avoided:
        return
    for entry in visible_entries(folder):
        if entry.is_dir():
            yield from files_under(folder / entry.name, wanted, others, avoided | {real})
        elif wanted(entry.name):
            yield folder / entry.name
        else:
            others.append(folder / entry.name)


def inputs_at(input: Path, output: Path | None, wanted: Callable[[str], bool], kind: str) -> list[Path]:
    """Return the file that `--input` names, or those in its tree, apart from an output folder within it."""
    if not input.exists():
        raise UserError(f"--input {input} does not exist.")
    if not input.is_dir():
        return [input]
    avoided = frozenset({output.resolve()} - {input.resolve()} if output and output.is_dir() else ())
    if not (found := list(files_under(input, wanted, [], avoided))):
        raise UserError(f"--input {input} has no {kind}.")
    return found


def mirrored(sources: Sequence[Path], input: Path, output: Path, suffix: str) -> list[Path]:
    """Name an output for each source, in the same tree. Names that would collide keep their old suffix too."""
    if len(sources) == 1 and sources[0] == input and (output.suffix or output.exists()) and not output.is_dir():
        return [output]
    if output.exists() and not output.is_dir():
        raise UserError(f"--output {output} is a file, and it must be a folder.")
    # Without their "..", which a list may have, and which would lead out of the output folder.
    plain = [Path(os.path.normpath(path.absolute())) for path in (input, *sources)]
    top = plain[0] if input.is_dir() else os.path.commonpath([source.parent for source in plain[1:]])
    names = [source.relative_to(top) for source in plain[1:]]
    whole = [False] * len(names)
    while True:
        stems = (name if kept else name.with_suffix("") for name, kept in zip(names, whole, strict=True))
        targets = [Path(f"{stem}{suffix}") for stem in stems]
        # As the file systems of macOS and Windows compare names.
        keys = [readable_name(str(target)).casefold() for target in targets]
        counts = Counter(keys)
        before, whole = whole, [kept or counts[key] > 1 for key, kept in zip(keys, whole, strict=True)]
        if whole == before:
            return [output / str(target) for target in targets]
