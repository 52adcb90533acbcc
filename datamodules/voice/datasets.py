"""What the loaders read: clips to train on, clips to score, and recordings to convert."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset

from datamodules.sampling import Draw
from datamodules.voice.experiment import Item
from lit_tasks.media.audio import read_audio
from lit_tasks.voice.batches import Batch, Clip, collate
from lit_tasks.voice.synthesis import Utterance
from lit_tasks.voice.versions import STORED_RATE, Version


class Source(NamedTuple):
    """A recording that has passed its checks, and its phoneme ids."""

    name: str
    path: Path
    text: list[int]

    def load(self) -> Utterance:
        return Utterance(torch.from_numpy(read_audio(self.path, STORED_RATE)), torch.tensor(self.text))


class TrainingClips(Dataset[Clip]):
    def __init__(self, items: Sequence[Item]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Draw | int) -> Clip:
        draw = Draw.of(index)
        return self._items[draw.item].load()


class ScoredClips(Dataset[dict[str, Any]]):
    def __init__(self, items: Sequence[Item]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Draw | int) -> dict[str, Any]:
        draw = Draw.of(index)
        item = self._items[draw.item]
        seed = int(item.digest[:12], 16)  # so that a clip meets the same noise in every run
        return {"index": draw.item, "name": item.name, "seed": seed, "clip": item.load(), "pcm": item.pcm()}


class Recordings(Dataset[dict[str, Any]]):
    def __init__(self, sources: Sequence[Source], reference: Source | None) -> None:
        self._sources, self._reference = sources, None if reference is None else reference.load()

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, index: Draw | int) -> dict[str, Any]:
        draw = Draw.of(index)
        source = self._sources[draw.item]
        return {"index": draw.item, "name": source.name, "target": source.load(), "reference": self._reference}


def gathered(version: Version, samples: list[Any]) -> Batch | dict[str, Any]:
    """Pad training clips into a batch. The other kinds come one at a time."""
    return collate(samples, version) if isinstance(samples[0], Clip) else samples[0]
