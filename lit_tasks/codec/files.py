"""Encode and decode files and folders, a block at a time."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

from lit_tasks.codec import bitstream
from lit_tasks.codec.bitstream import UnreadableStream
from lit_tasks.codec.networks.base import CodecNetwork
from lit_tasks.codec.networks.streaming import Stream
from lit_tasks.console import bar, say
from lit_tasks.errors import UnreadableFile, UserError, check_choice, check_range, first_line
from lit_tasks.files import check_outputs, replacing
from lit_tasks.media import audio
from lit_tasks.media.files import inputs_at, mirrored
from lit_tasks.media.wav import check_wav_targets, write_wav

_ARRAY_MAGIC = b"\x93NUMPY"
_CODES = re.compile(re.escape(bitstream.MAGIC) + rb"|\x93NUMPY.{4}\{'descr': '<i2'[^(]*\(\d+, \d+\)", re.DOTALL)
_FRAMES_A_BLOCK = 1024

# Told how many seconds of audio have just been worked through.
Advance = Callable[[float], None]


def encode_files(
    generator: CodecNetwork, input: Path, output: Path, bandwidth: float | None, format: str | None
) -> list[Path]:
    shape, format = generator.shape, format or ("npy" if output.suffix.lower() == ".npy" else "ltc")
    check_choice("format", format, ("ltc", "npy"))
    codebooks, model = shape.codebooks_at(bandwidth), generator.fingerprint()[: bitstream.MODEL_BYTES]
    generator.require_started(codebooks)
    sources = inputs_at(input, output, audio.is_audio_name, "audio files")
    targets = mirrored(sources, input, output, f".{format}")
    check_outputs(output, targets, sources, _CODES.match)

    def encode(source: Path, target: Path, advance: Advance) -> None:
        with audio.Recording(source) as recording:
            blocks = audio.resampled(recording.blocks(), recording.rate, shape.sample_rate)
            timed = _timed(blocks, shape.sample_rate, advance)
            codes = _through(generator.stream_encoder(codebooks), (block[None] for block in timed))
            with replacing(target) as file:
                if format == "npy":
                    np.save(file, np.concatenate([block.astype(np.int16) for block in codes], 1))
                else:
                    writer = bitstream.Writer(file, shape.bits)
                    for block in codes:
                        writer.add(block)
                    writer.finish(bitstream.Header(codebooks, shape.bits, model, recording.rate, recording.frames_read))
            if recording.cut_short:
                say(f"Warning: {source} is shorter than its header says. What it holds is encoded.")

    say(f"Encoding with {codebooks} codebook(s), at {shape.kbps(codebooks):g} kbit/s.")
    return _run(encode, input, sources, targets, "Encoding")


def decode_files(
    generator: CodecNetwork, input: Path, output: Path, bandwidth: float | None, sample_rate: int | None
) -> list[Path]:
    check_range("sample_rate", sample_rate, audio.MIN_RATE, audio.MAX_RATE)
    shape, model = generator.shape, generator.fingerprint()[: bitstream.MODEL_BYTES]
    wanted = shape.codebooks_at(bandwidth)
    sources = inputs_at(input, output, lambda name: name.lower().endswith((".ltc", ".npy")), ".ltc or .npy files")
    targets = mirrored(sources, input, output, ".wav")
    check_wav_targets(output, targets, sources)

    def decode(source: Path, target: Path, advance: Advance) -> None:
        blocks: Iterable[np.ndarray]
        if _starts_with(source, _ARRAY_MAGIC):
            array = _read_array(source, generator)
            held, rate, length = len(array), shape.sample_rate, array.shape[1] * shape.hop
            blocks = (array[:, at : at + _FRAMES_A_BLOCK] for at in range(0, array.shape[1], _FRAMES_A_BLOCK))
        else:
            header = bitstream.verified_header(source, shape, model)
            held, rate, length = header.codebooks, header.rate, header.length
            blocks = bitstream.read_codes(source, header, header.frames(shape))
        if bandwidth and held < wanted:
            raise UnreadableStream(source, f"holds {shape.kbps(held):g} kbit/s, less than --bandwidth {bandwidth:g}")
        made = (rows[0] for rows in _through(generator.stream_decoder(), (b[:wanted].astype(np.int64) for b in blocks)))
        target_rate = sample_rate or rate
        converted = audio.resampled(_timed(made, shape.sample_rate, advance), shape.sample_rate, target_rate)
        write_wav(target, audio.exactly(converted, audio.length_at(length, rate, target_rate)), target_rate)

    return _run(decode, input, sources, targets, "Decoding")


def _run(
    work: Callable[[Path, Path, Advance], None], input: Path, sources: list[Path], targets: list[Path], label: str
) -> list[Path]:
    """Work through the files. In a folder, a bad one is named, skipped and counted."""
    written, started = [], time.monotonic()
    layout = "{desc}: {n:,.0f} s of audio [{elapsed}{postfix}]"
    with bar(label, 0, "s", bar_format=layout, delay=0.5) as progress:
        for number, (source, target) in enumerate(zip(sources, targets, strict=True), 1):
            progress.set_postfix_str(f"file {number} of {len(sources)}", refresh=False)
            try:
                work(source, target, progress.update)
            except UnreadableFile as error:
                if not input.is_dir():
                    raise
                say(f"Skipped: {error}")
            else:
                written.append(target)
    if not written:
        raise UserError(f"None of the {len(sources)} file(s) in {input} could be read.")
    skipped = len(sources) - len(written)
    say(
        f"Wrote {len(written)} file(s) in {time.monotonic() - started:.1f} s"
        + f", and skipped {skipped}" * bool(skipped)
        + "."
    )
    return written


def _through(stream: Stream, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    for block in blocks:
        yield stream.push(torch.from_numpy(block)[None])[0].cpu().numpy()
    yield stream.finish()[0].cpu().numpy()


def _timed(blocks: Iterable[np.ndarray], rate: int, advance: Advance) -> Iterator[np.ndarray]:
    for block in blocks:
        yield block
        advance(len(block) / rate)


def _starts_with(path: Path, *marks: bytes) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(8).startswith(marks)
    except OSError as error:
        raise UnreadableStream(path, f"cannot be read: {error.strerror}") from error


def _read_array(path: Path, generator: CodecNetwork) -> np.ndarray:
    shape = generator.shape
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # a damaged header can fail in any way
        raise UnreadableStream(path, f"is damaged, or is no array of numbers ({first_line(error)[:80]})") from error
    array = array[0] if array.ndim == 3 and len(array) == 1 else array
    if array.dtype.kind not in "iu" or array.ndim != 2 or not array.size or len(array) > shape.codebooks:
        wanted = f"whole numbers [1 to {shape.codebooks} codebooks, frames]"
        raise UnreadableStream(path, f"holds {array.dtype} {list(array.shape)}, not {wanted}")
    if array.min() < 0 or array.max() >= shape.codebook_size:
        raise UnreadableStream(path, f"has codes outside this model's 0 to {shape.codebook_size - 1}")
    return array
