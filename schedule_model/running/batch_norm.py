"""Forward passes that must not count in batch norm's running statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def statistics_kept(module: nn.Module) -> Iterator[None]:
    """Let batch norm update copies of its running statistics, which are then dropped."""
    norms = [layer for layer in module.modules() if getattr(layer, "track_running_stats", False)]
    buffers = [(layer, name, buffer) for layer in norms for name, buffer in layer.named_buffers(recurse=False)]
    for layer, name, buffer in buffers:
        setattr(layer, name, buffer.clone())
    try:
        yield
    finally:
        for layer, name, buffer in buffers:
            setattr(layer, name, buffer)
