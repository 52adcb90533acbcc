"""Write 16-bit WAV files, from blocks [samples] or [samples, channels]."""

import io
import math
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lit_tasks.errors import UserError
from lit_tasks.files import check_outputs, replacing

# The standard tag for the program that wrote a file. It tells our outputs from the user's recordings.
_SIGNATURE = b"LIST" + struct.pack("<I", 22) + b"INFOISFT" + struct.pack("<I", 10) + b"lit-tasks\0"
_MOST_BYTES = 2**32 - 100


def to_pcm(samples: np.ndarray) -> np.ndarray:
    """Round to 16 bits. Samples beyond full scale are limited."""
    return samples if samples.dtype == np.int16 else (samples * 32768).round().clip(-32768, 32767).astype(np.int16)


def write_wav(path: Path, blocks: Iterable[np.ndarray], rate: int) -> None:
    with replacing(path) as file:
        _write(file, blocks, rate, path)


def wav_bytes(samples: np.ndarray, rate: int) -> bytes:
    _write(file := io.BytesIO(), [samples], rate, "The audio")
    return file.getvalue()


def check_wav_targets(output: Path, targets: list[Path], inputs: Iterable[Any]) -> None:
    """Let a job replace the WAV files of an earlier job, and no others."""
    check_outputs(output, targets, inputs, lambda sample: _SIGNATURE in sample[: len(_header(1, 0))])
    for target in targets:
        if target.suffix.lower() not in (".wav", ""):
            raise UserError(f"--output {target} must end in .wav, or be a folder.")


def _write(file: BinaryIO, blocks: Iterable[np.ndarray], rate: int, name: object) -> None:
    file.write(_header(rate, 0))
    size, channels = 0, 1
    for block in blocks:
        channels = math.prod(block.shape[1:])
        size += file.write(to_pcm(block).astype("<i2").tobytes())
        if size > _MOST_BYTES:
            raise UserError(f"{name} would pass 4 GB, which a WAV file cannot hold. Choose a lower --sample_rate.")
    file.seek(0)
    file.write(_header(rate, size, channels))


def _header(rate: int, size: int, channels: int = 1) -> bytes:
    chunks = (
        b"WAVEfmt " + struct.pack("<IHHIIHH", 16, 1, channels, rate, 2 * channels * rate, 2 * channels, 16) + _SIGNATURE
    )
    return b"RIFF" + struct.pack("<I", len(chunks) + 8 + size) + chunks + b"data" + struct.pack("<I", size)
