"""Find the points that lie close together, in n log n time: only those within one leaf of a tree are compared."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_LEAF = 1500
_TREES = 6
# A near-copy is this much nearer than two typical points are, and than a point's further neighbours are.
# The second keeps a crowd of merely similar points from counting.
_COPY_OF_TYPICAL, _COPY_OF_NEIGHBOURS, _NEIGHBOURS = 0.35, 0.5, 20
# A group is tighter than this share of the typical distance, and if it is large, than the second.
_GROUP_OF_TYPICAL, _LARGE_GROUP_OF_TYPICAL = 0.95, 0.3


def near_copies(points: Tensor) -> dict[tuple[int, int], float]:
    """Return the pairs of rows that are all but the same, each with its similarity from 0 to 1."""
    pairs: dict[tuple[int, int], float] = {}
    if len(points) < 3:
        return pairs
    generator = torch.Generator().manual_seed(0)
    typical = torch.pdist(points[:: -(-len(points) // 500)].float()).median()
    for _ in range(_TREES if len(points) > _LEAF else 1):
        for leaf in _leaves(points, generator):
            rows = points[leaf].float()
            distances = torch.cdist(rows, rows).fill_diagonal_(math.inf)
            nearest, places = distances.topk(min(_NEIGHBOURS, len(leaf) - 1), largest=False)
            close = nearest < (_COPY_OF_NEIGHBOURS * nearest[:, -1:]).clamp(max=_COPY_OF_TYPICAL * typical)
            ends = torch.stack([leaf[close.nonzero()[:, 0]], leaf[places[close]]], 1).sort().values.tolist()
            pairs.update(zip(map(tuple, ends), (1 - nearest[close] / typical).tolist(), strict=True))
    return pairs


def look_alike_groups(points: Tensor) -> Iterator[list[int]]:
    """Yield the rows of each cluster, by average linkage. Points that stay alone are left out."""
    from scipy.cluster.hierarchy import linkage, to_tree

    largest = min(3 * math.sqrt(len(points)), len(points) / 3 - 1)
    for leaf in _leaves(points, torch.Generator().manual_seed(0)) if len(points) > 1 else ():
        distances = torch.pdist(points[leaf].double()).numpy()
        typical, waiting = np.median(distances), [to_tree(linkage(distances, "average"))]
        while waiting:
            if (node := waiting.pop()).is_leaf():
                continue
            if node.dist < typical * (_GROUP_OF_TYPICAL if node.count <= largest else _LARGE_GROUP_OF_TYPICAL):
                yield leaf[node.pre_order()].tolist()
            else:
                waiting += [node.left, node.right]


def _leaves(points: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    """Halve the rows along the line between two of them, until each part is small."""
    waiting = [torch.arange(len(points))]
    while waiting:
        if len(rows := waiting.pop()) <= _LEAF:
            yield rows
            continue
        first, second = points[rows[torch.randint(len(rows), (2,), generator=generator)]].float()
        heights = torch.cat([points[some].float() @ (first - second) for some in rows.split(8 * _LEAF)])
        waiting += rows[heights.argsort(stable=True)].chunk(2)
