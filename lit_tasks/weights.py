"""Read and write files of tensors, without running any code that they hold."""

import io
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor

from lit_tasks.errors import UserError, first_line, hub_failure
from lit_tasks.files import MARK, PathLike, as_path, is_local, replacing

# For transformers' `from_pretrained`. A config.json can name Python files and attention kernels on the hub, and on a
# GPU the library fetches kernels of its own choice from there at the first `train` or `eval`.
NO_REMOTE_CODE = {"trust_remote_code": False, "attn_implementation": None, "use_kernels": False}

_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".tar", ".ckpt")
# torch.save does not compress, and weights barely shrink, so only an archive made to fill the memory goes past these.
_MOST_GROWTH, _ALWAYS_UNPACKED_BYTES = 4, 256 * 2**20


def weights_file(source: str, companions: tuple[str, ...] = ()) -> Path:
    """Return the file that a path, a model's folder or a hub repository means. `companions` are fetched beside it."""
    path = as_path(source)
    if path.is_dir():
        return path / "model.safetensors"
    if path.exists() or source.lower().endswith(_FILE_SUFFIXES) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        return path
    from huggingface_hub import hf_hub_download

    try:
        for name in companions:
            hf_hub_download(source, name)
        return Path(hf_hub_download(source, "model.safetensors"))
    except Exception as error:  # the hub's client fails in many ways
        raise UserError(f"{source} is no file, and could not be downloaded: {hub_failure(error)}.") from error


def read_tensors(path: PathLike) -> dict[str, Any]:
    """Open a torch or safetensors file on the CPU."""
    file = as_path(path)
    if not file.is_file():
        raise UserError(f"{file} {'is a folder, not a file' if file.is_dir() else 'does not exist'}.")
    if file.suffix.lower() == ".onnx":
        raise UserError(
            f"ONNX files are not taken here, and {file} is one. Give the checkpoint that it was exported from, "
            "such as RUN/checkpoints/best.ckpt, or run it with ONNX Runtime."
        )
    if file.stat().st_size < 1024 and file.read_bytes().startswith(b"version https://git-lfs"):
        raise UserError(
            f"{file} is a Git LFS pointer: the weights were not downloaded. "
            "Run `git lfs pull` in its repository, or download the file itself."
        )
    try:
        content = _read(file)
    except (PermissionError, UserError):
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
        return safetensors.torch.load_file(file) if is_local(file) else safetensors.torch.load(file.read_bytes())
    with file.open("rb") if is_local(file) else io.BytesIO(file.read_bytes()) as stream:
        return load_stream(stream, file)


def load_stream(stream: BinaryIO, name: object) -> Any:
    """`torch.load`, which by itself neither limits what it unpacks nor verifies the checksums that it wrote."""
    if zipfile.is_zipfile(stream):
        with zipfile.ZipFile(stream) as archive:
            unpacked, packed = sum(entry.file_size for entry in archive.infolist()), stream.seek(0, io.SEEK_END)
            if unpacked > max(_MOST_GROWTH * packed, _ALWAYS_UNPACKED_BYTES):
                raise UserError(
                    f"{name} unpacks to {unpacked >> 20:,} MB. The limit is {_MOST_GROWTH} times its size, or "
                    f"{_ALWAYS_UNPACKED_BYTES >> 20} MB. If it is yours, save it again with torch.save."
                )
            if any(entry.CRC for entry in archive.infolist()) and (broken := archive.testzip()):
                raise zipfile.BadZipFile(f"wrong checksum in {broken}")
    stream.seek(0)
    return torch.load(stream, map_location="cpu", weights_only=True)


def write_tensors(path: PathLike, content: dict[str, Any]) -> None:
    with replacing(path) as file:
        torch.save(content, file)


def write_export(path: PathLike, content: dict[str, Any]) -> None:
    """Write another program's format, with our mark as the archive's comment, which its readers pass over."""
    with replacing(path) as file:
        torch.save(content, file)
        file.seek(-2, io.SEEK_END)  # the comment's length
        file.write(len(MARK).to_bytes(2, "little") + MARK.encode())


def bare_weights(content: dict[str, Any]) -> dict[str, Tensor]:
    """Take the state dictionary out of a training script's wrapping, and drop DataParallel's `module.`."""
    inner = next((content[key] for key in ("state_dict", "model") if isinstance(content.get(key), dict)), content)
    # AlexNet and VGG were wrapped in the middle: features.module.0.weight.
    return {
        re.sub(r"(?<![^.])(module|_orig_mod)\.", "", key): value
        for key, value in inner.items()
        if isinstance(key, str) and isinstance(value, Tensor)
    }


def for_module(module: torch.nn.Module, weights: dict[str, Any]) -> dict[str, Any]:
    """Tag weights with the module's layer versions, without which some networks (MNASNet) refuse to load."""
    tagged = module.state_dict()
    tagged.clear()
    tagged.update(weights)
    return tagged
