"""What passes between an image data module and an image task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_tasks.runtime.distributed import gather

# Ours are dictionaries of "image", "target" and "index". Any other loader may yield (images, targets).
Batch = Mapping[str, Tensor] | Sequence[Tensor] | Tensor


@dataclass(frozen=True)
class Classes:
    """The training split's classes, and how many of its images have each."""

    names: list[str]
    counts: list[int]
    images: int
    multi_label: bool


@dataclass(frozen=True)
class Targets:
    """The training split's numbers, as [images, names]."""

    names: list[str]
    values: Tensor


Labels = Classes | Targets


def unpack(batch: Batch) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the images, the targets and each sample's place in its split."""
    if isinstance(batch, Tensor):
        return batch, None, None
    if isinstance(batch, Mapping):
        return batch["image"], batch.get("target"), batch.get("index")
    return batch[0], batch[1] if len(batch) > 1 else None, None


class Collector:
    """Keeps a vector and a target for each sample of a pass, and hands over the whole split."""

    def __init__(self) -> None:
        self._parts: list[tuple[Tensor, Tensor, Tensor | None]] = []

    def add(self, values: Tensor, targets: Tensor, index: Tensor | None) -> None:
        self._parts.append((values.detach(), targets, index))

    def clear(self) -> None:
        self._parts = []

    def in_use(self) -> bool:
        return any(gather(bool(self._parts)))

    def gathered(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return every rank's values, targets and indices on the CPU, in the split's order and each sample once."""
        own = [tuple(None if tensor is None else tensor.cpu() for tensor in part) for part in self._parts]
        values, targets, indices = zip(*(part for rank in gather(own) for part in rank), strict=True)
        count = sum(map(len, values))
        index = torch.arange(count) if any(part is None for part in indices) else torch.cat(indices)
        index, order = index.sort(stable=True)
        # Ranks get equally many training batches, so a few samples may have come twice.
        first = torch.cat([torch.tensor([True]), index[1:] != index[:-1]])
        return torch.cat(values)[order[first]], torch.cat(targets)[order[first]], index[first]

    def state(self) -> list[Tensor]:
        return list(self.gathered()) if self.in_use() else []
