"""Move between whole tensors and the shards that FSDP2 keeps. Ordinary tensors pass through unchanged."""

from typing import Any

from torch import Tensor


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
