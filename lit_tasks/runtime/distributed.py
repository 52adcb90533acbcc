"""Collectives that cost nothing in a single process."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def gather(value: T) -> list[T]:
    """Return every rank's value on every rank. The values may differ in size."""
    if not _several():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def rank_of_ranks() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if _several() else (0, 1)


def data_share(strategy: Any) -> tuple[int, int]:
    """Return this rank's place among those that see different data, and their number. A pipeline's ranks share one."""
    share = getattr(strategy, "distributed_sampler_kwargs", {"rank": 0, "num_replicas": 1})
    return share["rank"], share["num_replicas"]


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """Add every rank's tensor to this one, in place."""
    if _several():
        dist.all_reduce(tensor)
    return tensor


def copy_from_first_rank(tensors: Iterable[Tensor]) -> None:
    if _several():
        for tensor in tensors:
            dist.broadcast(tensor, 0)


def _several() -> bool:
    return dist.is_available() and dist.is_initialized()
