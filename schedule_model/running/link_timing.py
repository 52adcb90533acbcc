"""Measure the runtime's gap and the link's latency inside a real pipeline. A ping-pong shows less of both."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from schedule_model.costs.base import LayerCost, ring_share
from schedule_model.costs.measured import Link
from schedule_model.graph import Graph
from schedule_model.orders import make_schedule
from schedule_model.running.launch import gathered
from schedule_model.running.layered import LayeredModel, Setting, Tensors, as_tensors
from schedule_model.running.pipeline import Clock, Pipeline, aligned, typical

_PROBE_BYTES = 2**23
_MICROBATCHES = 6


def time_link(
    model: LayeredModel,
    costs: list[LayerCost],
    inputs: list[Tensors],
    setting: Setting,
    device: torch.device,
    rounds: int,
) -> tuple[float, Link | None]:
    """Return the gap and the link, from a pipeline of the two heaviest neighbouring layers. All ranks call it."""
    ranks, rank = dist.get_world_size(), dist.get_rank()
    if len(costs) < 2:
        return 0.0, None if ranks == 1 else Link(0.0, *_rates(device))
    first = int(np.argmax([min(pair[0].backward_ms, pair[1].backward_ms) for pair in pairwise(costs)]))
    pair = LayeredModel(list(model.layers.values())[first : first + 2], inputs[first], torch.zeros(1), _any_loss)
    # The first and the last rank, so that under torchrun the link is one between nodes.
    members = sorted({0, ranks - 1})
    group: Any = dist.new_group(members)
    schedule = make_schedule("interleaved-1f1b", len(members), 2 // len(members), microbatches=_MICROBATCHES)
    steps = []
    if rank in members:
        pipeline = Pipeline(pair, [range(1), range(1, 2)], schedule, setting, device, group)
        pipeline.warm_up()
        for _ in range(max(2, rounds // 2)):
            dist.barrier(group)
            pipeline.clock.restart()
            pipeline.step()
            steps.append((pipeline.clock.origin, pipeline.clock.read()))
        pipeline.chunks.zero_grad()
        pipeline.chunks.cpu()

    source, gaps, waits = Graph(schedule).source, [], []
    for step in zip(*filter(None, gathered(steps)), strict=True):
        start, end = np.concatenate(aligned(*zip(*step, strict=True))).reshape(-1, 2).T
        free, sent = np.roll(end, 1), np.append(end, -np.inf)[source]
        free[schedule.bounds[:-1]] = -np.inf
        gaps += (start - free)[np.isfinite(free) & (sent <= free)].tolist()
        waits += (start - sent)[sent > free].tolist()
    gap = max(0.0, float(typical(gaps)))
    if ranks == 1:
        return gap, None
    bandwidth, reduce_bandwidth = _rates(device)
    latency = float(typical(waits)) - costs[first].output_bytes / bandwidth / 1e6
    return gap, Link(max(0.0, latency), bandwidth, reduce_bandwidth)


def _any_loss(output: Any, target: Tensor) -> Tensor:
    return torch.stack([part.float().mean() for part in as_tensors(output, "outputs")]).sum()


def _rates(device: torch.device) -> tuple[float, float]:
    """Return the GB/s of a transfer, and of an all-reduce."""
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    tensor = torch.zeros(_PROBE_BYTES // 4 * (8 if device.type == "cuda" else 1), device=device)

    def there_and_back() -> None:
        if rank == 0:
            dist.send(tensor, last)
            dist.recv(tensor, last)
        elif rank == last:
            dist.recv(tensor, 0)
            dist.send(tensor, 0)

    def rate(exchange: Callable[[], Any], passes: float) -> float:
        clock = Clock(device)
        for _ in range(8):
            exchange()
            clock.mark()
        return gathered(passes * tensor.nbytes / max(float(np.median(np.diff(clock.read()))), 1e-6) / 1e6)[0]

    return rate(there_and_back, 2), rate(lambda: dist.all_reduce(tensor), ring_share(last + 1))
