"""Keeps glibc from handing a step's memory back to the system, only to fault it in again at the next step."""

import ctypes
import os
import platform
from typing import Any

from lit_tasks.training.base import TaskCallback

# The numbers of mallopt's parameters.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
# Where glibc's own thresholds settle once it has seen large tensors.
_USUAL = {_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20, _MMAP_MAX: 65536}


class KeepFreedMemory(TaskCallback):
    """For tasks with large activations. The setting holds for the whole process, so it ends with the training."""

    def on_train_start(self, trainer: Any, task: Any) -> None:
        if task.device.type == "cpu":
            _configure({_TRIM_THRESHOLD: -1, _MMAP_MAX: 0})
            self.undo.callback(_configure, _USUAL)

    def on_train_end(self, trainer: Any, task: Any) -> None:
        self.undo.close()


def _configure(settings: dict[int, int]) -> None:
    tuned_by_user = any(name.startswith("MALLOC_") and name != "MALLOC_ARENA_MAX" for name in os.environ)
    if tuned_by_user or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    for parameter, value in settings.items():
        libc.mallopt(parameter, value)
    libc.malloc_trim(0)
