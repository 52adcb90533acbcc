"""Encode a file or a corpus: long files a block at a time, short ones in batches, and none twice."""

import copy
import itertools
import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lit_tasks.codec import bitstream, manifest
from lit_tasks.codec.files import Job, as_tracks, through
from lit_tasks.codec.networks.base import CodecNetwork
from lit_tasks.console import say
from lit_tasks.device import trying_device
from lit_tasks.errors import UserError, check_choice, check_range
from lit_tasks.files import check_outputs, replacing
from lit_tasks.media import audio
from lit_tasks.media.files import inputs_at, mirrored
from lit_tasks.media.lists import is_list, recordings_at

_CODES = re.compile(re.escape(bitstream.MAGIC) + rb"|\x93NUMPY.{4}\{'descr': '<i2'[^(]*\(\d+(, \d+){1,2}\)", re.DOTALL)
_SHORT_SECONDS = 20
# A batch is also the most that an interruption loses on each device.
_BATCH_SECONDS, _BATCH_CLIPS = 80, 32
# The mean of channels with less than this share of their power has lost sound to opposite phase.
_CANCELLED = 0.1


@dataclass(frozen=True)
class Settings:
    codebooks: int
    format: str
    channels: str
    level: float | None

    def __post_init__(self) -> None:
        check_choice("format", self.format, ("ltc", "npy"))
        check_choice("channels", self.channels, ("mix", "keep"))
        check_range("level", self.level, -60, 0)


def encode_files(
    generator: CodecNetwork, input: Path, output: Path, settings: Settings, devices: Sequence[str]
) -> list[Path]:
    shape, faults = generator.shape, list[str]()
    generator.require_started(settings.codebooks)
    sources = _sources(input, output, faults)
    targets = mirrored(sources, input, output, f".{settings.format}")
    check_outputs(output, targets, [input, *sources], _CODES.match)
    model = generator.fingerprint()[: bitstream.MODEL_BYTES]
    record = None if targets == [output] else _manifest(output, input, settings.format, model)
    if record is None and settings.format == "npy" and (shape.chunk or settings.level is not None):
        raise UserError(
            "These codes need their scales or their level to be decoded, and an array cannot hold those. Write a .ltc "
            "file, or give a folder as --output, whose manifest keeps them."
        )
    say(f"Encoding with {settings.codebooks} codebook(s), at {shape.kbps(settings.codebooks):g} kbit/s.")
    with Job("Encoding", input, sources, len(faults)) as job:
        corpus = _Corpus(job, settings, model, record, zip(sources, targets, strict=True))
        if job.finished:
            say(f"{len(job.finished)} file(s) are encoded already, and are kept.")
        _on_devices(corpus, generator, devices)
        if record is not None:
            record.tidy()
        if corpus.mixed:
            say(f"The channels of {len(corpus.mixed)} file(s) were averaged to mono. --channels keep codes each one.")
    return [target for target in targets if target in job.finished]


def _sources(input: Path, output: Path, faults: list[str]) -> list[Path]:
    if not is_list(input):
        return inputs_at(input, output, audio.is_audio_name, "audio files")
    named = [path for path, _ in recordings_at(input, "--input", faults.append, say)]
    for fault in faults:
        say(f"Skipped: {fault}.")
    if not named:
        raise UserError(f"--input {input} lists no recording that exists.")
    sources = list({path.resolve(): path for path in named}.values())
    if len(sources) < len(named):
        say(f"{len(named) - len(sources)} line(s) of {input} name a recording again. Each is encoded once.")
    return sources


def _manifest(folder: Path, input: Path, format: str, model: bytes) -> manifest.Manifest:
    path = folder / manifest.NAMES[format]
    # A job that was killed within its first line has left only the start of it.
    check_outputs(folder, [path], [input], lambda sample: manifest.is_manifest(sample) or sample[:9] == b'{"codes":')
    record = manifest.Manifest(path)
    others = (
        row for name, row in record.rows.items() if row["fingerprint"] != model.hex() and (folder / name).exists()
    )
    if format == "npy" and (other := next(others, None)):
        raise UserError(
            f"{folder} holds the codes of another model ({other['fingerprint']}; this one is {model.hex()}), and the "
            "two must not be mixed. Choose another --output, or delete that folder."
        )
    record.tidy()
    return record


def _on_devices(corpus: "_Corpus", generator: CodecNetwork, devices: Sequence[str]) -> None:
    """Give each device a thread and a copy of the model. They take files from one queue."""
    if not devices:
        corpus.work(generator)
        return
    copies = []
    for name in devices:
        with trying_device(name) as device:
            copies.append(copy.deepcopy(generator).to(device))
    with ThreadPoolExecutor(len(devices)) as pool:
        try:
            for future in wait([pool.submit(corpus.work, each) for each in copies], None, FIRST_EXCEPTION).done:
                future.result()
        finally:
            corpus.job.stop.set()


class _Source:
    """A recording on its way to the model. Its attributes are known once `blocks` has ended."""

    def __init__(self, path: Path, target: Path, generator: CodecNetwork, settings: Settings) -> None:
        self.path, self.target, self._shape, self._settings = path, target, generator.shape, settings
        self.stamp, self.gain, self._scale_stream = _stamp(path), np.float32(1), generator.stream_scales()
        self.rate = self.length = self.channels = self.own_channels = 0
        self.scales = np.zeros((0, 0), np.float32)

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield [tracks, the model's channels, samples] at the model's rate."""
        if self._settings.level is not None:
            self.gain = self._gain_to(self._settings.level)
        scales, powers = [], np.zeros(2)
        with audio.Recording(self.path) as recording:
            for block in audio.resampled(self._coded(recording, powers), recording.rate, self._shape.sample_rate):
                tracks = as_tracks(block * self.gain, self._shape.channels)
                scales.append(self._scale_stream.push(torch.from_numpy(tracks)))
                yield tracks
        self.rate, self.length = recording.rate, recording.frames_read
        self.scales = torch.cat([*scales, self._scale_stream.finish()], -1)[:, 0].cpu().numpy()
        if recording.cut_short:
            say(f"Warning: {self.path} is shorter than its header says. What it holds is encoded.")
        if powers[1] < _CANCELLED * powers[0]:
            say(f"Warning: the channels of {self.path} cancel when they are averaged. Use --channels keep.")

    def _coded(self, recording: audio.Recording, powers: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the channels to code, and add up the power of one channel before and after any mixing."""
        for block in recording.blocks(mixed=False):
            count = self.own_channels = block.shape[1]
            if count > self._shape.channels and self._settings.channels == "mix":
                mean = block @ np.full((count, 1), 1 / count, "f4")
                powers += np.square(block).sum() / count, np.square(mean).sum()
                block = mean
            elif count > bitstream.MAX_CHANNELS:
                raise audio.UnreadableAudio(self.path, f"has {count} channels; the limit is {bitstream.MAX_CHANNELS}")
            self.channels = block.shape[1]
            yield block

    def _gain_to(self, level: float) -> np.float32:
        """Return what brings the RMS to this level in dB, short of taking a peak past full scale."""
        power = peak = 0.0
        with audio.Recording(self.path) as recording:
            for block in self._coded(recording, np.zeros(2)):
                power, peak = power + np.square(block, dtype="f8").sum(), max(peak, float(np.abs(block).max()))
        rms = math.sqrt(power / recording.frames_read / self.channels)
        return np.float32(min(10 ** (level / 20) / rms, 1 / peak) if rms > 1e-10 else 1)


def _stamp(path: Path) -> list[int] | None:
    return [(status := path.stat()).st_size, status.st_mtime_ns] if path.is_file() else None


class _Corpus:
    """The files that are still to do, and how each is written."""

    def __init__(
        self,
        job: Job,
        settings: Settings,
        model: bytes,
        record: manifest.Manifest | None,
        files: Iterable[tuple[Path, Path]],
    ) -> None:
        self.job, self._settings, self._model, self._record = job, settings, model, record
        self.mixed: list[Path] = []
        self._waiting: deque[tuple[Path, Path]] = deque()
        for source, target in files:
            row = record and record.row_of(target)
            if row and self._identity(source, _stamp(source)).items() <= row.items():
                job.finished.add(target)
            else:
                self._waiting.append((source, target))

    def _identity(self, source: Path, stamp: list[int] | None) -> dict[str, Any]:
        """All that a file's codes depend on."""
        settings = self._settings
        made = {"fingerprint": self._model.hex(), "codebooks": settings.codebooks, "source": str(source.resolve())}
        return made | {"source_stamp": stamp, "channel_mode": settings.channels, "level": settings.level}

    def _next_files(self) -> Iterator[tuple[Path, Path]]:
        while True:
            try:
                yield self._waiting.popleft()
            except IndexError:
                return

    def work(self, generator: CodecNetwork) -> None:
        rate, codebooks = generator.shape.sample_rate, self._settings.codebooks
        batch: dict[_Source, np.ndarray] = {}
        for path, target in self._next_files():
            with self.job.skipping_bad():
                source, head, samples = _Source(path, target, generator, self._settings), [], 0
                for block in (blocks := source.blocks()):
                    head.append(block)
                    if (samples := samples + block.shape[-1]) * len(block) > _SHORT_SECONDS * rate:
                        self._encode_batch(generator, batch)
                        timed = self._timed(itertools.chain(head, blocks), rate)
                        self._write(generator, source, through(generator.stream_encoder(codebooks), timed))
                        break
                else:
                    batch[source] = np.concatenate(head, -1)
            if len(batch) >= _BATCH_CLIPS or sum(clip[:, 0].size for clip in batch.values()) >= _BATCH_SECONDS * rate:
                self._encode_batch(generator, batch)
        self._encode_batch(generator, batch)

    def _timed(self, blocks: Iterable[np.ndarray], rate: int) -> Iterator[np.ndarray]:
        for block in blocks:
            yield block
            self.job.advance(block.shape[-1] / rate)

    def _encode_batch(self, generator: CodecNetwork, batch: dict[_Source, np.ndarray]) -> None:
        """Empty the batch."""
        if not batch:
            return
        coded = generator.encode_clips([*map(torch.from_numpy, batch.values())], self._settings.codebooks)
        for source, codes in zip(batch, coded, strict=True):
            self._write(generator, source, [codes.cpu().numpy()])
            self.job.advance(source.length / source.rate)
        batch.clear()

    def _write(self, generator: CodecNetwork, source: _Source, blocks: Iterable[np.ndarray]) -> None:
        """The blocks are [tracks, codebooks, frames]."""
        settings, shape = self._settings, generator.shape
        with replacing(source.target) as file:
            if settings.format == "npy":
                codes = np.concatenate([block.astype(np.int16) for block in blocks], -1)
                np.save(file, codes if settings.channels == "keep" else codes[0])
            else:
                writer = bitstream.Writer(file, shape.bits)
                for block in blocks:
                    writer.add(np.concatenate(list(block)))
                sizes = source.rate, source.length, source.channels, settings.level is not None
                writer.finish(
                    bitstream.Header(settings.codebooks, shape.bits, self._model, *sizes),
                    float(source.gain),
                    source.scales,
                )
        if source.channels < source.own_channels:
            self.mixed.append(source.path)
        if self._record is not None:
            frames = shape.frames(audio.length_at(source.length, source.rate, shape.sample_rate))
            facts = {"duration": source.length / source.rate, "frames": frames, "channels": source.channels}
            facts |= {"sample_rate": source.rate, "samples": source.length, "gain": float(source.gain)}
            scales = {"scales": source.scales.tolist()} if shape.chunk and settings.format == "npy" else {}
            self._record.add(source.target, self._identity(source.path, source.stamp) | facts | scales)
        self.job.wrote(source.target)
