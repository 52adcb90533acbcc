"""Times and sizes that no order can go under, which spare a search most of its simulations."""

import math

import numpy as np

from schedule_model.checks import Floats
from schedule_model.costs.base import Costs
from schedule_model.orders import SPLIT
from schedule_model.planning.chunking import Chunks, reducing_for
from schedule_model.planning.layout import Layout
from schedule_model.schedule import BACKWARD, FORWARD, INPUT, WEIGHT
from schedule_model.zero_bubble import SEARCHED


class Uncut:
    """The sums over a layout's layers, from which follow its bounds under any schedule and partition."""

    def __init__(self, costs: Costs, layout: Layout, layers: dict[str, Floats]) -> None:
        self.costs, self.layout, self.layers = costs, layout, layers
        self.ranks, self.microbatches = layout.ranks, layout.microbatches
        table = np.array(list(layers.values()))
        self.total = dict(zip(layers, table.sum(1).tolist(), strict=True))
        self.last = dict(zip(layers, table[:, -1].tolist(), strict=True))
        self.body = table.shape[1] - 2 * costs.has_ends
        # What a head holds is in flight far less often than what a layer does.
        self.ends = self.last["activation_bytes"] * costs.has_ends
        self.workspace = float(layers["workspace_bytes"][table.shape[1] // 2])
        self._work: dict[tuple[bool, float], tuple[float, float]] = {}
        self._transfer: float | None = None

    def least_bytes(self, schedule: str) -> float:
        """Bound the fullest rank's peak."""
        held = self.microbatches if schedule in ("gpipe", "looped-bfs") else 1
        last = self.last["resident_bytes"] + held * self.last["activation_bytes"]
        return float(max((self.total["resident_bytes"] + held * self.total["activation_bytes"]) / self.ranks, last))

    def times(self, schedule: str, local: int, limit: float, fewest: bool = False) -> tuple[float, float]:
        """Return a bound on the step, and what a closed formula expects of it, which only sets a search's order.

        An expected overflow lengthens the second. With `fewest`, as few layers of a chunk are recomputed as fit.
        """
        ranks, microbatches, total, layout = self.ranks, self.microbatches, self.total, self.layout
        family = SEARCHED.get(schedule, schedule)
        split = family in SPLIT
        work, crowded = self._loads(split, layout.paired_share(schedule, local))
        # The average rank bounds the slowest, whatever each one's share of the reduction.
        beside = (total["forward_ms"] + total["backward_ms"]) / ranks * reducing_for(layout, local)
        reduction = self.costs.reduction_ms(total["reduce_ms"] / ranks, beside, layout)
        least = max(microbatches * crowded, microbatches * work / ranks + reduction)
        if not split:
            # One microbatch passes every layer; and with one chunk, a rank waits for all before it, twice.
            least = max(least, work / (1 - (1 - 1 / microbatches) ** ranks) if local == 1 else work)
        optimizer = total["optimizer_ms"] / ranks

        each = self.body / (ranks * local)
        first, mean = (
            min(flying, microbatches * local) / (ranks * local)
            for flying in _in_flight(family, ranks, local, microbatches)
        )
        activation = total["activation_bytes"] - self.ends
        fixed = (total["resident_bytes"] + self.ends) / ranks + self.workspace
        if layout.recompute_layers:
            needed = 1 - ((limit - fixed) / first - activation) / (total["spared_bytes"] or 1)
            share = min(1.0, (math.ceil(max(1, needed * each)) if fewest else layout.recompute_layers) / each)
            activation += (1 - share) * total["spared_bytes"]
            work, crowded = work + share * total["recompute_ms"], crowded + share * total["recompute_ms"] / ranks
        # The last rank puts off the most weight steps, each of which may hold more than its forward did.
        late = (
            split * (ranks - 1) * (1 + (family == "zb-h2")) / (ranks * local) * max(0, total["kept_bytes"] - activation)
        )
        chunk, transfer = max(crowded, work / ranks) * math.ceil(each) / each / local, self._transfer_ms()
        filling = (ranks - 1) * (chunk * (1 / 3 if split else 1) + 2 * transfer)
        busy = microbatches * max(crowded, work / ranks) + filling
        chain = work * (2 / 3 if split else 1) + 2 * transfer * (ranks * local - 1) + (microbatches - 1) * chunk
        # Layers can move off the fullest rank at some cost, but not if the others are as full.
        overflow = max(1, (fixed + first * activation + late) / limit) ** 0.5
        overflow *= max(1, (fixed + mean * activation + late / 2) / limit) ** 6
        return least + optimizer, (max(busy, chain, least) + reduction + optimizer) * overflow

    def _transfer_ms(self) -> float:
        if self._transfer is None:
            ends = np.array([0, self.ranks - 1])
            self._transfer = float(self.costs.transfer_ms(self.layers["output_bytes"][:1], ends, self.layout)[0])
        return self._transfer

    def _loads(self, split: bool, paired: float) -> tuple[float, float]:
        """Return a microbatch's least work over all layers, and the least that the busiest rank has of it."""
        if (split, paired) not in self._work:
            layers, ranks, backward = self.layers, self.ranks, self.layers["backward_ms"]
            if split:
                # Splitting may be measured as faster than the whole backward, and some chunks stay whole.
                backward = np.minimum(backward, layers["backward_input_ms"] + layers["backward_weight_ms"])
            work = layers["forward_ms"] + backward - 2 * paired * layers["hidden_ms"]
            if not self.layout.recompute_layers:
                work += layers["recompute_ms"]
            # Of the k * ranks + 1 largest layers, some rank has k + 1.
            total = np.concatenate([[0], np.cumsum(np.sort(work)[::-1])])
            more = np.arange((len(work) - 1) // ranks + 1)
            self._work[split, paired] = (
                float(total[-1]),
                float((total[more * ranks + 1] - total[more * ranks - more]).max()),
            )
        return self._work[split, paired]


def _in_flight(family: str, ranks: int, local: int, microbatches: int) -> tuple[float, float]:
    """Return about how many chunk-microbatches the first rank holds, and the average rank."""
    if family in ("gpipe", "looped-bfs"):
        return microbatches * local, microbatches * local
    if family in ("1f1b", "interleaved-1f1b"):
        return (ranks, (ranks + 1) / 2) if local == 1 else (ranks * local + ranks - 1, ranks * local)
    most = ranks * local + {"zb-h2": ranks - 1, "dualpipe-v": 1}.get(family, 0)
    return most, most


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
