"""Decode any ordinary recording to mono float32, whole, in blocks or in part."""

import contextlib
import hashlib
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


def is_audio_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in EXTENSIONS


def length_at(frames: int, source_rate: int, rate: int) -> int:
    return max((2 * frames * rate + source_rate) // (2 * source_rate), 1)


class Recording:
    """An open file. Its format is judged by content: libsndfile reads what it can, and FFmpeg the rest.

    Attributes:
        rate: The file's own sample rate.
        frames_read: How many samples `blocks` has given so far.
        cut_short: Whether the header promises more samples than the file holds.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.frames_read, self.cut_short = path, 0, False
        self._open = contextlib.ExitStack()
        self._file: Any = None
        self._container: Any = None

    def __enter__(self) -> "Recording":
        with self._open:
            self.rate = self._find_decoder()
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
            options = {"format_whitelist": _CONTAINERS}
            self._container = self._open.enter_context(av.open(handle, "r", options=options, metadata_errors="ignore"))
        except (av.FFmpegError, OSError) as error:
            raise self._fault("is damaged, or is not audio in a known format") from error
        if not self._container.streams.audio or self._container.streams.audio[0].codec_context is None:
            raise self._fault("has no audio track that can be decoded")
        return self._container.streams.audio[0].rate

    def blocks(self, start: int = 0, size: int = _BLOCK) -> Blocks:
        """Yield the samples from `start` on, with the channels averaged. Call it once."""
        for block in self._from_ffmpeg(start) if self._file is None else self._from_libsndfile(start, size):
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

    def _from_libsndfile(self, start: int, size: int) -> Blocks:
        file = self._file
        if file.frames > MAX_HOURS * 3600 * self.rate:
            raise self._too_long()
        try:
            skipped = file.seek(start) if start and file.seekable() else 0
            while skipped < start and len(block := file.read(min(start - skipped, _BLOCK))):
                skipped += len(block)
            while len(block := file.read(size, "float32", always_2d=True)):
                yield block[:, 0] if file.channels == 1 else block @ np.full(file.channels, 1 / file.channels, "f4")
        except soundfile.SoundFileError as error:
            raise self._damaged(error) from error

    def _from_ffmpeg(self, start: int) -> Blocks:
        import av

        stream = self._container.streams.audio[0]
        origin, lead = stream.start_time or 0, start / self.rate - _LEAD_SECONDS
        to_floats = av.AudioResampler("fltp", rate=self.rate)
        position: int | None = 0
        try:
            if lead > 0:
                self._container.seek(origin + int(lead / stream.time_base), stream=stream)
                position = None
            for frame in self._frames(stream, tolerated=8 if position is None else 0):
                if position is None:
                    position = round(((frame.pts or 0) - origin) * stream.time_base * self.rate)
                for converted in to_floats.resample(frame):
                    block = converted.to_ndarray().mean(0)
                    wanted, position = block[max(start - position, 0) :], position + len(block)
                    if len(wanted):
                        yield wanted
        except (av.FFmpegError, OSError, ValueError) as error:  # the last, if the format changes midway
            raise self._damaged(error) from error

    def _frames(self, stream: Any, tolerated: int) -> Iterator[Any]:
        """Decode, forgiving the first packets after a seek, and a last one that is a tag or half a frame."""
        import av

        failure: Exception | None = None
        for number, packet in enumerate(self._container.demux(stream)):
            if failure is not None and packet.size:
                raise failure
            try:
                yield from packet.decode()
            except av.InvalidDataError as error:
                failure = error if number >= tolerated else None


def inspect_audio(path: Path) -> AudioInfo:
    """Decode a file to its end, in bounded memory."""
    digest, peak = hashlib.sha256(), 0.0
    with Recording(path) as recording:
        for block in recording.blocks():
            digest.update(block.tobytes())
            peak = max(peak, float(np.abs(block).max()))
        digest.update(str(recording.rate).encode())
        return AudioInfo(recording.rate, recording.frames_read, peak, digest.hexdigest()[:24], recording.cut_short)


def resampled(blocks: Iterable[np.ndarray], source_rate: int, rate: int) -> Generator[np.ndarray, None, None]:
    """Convert a stream of blocks, to exactly `length_at` samples."""
    if source_rate == rate:
        yield from blocks
        return
    resampler, taken, given = soxr.ResampleStream(source_rate, rate, 1), 0, 0
    for block in blocks:
        converted = resampler.resample_chunk(np.ascontiguousarray(block))
        taken, given = taken + len(block), given + len(converted)
        yield converted
    rest = resampler.resample_chunk(np.zeros(0, np.float32), last=True)
    yield fitted(rest, length_at(taken, source_rate, rate) - given)


def fitted(samples: np.ndarray, length: int) -> np.ndarray:
    """Cut to a length, or pad with zeros."""
    return np.pad(samples[:length], (0, max(length - len(samples), 0)))


def exactly(blocks: Iterable[np.ndarray], length: int) -> Blocks:
    """Cut a stream of blocks to a length, or pad it with zeros."""
    for block in blocks:
        yield block[:length]
        length -= min(len(block), length)
        if not length:
            return
    yield np.zeros(length, np.float32)


def read_audio(path: Path, rate: int) -> np.ndarray:
    """Read a whole file at this rate, with its level unchanged."""
    with Recording(path) as recording:
        return np.concatenate(list(resampled(recording.blocks(), recording.rate, rate)))


def read_segment(path: Path, rate: int, start: int, frames: int) -> np.ndarray:
    """Read `frames` samples from `start`, both counted at the file's own rate, and return them at `rate`."""
    with Recording(path) as recording:
        own = recording.rate
        margin = 0 if own == rate else _RESAMPLER_MARGIN * -(-own // rate)
        before = min(start, margin)
        total = before + frames + margin
        samples = np.concatenate(list(exactly(recording.blocks(start - before, total), total)))
    if own == rate:
        return samples
    return fitted(soxr.resample(samples, own, rate)[round(before * rate / own) :], length_at(frames, own, rate))
