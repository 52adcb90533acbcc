"""From the costs of layers to those of chunks and ranks."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from schedule_model.checks import Floats, Integers
from schedule_model.costs.base import Costs
from schedule_model.memory import Memory
from schedule_model.planning.layout import Layout
from schedule_model.schedule import FORWARD, Schedule
from schedule_model.times import Times, checked_times


@dataclass(frozen=True, eq=False)
class Chunks:
    """A layout's costs, with the layers cut at `edges`."""

    edges: Integers
    placement: Integers
    times: dict[str, Any]
    memory: Memory
    grad_reduce: Floats
    optimizer: Floats

    @classmethod
    def of(cls, costs: Costs, layout: Layout, layers: dict[str, Floats], edges: Integers) -> "Chunks":
        placement, layers = layout.placement, _as_run(layers, layout, edges)

        def by_chunk(column: str) -> Floats:
            return np.add.reduceat(layers[column], edges[:-1])

        def by_rank(column: str) -> Floats:
            return np.bincount(placement, by_chunk(column)).astype(float)

        names = ("forward", "backward", "backward_input", "backward_weight", "recompute")
        times: dict[str, Any] = {name: by_chunk(f"{name}_ms") for name in names}
        activation, kept = by_chunk("activation_bytes"), by_chunk("kept_bytes")
        if costs.buffers_transfers:
            # A later chunk whose input needs no gradient does its whole backward in I.
            whole = layers["backward_input_ms"][edges[:-1]] == 0
            times["backward_input"][whole], times["backward_weight"][whole] = times["backward"][whole], 0.0
            # Nothing needs the first chunk's input gradient, so PyTorch leaves its whole backward to W.
            times["backward_input"][0], times["backward_weight"][0], kept[0] = 0.0, times["backward"][0], activation[0]
        sent = layers["output_bytes"][edges[1:-1] - 1]
        times |= {"transfer": costs.transfer_ms(sent, placement, layout), "gap": costs.gap_ms}

        resident = by_rank("resident_bytes")
        if costs.buffers_transfers:
            for side in (placement[:-1], placement[1:]):
                resident += np.bincount(side, 2 * layout.microbatches * sent, layout.ranks)
        workspace = np.maximum.reduceat(layers["workspace_bytes"], edges[:-1]) + by_chunk("accumulating_bytes")
        memory = Memory(activation, kept, workspace, resident)
        beside = np.bincount(placement, times["forward"] + times["backward"]) * reducing_for(
            layout, layout.chunks_per_rank
        )
        reduction = costs.reduction_ms(by_rank("reduce_ms"), beside, layout)
        return cls(edges, placement, times, memory, reduction, by_rank("optimizer_ms"))

    def tables(self) -> Times:
        return checked_times(self.placement, True, **self.times)


def _as_run(layers: dict[str, Floats], layout: Layout, edges: Integers) -> dict[str, Floats]:
    """Apply what depends on the schedule and on the cuts: hidden all-to-alls, and recomputing only some layers."""
    if paired := layout.paired_share(layout.schedule, layout.chunks_per_rank):
        hidden = paired * layers["hidden_ms"]
        layers = layers | {name: layers[name] - hidden for name in ("forward_ms", "backward_ms", "backward_input_ms")}
    if layout.recompute_layers:
        firsts = np.repeat(np.maximum(edges[:-1], 1), np.diff(edges))
        whole = np.arange(edges[-1]) - firsts >= layout.recompute_layers
        whole[-1] = True  # Megatron recomputes multi-token layers only along with all the others
        held = layers["activation_bytes"] + whole * layers["spared_bytes"]
        layers = layers | {"recompute_ms": layers["recompute_ms"] * ~whole, "activation_bytes": held}
    return layers


def reducing_for(layout: Layout, chunks_per_rank: int) -> float:
    """Return beside how many microbatches a rank can reduce gradients and gather weights.

    That is its last backward and its first forward. With several chunks, all but one finish a round earlier.
    """
    return max(1.0, min(layout.ranks, layout.microbatches) * (1 - 1 / chunks_per_rank))


def work_of(layers: dict[str, Floats], layout: Layout) -> Floats:
    """Return each layer's time for one microbatch, forward and back."""
    backward = layers["backward_ms"]
    if layout.splits_backward and layout.schedule != "dualpipe-v":
        backward = layers["backward_input_ms"] + layers["backward_weight_ms"]
    return layers["forward_ms"] + backward + layers["recompute_ms"] * (not layout.recompute_layers)


def even_edges(costs: Costs, chunks: int) -> Integers | None:
    """Give each chunk as many transformer layers as the next, and the embedding and head to the two ends."""
    body = len(costs.layer_names) - 2
    if not costs.has_ends or body < chunks or body % chunks:
        return None
    edges = 1 + np.arange(chunks + 1) * (body // chunks)
    edges[0], edges[-1] = 0, body + 2
    return edges


def balanced_edges(work: Floats, placement: Integers) -> Integers:
    """Cut the layers so that the busiest rank has little to do, and after that so that the chunks are alike."""
    total = np.concatenate([[0], np.cumsum(work)])
    chunks, layers = len(placement), len(work)
    index = np.arange(chunks + 1)
    nearest = np.searchsorted((total[:-1] + total[1:]) / 2, total[-1] * index / chunks)
    edges = np.maximum.accumulate(np.clip(nearest - index, 0, layers - chunks)) + index
    edges[0], edges[-1] = 0, layers
    return _descend(edges, placement, total, np.zeros_like(total), np.zeros_like(total), np.zeros(chunks), np.inf)


def fitting_edges(
    chunks: Chunks, layers: dict[str, Floats], work: Floats, schedule: Schedule, limit: float
) -> Integers:
    """Move layers off the ranks that overflow, at the least cost in balance."""
    during, _ = chunks.memory.levels(schedule)
    peaks = np.array([np.argmax(own) for own in schedule.by_rank(during)]) + schedule.bounds[:-1]
    before = np.arange(len(schedule)) < peaks[chunks.placement[schedule.chunk]]
    before[peaks] = schedule.kind[peaks] == FORWARD
    in_flight = np.bincount(schedule.chunk, Memory().changes(schedule.chunks)[0].take(schedule.cell) * before)
    total, activation, resident = (
        np.concatenate([[0], np.cumsum(column)])
        for column in (work, layers["activation_bytes"], layers["resident_bytes"])
    )
    counted = np.bincount(
        chunks.placement, np.diff(activation[chunks.edges]) * in_flight + np.diff(resident[chunks.edges])
    )
    room = limit - (during[peaks] - counted)
    return _descend(chunks.edges, chunks.placement, total, activation, resident, in_flight.astype(float), room)


def _descend(
    edges: Integers,
    placement: Integers,
    work: Floats,
    activation: Floats,
    resident: Floats,
    in_flight: Floats,
    room: Any,
) -> Integers:
    """Take a layer from a chunk of the worst rank and give one to any other chunk, while that helps.

    The costs are running sums over the layers.
    """
    index = np.arange(len(edges))
    to_ranks = np.argsort(placement, kind="stable").reshape(int(placement.max()) + 1, -1)
    scale = max(work[-1], 1e-300)

    def judge(options: Integers) -> tuple[Floats, Floats, Floats]:
        each = np.diff(work[options]) / scale
        held = np.diff(activation[options]) * in_flight + np.diff(resident[options])
        load, excess = each[:, to_ranks].sum(2), np.maximum(held[:, to_ranks].sum(2) - room, 0)
        scores = [excess.sum(1).round(), load.max(1), (load**2).sum(1), (each**2).sum(1)]
        return np.round(scores, 10), load, excess

    for _ in range(len(work)):
        _, load, excess = judge(edges[None])
        givers = to_ranks[(excess if excess.any() else load).argmax()]
        # Enough choices for any pipeline that people run, and a bound on the cost for those that they do not.
        givers = givers[np.diff(edges)[givers] > 1][:8]
        takers = index[: -1 : 1 + len(edges) // 256]
        moves = (index > takers[:, None]).astype(np.intp) - (index > givers[:, None, None])
        options = np.concatenate([edges[None], edges + moves.reshape(-1, len(edges))])
        best = np.lexsort(judge(options)[0][::-1])[0]
        if best == 0:
            break
        edges = options[best]
    return edges
