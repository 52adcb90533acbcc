"""Check an experiment folder, and keep its spectrograms in the cache so that an item is one read."""

import contextlib
import hashlib
import os
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from datamodules.checking import Outcome, check_files, write_cached
from datamodules.findings import Findings
from datamodules.voice.buckets import length_fault
from datamodules.voice.layout import Layout
from lit_tasks.console import progress
from lit_tasks.errors import UnreadableFile, UserError, listed
from lit_tasks.files import cache_folder, read_text
from lit_tasks.media.audio import Recording
from lit_tasks.media.files import visible_entries
from lit_tasks.media.wav import to_pcm
from lit_tasks.voice.batches import Clip, analyse
from lit_tasks.voice.text.symbols import IDS
from lit_tasks.voice.versions import STORED_HOP, STORED_RATE, Version

_CACHE_VERSION = 1
_DAYS_KEPT_UNUSED = 30
_MOST_PHONEMES = 2000
_TENSORS = ("speech", "spectrum", "mel")


class Line(NamedTuple):
    """A clip's phoneme ids, and its text as it is read out."""

    phonemes: tuple[int, ...]
    normalized: str


@dataclass(frozen=True, slots=True)
class Item:
    """
    Attributes:
        speech: The file of its speech features.
        length: In frames of 20 ms.
        digest: Of the audio alone, so that copies of a clip are held out together.
        cached: The file of its tensors, named after the content of its audio and its speech features.
    """

    name: str
    audio: Path
    speech: Path
    text: tuple[int, ...]
    normalized: str
    length: int
    width: int
    digest: str
    cached: Path
    version: Version

    def load(self) -> Clip:
        if (tensors := _read(self.cached)) is None:  # damaged, or emptied or pruned during the run
            _write(self.cached, tensors := _analysed(self.audio, self.speech, self.version))
        return Clip(**tensors, text=torch.tensor(self.text))

    def pcm(self) -> Tensor:
        return torch.from_numpy(_read_pcm(self.audio))


def read_experiment(root: Path, version: Version, findings: Findings) -> list[Item]:
    """Return the clips that can be trained on, by name, and report the rest."""
    layout = Layout(root)
    _require_finished(layout)
    rows = read_lines(layout, findings)
    present = []
    for name in sorted(rows):
        audio, speech = layout.audio / name, layout.speech_of(name)
        if absent := [path for path in (audio, speech) if not path.is_file()]:
            # The original's preparation leaves these behind wherever it gave up on a clip.
            findings.warn(f"{name} is left out: it has no file in {absent[0].parent.name}.")
        elif fault := length_fault(audio.stat().st_size // (2 * STORED_HOP)):
            findings.warn(f"{name} is left out: it {fault}.")
        else:
            present.append((name, audio, speech))
    digests = check_files([str(path) for _, *paths in present for path in paths], _digest, root.absolute(), "file")
    items = []
    for name, audio, speech in progress(present, "Analysing clips", len(present), "clip"):
        if isinstance(item := _examine(name, audio, speech, rows[name], version, next(digests), next(digests)), str):
            findings.fault(f"{name}: {item}")
        else:
            items.append(item)
    _prune_cache()
    if unlisted := [entry.name for entry in visible_entries(layout.audio) if entry.name not in rows]:
        findings.warn(f"{layout.table.name} has no usable line for {listed(unlisted, 5)}, so they are left out.")
    if layout.dropped.is_file() and len(lines := read_text(layout.dropped, "table", 1000).splitlines()) > 1:
        findings.note(f"Preparation dropped {len(lines) - 1} clip(s); {layout.dropped} says why.")
    for item in (item for item in items if item.width != items[0].width):
        findings.fault(
            f"{item.name} has speech features of {item.width} channels, and {items[0].name} {items[0].width}"
        )
    return [item for item in items if item.width == items[0].width]


def _require_finished(layout: Layout) -> None:
    if not layout.root.exists():
        raise UserError(f"The experiment folder {layout.root} does not exist.")
    if absent := [path.name for path in (layout.table, layout.speech, layout.audio) if not path.exists()]:
        raise UserError(
            f"{layout.root} is not a finished experiment folder: it lacks {listed(absent)}. "
            "Make one with: lightning prepare CLIPS --output EXPERIMENT"
        )


def read_lines(layout: Layout, findings: Findings) -> dict[str, Line]:
    rows: dict[str, Line] = {}
    for number, line in enumerate(read_text(layout.table, "table", 1000, note=findings.note).split("\n"), 1):
        fields, where = line.split("\t"), f"{layout.table.name}, line {number}"
        if not line.strip():
            continue
        name, phonemes = fields[0], fields[1].split() if len(fields) > 1 else []
        if len(fields) < 4:
            findings.fault(f"{where} has {len(fields)} field(s), and needs 4, separated by tabs")
        elif Path(name).name != name:
            findings.fault(f"{where}: {name!r} is not a file's name")
        elif unknown := [symbol for symbol in phonemes if symbol not in IDS]:
            findings.fault(f"{where}: {listed(unknown, 3)} is not a phoneme of GPT-SoVITS")
        elif not 0 < len(phonemes) <= _MOST_PHONEMES:
            findings.fault(f"{where} has {len(phonemes)} phonemes, and must have 1 to {_MOST_PHONEMES}")
        elif rows.setdefault(name, Line(text := tuple(IDS[each] for each in phonemes), fields[3])).phonemes != text:
            findings.fault(f"{where} lists {name} again, with other phonemes")
    return rows


def _examine(name: str, audio: Path, speech: Path, line: Line, version: Version, *outcomes: Outcome) -> Item | str:
    for path, outcome in zip((audio, speech), outcomes, strict=True):
        if isinstance(outcome, str):
            return f"{path} {outcome}"
    digest, of_speech = (outcome[0] for outcome in outcomes)
    cached = _cache() / f"{version.name}-{digest}-{of_speech}.safetensors"
    if shape := _cached_shape(cached):
        with contextlib.suppress(OSError):
            os.utime(cached)
    else:
        try:
            tensors = _analysed(audio, speech, version)
        except UserError as error:
            return str(error)
        _write(cached, tensors)
        shape = list(tensors["speech"].shape)
    width, length = shape
    return Item(name, audio, speech, *line, length, width, digest, cached, version)


def _analysed(audio: Path, speech: Path, version: Version) -> dict[str, Tensor]:
    pcm = _read_pcm(audio)
    features = read_speech(speech, len(pcm) // STORED_HOP)
    return {key: tensor.contiguous() for key, tensor in analyse(pcm, features, version).items()}


def _cache() -> Path:
    return cache_folder() / f"voice-{_CACHE_VERSION}"


def _cached_shape(cached: Path) -> list[int] | None:
    """Return the speech features' shape, from the header alone. The values are checked when they are loaded."""
    with contextlib.suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(cached, "np") as file:
        shape = file.get_slice("speech").get_shape()
        if (file.metadata() or {}).get("label") == _label(cached, shape):
            return shape
    return None


def _read(cached: Path) -> dict[str, Tensor] | None:
    with contextlib.suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(cached, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in _TENSORS}
        if file.metadata() == _metadata(cached, tensors):
            return tensors
    return None


def _label(cached: Path, shape: Sequence[int]) -> str:
    return f"{cached.stem} {list(shape)}"


def _metadata(cached: Path, tensors: dict[str, Tensor]) -> dict[str, str]:
    checksum = 0
    for tensor in map(tensors.__getitem__, _TENSORS):
        checksum = zlib.crc32(f"{tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
    return {"label": _label(cached, tensors["speech"].shape), "crc32": str(checksum)}


def _write(cached: Path, tensors: dict[str, Tensor]) -> None:
    try:
        write_cached(cached, safetensors.torch.save(tensors, _metadata(cached, tensors)))
    except UserError as error:
        raise UserError(f"{error} LIT_TASKS_CACHE names the folder for cached features.") from error


def _prune_cache() -> None:
    oldest = time.time() - _DAYS_KEPT_UNUSED * 24 * 3600
    for path in _cache().glob("*.safetensors"):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < oldest:
                path.unlink()


def _digest(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            return [hashlib.file_digest(file, "sha256").hexdigest()[:24]]
    except OSError as error:
        raise UnreadableFile(path, f"cannot be read ({error.strerror})") from error


def _read_pcm(path: Path) -> np.ndarray:
    with Recording(path) as recording:
        if recording.rate != STORED_RATE:
            raise UserError(f"{path} has {recording.rate} samples a second, not {STORED_RATE}")
        pcm = to_pcm(np.concatenate(list(recording.blocks())))
    if fault := "is silent" if not pcm.any() else length_fault(len(pcm) // STORED_HOP):
        raise UserError(f"{path} {fault}")
    return pcm


def read_speech(path: Path, frames: int | None = None) -> Tensor:
    try:
        speech = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can fail in any way
        raise UserError(f"{path} is damaged, or holds more than a tensor") from error
    if not (isinstance(speech, Tensor) and speech.ndim == 3 and len(speech) == 1 and speech.is_floating_point()):
        raise UserError(f"{path} does not hold speech features of the shape [1, channels, frames]")
    if frames is not None and speech.shape[2] not in (frames - 1, frames):
        raise UserError(f"{path} has {speech.shape[2]} frames and the audio {frames}, so it is from another recording")
    if not speech.isfinite().all():
        raise UserError(f"{path} holds values that are not finite")
    return speech[0].detach()
