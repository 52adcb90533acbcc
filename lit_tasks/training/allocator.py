"""Keeps glibc from handing a step's memory back to the system, only to fault it in again at the next step."""

import ctypes
import os
import platform

# The numbers of mallopt's parameters.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
# Where glibc's own thresholds settle once it has seen large tensors.
_USUAL = {_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20, _MMAP_MAX: 65536}


def keep_freed_memory() -> None:
    """This holds for the whole process, until `release_freed_memory`."""
    _configure({_TRIM_THRESHOLD: -1, _MMAP_MAX: 0})


def release_freed_memory() -> None:
    _configure(_USUAL)


def _configure(settings: dict[int, int]) -> None:
    tuned_by_user = any(name.startswith("MALLOC_") and name != "MALLOC_ARENA_MAX" for name in os.environ)
    if tuned_by_user or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    for parameter, value in settings.items():
        libc.mallopt(parameter, value)
    libc.malloc_trim(0)
