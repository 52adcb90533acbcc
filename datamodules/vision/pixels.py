"""Keep decoded photos from one epoch to the next, in a fixed amount of memory."""

import mmap
import multiprocessing
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from lit_tasks.vision.preprocessing import Pixels


class PixelCache:
    """Holds the first photos that fit. Epochs are shuffled, so no other choice would be asked for more often.

    Forked workers share one cache. Spawned ones each start their own, with a share of the room.
    """

    def __init__(self, count: int, room: int) -> None:
        """
        Args:
            count: The number of photos.
            room: In bytes. Only what is filled takes memory.
        """
        # A row for each photo, of its start, height and width. The last row starts where the free room does.
        self._places = _shared((count + 1) * 3 * 8).view(np.int64).reshape(-1, 3)
        self._bytes = _shared(room)
        forks = "fork" in multiprocessing.get_all_start_methods()
        self._lock: Any = multiprocessing.get_context("fork").Lock() if forks else threading.Lock()
        self._is_copy = False

    def __getstate__(self) -> tuple[int, int]:
        return len(self._places) - 1, len(self._bytes)

    def __setstate__(self, state: tuple[int, int]) -> None:
        PixelCache.__init__(self, *state)
        self._is_copy = True

    def get(self, item: int, decode: Callable[[], Pixels]) -> Pixels:
        """Return a photo, which the caller must not change."""
        with self._lock:
            start, height, width = self._places[item].tolist()
        if height:
            return self._bytes[start : start + height * width * 3].reshape(height, width, 3)
        self._keep(item, pixels := decode())
        return pixels

    def _keep(self, item: int, pixels: Pixels) -> None:
        worker = get_worker_info()
        room = len(self._bytes) // (worker.num_workers if worker and self._is_copy else 1)
        with self._lock:
            start = int(self._places[-1, 0])
            if start + pixels.size > room:
                return
            self._places[-1, 0] += pixels.size
        self._bytes[start : start + pixels.size] = pixels.ravel()
        with self._lock:
            self._places[item] = start, *pixels.shape[:2]


def _shared(size: int) -> Pixels:
    # Unlike torch's shared memory, this is not limited by /dev/shm, which a container makes small.
    return np.frombuffer(mmap.mmap(-1, size), np.uint8)
