"""Find recordings and their transcripts: in a GPT-SoVITS list, an LJSpeech table, or .txt files beside them."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path, PureWindowsPath

from datamodules.findings import Findings
from lit_tasks.errors import UserError, listed
from lit_tasks.files import read_text
from lit_tasks.media.audio import is_audio_name
from lit_tasks.media.files import files_under, readable_name, spellings, visible_entries
from lit_tasks.voice.text import LANGUAGES, language_code

MAX_CLIPS = 500_000
_MAX_MEGABYTES = 200
# Explorer's "copy as path" adds quotes and direction marks, and joining files leaves byte order marks.
_AROUND_A_PATH = " \t\"'\u00a0\u202a\u202c\ufeff"
_LEGACY_ENCODINGS = "gbk for Chinese, cp932 for Japanese, cp949 for Korean, cp1252 for English"


@dataclass
class Entry:
    """One clip. `where` names its line or file in messages, and with a `fault` it cannot be used."""

    where: str
    path: Path = field(default_factory=Path)
    language: str = ""
    text: str | None = None
    speaker: str = ""
    fault: str | None = None


class Finder:
    def __init__(self, language: str, encoding: str | None, audio_folder: Path | None, flags: str = "--") -> None:
        """
        Args:
            language: That of transcripts which do not name their own.
            encoding: That of text files without a byte order mark; by default it is detected.
            audio_folder: Where the recordings of a list are, whatever its paths say.
            flags: How the user's options begin, for messages.
        """
        if (code := language_code(language)) is None:
            raise UserError(f"{flags}language is {language!r}; choose one of {listed(LANGUAGES)}.")
        try:
            b" ".decode(encoding or "utf-8", "ignore")
        except LookupError as error:
            raise UserError(f"{flags}encoding {encoding} is unknown. Common ones are {_LEGACY_ENCODINGS}.") from error
        if audio_folder is not None and not audio_folder.is_dir():
            raise UserError(f"{flags}audio_folder {audio_folder} is not a folder.")
        self._language, self._encoding, self._audio_folder, self._flags = code, encoding, audio_folder, flags
        self._names_in = functools.cache(_audio_by_name)

    def entries(self, source: Path, avoided: Path | None = None, findings: Findings | None = None) -> list[Entry]:
        findings = findings or Findings()
        if not source.exists():
            raise UserError(f"{source} does not exist.")
        if source.is_dir():
            paths = files_under(source, is_audio_name, [], frozenset([avoided.resolve()] if avoided else []))
            named = ((path, readable_name(path.relative_to(source).as_posix())) for path in paths)
            found = (self._with_transcript(path, name, findings) for path, name in named)
        elif is_audio_name(source.name):
            found = (self._with_transcript(path, str(path), findings) for path in [source])
        else:
            found = (entry for entry in self._listed(source, findings))
        if len(entries := list(islice(found, MAX_CLIPS + 1))) > MAX_CLIPS:
            raise UserError(f"{source} has more than {MAX_CLIPS:,} clips, which is the limit.")
        return entries

    def _text(self, path: Path, kind: str, findings: Findings) -> str:
        # Only so many warnings are printed, and a folder may have thousands of transcripts.
        text = read_text(path, kind, _MAX_MEGABYTES, self._encoding, f"{self._flags}encoding", findings.warn)
        return text.rstrip("\0\x1a")

    def _with_transcript(self, path: Path, where: str, findings: Findings) -> Entry:
        entry = Entry(where, path, self._language)
        if transcript := next(
            (each for suffix in (".txt", ".TXT") if (each := path.with_suffix(suffix)).is_file()), None
        ):
            try:
                entry.text = self._text(transcript, "transcript", findings)
            except UserError as error:
                entry.fault = str(error).removesuffix(".")
        return entry

    def _listed(self, source: Path, findings: Findings) -> Iterator[Entry]:
        lines = enumerate(self._text(source, "list", findings).split("\n"), 1)
        rows = {number: line.split("|") for number, line in lines if line.strip(_AROUND_A_PATH + "|")}
        if not any(len(row) > 1 for row in rows.values()):
            cause = f", line {min(rows)} has no '|'" if rows else " is empty"
            raise UserError(f"{source}{cause}. A line must be 'audio|speaker|language|text' or 'id|text'.")
        is_list = source.suffix.lower() == ".list" or any(len(r) > 3 and language_code(r[2]) for r in rows.values())
        # LJSpeech itself has a third field, with the numbers spelled out.
        spelled = sum(len(row) == 3 for row in rows.values()) > sum(len(row) == 2 for row in rows.values())
        for number, row in rows.items():
            entry = Entry(f"{source.name}, line {number}", language=self._language)
            entry.fault = _read_list_row(entry, row) if is_list else _read_table_row(entry, row, spelled)
            entry.fault = entry.fault or self._locate(entry, row[0].strip(_AROUND_A_PATH), source.parent)
            yield entry

    def _places(self, written: str, home: Path) -> list[Path]:
        plain, windows = Path(written), PureWindowsPath(written)
        if not (parts := windows.parts[bool(windows.anchor) :]):
            return []
        endings = [Path(*parts[start:]) for start in range(len(parts))]
        if self._audio_folder is not None:
            return [self._audio_folder / ending for ending in endings]
        if windows.anchor:
            # A list from another machine: its folders may have come along, beside it.
            return [plain, *(home / ending for ending in endings)]
        return [home / plain, home / "wavs" / plain, plain]

    def _locate(self, entry: Entry, written: str, home: Path) -> str | None:
        # Each place is tried in every spelling before the next, which is a looser match.
        for place in chain.from_iterable(zip(*(self._places(each, home) for each in spellings(written)), strict=False)):
            matches = self._names_in(place.parent).get(readable_name(place.name), [])
            if len(matches) > 1:
                return f"{written} could be {listed(match.name for match in matches)}; add the extension"
            if matches:
                entry.path = matches[0]
                return None
        hint = "" if self._audio_folder else f"; {self._flags}audio_folder says where the recordings are"
        return f"there is no recording {written[:200]!r}{hint}".replace("\\\\", "\\")


def _read_list_row(entry: Entry, row: list[str]) -> str | None:
    if len(row) < 4:
        return f"it has {len(row)} field(s), and needs 'audio|speaker|language|text'"
    if (code := language_code(row[2])) is None:
        return f"the language {row[2][:20]!r} is not one of {listed(LANGUAGES)}"
    entry.speaker, entry.language, entry.text = row[1].strip(), code, "|".join(row[3:])
    return None


def _read_table_row(entry: Entry, row: list[str], spelled: bool) -> str | None:
    if len(row) < 2:
        return "it has no '|', and needs 'id|text'"
    fields = row[1:]
    if spelled and len(fields) % 2 and len(fields) > 1:
        return f"it has {len(row)} fields, so it is unclear where the second of its two texts begins"
    second = "|".join(fields[len(fields) // 2 :]) if spelled else ""
    entry.text = second if re.search(r"\w", second) else "|".join(fields)
    if len(entry.text) < len("|".join(fields[: len(fields) // 2])) / 2:
        return f"the third field {entry.text[:40]!r} is too short to be the text spelled out; remove it"
    return None


def _audio_by_name(folder: Path) -> dict[str, list[Path]]:
    """Index a folder's files by name, and its recordings also by their name without the extension."""
    try:
        paths = [folder / entry.name for entry in visible_entries(folder) if not entry.is_dir()]
    except (OSError, ValueError):
        return {}
    by_stem: dict[str, list[Path]] = {}
    for path in paths:
        if is_audio_name(path.name):
            by_stem.setdefault(readable_name(path.stem), []).append(path)
    return by_stem | {readable_name(path.name): [path] for path in paths}
