"""What passes between an image data module and an image task."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np
import torch
from torch import Tensor

from lit_tasks.distributed import gather
from lit_tasks.errors import UserError

# Ours are dictionaries of "image", "target", "index" and "group". Any other loader may yield (images, targets).
Batch = Mapping[str, Tensor] | Sequence[Tensor] | Tensor
_BLOCK_BYTES = 16 * 2**20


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
    if isinstance(batch, Mapping):
        images, targets, index = batch.get("image"), batch.get("target"), batch.get("index")
    else:
        images, targets, index = (*([batch] if isinstance(batch, Tensor) else batch[:2]), None, None)[:3]
    if not (isinstance(images, Tensor) and images.ndim == 4 and images.shape[1] == 3):
        found = f"of the shape {list(images.shape)}" if isinstance(images, Tensor) else f"a {type(images).__name__}"
        raise UserError(
            "A batch is (images, targets), or a dictionary with 'image' and 'target', from one loader. The images are "
            f"RGB, of the shape [batch, 3, height, width], and these are {found}."
        )
    return images, targets, index


def with_groups(values: Tensor, batch: Batch) -> Tensor:
    """Add a last column: each sample's group of look-alikes, or -1 where a loader does not say."""
    groups = batch.get("group") if isinstance(batch, Mapping) else None
    known = isinstance(groups, Tensor) and groups.shape == values.shape[:1] and not groups.is_floating_point()
    column = groups[:, None].float() if known and groups is not None else torch.full_like(values[:, :1], -1)
    return torch.cat([values.float(), column], 1)


class Collector:
    """Keeps a vector and a target for each sample of a pass, and hands over the whole split.

    Whole blocks wait in a temporary file, so that memory does not grow with the split.
    """

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self.clear()

    def clear(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None
        self._recent: list[tuple[Tensor, Tensor]] = []
        self._indices: list[Tensor] = []
        self._starts: list[int] = []
        self._count = self._recent_bytes = 0

    def add(self, values: Tensor, targets: Tensor, index: Tensor | None) -> None:
        # Copies, since each tensor from a loader's worker holds a file open.
        targets = targets.clone()
        if index is not None:
            self._indices.append(index.clone())
        self._count += len(values)
        rows = max(_BLOCK_BYTES // (values[0].nbytes + targets[0].nbytes), 1)
        for some_values, some_targets in zip(values.detach().split(rows), targets.split(rows), strict=True):
            self._recent.append((some_values, some_targets))
            self._recent_bytes += some_values.nbytes + some_targets.nbytes
            if self._recent_bytes >= _BLOCK_BYTES:
                self._spill()

    def _joined(self) -> list[Tensor]:
        return [torch.cat([part.cpu() for part in parts]) for parts in zip(*self._recent, strict=True)]

    def _spill(self) -> None:
        with _writing():
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            start = self._file.seek(0, 2)
            for tensor in self._joined():
                np.save(self._file, tensor.numpy())
            self._file.flush()
        self._starts.append(start)
        self._recent, self._recent_bytes = [], 0
        self._indices = self._indices and [torch.cat([part.cpu() for part in self._indices])]

    def _blocks(self) -> Iterator[list[Tensor]]:
        for start in self._starts:
            assert self._file is not None
            self._file.seek(start)
            yield [torch.from_numpy(np.load(self._file)) for _ in range(2)]
        yield self._joined()

    def in_use(self) -> bool:
        return any(gather(self._count > 0))

    def gathered(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return every rank's values, targets and indices on the CPU, in the split's order and each sample once."""
        counts, indices, spills = zip(
            *gather((self._count, [part.cpu() for part in self._indices], len(self._starts))), strict=True
        )
        seen = torch.cat(parts) if (parts := [part for rank in indices for part in rank]) else torch.empty(0)
        # Ranks get equally many training batches, so a few samples may have come twice.
        index, firsts = np.unique(seen if len(seen) == sum(counts) else np.arange(sum(counts)), return_index=True)
        places = np.full(sum(counts), -1)
        places[firsts] = np.arange(len(firsts))
        waiting = np.split(places, np.cumsum(counts)[:-1])
        tables: list[_Table] = []
        own = self._blocks()
        for _ in range(max(spills) + 1):
            for rank, block in enumerate(gather(next(own, []))):
                if block:
                    tables = tables or [_Table(len(index), tensor) for tensor in block]
                    rows, waiting[rank] = np.split(waiting[rank], [len(block[0])])
                    for table, tensor in zip(tables, block, strict=True):
                        table.put(rows[rows >= 0], tensor.numpy()[rows >= 0])
        return tables[0].whole(), tables[1].whole(), torch.from_numpy(index)

    def state(self) -> list[Tensor]:
        return list(self.gathered()) if self.in_use() else []


class _Table:
    """Rows that are filled in any order. Many are mapped from a file, whose pages the system may take back."""

    def __init__(self, count: int, like: Tensor) -> None:
        self._shape, self._type = (count, *like.shape[1:]), like.numpy().dtype
        self._file: IO[bytes] | None = None
        if count * like[0].nbytes <= _BLOCK_BYTES:
            self._rows = np.empty(self._shape, self._type)
        else:
            with _writing():
                self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def put(self, places: np.ndarray, rows: np.ndarray) -> None:
        if self._file is None:
            self._rows[places] = rows
            return
        with _writing():  # not through the map, where a full disk would kill the process
            for place, row in zip(places.tolist(), rows, strict=True):
                self._file.seek(place * row.nbytes)
                self._file.write(row.tobytes())

    def whole(self) -> Tensor:
        if self._file is None:
            return torch.from_numpy(self._rows)
        with _writing(), self._file:
            self._file.flush()
            return torch.from_numpy(np.memmap(self._file, self._type, "r+", shape=self._shape))


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"A large split's features are kept in {tempfile.gettempdir()}, which cannot be written: "
            f"{error.strerror or error}. TMPDIR names another folder."
        ) from error
