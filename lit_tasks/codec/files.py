"""What encoding and decoding files share: progress, bad files, and channels."""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

from lit_tasks.codec.networks.streaming import Stream
from lit_tasks.console import bar, say
from lit_tasks.errors import UnreadableFile, UserError


class Job(contextlib.AbstractContextManager["Job"]):
    """Counts the files of one `encode` or `decode`, from any thread. Of many files, a bad one is named and skipped.

    Attributes:
        finished: The outputs that are complete, whether this job wrote them or an earlier one.
        stop: Makes the other threads give up.
    """

    def __init__(self, label: str, input: Path, sources: list[Path], skipped: int = 0) -> None:
        self._input, self._alone, self._count = input, sources == [input], len(sources)
        self._skipped, self._written, self._started = skipped, 0, time.monotonic()
        self._bar = bar(label, 0, "s", bar_format="{desc}: {n:,.0f} s of audio [{elapsed}{postfix}]", delay=0.5)
        self._lock, self.stop = threading.Lock(), threading.Event()
        self.finished: set[Path] = set()

    def __exit__(self, kind: object, *error: object) -> None:
        self._bar.clear()  # a message draws the bar before its delay is over, and closing would leave it there
        self._bar.close()
        if kind is not None:
            return
        if not self.finished:
            raise UserError(f"None of the {self._skipped} file(s) in {self._input} could be read.")
        skipped = f", and skipped {self._skipped}" * bool(self._skipped)
        say(f"Wrote {self._written} file(s) in {time.monotonic() - self._started:.1f} s{skipped}.")

    def advance(self, seconds: float) -> None:
        if self.stop.is_set():
            raise InterruptedError
        with self._lock:
            self._bar.update(seconds)

    def wrote(self, target: Path) -> None:
        with self._lock:
            self.finished.add(target)
            self._written += 1
            self._bar.set_postfix_str(f"{len(self.finished)} of {self._count} files", refresh=False)

    @contextlib.contextmanager
    def skipping_bad(self) -> Iterator[None]:
        try:
            yield
        except UnreadableFile as error:
            if self._alone:
                raise
            with self._lock:
                self._skipped += 1
                say(f"Skipped: {error}")


def through(stream: Stream, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    for block in blocks:
        yield stream.push(torch.from_numpy(block)).cpu().numpy()
    yield stream.finish().cpu().numpy()


def as_tracks(block: np.ndarray, channels: int) -> np.ndarray:
    """Turn [samples, any channels] into a batch [tracks, channels, samples]. A lone channel fills its track."""
    rows = np.pad(block.T, ((0, -block.shape[1] % channels), (0, 0)), "edge")
    return rows.reshape(len(rows) // channels, channels, len(block))


def from_tracks(tracks: np.ndarray, channels: int) -> np.ndarray:
    """Undo `as_tracks`, for a file of so many channels."""
    return np.concatenate(list(tracks))[:channels].T
