"""Run a test's step under a cap on memory."""

import contextlib
import sys
from pathlib import Path

import pytest


@contextlib.contextmanager
def memory_cap(megabytes):
    """Let this process take only so much more than it has."""
    if sys.platform != "linux":
        pytest.skip("only Linux enforces RLIMIT_AS")
    import resource

    used = int(Path("/proc/self/statm").read_text(encoding="ascii").split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + megabytes * 2**20, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
