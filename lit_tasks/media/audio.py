"""Decode any ordinary recording to float32, whole, in blocks or in part."""

import contextlib
import functools
import hashlib
import math
import os
import re
import sys
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
import soxr

from lit_tasks.errors import UnreadableFile, first_line
from lit_tasks.media import seek_tables

EXTENSIONS = frozenset(
    ".wav .wave .w64 .rf64 .flac .mp3 .mp2 .ogg .oga .opus .m4a .m4b .mp4 .aac .aif .aiff .aifc .caf .au .sph "  # noqa: SIM905
    ".wma .webm .mka .amr .3gp .wv".split()
)
MAX_HOURS = 24
MIN_RATE, MAX_RATE = 1000, 768_000
# Full scale is 1. Far above it, the file holds integers that were saved as floats.
MAX_PEAK = 100

_BLOCK = 1 << 16
_LIBSNDFILE_MARKS = (b"RIFF", b"RIFX", b"RF64", b"riff", b"fLaC", b"OggS", b"FORM", b"caff", b".snd", b"NIST")
# FFmpeg would otherwise follow a playlist to other files and hosts.
_CONTAINERS = "mp3,mov,aac,ogg,matroska,asf,wav,w64,flac,amr,aiff,caf,au,wv"
# Decoded before a segment and dropped: lossy frames depend on earlier ones, and the resampler has edges.
_LEAD_SECONDS = 0.25
_RESAMPLER_MARGIN = 256
_SECONDS_WITHOUT_A_TABLE, _SECONDS_BETWEEN_MARKS = 20, 0.4
# FFmpeg's names of containers.
_NO_TIMESTAMPS, _ROUGH_TIMESTAMPS = ("mp3", "aac", "amr"), ("asf", "matroska")

Blocks = Iterator[np.ndarray]


class UnreadableAudio(UnreadableFile):
    """A recording that cannot be used."""


class AudioInfo(NamedTuple):
    """What decoding a whole file showed. `frames` counts the samples that are really there, at its own rate."""

    rate: int
    frames: int
    peak: float
    digest: str
    cut_short: bool
    channels: int


def is_audio_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in EXTENSIONS


def length_at(frames: int, source_rate: int, rate: int) -> int:
    return max((2 * frames * rate + source_rate) // (2 * source_rate), 1)


class Recording:
    """An open file. Its format is judged by content: libsndfile reads what it can, and FFmpeg the rest.

    Attributes:
        rate: The file's own sample rate.
        channels: How many the file has.
        frames_read: How many samples `blocks` has given so far.
        cut_short: Whether the header promises more samples than the file holds.
        marks: The rows of a seek table, as far as FFmpeg has read from the start.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.frames_read, self.cut_short = path, 0, False
        self.marks: list[tuple[int, int]] = []
        self._open = contextlib.ExitStack()
        self._file: Any = None
        self._container: Any = None

    def __enter__(self) -> "Recording":
        with self._open:
            self.rate = self._find_decoder()
            self.channels = (self._container.streams.audio[0] if self._file is None else self._file).channels
            if not MIN_RATE <= self.rate <= MAX_RATE:
                raise self._fault(f"has a sample rate of {self.rate} Hz, outside {MIN_RATE} to {MAX_RATE}")
            self._open = self._open.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._open.close()

    def _fault(self, reason: str) -> UnreadableAudio:
        return UnreadableAudio(self.path, reason)

    def _find_decoder(self) -> int:
        if not self.path.is_file():
            raise self._fault("is not a file" if self.path.exists() else "does not exist")
        try:
            handle = self._open.enter_context(self.path.open("rb"))
            mark = handle.read(4)
            handle.seek(0)
        except OSError as error:
            raise self._fault(f"cannot be read: {error.strerror}") from error
        if not mark:
            raise self._fault("is empty")
        if mark in _LIBSNDFILE_MARKS:
            with contextlib.suppress(soundfile.SoundFileError):
                name = str(self.path) if sys.platform == "win32" else os.fsencode(self.path)
                file = self._open.enter_context(soundfile.SoundFile(name))
                # A recorder that streams or dies leaves the length as zero or as unknown.
                if 0 < file.frames < 2**62:
                    sizes = re.search(r"data *: (\d+) \(should be (\d+)\)", file.extra_info)
                    self._file, self.cut_short = file, bool(sizes and int(sizes[2]) < int(sizes[1]) < 2**31 - 1)
                    return file.samplerate
        import av

        try:
            # Later releases of PyAV forgive a tag that is not UTF-8 by themselves, and refuse this argument.
            tags: Any = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
            opened = av.open(handle, "r", options={"format_whitelist": _CONTAINERS}, **tags)
            self._container = self._open.enter_context(opened)
        except (av.FFmpegError, OSError) as error:
            raise self._fault("is damaged, or is not audio in a known format") from error
        if not self._container.streams.audio or self._container.streams.audio[0].codec_context is None:
            raise self._fault("has no audio track that can be decoded")
        return self._container.streams.audio[0].rate

    def blocks(self, start: int = 0, size: int = _BLOCK, mixed: bool = True) -> Blocks:
        """Yield the samples from `start` on, with the channels averaged or as [samples, channels]. Call it once."""
        for block in (self._from_ffmpeg if self._file is None else self._from_libsndfile)(start, size, mixed):
            if not (peak := np.abs(block).max()) <= MAX_PEAK:
                raise self._fault(
                    f"has samples as large as {peak:.3g}, where full scale is 1"
                    if np.isfinite(peak)
                    else "has samples that are not finite"
                )
            self.frames_read += len(block)
            if self.frames_read > MAX_HOURS * 3600 * self.rate:
                raise self._too_long()
            yield block
        if not self.frames_read and not start:
            raise self._fault("has no samples")

    def _too_long(self) -> UnreadableAudio:
        return self._fault(f"is longer than {MAX_HOURS} hours, which is the limit")

    def _damaged(self, error: Exception) -> UnreadableAudio:
        where = f" after {self.frames_read / self.rate:.2f} s" if self.frames_read else ""
        return self._fault(f"is damaged or cut off{where} ({first_line(error)[:80]})")

    def _from_libsndfile(self, start: int, size: int, mixed: bool) -> Blocks:
        file = self._file
        if file.frames > MAX_HOURS * 3600 * self.rate:
            raise self._too_long()
        try:
            skipped = file.seek(start) if start and file.seekable() else 0
            while skipped < start and len(block := file.read(min(start - skipped, _BLOCK))):
                skipped += len(block)
            while len(block := file.read(size, "float32", always_2d=True)):
                if mixed:
                    count = file.channels
                    block = block[:, 0] if count == 1 else block @ np.full(count, 1 / count, "f4")
                yield block
        except soundfile.SoundFileError as error:
            raise self._damaged(error) from error

    def _from_ffmpeg(self, start: int, size: int, mixed: bool) -> Blocks:
        import av

        # A frame lasts some 25 ms, and whoever takes a block pays as much for that as for a second.
        queue, to_floats = av.AudioFifo(), av.AudioResampler("fltp", rate=self.rate)
        unwanted = 0

        def queued() -> Blocks:
            for converted in to_floats.resample(queue.read()) if queue.samples > unwanted else ():
                channels = converted.to_ndarray()[:, unwanted:]
                yield channels.mean(0) if mixed else channels.T

        try:
            for position, frame in self._frames(start):
                if position + frame.samples > start and frame.samples:
                    unwanted = unwanted if queue.samples else max(start - position, 0)
                    frame.pts = None
                    queue.write(frame)
                if queue.samples >= unwanted + size:
                    yield from queued()
            yield from queued()
        except (av.FFmpegError, OSError, ValueError) as error:  # the last, if the format changes midway
            self.frames_read += queue.samples
            raise self._damaged(error) from error

    def _frames(self, start: int) -> Iterator[tuple[int, Any]]:
        """Yield each frame from a little before `start` on, with the number of its first sample."""
        stream, name = self._container.streams.audio[0], self._container.format.name
        origin, lead, by_bytes = stream.start_time or 0, start / self.rate - _LEAD_SECONDS, name in _NO_TIMESTAMPS
        table = _seek_table(self.path, seek_tables.stamp(self.path)) if lead > _SECONDS_WITHOUT_A_TABLE else None
        position: int | None = 0
        awaited = latest = None
        if table is not None and (row := int(table[:, 1].searchsorted(start, "right")) - 1) > 0:
            self._container.seek(int(table[row - 1, 0]), stream=stream, unsupported_byte_offset=by_bytes)
            awaited, position = table[row].tolist()
        elif lead > 0 and not name.startswith(_ROUGH_TIMESTAMPS):
            self._container.seek(origin + int(lead / stream.time_base), stream=stream)
            position = None
        for packet, frames in self._packets(stream, tolerated=0 if position == 0 else 8):
            key = packet.pos if by_bytes else packet.pts
            if awaited is not None and (key is None or key < awaited):
                continue
            awaited = None
            if not start and key is not None and (latest is None or key > latest):
                latest = key
                self._mark(key, position or 0)
            for frame in frames:
                if position is None:
                    position = round(((frame.pts or 0) - origin) * stream.time_base * self.rate)
                yield position, frame
                position += frame.samples

    def _mark(self, key: int, position: int) -> None:
        if not self.marks or position - self.marks[-1][1] >= _SECONDS_BETWEEN_MARKS * self.rate:
            self.marks.append((key, position))

    def _packets(self, stream: Any, tolerated: int) -> Iterator[tuple[Any, list[Any]]]:
        """Decode, forgiving the first packets after a seek, and a last one that is a tag or half a frame."""
        import av

        failure: Exception | None = None
        for number, packet in enumerate(self._container.demux(stream)):
            if failure is not None and packet.size:
                raise failure
            try:
                yield packet, packet.decode()
            except av.InvalidDataError as error:
                failure = error if number >= tolerated else None


@functools.lru_cache(64)
def _seek_table(path: Path, stamp: bytes) -> np.ndarray:
    """The stamp keeps a changed file from being answered for."""
    table = seek_tables.load(path)
    return _inspect(path)[1] if table is None else table


def inspect_audio(path: Path) -> AudioInfo:
    """Decode a file to its end, in bounded memory, and keep what makes seeking in it quick."""
    return _inspect(path)[0]


def _inspect(path: Path) -> tuple[AudioInfo, np.ndarray]:
    digest, peak = hashlib.sha256(), 0.0
    with Recording(path) as recording:
        for block in recording.blocks():
            digest.update(block.tobytes())
            peak = max(peak, float(np.abs(block).max()))
    rate, frames, table = recording.rate, recording.frames_read, np.array(recording.marks, np.int64).reshape(-1, 2)
    if len(table) and frames > _SECONDS_WITHOUT_A_TABLE * rate:
        seek_tables.save(path, table)
    digest.update(str(rate).encode())
    return AudioInfo(rate, frames, peak, digest.hexdigest()[:24], recording.cut_short, recording.channels), table


def resampled(blocks: Iterable[np.ndarray], source_rate: int, rate: int) -> Generator[np.ndarray, None, None]:
    """Convert a stream of blocks, [samples] or [samples, channels], to exactly `length_at` samples."""
    if source_rate == rate:
        yield from blocks
        return
    resampler, taken, given, block = None, 0, 0, np.zeros(0, np.float32)
    for block in blocks:
        resampler = resampler or soxr.ResampleStream(source_rate, rate, math.prod(block.shape[1:]))
        converted = resampler.resample_chunk(np.ascontiguousarray(block))
        taken, given = taken + len(block), given + len(converted)
        yield converted
    rest = resampler.resample_chunk(block[:0].copy(), last=True) if resampler else block
    yield fitted(rest, length_at(taken, source_rate, rate) - given)


def fitted(samples: np.ndarray, length: int) -> np.ndarray:
    """Cut to a length, or pad with zeros."""
    return np.pad(samples[:length], [(0, max(length - len(samples), 0))] + [(0, 0)] * (samples.ndim - 1))


def exactly(blocks: Iterable[np.ndarray], length: int) -> Blocks:
    """Cut a stream of blocks to a length, or pad it with zeros."""
    block = np.zeros(0, np.float32)
    for block in blocks:
        yield block[:length]
        length -= min(len(block), length)
        if not length:
            return
    yield fitted(block[:0], length)


def read_audio(path: Path, rate: int) -> np.ndarray:
    """Read a whole file at this rate, with its level unchanged."""
    with Recording(path) as recording:
        return np.concatenate(list(resampled(recording.blocks(), recording.rate, rate)))


def read_segment(path: Path, rate: int, start: int, frames: int, mixed: bool = True) -> np.ndarray:
    """Read `frames` samples from `start`, both counted at the file's own rate, and return them at `rate`."""
    with Recording(path) as recording:
        own = recording.rate
        margin = 0 if own == rate else _RESAMPLER_MARGIN * -(-own // rate)
        before = min(start, margin)
        total = before + frames + margin
        samples = np.concatenate(list(exactly(recording.blocks(start - before, total, mixed), total)))
    if own == rate:
        return samples
    return fitted(soxr.resample(samples, own, rate)[round(before * rate / own) :], length_at(frames, own, rate))
