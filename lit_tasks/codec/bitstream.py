"""The .ltc file: a header of 35 bytes, the codes with no gaps, and any levels. docs/formats.md has the layout."""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from lit_tasks.codec.networks.architecture import CodeShape
from lit_tasks.errors import UnreadableFile
from lit_tasks.media.audio import MAX_HOURS, MAX_RATE, MIN_RATE, length_at

MAGIC = b"LTAC"
VERSION = 2
MODEL_BYTES = 12
MAX_CHANNELS = 64
# In version 1 the length had all eight of the last bytes, and the two highest were always zero.
_FIELDS = struct.Struct(f"<4sBBB{MODEL_BYTES}sI6sB?")
HEADER_BYTES = _FIELDS.size + 4
# A multiple of 8, so that every block but the last ends on a whole byte.
_FRAMES_A_BLOCK = 1024


class UnreadableStream(UnreadableFile):
    """A bitstream or an array of codes that cannot be decoded."""


class Header(NamedTuple):
    """`rate` and `length` are the source file's own, and `channels` are those to decode."""

    codebooks: int
    bits: int
    model: bytes
    rate: int
    length: int
    channels: int = 1
    has_gain: bool = False

    def frames(self, shape: CodeShape) -> int:
        return shape.frames(length_at(self.length, self.rate, shape.sample_rate))

    def tracks(self, shape: CodeShape) -> int:
        return -(-self.channels // shape.channels)

    def code_bytes(self, shape: CodeShape) -> int:
        return -(-self.frames(shape) * self.tracks(shape) * self.codebooks * self.bits // 8)

    def floats(self, shape: CodeShape) -> int:
        """Count those that follow the codes: any gain, and the scale of each track's chunks."""
        chunks = shape.chunks(length_at(self.length, self.rate, shape.sample_rate))
        return self.has_gain + self.tracks(shape) * len(chunks)


class Writer:
    """Packs codes [rows, frames] as they come. The header is written last, when the length is known."""

    def __init__(self, file: BinaryIO, bits: int) -> None:
        self._file, self._shifts = file, np.arange(bits - 1, -1, -1)
        self._spare_bits, self._checksum = np.zeros(0, np.uint8), 0
        file.write(bytes(HEADER_BYTES))

    def add(self, codes: np.ndarray) -> None:
        bits = np.concatenate([self._spare_bits, (codes.T[..., None] >> self._shifts & 1).astype(np.uint8).ravel()])
        whole = len(bits) // 8 * 8
        self._spare_bits = bits[whole:]
        self._write(np.packbits(bits[:whole]))

    def finish(self, header: Header, gain: float = 1.0, scales: np.ndarray | None = None) -> None:
        self._write(np.packbits(self._spare_bits))
        self._write(np.array([gain] * header.has_gain + ([] if scales is None else [*scales.flat]), "<f4"))
        sizes = header.rate, header.length.to_bytes(6, "little"), header.channels - 1, header.has_gain
        fields = _FIELDS.pack(MAGIC, VERSION, header.codebooks, header.bits, header.model, *sizes)
        self._file.seek(0)
        self._file.write(fields + zlib.crc32(fields, self._checksum).to_bytes(4, "little"))

    def _write(self, values: np.ndarray) -> None:
        self._checksum = zlib.crc32(data := values.tobytes(), self._checksum)
        self._file.write(data)


def verified_header(path: Path, shape: CodeShape, models: list[bytes]) -> Header:
    """Check a whole file before any of it is decoded. `models` are this model's names, the current one first."""
    with path.open("rb") as file:
        start = file.read(HEADER_BYTES)
        if not start.startswith(MAGIC):
            raise UnreadableStream(path, "is not a lit-tasks bitstream, or its start is damaged")
        if len(start) < HEADER_BYTES:
            raise UnreadableStream(path, "is cut off within its header")
        _, version, codebooks, bits, model, rate, length, further_channels, has_gain = _FIELDS.unpack_from(start)
        if not 1 <= version <= VERSION:
            raise UnreadableStream(path, f"has format version {version}: it is damaged, or needs a later lit-tasks")
        header = Header(codebooks, bits, model, rate, int.from_bytes(length, "little"), further_channels + 1, has_gain)
        checksum = size = 0
        while block := file.read(1 << 20):
            checksum, size = zlib.crc32(block, checksum), size + len(block)
    if zlib.crc32(start[:-4], checksum) != int.from_bytes(start[-4:], "little"):
        raise UnreadableStream(path, "is damaged or cut off: its checksum does not match")
    if model not in models:
        reason = f"was made by another model ({model.hex()}; this one is {models[0].hex()}), which alone can decode it"
        raise UnreadableStream(path, reason)
    possible = MIN_RATE <= header.rate <= MAX_RATE and 0 < header.length <= MAX_HOURS * 3600 * header.rate
    fitting = header.bits == shape.bits and 1 <= header.codebooks <= shape.codebooks and header.channels <= MAX_CHANNELS
    if not (possible and fitting and size == header.code_bytes(shape) + 4 * header.floats(shape)):
        raise UnreadableStream(path, "is damaged: its header does not describe its codes")
    return header


def read_codes(path: Path, header: Header, frames: int, tracks: int = 1) -> Iterator[np.ndarray]:
    """Yield a verified file's codes in blocks [rows, frames]. The rows are each track's codebooks in turn."""
    rows, bits = tracks * header.codebooks, header.bits
    values = 1 << np.arange(bits - 1, -1, -1)
    with path.open("rb") as file:
        file.seek(HEADER_BYTES)
        for start in range(0, frames, _FRAMES_A_BLOCK):
            count = min(_FRAMES_A_BLOCK, frames - start) * rows * bits
            unpacked = np.unpackbits(np.frombuffer(file.read(-(-count // 8)), np.uint8), count=count)
            yield (unpacked.reshape(-1, rows, bits) @ values).T


def read_levels(path: Path, header: Header, shape: CodeShape) -> tuple[float, np.ndarray]:
    """Return a verified file's gain, and its scales [tracks, chunks]."""
    with path.open("rb") as file:
        file.seek(HEADER_BYTES + header.code_bytes(shape))
        floats = np.frombuffer(file.read(), "<f4")
    if not ((floats > 0) & np.isfinite(floats)).all():
        raise UnreadableStream(path, "is damaged: it has a level that is not a positive number")
    scales = floats[int(header.has_gain) :]
    return float(floats[0]) if header.has_gain else 1.0, scales.reshape(header.tracks(shape), -1)
