"""Where a rank stands among a plan's devices, and how it talks to the others."""

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from schedule_model import Layout
from schedule_model.running.private import tree_leaves, tree_map

T = TypeVar("T")


class _Blank:
    """Stands for a tensor that is sent afterwards. It keeps its order in memory, on which kernels' rounding depends."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.order = tensor.shape, tensor.dtype, tensor.dim_order()


class Mesh:
    """Consecutive ranks form a pipeline, as in `lightning schedule verify`.

    Attributes:
        rank: This rank's place in its pipeline.
        replica: Which of the pipelines that is.
        pipeline: The process group of that pipeline.
        data_parallel_group: The process group of the ranks that hold the same layers as this one.
    """

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self.device = layout, device
        self.replica, self.rank = divmod(dist.get_rank(), layout.ranks)
        ranks = np.arange(layout.devices).reshape(layout.data_parallel, layout.ranks)
        self.pipeline: Any = dist.new_subgroups_by_enumeration(ranks.tolist())[0]
        self.data_parallel_group: Any = dist.new_subgroups_by_enumeration(ranks.T.tolist())[0]

    def copy_from(self, source: int, tensor: Tensor) -> Tensor:
        """Overwrite a tensor with that of a rank of this pipeline."""
        _broadcast(tensor, source, self.pipeline)
        return tensor

    def copy_from_first_replica(self, tensors: Iterable[Tensor]) -> None:
        if self.layout.data_parallel > 1:
            for tensor in tensors:
                _broadcast(tensor, 0, self.data_parallel_group)

    def share(self, source: int, tree: T, device: torch.device | str | None = None) -> T:
        """Return what a rank of this pipeline has. Its tensors travel one by one, and end up on `device`."""
        tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
        sends = self.rank == source
        outline = [tree_map(lambda leaf: _Blank(leaf) if isinstance(leaf, Tensor) else leaf, tree) if sends else None]
        dist.broadcast_object_list(outline, group=self.pipeline, group_src=source)

        def filled(leaf: Any) -> Any:
            if not isinstance(leaf, _Blank):
                return leaf
            if sends:
                dense = next(tensors).detach().permute(leaf.order).to(self.device).contiguous()
            else:
                dense = torch.empty([leaf.shape[axis] for axis in leaf.order], dtype=leaf.dtype, device=self.device)
            return self.copy_from(source, dense).permute(np.argsort(leaf.order).tolist()).to(device or self.device)

        return tree_map(filled, outline[0])


def _broadcast(tensor: Tensor, source: int, group: Any) -> None:
    if not tensor.numel():
        return
    dense = tensor.detach().contiguous()
    # Each backend lacks some dtypes, and none lacks bytes.
    dist.broadcast(dense.flatten().view(torch.uint8), group=group, group_src=source)
    if not tensor.is_contiguous():
        tensor.detach().copy_(dense)
