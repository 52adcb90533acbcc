"""Times and sizes that no order can go under, which spare a search most of its simulations."""

import numpy as np

from schedule_model.checks import Floats
from schedule_model.costs.base import Costs
from schedule_model.planning.chunking import Chunks, work_of
from schedule_model.planning.layout import Layout
from schedule_model.schedule import BACKWARD, FORWARD, INPUT, WEIGHT


def least_time_uncut(costs: Costs, layout: Layout, layers: dict[str, Floats]) -> float:
    """Bound the step over every partition."""
    # Splitting may be measured as faster than the whole backward, and some chunks of a split order stay whole.
    work = work_of(layers, layout)
    if layout.splits_backward:
        halves = layers["backward_input_ms"] + layers["backward_weight_ms"]
        work = layers["forward_ms"] + layers["recompute_ms"] + np.minimum(layers["backward_ms"], halves)
    ranks = layout.ranks
    # Of the k * ranks + 1 largest layers, some rank has k + 1.
    total = np.concatenate([[0], np.cumsum(np.sort(work)[::-1])])
    more = np.arange((len(work) - 1) // ranks + 1)
    crowded = (total[more * ranks + 1] - total[more * ranks - more]).max()
    # The average rank bounds the slowest, whatever each one's share of the reduction.
    reduction = costs.reduction_ms(layers["gradient_bytes"].sum(keepdims=True) / ranks, layout)[0]
    busiest = max(layout.microbatches * crowded, layout.microbatches * total[-1] / ranks + reduction)
    return float(busiest + layers["optimizer_ms"].sum() / ranks)


def least_memory_uncut(layout: Layout, layers: dict[str, Floats]) -> float:
    """Bound the fullest rank's peak over every partition."""
    in_flight = layout.microbatches if layout.schedule in ("gpipe", "looped-bfs") else 1
    return float(layers["resident_bytes"].sum() + in_flight * layers["activation_bytes"].sum()) / layout.ranks


def least_time(layout: Layout, chunks: Chunks) -> float:
    """Bound the step: a rank waits for the first microbatch, works without a pause, and the last gradient goes home."""
    times, ranks = chunks.tables(), layout.ranks
    compute, gap = times.compute, times.pause.min()
    backward = compute[BACKWARD] + gap
    if layout.splits_backward:
        halves = compute[INPUT] + compute[WEIGHT] + 2 * gap
        backward = np.minimum(backward, halves) if layout.schedule == "dualpipe-v" else halves
    # An overlapped pair has no gap within it.
    each = compute[FORWARD] + backward + gap * (layout.schedule != "dualpipe-v")
    busy = layout.microbatches * np.bincount(chunks.placement, each) - gap
    # In every placement, chunk r is the first of rank r.
    passing = compute[FORWARD, : ranks - 1] + times.arrival[FORWARD, 1:ranks]
    ends = np.concatenate([[0], np.cumsum(passing)]) + busy
    reduced = ends + chunks.grad_reduce
    if not layout.splits_backward:
        returning = compute[BACKWARD, : ranks - 1] + times.arrival[BACKWARD, : ranks - 1]
        reduced = np.maximum(reduced, ends + np.concatenate([[0], np.cumsum(returning)]) + chunks.grad_reduce[0])
    return float(reduced.max() + chunks.optimizer.max())
