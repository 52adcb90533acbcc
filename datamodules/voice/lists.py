"""Find recordings and their transcripts: in a GPT-SoVITS list, an LJSpeech table, or .txt files beside them."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path, PureWindowsPath

from datamodules.findings import Findings
from datamodules.voice.layout import Layout
from lit_tasks.errors import UserError, listed
from lit_tasks.files import read_limited, read_text
from lit_tasks.media.audio import is_audio_name
from lit_tasks.media.files import files_under, readable_name, spellings, visible_entries
from lit_tasks.voice.text import LANGUAGES, language_code

MAX_CLIPS = 500_000
_MAX_MEGABYTES = 200
# Explorer's "copy as path" adds quotes and direction marks, and joining files leaves byte order marks.
_AROUND_A_PATH = " \t\"'\u00a0\u202a\u202c\ufeff"
_LEGACY_ENCODINGS = "gbk for Chinese, cp932 for Japanese, cp949 for Korean, cp1252 for English"
_NAME_THE_COLUMNS = "remove it, or name the columns in a first line such as 'audio|text|speaker'"
# What the header of a table may call its columns. The spelled-out text is preferred to the plain one.
_HEADINGS = {
    "audio": r"((audio|wav|vocal|file|clip|utt|utterance)(file)?(name|path|id)?|path|id)",
    "text": r"normali[sz]ed(text|transcript(ion)?)|(text|transcript(ion)?)normali[sz]ed",
    "plain text": r"(raw)?(text|transcript(ion)?|sentence)",
    "speaker": r"(speaker|spk|voice)(name|id)?",
    "language": r"lang(uage)?(id|code)?",
}
_TEXTS = ("text", "plain text")
_HEADER_WITHIN = 10


@dataclass
class Entry:
    """One clip. `where` names its line or file in messages, and with a `fault` it cannot be used.

    Attributes:
        source: The list that it is a line of.
        names_language: Whether its language is that line's own.
    """

    where: str
    path: Path = field(default_factory=Path)
    language: str = ""
    text: str | None = None
    speaker: str = ""
    fault: str | None = None
    source: Path | None = None
    names_language: bool = False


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
        self._names_in, self._real = functools.cache(_audio_by_name), functools.cache(Path.resolve)

    def entries(self, source: Path, avoided: Path | None = None, findings: Findings | None = None) -> list[Entry]:
        findings = findings or Findings()
        self._names_in.cache_clear()  # clips may have been cut since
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

    def text(self, path: Path, kind: str, findings: Findings) -> str:
        # The list that `prepare` wrote is UTF-8, whatever the user's other files are.
        ours = kind == "list" and path == (layout := Layout(path.parent)).list and layout.cuts.is_dir()
        encoding = "utf-8" if ours and is_utf8(path) else self._encoding
        # Only so many warnings are printed, and a folder may have thousands of transcripts.
        text = read_text(path, kind, _MAX_MEGABYTES, encoding, f"{self._flags}encoding", findings.warn)
        return text.rstrip("\0\x1a")

    def _with_transcript(self, path: Path, where: str, findings: Findings) -> Entry:
        entry = Entry(where, path, self._language)
        if transcript := next(
            (each for suffix in (".txt", ".TXT") if (each := path.with_suffix(suffix)).is_file()), None
        ):
            try:
                entry.text = self.text(transcript, "transcript", findings)
            except UserError as error:
                entry.fault = str(error).removesuffix(".")
        return entry

    def _listed(self, source: Path, findings: Findings) -> Iterator[Entry]:
        lines = enumerate(self.text(source, "list", findings).split("\n"), 1)
        rows = {number: line.split("|") for number, line in lines if line.strip(_AROUND_A_PATH + "|")}
        if not any(len(row) > 1 for row in rows.values()):
            cause = f", line {min(rows)} has no '|'" if rows else " is empty"
            raise UserError(f"{source}{cause}. A line must be 'audio|speaker|language|text' or 'id|text'.")
        header = next((number for number in islice(rows, _HEADER_WITHIN) if _columns(rows[number])), 0)
        columns, width = _columns(rows.get(header, [])), len(rows.pop(header, []))
        if columns and not columns.keys() & _TEXTS:
            raise UserError(f"{source}, line {header} is a header with no column of text. Add one named 'text'.")
        is_list = source.suffix.lower() == ".list" or any(len(r) > 3 and language_code(r[2]) for r in rows.values())
        # LJSpeech itself has a third field, with the numbers spelled out.
        spelled = sum(len(row) == 3 for row in rows.values()) > sum(len(row) == 2 for row in rows.values())
        if spelled and not (columns or is_list) and _third_is_a_label(list(rows.values())):
            raise UserError(
                f"{source}, line {min(rows)}: the third field {rows[min(rows)][-1][:40]!r} repeats from line to line, "
                f"so it is not the text spelled out. {_NAME_THE_COLUMNS.capitalize()}."
            )
        real = source.resolve()
        for number, row in rows.items():
            entry, written = Entry(f"{source.name}, line {number}", language=self._language, source=real), row[0]
            if columns:
                entry.fault, written = _read_named_row(entry, row, columns, width)
            else:
                entry.fault = _read_list_row(entry, row) if is_list else _read_table_row(entry, row, spelled)
            entry.fault = entry.fault or self._locate(entry, written.strip(_AROUND_A_PATH), source)
            yield entry

    def _places(self, written: str, source: Path) -> list[Path]:
        plain, windows, home = Path(written), PureWindowsPath(written), source.parent
        if not (parts := windows.parts[bool(windows.anchor) :]):
            return []
        endings = [Path(*parts[start:]) for start in range(len(parts))]
        if self._audio_folder is not None:
            return [self._audio_folder / ending for ending in endings]
        # The WebUI writes output/asr_opt/NAME.list for the clips in output/NAME.
        folder = self._real(home)
        moved = [folder.parent / source.stem / parts[-1]] if folder.name == "asr_opt" else []
        if len(parts) > 1 and parts[-2].casefold() not in (source.stem.casefold(), "slicer_opt"):
            moved = []
        if windows.anchor:
            # A list from another machine: its folders may have come along, beside it or beside its folder.
            beside = (folder.parent / ending for ending in endings[:-1])
            return [plain, *(home / ending for ending in endings), *beside, *moved]
        above = [folder.parent / plain, folder.parent.parent / plain] if folder.name == "asr_opt" else []
        return [home / plain, home / "wavs" / plain, plain, *above * (len(parts) > 1), *moved]

    def _locate(self, entry: Entry, written: str, source: Path) -> str | None:
        # Each place is tried in every spelling before the next, which is a looser match.
        for place in chain.from_iterable(
            zip(*(self._places(each, source) for each in spellings(written)), strict=False)
        ):
            matches = self._names_in(place.parent).get(readable_name(place.name), [])
            if len(matches) > 1:
                return f"{written} could be {listed(match.name for match in matches)}; add the extension"
            if matches:
                entry.path = matches[0]
                return None
        hint = "" if self._audio_folder else f"; {self._flags}audio_folder says where the recordings are"
        return f"there is no recording {written[:200]!r}{hint}".replace("\\\\", "\\")


def is_utf8(path: Path) -> bool:
    data = read_limited(path, _MAX_MEGABYTES, "list")
    return b"\0" not in data and data.decode(errors="ignore").encode() == data


def _columns(row: list[str]) -> dict[str, int]:
    """Return the place of each column if this row is a header, and otherwise nothing."""
    names = [re.sub(r"[\W_]", "", name).lower() for name in row]
    columns = {
        role: places[0]
        for role, pattern in _HEADINGS.items()
        if (places := [place for place, name in enumerate(names) if re.fullmatch(pattern, name)])
    }
    return columns if "audio" in columns and (columns.keys() & _TEXTS or len(columns) == len(row) > 1) else {}


def _read_named_row(entry: Entry, row: list[str], columns: dict[str, int], width: int) -> tuple[str | None, str]:
    """Return the row's fault, and its recording as written."""
    texts = [columns[role] for role in _TEXTS if role in columns]
    if len(row) > width and texts == [width - 1]:
        row = [*row[: width - 1], "|".join(row[width - 1 :])]
    if len(row) != width:
        return f"it has {len(row)} field(s), and the header has {width}", ""
    cells = {role: row[place] for role, place in columns.items()}
    entry.text = next((row[place] for place in texts if row[place].strip()), "")
    entry.speaker = cells.get("speaker", "").strip()
    return _set_language(entry, cells["language"]) if "language" in cells else None, cells["audio"]


def _set_language(entry: Entry, written: str) -> str | None:
    if (code := language_code(written)) is None:
        return f"the language {written[:20]!r} is not one of {listed(LANGUAGES)}"
    entry.language, entry.names_language = code, True
    return None


def _third_is_a_label(rows: list[list[str]]) -> bool:
    pairs = {(row[1].strip(), row[2].strip()) for row in rows if len(row) == 3 and row[2].strip()}
    return bool(pairs) and 2 * len({third for _, third in pairs}) <= len(pairs)


def _read_list_row(entry: Entry, row: list[str]) -> str | None:
    if len(row) < 4:
        return f"it has {len(row)} field(s), and needs 'audio|speaker|language|text'"
    entry.speaker, entry.text = row[1].strip(), "|".join(row[3:])
    return _set_language(entry, row[2])


def _read_table_row(entry: Entry, row: list[str], spelled: bool) -> str | None:
    if len(row) < 2:
        return "it has no '|', and needs 'id|text'"
    fields = row[1:]
    if spelled and len(fields) % 2 and len(fields) > 1:
        return f"it has {len(row)} fields, so it is unclear where the second of its two texts begins"
    second = "|".join(fields[len(fields) // 2 :]) if spelled else ""
    entry.text = second if re.search(r"\w", second) else "|".join(fields)
    first = "|".join(fields[: len(fields) // 2])
    # A sentence that needs no spelling out, and then a name.
    named = re.fullmatch(r"\D+[.!?。！？]\s*", first) and re.fullmatch(r"\s*[\w-]+\s*", second, re.ASCII)
    if len(entry.text) < len(first) / 2 or (named and second.strip()[:2].lower() != first.strip()[:2].lower()):
        return f"the third field {entry.text[:40]!r} cannot be the text spelled out; {_NAME_THE_COLUMNS}"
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
