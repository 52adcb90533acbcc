"""The .ltc file: a header of 35 bytes, then the codes with no gaps. docs/formats.md has the layout."""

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
VERSION = 1
MODEL_BYTES = 12
_FIELDS = struct.Struct(f"<4sBBB{MODEL_BYTES}sIQ")
HEADER_BYTES = _FIELDS.size + 4
# A multiple of 8, so that every block but the last ends on a whole byte.
_FRAMES_A_BLOCK = 1024


class UnreadableStream(UnreadableFile):
    """A bitstream or an array of codes that cannot be decoded."""


class Header(NamedTuple):
    """`rate` and `length` are the source file's own."""

    codebooks: int
    bits: int
    model: bytes
    rate: int
    length: int

    def frames(self, shape: CodeShape) -> int:
        return -(-length_at(self.length, self.rate, shape.sample_rate) // shape.hop)


class Writer:
    """Packs codes [codebooks, frames] as they come. The header is written last, when the length is known."""

    def __init__(self, file: BinaryIO, bits: int) -> None:
        self._file, self._shifts = file, np.arange(bits - 1, -1, -1)
        self._spare_bits, self._checksum = np.zeros(0, np.uint8), 0
        file.write(bytes(HEADER_BYTES))

    def add(self, codes: np.ndarray) -> None:
        bits = np.concatenate([self._spare_bits, (codes.T[..., None] >> self._shifts & 1).astype(np.uint8).ravel()])
        whole = len(bits) // 8 * 8
        self._spare_bits = bits[whole:]
        self._write(bits[:whole])

    def finish(self, header: Header) -> None:
        self._write(self._spare_bits)
        fields = _FIELDS.pack(MAGIC, VERSION, *header)
        self._file.seek(0)
        self._file.write(fields + zlib.crc32(fields, self._checksum).to_bytes(4, "little"))

    def _write(self, bits: np.ndarray) -> None:
        packed = np.packbits(bits).tobytes()
        self._checksum = zlib.crc32(packed, self._checksum)
        self._file.write(packed)


def verified_header(path: Path, shape: CodeShape, model: bytes) -> Header:
    """Check a whole file against its checksum and this model, before any of it is decoded."""
    with path.open("rb") as file:
        start = file.read(HEADER_BYTES)
        if not start.startswith(MAGIC):
            raise UnreadableStream(path, "is not a lit-tasks bitstream, or its start is damaged")
        if len(start) < HEADER_BYTES:
            raise UnreadableStream(path, "is cut off within its header")
        _, version, *fields = _FIELDS.unpack_from(start)
        if version != VERSION:
            raise UnreadableStream(path, f"has format version {version}: it is damaged, or needs a later lit-tasks")
        header, checksum, size = Header(*fields), 0, 0
        while block := file.read(1 << 20):
            checksum, size = zlib.crc32(block, checksum), size + len(block)
    if zlib.crc32(start[:-4], checksum) != int.from_bytes(start[-4:], "little"):
        raise UnreadableStream(path, "is damaged or cut off: its checksum does not match")
    if header.model != model:
        raise UnreadableStream(
            path,
            f"was made by another model ({header.model.hex()}; this one is {model.hex()}), which alone can decode it",
        )
    possible = MIN_RATE <= header.rate <= MAX_RATE and 0 < header.length <= MAX_HOURS * 3600 * header.rate
    fitting = header.bits == shape.bits and 1 <= header.codebooks <= shape.codebooks
    if not (possible and fitting and size == -(-header.frames(shape) * header.codebooks * header.bits // 8)):
        raise UnreadableStream(path, "is damaged: its header does not describe its codes")
    return header


def read_codes(path: Path, header: Header, frames: int) -> Iterator[np.ndarray]:
    """Yield a verified file's codes in blocks [codebooks, frames]."""
    values, frame_bits = 1 << np.arange(header.bits - 1, -1, -1), header.codebooks * header.bits
    with path.open("rb") as file:
        file.seek(HEADER_BYTES)
        for start in range(0, frames, _FRAMES_A_BLOCK):
            count = min(_FRAMES_A_BLOCK, frames - start) * frame_bits
            bits = np.unpackbits(np.frombuffer(file.read(-(-count // 8)), np.uint8), count=count)
            yield (bits.reshape(-1, header.codebooks, header.bits) @ values).T
