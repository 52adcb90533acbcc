"""The layouts that a search may choose from."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from schedule_model.checks import MOST_CHUNKS, MOST_DEVICES, MOST_RANKS, MOST_SAMPLES_IN_A_BATCH, choice, count
from schedule_model.costs.analytic import ShapeCosts
from schedule_model.costs.base import Costs
from schedule_model.errors import UserError, listed
from schedule_model.orders import FIXED_CHUNKS_PER_RANK
from schedule_model.planning.layout import PLANNED, RECOMPUTES, Layout
from schedule_model.zero_bubble import SEARCHED

Sizes = int | Sequence[int] | None
Names = str | Sequence[str] | None

# Beyond these, a search would take minutes. `estimate` still predicts any one layout.
_MOST_LAYOUTS, _MOST_SEARCHED_CHUNKS = 30_000, 512
_MOST_FORWARDS, _MOST_FORWARDS_TO_REORDER = 300_000, 50_000
_MOST_CHUNKS_PER_RANK = 16
# Beyond this, a number of chunks is tried only if it divides the layers.
_ALWAYS_TRIED = 4
_LIMITS = {
    "ranks": MOST_RANKS,
    "data_parallel": MOST_DEVICES,
    "tensor_parallel": 1024,
    "micro_batch_size": MOST_SAMPLES_IN_A_BATCH,
    "chunks_per_rank": MOST_CHUNKS,
}


@dataclass
class Space:
    """
    Attributes:
        wanted: For each of `Layout`'s fields, the values that the user allows; None leaves the choice to the search.
        refused: Why layouts were left out, and how many for each reason.
    """

    costs: Costs
    devices: int
    global_batch: int
    wanted: dict[str, Any]
    sequence_parallel: bool
    shard_optimizer: bool
    refused: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        count("devices", self.devices, MOST_DEVICES)
        count("global_batch", self.global_batch, MOST_SAMPLES_IN_A_BATCH)
        self.wanted = {name: _checked(name, given) for name, given in self.wanted.items() if given is not None}

    def layouts(self) -> list[Layout]:
        options = self.costs.options() | self.wanted
        layouts: list[Layout] = []
        for grid, size, recompute in product(self._grids(options), options["micro_batch_size"], options["recompute"]):
            if self.global_batch % (size * grid["data_parallel"]):
                self.refused["global_batch is not a multiple of micro_batch_size times data_parallel"] += 1
                continue
            for schedule, local in self._schedules(grid["ranks"]):
                values = grid | {"micro_batch_size": size, "chunks_per_rank": local, "recompute": recompute}
                layouts += self._if_possible(schedule, values)
            if len(layouts) > _MOST_LAYOUTS:
                raise UserError(f"There are over {_MOST_LAYOUTS:,} layouts to search. Give ranks, or fewer schedules.")
        if not layouts:
            reasons = "; ".join(reason for reason, _ in self.refused.most_common(3))
            raise UserError(f"No layout is possible for a batch of {self.global_batch} on {self.devices}: {reasons}.")
        return layouts

    def _grids(self, options: dict[str, Any]) -> list[dict[str, int]]:
        grids = [
            {"tensor_parallel": tensor, "ranks": ranks, "data_parallel": self.devices // tensor // ranks}
            for tensor in options["tensor_parallel"]
            if self.devices % tensor == 0
            for ranks in _divisors(self.devices // tensor)
        ]
        grids = [grid for grid in grids if all(size in options.get(name, [size]) for name, size in grid.items())]
        if not grids:
            names = [name for name in ("ranks", "data_parallel", "tensor_parallel") if name in options]
            raise UserError(
                f"devices is {self.devices}, which is not ranks times data_parallel times tensor_parallel with "
                f"{' and '.join(f'{name} {listed(options[name])}' for name in names)}."
            )
        return grids

    def _schedules(self, ranks: int) -> Iterator[tuple[str, int]]:
        names, given = self.wanted.get("schedule", PLANNED), self.wanted.get("chunks_per_rank")
        if ranks == 1 and "1f1b" in names and 1 in (given or [1]):
            names = ["1f1b"]  # plain gradient accumulation, which no other order beats on one rank
        for name in names:
            if fixed := FIXED_CHUNKS_PER_RANK.get(SEARCHED.get(name, name)):
                if fixed in (given or [fixed]):
                    yield name, fixed
                else:
                    self.refused[f"{name} has a chunks_per_rank of {fixed}"] += 1
            else:
                # With one chunk a rank, the named interleaved schedules are others over again.
                yield from ((name, local) for local in given or self._chunk_counts(ranks, 1 if name in SEARCHED else 2))

    def _chunk_counts(self, ranks: int, least: int) -> list[int]:
        layers = len(self.costs.layer_names)
        return [
            local
            for local in range(least, max(least, min(_MOST_CHUNKS_PER_RANK, layers // ranks)) + 1)
            if local <= _ALWAYS_TRIED or layers % (ranks * local) <= 2
        ]

    def _if_possible(self, schedule: str, values: dict[str, Any]) -> list[Layout]:
        if values["ranks"] * values["chunks_per_rank"] > (layers := len(self.costs.layer_names)):
            self.refused[f"ranks times chunks_per_rank is more than the model's {layers} layers"] += 1
            return []
        chunks = values["ranks"] * values["chunks_per_rank"]
        forwards = chunks * self.global_batch // (values["micro_batch_size"] * values["data_parallel"])
        most = _MOST_FORWARDS_TO_REORDER if schedule in SEARCHED else _MOST_FORWARDS
        if chunks > _MOST_SEARCHED_CHUNKS or forwards > most:
            self.refused[
                f"a step has over {_MOST_SEARCHED_CHUNKS} chunks or {most:,} forwards, too many to search"
            ] += 1
            return []
        shaped = isinstance(self.costs, ShapeCosts)
        savings: dict[str, Any] = {
            "sequence_parallel": shaped and self.sequence_parallel and values["tensor_parallel"] > 1,
            "shard_optimizer": shaped and self.shard_optimizer and values["data_parallel"] > 1,
        }
        layout = Layout(schedule, global_batch=self.global_batch, **values, **savings)
        if layout.sequence_parallel and self.costs.objection(layout):
            layout = replace(layout, sequence_parallel=False)
        if reason := self.costs.objection(layout):
            self.refused[reason] += 1
            return []
        return [layout]


def _checked(name: str, given: Any) -> list[Any]:
    values = list(given) if isinstance(given, list | tuple | range) else [given]
    count(f"The number of values for {name}", len(values), 64)
    if name in _LIMITS:
        return sorted({count(name, value, _LIMITS[name]) for value in values})
    known = PLANNED if name == "schedule" else RECOMPUTES
    return sorted({choice(name, value, known) for value in values}, key=known.index)


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
