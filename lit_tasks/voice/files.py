"""Open the weight files of GPT-SoVITS, without running any code that they hold."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from lit_tasks.checkpoint import ENTRY
from lit_tasks.errors import UserError, first_line, listed
from lit_tasks.voice.versions import VERSIONS
from lit_tasks.weights import load_stream, read_tensors

EXPORT_VERSION = 1
# What the first two bytes say, where they replace the "PK" of torch's archive.
MERGED_V3 = b"02"
_MARKS = {MERGED_V3: "v3"} | {version.mark: name for name, version in VERSIONS.items()}
_OLDER_MARKS = {b"00": "v1", b"01": "v2", b"05": "v2Pro", b"06": "v2ProPlus"}


class _Settings:
    """Stands in for the one class that the original pickles, which only holds its configuration."""


def mark_of(path: Path) -> str | None:
    """Return the version that a file's first bytes announce, if they do."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(4)
    return (_MARKS | _OLDER_MARKS).get(start[:2]) if start[2:] == b"\3\4" else None


def read_weights(path: Path) -> dict[str, Any]:
    """Open a file of the original's or ours, whatever its first two bytes."""
    with torch.serialization.safe_globals([(_Settings, "utils.HParams")]):
        if mark_of(path) is None:
            return read_tensors(path)
        archive = io.BytesIO(path.read_bytes())
        archive.write(b"PK")
        try:
            return dict(load_stream(archive, path))
        except UserError:
            raise
        except Exception as error:  # a damaged file can fail in any way
            cause = first_line(error)[:80]
            raise UserError(f"{path} is damaged, or holds more than tensors and plain values ({cause}).") from error


def record_of(path: Path, content: Mapping[str, Any]) -> dict[str, Any]:
    """Return what lit-tasks noted in a checkpoint or an export: its version, size, base and encoder."""
    if ENTRY in content:
        entry = content[ENTRY]
        if "size" not in (entry.get("blueprint") or {}):
            raise UserError(f"{path} holds a {entry.get('class_path')}, not a voice.")
        return entry["blueprint"] | {"encoder": entry["encoder"]}
    if path.suffix.lower() == ".safetensors":
        with safetensors.safe_open(path, "pt") as file:
            record = json.loads((file.metadata() or {}).get(ENTRY, "{}"))
    else:
        record = config.get(ENTRY, {}) if isinstance(config := content.get("config"), dict) else {}
    if record.get("export_version", 0) > EXPORT_VERSION:
        raise UserError(f"{path} was exported by a later lit-tasks. Upgrade to read it.")
    return record


def tensors_of(content: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return a file's weights under the names that our network gives them once it has its adapters."""
    inner = (content[key] for key in ("weight", "model", "generator", "state_dict") if key in content)
    weights = next((each for each in inner if isinstance(each, Mapping)), content)
    return {
        key.removeprefix("network.").replace("cfm.base_model.model.", "cfm."): value
        for key, value in weights.items()
        if isinstance(value, Tensor) and isinstance(key, str) and key != "_extra_state"
    }


def require_tensors(found: Mapping[str, Tensor], expected: Mapping[str, Tensor], name: str, advice: str) -> None:
    """Stop unless every expected tensor is there, with the right shape and finite values."""
    if missing := [key for key in expected if key not in found]:
        raise UserError(f"{name} lacks {len(missing)} of {len(expected)} tensors: {listed(missing, 3)}. {advice}")
    for key, tensor in expected.items():
        if found[key].shape != tensor.shape:
            raise UserError(f"{name} has {key} as {list(found[key].shape)}, not {list(tensor.shape)}. {advice}")
        if not found[key].isfinite().all():
            raise UserError(f"{name} is damaged: {key} is not finite.")
