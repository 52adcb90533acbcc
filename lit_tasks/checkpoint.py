"""The checkpoint contract: a Lightning checkpoint with one more entry."""

import inspect
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lit_tasks.errors import UserError
from lit_tasks.files import PathLike
from lit_tasks.weights import read_tensors

ENTRY = "lit_tasks"
FORMAT_VERSION = 1
_OUR_PACKAGES = ("lit_tasks", "datamodules")


def read_checkpoint(path: PathLike) -> dict[str, Any]:
    checkpoint = read_tensors(path)
    own_entry(checkpoint, str(path))
    return checkpoint


def refuse_checkpoint_as_output(output: Path) -> None:
    if output.suffix.lower() == ".ckpt":
        raise UserError(f"--output {output} is named as a checkpoint, and could replace one. Choose another name.")


def own_entry(checkpoint: Mapping[str, Any], name: str = "The file") -> dict[str, Any]:
    """Return what lit-tasks added to a checkpoint, refusing other programs' files and later formats."""
    entry = checkpoint.get(ENTRY)
    if not isinstance(entry, dict) or not isinstance(entry.get("format_version"), int):
        raise UserError(f"{name} is not a lit-tasks checkpoint. `lightning import` converts other programs' files.")
    if entry["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{name} has format version {entry['format_version']}, and this lit-tasks reads up to "
            f"{FORMAT_VERSION}. Upgrade lit-tasks."
        )
    return entry


def class_path(kind: type) -> str:
    """Name our classes as users import them, so that stored files outlive a move between modules."""
    package = kind.__module__.partition(".")[0]
    if package in _OUR_PACKAGES and getattr(sys.modules[package], kind.__name__, None) is kind:
        return f"{package}.{kind.__name__}"
    return f"{kind.__module__}.{kind.__qualname__}"


def make_options_storable(owner: Any) -> None:
    """Make a task's or data module's `hparams` plain values that its own constructor takes."""
    taken = inspect.signature(type(owner)).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
    options = {name: plain(value, name) for name, value in owner.hparams.items() if takes_any or name in taken}
    owner.hparams.clear()
    owner.hparams.update(options)


def plain(value: Any, option: str) -> Any:
    """Convert an option to built-in types: one Path or NumPy scalar would defeat `weights_only=True`."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {plain(key, option): plain(item, option) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, option) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise UserError(f"The option '{option}' is a {type(value).__name__}; a checkpoint stores only plain values.")
