"""Collectives and FSDP2's shards. Each function costs nothing in a single process, or for an ordinary tensor."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from lit_tasks.errors import UserError

T = TypeVar("T")
_HOST_GROUPS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_ALONE = ContextVar("alone", default=False)


def gather(value: T) -> list[T]:
    """Return every rank's value on every rank. The values may differ in size."""
    if not _several():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def gather_on_first_rank(value: T) -> list[T]:
    """Return every rank's value on the first rank, and nothing on the others."""
    if not _several():
        return [value]
    values = [value] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(value, values, 0)
    return values or []


def require_agreement(facts: dict[str, Any]) -> None:
    """Name whatever another rank sees differently, as when nodes have their own files or command lines."""
    first, *others = gather(facts)
    for rank, other in enumerate(others, 1):
        if names := [name for name in first | other if first.get(name) != other.get(name)]:
            raise UserError(
                f"Ranks 0 and {rank} disagree about {', '.join(names)}. "
                "Every node needs the same command, the same data and the same checkpoint."
            )


def rank_of_ranks() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if _several() else (0, 1)


def data_share(strategy: Any) -> tuple[int, int]:
    """Return this rank's place among those that see different data, and their number. A pipeline's ranks share one."""
    share = getattr(strategy, "distributed_sampler_kwargs", {"rank": 0, "num_replicas": 1})
    return share["rank"], share["num_replicas"]


def counts_samples(trainer: Any) -> bool:
    """Whether this is the first of the ranks that see the same data, as those of a pipeline do."""
    return bool(trainer.global_rank % (trainer.world_size // data_share(trainer.strategy)[1]) == 0)


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """Add every rank's tensor to this one, in place."""
    if _several():
        dist.all_reduce(tensor)
    return tensor


def any_rank(wish: bool) -> bool:
    """Ask over gloo, since reading NCCL's answer would wait for the GPU. Every rank must call this."""
    if not _several():
        return wish
    wishes = torch.tensor([int(wish)])
    dist.all_reduce(wishes, group=_host_group())
    return bool(wishes)


def _host_group() -> Any:
    world = dist.group.WORLD
    if dist.get_backend() == "gloo":
        return world
    if world not in _HOST_GROUPS:
        _HOST_GROUPS[world] = dist.new_group(backend="gloo")
    return _HOST_GROUPS[world]


def copy_from_first_rank(tensors: Iterable[Tensor]) -> None:
    if _several():
        for tensor in tensors:
            # A restored tensor may still be on the CPU, which NCCL cannot send from.
            travelling = tensor.cuda() if dist.get_backend() == "nccl" else tensor
            dist.broadcast(travelling, 0)
            tensor.copy_(travelling)


@contextmanager
def alone() -> Iterator[None]:
    """Within this, no function here waits for another rank, which may not be doing the same."""
    before = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(before)


def _several() -> bool:
    return dist.is_available() and dist.is_initialized() and not _ALONE.get()


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def own_part(tensor: Any) -> Tensor:
    """Return the part that this rank holds, sharing its memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Every rank must call this for a sharded tensor."""
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor() if is_sharded(tensor) else tensor


def sharded_like(value: Tensor, model: Any) -> Tensor:
    """Keep this rank's part of a tensor that every rank holds whole."""
    if is_sharded(value) or not is_sharded(model):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, model.device_mesh, model.placements, src_data_rank=None)
