"""Read and write files of tensors, without running any code that they hold."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from lit_tasks.errors import UserError, first_line
from lit_tasks.runtime.atomic import PathLike, replacing


def read_tensors(path: PathLike) -> dict[str, Any]:
    """Open a torch or safetensors file on the CPU."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise UserError(f"{file} {'is a folder, not a file' if file.is_dir() else 'does not exist'}.")
    try:
        content = _read(file)
    except PermissionError:
        raise
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{file} is damaged, or holds more than tensors and plain values; opening that could run code. "
            "If it is a whole pickled model, save its state_dict() instead."
        ) from error
    except Exception as error:  # a damaged file can fail in any way
        raise UserError(f"{file} is damaged or is not a file of weights ({first_line(error)[:120]}).") from error
    if not isinstance(content, dict):
        raise UserError(f"{file} holds a {type(content).__name__}, not a dictionary of weights.")
    return content


def _read(file: Path) -> Any:
    if file.suffix.lower() == ".safetensors":
        return safetensors.torch.load_file(file)
    if zipfile.is_zipfile(file):
        # torch.load does not verify the checksums that torch.save writes.
        with zipfile.ZipFile(file) as archive:
            if any(entry.CRC for entry in archive.infolist()) and (broken := archive.testzip()):
                raise zipfile.BadZipFile(f"wrong checksum in {broken}")
    return torch.load(file, map_location="cpu", weights_only=True)


def write_tensors(path: PathLike, content: dict[str, Any]) -> None:
    with replacing(path) as file:
        torch.save(content, file)


def for_module(module: torch.nn.Module, weights: dict[str, Any]) -> dict[str, Any]:
    """Tag weights with the module's layer versions, without which some networks (MNASNet) refuse to load."""
    tagged = module.state_dict()
    tagged.clear()
    tagged.update(weights)
    return tagged
