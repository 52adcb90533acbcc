"""Load photos, and put them in batches."""

import functools
import os
from array import array
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from datamodules.sampling import Draw
from datamodules.vision.augmentation import Augmentation
from datamodules.vision.pixels import PixelCache
from lit_tasks.errors import UserError
from lit_tasks.vision.preprocessing import Pixels, Preprocessing, to_tensor

_MOST_THREADS = 8


class ImageDataset(Dataset[dict[str, Any]]):
    """Gives "image" as uint8 [3, size, size], "index", and "target" and "group" where there are targets."""

    def __init__(
        self,
        paths: Iterable[str],
        targets: torch.Tensor | None,
        geometry: Preprocessing,
        augmentation: Augmentation | None = None,
        plain_epochs: int = 0,
        cache_bytes: int = 0,
        groups: torch.Tensor | None = None,
    ) -> None:
        """
        Args:
            paths: The files.
            targets: One row for each.
            geometry: The task's preprocessing.
            augmentation: What training adds to it.
            plain_epochs: How many epochs at the start go without, because a probe is cached from them.
            cache_bytes: The room for decoded photos.
            groups: A number for each file, which those that look alike share.
        """
        if augmentation is not None and (augmentation.patch_size or 0) > geometry.size:
            raise UserError(f"--data.patch_size is larger than the model's image size, {geometry.size}.")
        self.targets, self.groups, self.geometry = targets, groups, geometry
        self.augmentation, self.plain_epochs = augmentation, plain_epochs
        # In one piece: a forked worker gets its own copy of every Python object that it looks at.
        self._names, self._bounds = bytearray(), array("q", [0])
        for path in paths:
            self._names += os.fsencode(path)
            self._bounds.append(len(self._names))
        self._zoom = augmentation.zoom if augmentation is not None and augmentation.crops else None
        self._cache = PixelCache(len(self), cache_bytes) if cache_bytes else None

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def _path(self, item: int) -> Path:
        return Path(os.fsdecode(bytes(self._names[self._bounds[item] : self._bounds[item + 1]])))

    def _decode(self, item: int) -> Pixels:
        """Return the part of the work that is the same in every epoch."""
        if self._zoom is None:
            return self.geometry.pixels(self._path(item))
        return self.geometry.whole(self._path(item), self._zoom)

    def _decoded(self, item: int) -> Pixels:
        return self._decode(item) if self._cache is None else self._cache.get(item, lambda: self._decode(item))

    def __getitem__(self, draw: Draw | int) -> dict[str, Any]:
        draw = draw if isinstance(draw, Draw) else Draw(draw)
        if self.augmentation is not None and draw.epoch is not None and draw.epoch >= self.plain_epochs:
            pixels = self.augmentation(self._decoded(draw.item), self.geometry, draw.random())
        else:
            pixels = self._decoded(draw.item) if self._zoom is None else self.geometry.pixels(self._path(draw.item))
        if self._zoom is None and self._cache is not None:
            pixels = pixels.copy()  # they may still be the cache's own
        columns = {"target": self.targets, "group": self.groups}
        known = {name: column[draw.item] for name, column in columns.items() if column is not None}
        return {"image": to_tensor(pixels), "index": draw.item} | known

    def __getitems__(self, draws: list[Draw]) -> list[dict[str, Any]]:
        def load(start: int) -> list[dict[str, Any]]:
            return [self[draw] for draw in draws[start : start + share]]

        # With no workers, training's cores are idle while a batch loads, and decoding and resizing release the GIL.
        share = -(-len(draws) // min(torch.get_num_threads(), _MOST_THREADS))
        others = _helpers(os.getpid()).map(load, range(share, len(draws), share))
        return [*load(0), *chain.from_iterable(others)]


@functools.cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """A new thread takes longer to get going than a batch to load, so they stay. A fork does not inherit them."""
    return ThreadPoolExecutor(_MOST_THREADS - 1)


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Leave the channels last in memory, where the decoder puts them and the network wants them."""
    images = np.stack([sample["image"].numpy().transpose(1, 2, 0) for sample in samples])
    others = default_collate([{key: value for key, value in sample.items() if key != "image"} for sample in samples])
    return {"image": torch.from_numpy(images).permute(0, 3, 1, 2)} | others
