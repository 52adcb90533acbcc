"""An order of actions for each rank, and PyTorch's CSV of it."""

import csv
import re
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from schedule_model.atomic import PathLike, write_text
from schedule_model.checks import MOST_ACTIONS, MOST_CHUNKS, MOST_RANKS, Integers, count
from schedule_model.errors import UserError
from schedule_model.text import read_text

FORWARD, BACKWARD, INPUT, WEIGHT = range(4)
LETTERS = "FBIW"

_ONE = r"([0-9]{1,9})([FBIW])([0-9]{1,9})"
_ACTION = re.compile(_ONE)
_PAIR = re.compile(rf"\(\s*{_ONE}\s*;\s*{_ONE}\s*\)OVERLAP_F_B")
# What PyTorch adds when it lowers an order. The simulation derives transfers from the compute actions.
_LOWERED = re.compile(r"[0-9]+((SEND|RECV)_[FB][0-9]+|UNSHARD|RESHARD|REDUCE_GRAD)")


@dataclass(frozen=True, eq=False, repr=False)
class Schedule:
    """What each rank runs, in order. Get one from `make_schedule`, `Schedule.parse` or `Schedule.load`.

    The arrays have an entry an action, rank after rank. An overlapped pair counts as two actions.

    Attributes:
        bounds: Rank r's actions are those from `bounds[r]` up to `bounds[r + 1]`.
        placement: The rank of each chunk.
        pairs: The first action of each overlapped pair.
        waves: A guess at numbers that rise along each rank and each microbatch. If right, it speeds the simulation.
    """

    name: str
    microbatches: int
    placement: Integers
    bounds: Integers
    kind: Integers
    chunk: Integers
    microbatch: Integers
    pairs: Integers
    waves: Integers | None = None

    @property
    def ranks(self) -> int:
        return len(self.bounds) - 1

    @property
    def chunks(self) -> int:
        return len(self.placement)

    @cached_property
    def splits_backward(self) -> bool:
        return bool(self.kind.max() >= INPUT)

    @cached_property
    def cell(self) -> Integers:
        """Each action's place in a flattened table of kinds by chunks."""
        return self.kind * self.chunks + self.chunk

    def __len__(self) -> int:
        return len(self.kind)

    def __eq__(self, other: object) -> bool:
        parts = ("bounds", "kind", "chunk", "microbatch", "pairs")
        return isinstance(other, Schedule) and all(np.array_equal(getattr(self, p), getattr(other, p)) for p in parts)

    def __repr__(self) -> str:
        return f"<Schedule {self.name}: {self.ranks} ranks, {self.chunks} chunks, {self.microbatches} microbatches>"

    def label(self, action: int) -> str:
        return f"{self.chunk[action]}{LETTERS[self.kind[action]]}{self.microbatch[action]}"

    def labels(self) -> list[str]:
        actions = zip(self.chunk.tolist(), self.kind.tolist(), self.microbatch.tolist(), strict=True)
        return [f"{chunk}{LETTERS[kind]}{microbatch}" for chunk, kind, microbatch in actions]

    def by_rank(self, values: NDArray[Any]) -> list[NDArray[Any]]:
        return [values[first:end] for first, end in pairwise(self.bounds.tolist())]

    def rows(self) -> list[str]:
        """Return the rows of PyTorch's `compute_only` CSV."""
        cells = self.labels()
        for first in self.pairs.tolist():
            cells[first : first + 2] = f"({cells[first]};{cells[first + 1]})OVERLAP_F_B", ""
        return [",".join(filter(None, cells[first:end])) for first, end in pairwise(self.bounds.tolist())]

    def save(self, path: PathLike) -> None:
        write_text(path, "".join(f"{row}\n" for row in self.rows()))

    @classmethod
    def load(cls, path: PathLike) -> "Schedule":
        text = read_text(Path(path), "schedule", megabytes=64)
        try:
            return cls.parse(text, Path(path).name)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None

    @classmethod
    def parse(cls, rows: str | Iterable[str | Sequence[Any]], name: str = "custom") -> "Schedule":
        """Read PyTorch's schedule CSV: its text, its lines, or a list of cells for each rank."""
        orders: list[list[tuple[int, int, int]]] = []
        pairs: list[int] = []
        total = 0
        for line, row in enumerate(rows.splitlines() if isinstance(rows, str) else rows, 1):
            order: list[tuple[int, int, int]] = []
            for column, cell in enumerate(_cells(row, line), 1):
                actions = _actions(cell, line, column)
                if len(actions) == 2:
                    pairs.append(total + len(order))
                order += actions
            total += len(order)
            count("The number of actions", total, MOST_ACTIONS, least=0)
            if order:
                orders.append(order)
                count("The number of ranks", len(orders), MOST_RANKS)
        if not orders:
            raise UserError("The schedule has no actions. Give a row for each rank, such as 0F0,0F1,0B0,0B1.")
        return cls.from_orders(name, orders, pairs)

    @classmethod
    def from_orders(cls, name: str, orders: list[list[tuple[int, int, int]]], pairs: Sequence[int] = ()) -> "Schedule":
        """Build from a list of (chunk, kind, microbatch) for each rank, and check that no action lacks or repeats."""
        chunk, kind, microbatch = np.array([action for order in orders for action in order], np.intp).T.copy()
        lengths = [len(order) for order in orders]
        rank = np.repeat(np.arange(len(orders)), lengths)
        chunks = count("The number of chunks", int(chunk.max()) + 1, MOST_CHUNKS)
        microbatches = int(microbatch.max()) + 1
        check_size(chunks, microbatches, split=False)
        _check_complete(kind, chunk, microbatch, chunks, microbatches)
        placement = np.zeros(chunks, np.intp)
        placement[chunk] = rank
        if len(strays := np.flatnonzero(placement[chunk] != rank)):
            shared = chunk[strays[0]]
            raise UserError(f"Chunk {shared} is on ranks {rank[strays[0]]} and {placement[shared]}; keep it on one.")
        bounds = np.cumsum([0, *lengths])
        return cls(name, microbatches, placement, bounds, kind, chunk, microbatch, np.array(pairs, np.intp))


def check_size(chunks: int, microbatches: int, split: bool) -> None:
    actions = chunks * microbatches * (3 if split else 2)
    if actions > MOST_ACTIONS:
        raise UserError(
            f"{chunks:,} chunks and {microbatches:,} microbatches make {actions:,} actions; "
            f"the limit is {MOST_ACTIONS:,}."
        )


def _cells(row: str | Sequence[Any], line: int) -> list[str]:
    if not isinstance(row, str):
        return ["" if cell is None else str(cell) for cell in row]
    try:
        return next(csv.reader([row], skipinitialspace=True))
    except csv.Error as error:
        raise UserError(f"Line {line} is not a row of comma-separated actions ({error}).") from None


def _actions(cell: str, line: int, column: int) -> list[tuple[int, int, int]]:
    cell = cell.strip()
    if match := _ACTION.fullmatch(cell) or _PAIR.fullmatch(cell):
        parts = match.groups()
        return [(int(parts[at]), LETTERS.index(parts[at + 1]), int(parts[at + 2])) for at in range(0, len(parts), 3)]
    if not cell or _LOWERED.fullmatch(cell):
        return []
    raise UserError(
        f"Line {line}, cell {column}: {reprlib.repr(cell)} is not an action. Write the chunk, F, B, I or W, and the "
        "microbatch, as in 3F5, with commas between actions and no header."
    )


def _check_complete(kind: Integers, chunk: Integers, microbatch: Integers, chunks: int, microbatches: int) -> None:
    shape = (len(LETTERS), chunks, microbatches)
    seen = np.bincount(np.ravel_multi_index((kind, chunk, microbatch), shape), minlength=np.prod(shape)).reshape(shape)
    if len(repeated := np.argwhere(seen > 1)):
        letter, at, number = repeated[0]
        raise UserError(f"{at}{LETTERS[letter]}{number} appears more than once.")
    forward, backward, inputs, weights = seen.astype(bool)
    for faulty, message in (
        (~forward, "{0}F{1} is missing."),
        (backward & (inputs | weights), "{0}B{1} is the whole backward, so {0}I{1} and {0}W{1} must not appear."),
        (inputs & ~weights, "{0}W{1} is missing, though {0}I{1} is there."),
        (weights & ~inputs, "{0}I{1} is missing, though {0}W{1} is there."),
        (~backward & ~inputs, "{0}B{1} is missing."),
    ):
        if faulty.any():
            raise UserError(message.format(*np.unravel_index(faulty.argmax(), faulty.shape)))
