"""Choose which stretches of the recordings are held out, trained on and scored."""

import dataclasses
import hashlib
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from datamodules.audio.clips import Clip
from datamodules.sampling import Draw
from lit_tasks.errors import UserError
from lit_tasks.media.audio import fitted, read_segment

# A file that would take the held-out part past this multiple of its share stays in training.
_OVERSHOOT = 1.5
_LONG_SECONDS = 60


def hold_out(clips: list[Clip], fraction: float, seed: int) -> tuple[list[Clip], list[Clip]]:
    """Split by content, so that copies stay together and renaming changes nothing. Return train and validation."""
    distinct = {clip.info.digest: clip for clip in clips}
    order = sorted(distinct, key=lambda digest: hashlib.sha256(f"{seed} {digest}".encode()).digest())
    audible = [digest for digest in order if distinct[digest].info.peak > 0] or order
    goal = fraction * sum(clip.seconds for clip in distinct.values())
    chosen: set[str] = set()
    seconds = 0.0
    for digest in audible:
        if seconds < goal and seconds + distinct[digest].seconds <= _OVERSHOOT * goal and len(chosen) + 1 < len(order):
            chosen.add(digest)
            seconds += distinct[digest].seconds
    longest = max(distinct.values(), key=lambda clip: (clip.seconds, clip.info.digest))
    if seconds < goal / 2 and (longest.seconds > _LONG_SECONDS or len(distinct) == 1):
        # A few long recordings: the end of one is held out.
        cut = longest.stop - math.ceil(min(goal, longest.seconds / 2) * longest.info.rate)
        if cut < 1:
            raise UserError(f"{longest.name} is too short to split. Give more audio, or --data.val_root.")
        same = longest.info.digest
        train = [dataclasses.replace(clip, stop=cut) if clip.info.digest == same else clip for clip in clips]
        return train, [dataclasses.replace(longest, start=cut)]
    if seconds < goal / 2:
        spare = [digest for digest in audible if digest not in chosen]
        chosen |= set(spare[:1]) if len(chosen) + 1 < len(order) else set()
    return [c for c in clips if c.info.digest not in chosen], [c for c in clips if c.info.digest in chosen]


def fixed_segments(clips: list[Clip], seconds: float, most: int) -> list[Clip]:
    """Cut each clip into equal pieces of at most this length, and keep an even spread of them."""
    counts = np.array([math.ceil(clip.seconds / seconds) for clip in clips])
    ends, total = counts.cumsum(), int(counts.sum())
    segments = []
    for place in (2 * np.arange(min(most, total)) + 1) * total // (2 * min(most, total)):
        at = int(np.searchsorted(ends, place, "right"))
        clip, count, piece = clips[at], int(counts[at]), int(place - ends[at] + counts[at])
        start, stop = (clip.start + (clip.stop - clip.start) * edge // count for edge in (piece, piece + 1))
        name = clip.name if stop - start == clip.info.frames else f"{clip.name}, from {start / clip.info.rate:.1f} s"
        segments.append(dataclasses.replace(clip, name=name, start=start, stop=max(stop, start + 1)))
    # The first few are the ones to listen to, so they should be long enough to judge.
    return sorted(segments, key=lambda clip: clip.seconds < seconds / 2 or not clip.info.peak)


class Reader(NamedTuple):
    """Reads audio as a model takes it."""

    rate: int
    channels: int

    def read(self, clip: Clip, start: int, frames: int) -> np.ndarray:
        """Return [samples, channels]. A file with another number of channels is averaged, and fills them all."""
        if clip.info.channels == self.channels > 1:
            return read_segment(clip.path, self.rate, start, frames, mixed=False)
        return read_segment(clip.path, self.rate, start, frames)[:, None].repeat(self.channels, 1)


class RandomSegments(Dataset[Tensor]):
    """Training audio [channels, samples]. With `size`, an epoch covers the recordings evenly by time; else by file."""

    def __init__(
        self,
        clips: list[Clip],
        reader: Reader,
        samples: int,
        size: int | None,
        mix_probability: float,
        gain_db: list[float] | None,
    ) -> None:
        self._clips, self._reader, self._samples = clips, reader, samples
        self._size, self._mix_probability, self._gain_db = size, mix_probability, gain_db
        self._ends = np.cumsum([clip.seconds for clip in clips])

    def __len__(self) -> int:
        return self._size or len(self._clips)

    def __getitem__(self, index: Draw | int) -> Tensor:
        draw = Draw.of(index)
        random = draw.random()
        audio = self._segment(draw.item, random)
        if random.random() < self._mix_probability:
            audio = audio + self._segment(int(random.integers(len(self))), random)
        if self._gain_db is not None:
            gain, peak = 10 ** (random.uniform(self._gain_db[0], self._gain_db[1]) / 20), float(np.abs(audio).max())
            audio = audio * np.float32(min(gain, max(1 / peak, 1)) if peak else 1)
        return torch.from_numpy(audio.T.copy())

    def _segment(self, item: int, random: np.random.Generator) -> np.ndarray:
        if self._size is not None:
            item = int(np.searchsorted(self._ends[:-1], (item + random.random()) / self._size * self._ends[-1]))
        clip = self._clips[item]
        frames = min(-(-self._samples * clip.info.rate // self._reader.rate), clip.stop - clip.start)
        start = int(random.integers(clip.start, clip.stop - frames + 1))
        return fitted(self._reader.read(clip, start, frames), self._samples)


class WholeClips(Dataset[dict[str, Any]]):
    """Each clip as it is, with its name and its place."""

    def __init__(self, clips: list[Clip], reader: Reader) -> None:
        self._clips, self._reader = clips, reader

    def __len__(self) -> int:
        return len(self._clips)

    def __getitem__(self, index: Draw | int) -> dict[str, Any]:
        draw = Draw.of(index)
        clip = self._clips[draw.item]
        audio = self._reader.read(clip, clip.start, clip.stop - clip.start)
        return {"audio": torch.from_numpy(audio.T.copy()), "name": clip.name, "index": draw.item}
