"""An experiment's clips.list, which belongs to the user once written, and the record of what was put in it."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from datamodules.checking import short_hash
from datamodules.findings import Findings
from datamodules.voice.layout import Layout
from datamodules.voice.lists import Finder, is_utf8
from lit_tasks.errors import UserError
from lit_tasks.files import read_text, write_bytes, write_text


@dataclass
class Cut:
    """How one recording was cut.

    Attributes:
        digest: Of its samples, so that it can be moved or renamed.
        clips: Each clip's file name, first sample and end.
        listed: How many of them have been given a line. One that has none now was deleted by the user.
    """

    digest: str
    clips: list[tuple[str, int, int]]
    warnings: list[str]
    language: str = ""
    listed: int = 0


class CutList:
    def __init__(self, layout: Layout, finder: Finder, findings: Findings) -> None:
        self._layout, self._finder, self._findings = layout, finder, findings
        self.cuts = {cut.digest: cut for cut in map(_read_cut, sorted(layout.cuts.glob("*.json")))}

    def paths(self, cut: Cut) -> list[Path]:
        return [(self._layout.clips / name).resolve() for name, *_ in cut.clips]

    def start_over_if_deleted(self) -> None:
        for cut in () if self._layout.list.exists() else self.cuts.values():
            cut.listed, cut.language = 0, ""
            self.save(cut)

    def save(self, cut: Cut) -> None:
        self.cuts[cut.digest] = cut
        write_text(self._layout.cuts / f"{cut.digest}.json", json.dumps(asdict(cut)) + "\n")

    def add_next(self, cut: Cut, speaker: str, text: str) -> None:
        """Append the next clip's line to the list as it is now, for the user may be correcting it meanwhile."""
        path, name = self._layout.list, cut.clips[cut.listed][0]
        before = self._finder.text(path, "list", self._findings) if path.exists() else ""
        if not re.search(rf"(?<![\w-]){re.escape(name)}", before):  # an interruption may have come before `save`
            if path.exists() and not is_utf8(path):  # its encoding may have been guessed
                data = path.read_bytes()
                write_bytes(copy := path.with_name(f"{path.name}.{short_hash(data)[:8]}.bak"), data)
                self._findings.note(f"{path} is now UTF-8, and {copy.name} is what it was.")
            line = f"{self._layout.clips.name}/{name}|{speaker}|{cut.language}|{text}\n"
            write_text(path, before + "\n" * (before[-1:] not in ("", "\n")) + line)
        cut.listed += 1
        self.save(cut)


def _read_cut(path: Path) -> Cut:
    try:
        cut = Cut(**json.loads(read_text(path, "record", encoding="utf-8")))
        plain = all(re.fullmatch(r"[\w-]+\.wav", name) and 0 <= start < stop for name, start, stop in cut.clips)
        if not (plain and cut.digest == path.stem and 0 <= cut.listed <= len(cut.clips)):
            raise ValueError(path)
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged. Delete it: the lines of clips.list will stay as they are.") from error
    return cut
