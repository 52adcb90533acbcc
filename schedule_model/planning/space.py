"""The layouts that a search may choose from."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

from schedule_model.checks import (
    MOST_CHUNKS,
    MOST_DEVICES,
    MOST_LAYERS,
    MOST_RANKS,
    MOST_SAMPLES_IN_A_BATCH,
    choice,
    count,
)
from schedule_model.costs.analytic import ShapeCosts
from schedule_model.costs.base import Costs
from schedule_model.errors import UserError, listed
from schedule_model.orders import FIXED_CHUNKS_PER_RANK, SPLIT
from schedule_model.planning.layout import GRADIENTS, PLANNED, PRECISIONS, RECOMPUTES, Layout
from schedule_model.zero_bubble import SEARCHED

Sizes = int | Sequence[int] | None
Names = str | Sequence[str] | None

# Beyond these, a search would take minutes. `estimate` still predicts any one layout.
_MOST_DIVISIONS, _MOST_SEARCHED_CHUNKS = 150_000, 512
_MOST_FORWARDS, _MOST_FORWARDS_TO_REORDER = 300_000, 50_000
_MOST_CHUNKS_PER_RANK = 16
# Beyond this, a number of chunks is tried only if it about divides the layers.
_ALWAYS_TRIED = 4
_GRID = ("ranks", "data_parallel", "tensor_parallel", "context_parallel")
_LIMITS = {
    "ranks": MOST_RANKS,
    "data_parallel": MOST_DEVICES,
    "tensor_parallel": 1024,
    "context_parallel": 4096,
    "expert_parallel": 4096,
    "micro_batch_size": MOST_SAMPLES_IN_A_BATCH,
    "chunks_per_rank": MOST_CHUNKS,
    "recompute_layers": MOST_LAYERS,
}
_CHOICES = {"schedule": PLANNED, "recompute": RECOMPUTES, "precision": PRECISIONS, "gradients": GRADIENTS}


class Division(NamedTuple):
    """Layouts that differ only in their schedule and chunks, and so have the same layers.

    Attributes:
        layout: One that stands for them, under 1F1B.
        orders: Each one's schedule and `chunks_per_rank`.
        fewest: Whether `recompute_layers` is left open, to be the fewest that fit.
    """

    layout: Layout
    orders: list[tuple[str, int]]
    fewest: bool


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
        if any(self.wanted.get("recompute_layers", [])) and "full" not in self.wanted.get("recompute", ["full"]):
            raise UserError("recompute_layers needs recompute to be 'full'.")
        self._shaped = isinstance(self.costs, ShapeCosts)
        self._orders: dict[tuple[int, int, bool], list[tuple[str, int]]] = {}

    def divisions(self) -> list[Division]:
        options = self.costs.options() | self.wanted
        grids = self._grids(options)
        # On one rank every order is gradient accumulation, so the others are tried there only if they must be.
        found = self._divisions(grids, options, alone=False)
        if not found and (single := [grid for grid in grids if grid["ranks"] == 1]):
            found = self._divisions(single, options, alone=True)
        if not found:
            reasons = "; ".join(reason for reason, _ in self.refused.most_common(3))
            raise UserError(f"No layout is possible for a batch of {self.global_batch} on {self.devices}: {reasons}.")
        return found

    def _divisions(self, grids: list[dict[str, int]], options: dict[str, Any], alone: bool) -> list[Division]:
        choices = [options["expert_parallel"], options["micro_batch_size"], options.get("precision", ["bf16"])]
        waiting = []
        for grid, group, size, precision in product(grids, *choices):
            if self.global_batch % (size * grid["data_parallel"]):
                self.refused["global_batch is not a multiple of micro_batch_size times data_parallel"] += 1
            elif self.devices // grid["ranks"] % group:
                if len(options["expert_parallel"]) == 1:
                    self.refused[f"expert_parallel is {group}, which does not divide a pipeline rank's devices"] += 1
            elif orders := self._orders_for(grid["ranks"], self.global_batch // size // grid["data_parallel"], alone):
                values = grid | {"expert_parallel": group, "micro_batch_size": size, "precision": precision}
                waiting += [(values | more, orders) for more in self._savings(grid, options["recompute"])]
            if len(waiting) > _MOST_DIVISIONS:
                raise UserError(
                    "There are too many layouts to search. Give ranks, micro_batch_size or expert_parallel."
                )
        return [division for values, orders in waiting if (division := self._if_possible(values, orders))]

    def _grids(self, options: dict[str, Any]) -> list[dict[str, int]]:
        grids = [
            dict(zip(_GRID, (ranks, self.devices // (tensor * context * ranks), tensor, context), strict=True))
            for tensor, context in product(options["tensor_parallel"], options["context_parallel"])
            if self.devices % (tensor * context) == 0
            for ranks in _divisors(self.devices // (tensor * context))
        ]
        grids = [grid for grid in grids if all(size in options.get(name, [size]) for name, size in grid.items())]
        if not grids:
            names = _GRID if options["context_parallel"] != [1] else _GRID[:-1]
            raise UserError(
                f"devices is {self.devices}, which is not {' times '.join(names)} with "
                f"{' and '.join(f'{name} {listed(options[name])}' for name in names if name in options)}."
            )
        return grids

    def _savings(self, grid: dict[str, int], recomputes: list[str]) -> Iterator[dict[str, Any]]:
        """Yield the ways to save memory and time on a grid. `recompute_layers` is None for the fewest that fit."""
        wanted, stage = self.wanted, self.devices // grid["ranks"]
        # Tensor ranks hold the same routed experts, and so are replicas too.
        routed = isinstance(self.costs, ShapeCosts) and self.costs.shape.experts > 0
        shards = self._shaped and self.shard_optimizer and stage > (1 if routed else grid["tensor_parallel"])
        # Neither Megatron-LM nor PyTorch scatters gradients as costed within a pipeline, so that needs asking for.
        scatters = shards and grid["ranks"] == 1
        amounts: list[tuple[str, int | None]] = [(name, 0) for name in recomputes]
        if "recompute_layers" in wanted:
            amounts = amounts if 0 in wanted["recompute_layers"] else []
            amounts += [("full", layers) for layers in wanted["recompute_layers"] if layers]
        elif self._shaped and "full" in recomputes and "none" in recomputes:
            amounts.append(("full", None))
        for weights, (recompute, layers) in product(
            wanted.get("shard_weights", [False, True][: 1 + scatters]), amounts
        ):
            for gradients in wanted.get("gradients", ["fp32", "sharded"][: 1 + (scatters and not weights)]):
                yield {
                    "recompute": recompute,
                    "recompute_layers": layers,
                    "gradients": gradients,
                    "shard_weights": weights,
                    "shard_optimizer": shards,
                    "sequence_parallel": self._shaped and self.sequence_parallel and grid["tensor_parallel"] > 1,
                    # It never makes a step longer or larger.
                    "overlap": wanted.get("overlap", [self._shaped and stage > 1])[-1],
                }

    def _orders_for(self, ranks: int, microbatches: int, alone: bool) -> list[tuple[str, int]]:
        if (key := (ranks, microbatches, alone)) not in self._orders:
            self._orders[key] = []
            for name, local in self._schedules(ranks, alone):
                most = _MOST_FORWARDS_TO_REORDER if name in SEARCHED else _MOST_FORWARDS
                if ranks * local > (layers := len(self.costs.layer_names)):
                    self.refused[f"ranks times chunks_per_rank is more than the model's {layers} layers"] += 1
                elif ranks * local > _MOST_SEARCHED_CHUNKS or ranks * local * microbatches > most:
                    self.refused[
                        f"a step has over {_MOST_SEARCHED_CHUNKS} chunks or {most:,} forwards, too many to search"
                    ] += 1
                else:
                    self._orders[key].append((name, local))
        return self._orders[key]

    def _schedules(self, ranks: int, alone: bool) -> Iterator[tuple[str, int]]:
        names, given = self.wanted.get("schedule", PLANNED), self.wanted.get("chunks_per_rank")
        if ranks == 1 and not alone:
            names = ["1f1b"] if "1f1b" in names and 1 in (given or [1]) else []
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

    def _if_possible(self, values: dict[str, Any], orders: list[tuple[str, int]]) -> Division | None:
        fewest = values["recompute_layers"] is None
        layout = Layout(
            "1f1b", global_batch=self.global_batch, **values | {"recompute_layers": 1} if fewest else values
        )
        reason = self.costs.objection(layout)
        if reason and layout.sequence_parallel:
            layout = replace(layout, sequence_parallel=False)
            reason = self.costs.objection(layout)
        if reason:
            self.refused[reason] += len(orders)
            return None
        if reason := self.costs.split_objection(layout):
            whole = [order for order in orders if SEARCHED.get(order[0], order[0]) not in SPLIT]
            self.refused += Counter({reason: len(orders) - len(whole)})
            orders = whole
        if fewest:
            # A chunk of one layer recomputes all or nothing, and a searched order is made for one set of costs.
            body = len(self.costs.layer_names) - 2
            orders = [(name, local) for name, local in orders if layout.ranks * local < body and name not in SEARCHED]
        return Division(layout, orders, fewest) if orders else None


def _checked(name: str, given: Any) -> list[Any]:
    values = list(given) if isinstance(given, list | tuple | range) else [given]
    count(f"The number of values for {name}", len(values), 64)
    if name in _LIMITS:
        return sorted({count(name, value, _LIMITS[name], int(name != "recompute_layers")) for value in values})
    if name in _CHOICES:
        return sorted({choice(name, value, _CHOICES[name]) for value in values}, key=_CHOICES[name].index)
    if not isinstance(given, bool):
        raise UserError(f"{name} is {given!r}; give True or False, or None to leave it to the search.")
    return values


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
