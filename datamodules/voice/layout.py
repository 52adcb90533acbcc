"""Where things are in an experiment folder: the original's files, and those that `prepare` adds."""

import json
from pathlib import Path
from typing import Any

from lit_tasks.errors import UserError
from lit_tasks.files import read_text, write_text

_FORMAT_VERSION = 1


class Layout:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.table = root / "2-name2text.txt"
        self.speech = root / "4-cnhubert"
        self.audio = root / "5-wav32k"
        self.dropped = root / "dropped.csv"
        self.record = root / "lit-tasks" / "prepared.json"
        self.warnings = root / "lit-tasks" / "warnings.txt"
        self.list, self.clips = root / "clips.list", root / "clips"
        self.cuts, self.heard = root / "lit-tasks" / "cuts", root / "lit-tasks" / "heard"

    def speech_of(self, name: str) -> Path:
        return self.speech / f"{name}.pt"

    def stamp_of(self, name: str) -> Path:
        """The digest of the recording that a clip was made from. It is written last, so it vouches for the rest."""
        return self.record.with_name(f"{name}.source")

    def encoder(self) -> dict[str, Any] | None:
        """Return the identity of the encoder that `prepare` used, or None in a folder that it did not make."""
        if not self.record.is_file():
            return None
        try:
            record = json.loads(read_text(self.record, "record", encoding="utf-8"))
            later = record["format_version"] > _FORMAT_VERSION
            encoder = None if later else {key: record["encoder"][key] for key in ("name", "digest")}
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.record} is damaged. Prepare the clips into a new folder.") from error
        if later:
            raise UserError(f"{self.root} was prepared by a later lit-tasks. Upgrade to read it.")
        return encoder

    def note_encoder(self, identity: dict[str, Any]) -> None:
        write_text(self.record, json.dumps({"format_version": _FORMAT_VERSION, "encoder": identity}, indent=2) + "\n")
