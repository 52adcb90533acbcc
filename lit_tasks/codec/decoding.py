"""Turn bitstreams and arrays of codes into WAV files, a block at a time."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from lit_tasks.codec import bitstream, manifest
from lit_tasks.codec.bitstream import UnreadableStream
from lit_tasks.codec.files import Job, from_tracks, through
from lit_tasks.codec.networks.architecture import CodeShape
from lit_tasks.codec.networks.base import CodecNetwork
from lit_tasks.errors import check_range, first_line
from lit_tasks.media import audio
from lit_tasks.media.files import inputs_at, mirrored
from lit_tasks.media.wav import check_wav_targets, write_wav

_ARRAY_MAGIC = b"\x93NUMPY"
_FRAMES_A_BLOCK = 1024


class _Coded(NamedTuple):
    """A file's codes, in blocks [tracks, codebooks, frames], and the audio that they stand for."""

    blocks: Iterable[np.ndarray]
    codebooks: int
    rate: int
    length: int
    channels: int
    gain: float = 1.0
    scales: np.ndarray | None = None


def decode_files(
    generator: CodecNetwork,
    earlier_names: Mapping[str, str],
    input: Path,
    output: Path,
    bandwidth: float | None,
    sample_rate: int | None,
) -> list[Path]:
    """`earlier_names` has the fingerprints of the models that this one was tuned from, by their names in version 1."""
    check_range("sample_rate", sample_rate, audio.MIN_RATE, audio.MAX_RATE)
    shape, wanted = generator.shape, generator.shape.codebooks_at(bandwidth)
    own = generator.fingerprint()
    alike = [bytes.fromhex(name) for name, fingerprint in earlier_names.items() if fingerprint == own.hex()]
    models = [name[: bitstream.MODEL_BYTES] for name in (own, generator.whole_fingerprint(), *alike) if name]
    sources = inputs_at(input, output, lambda name: name.lower().endswith((".ltc", ".npy")), ".ltc or .npy files")
    targets = mirrored(sources, input, output, ".wav")
    check_wav_targets(output, targets, sources)
    manifest_in = functools.cache(lambda folder: manifest.Manifest(folder / manifest.NAMES["npy"]))

    def decoded(coded: _Coded) -> Iterator[np.ndarray]:
        length = audio.length_at(coded.length, coded.rate, shape.sample_rate)
        stream = generator.stream_decoder(length, None if coded.scales is None else torch.tensor(coded.scales))
        for tracks in through(stream, (block[:, :wanted].astype(np.int64) for block in coded.blocks)):
            yield from_tracks(tracks, coded.channels) / np.float32(coded.gain)
            job.advance(tracks.shape[-1] / shape.sample_rate)

    with Job("Decoding", input, sources) as job:
        for source, target in zip(sources, targets, strict=True):
            with job.skipping_bad():
                if _is_array(source):
                    coded = _from_array(source, shape, _row_of(source, models[0].hex(), manifest_in))
                else:
                    coded = _from_bitstream(source, shape, models)
                if bandwidth and coded.codebooks < wanted:
                    held = shape.kbps(coded.codebooks)
                    raise UnreadableStream(source, f"holds {held:g} kbit/s, less than --bandwidth {bandwidth:g}")
                rate = sample_rate or coded.rate
                converted = audio.resampled(decoded(coded), shape.sample_rate, rate)
                write_wav(target, audio.exactly(converted, audio.length_at(coded.length, coded.rate, rate)), rate)
                job.wrote(target)
    return [target for target in targets if target in job.finished]


def _is_array(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_ARRAY_MAGIC)) == _ARRAY_MAGIC
    except OSError as error:
        raise UnreadableStream(path, f"cannot be read: {error.strerror}") from error


def _from_bitstream(path: Path, shape: CodeShape, models: list[bytes]) -> _Coded:
    header = bitstream.verified_header(path, shape, models)
    tracks = header.tracks(shape)
    blocks = bitstream.read_codes(path, header, header.frames(shape), tracks)
    by_track = (block.reshape(tracks, header.codebooks, -1) for block in blocks)
    levels = bitstream.read_levels(path, header, shape)
    return _Coded(by_track, header.codebooks, header.rate, header.length, header.channels, *levels)


def _row_of(path: Path, model: str, manifest_in: Callable[[Path], manifest.Manifest]) -> manifest.Row | None:
    """Ask the nearest manifest. It also speaks for a file that was added to its folder, or renamed."""
    file = path.parent.resolve() / path.name
    if (record := next((each for each in map(manifest_in, file.parents) if each.rows), None)) is None:
        return None
    row = record.row_of(file)
    models = {each["fingerprint"] for each in ([row] if row else record.rows.values())}
    if model not in models:
        reason = f"was made by another model, as {record.path} says ({min(models)}; this one is {model})"
        raise UnreadableStream(path, reason)
    return row


def _from_array(path: Path, shape: CodeShape, row: manifest.Row | None) -> _Coded:
    array = _read_array(path, shape)
    tracks, codebooks, frames = array.shape
    blocks = (array[..., at : at + _FRAMES_A_BLOCK] for at in range(0, frames, _FRAMES_A_BLOCK))
    coded = _Coded(blocks, codebooks, shape.sample_rate, frames * shape.hop, tracks * shape.channels)
    if row is None:
        if shape.chunk:
            raise UnreadableStream(path, "lacks the scales that this model needs: no manifest.jsonl lists it as it is")
        return coded
    try:
        coded = coded._replace(channels=int(row["channels"]), gain=float(row["gain"]))
        if shape.chunk:
            length = audio.length_at(int(row["samples"]), int(row["sample_rate"]), shape.sample_rate)
            coded = coded._replace(length=length, scales=np.array(row["scales"], np.float32))
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise UnreadableStream(path, f"has an incomplete line in its manifest.jsonl ({error})") from error
    if not (0 < coded.gain < np.inf and -(-coded.channels // shape.channels) == tracks):
        raise UnreadableStream(path, "does not have the channels or the gain that its manifest.jsonl states")
    return coded


def _read_array(path: Path, shape: CodeShape) -> np.ndarray:
    """Return [tracks, codebooks, frames]."""
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # a damaged header can fail in any way
        raise UnreadableStream(path, f"is damaged, or is no array of numbers ({first_line(error)[:80]})") from error
    fitting = array.ndim in (2, 3) and array.size and array.shape[-2] <= shape.codebooks
    if array.dtype.kind not in "iu" or not fitting or math.prod(array.shape[:-2]) > bitstream.MAX_CHANNELS:
        wanted = f"whole numbers [1 to {shape.codebooks} codebooks, frames]"
        raise UnreadableStream(path, f"holds {array.dtype} {list(array.shape)}, not {wanted}")
    if array.min() < 0 or array.max() >= shape.codebook_size:
        raise UnreadableStream(path, f"has codes outside this model's 0 to {shape.codebook_size - 1}")
    return array if array.ndim == 3 else array[None]
