"""Simulate one training step of a schedule."""

import numpy as np

from schedule_model.checks import Floats, amount, amounts, choice
from schedule_model.errors import UserError
from schedule_model.graph import Graph
from schedule_model.noise import Noise, sample_ends
from schedule_model.result import Result
from schedule_model.schedule import Schedule
from schedule_model.times import Matrix, Values, checked_memory, checked_times

PAIRS = ("separate", "sequential", "atomic")


def simulate(
    schedule: Schedule,
    forward: Values,
    backward: Values | None = None,
    *,
    backward_input: Values | None = None,
    backward_weight: Values | None = None,
    recompute: Values = 0.0,
    comm: Matrix = 0.0,
    transfer: Values = 0.0,
    send: str = "overlapped",
    gap: float = 0.0,
    pairs: str = "separate",
    pair_cost: float = 1.0,
    grad_reduce: Values = 0.0,
    optimizer: Values = 0.0,
    slowdown: Values = 1.0,
    activation: Values = 1.0,
    activation_kept: Values | None = None,
    workspace: Values = 0.0,
    resident: Values = 0.0,
    noise: Noise | None = None,
) -> Result:
    """Start every action as early as its input and its rank allow.

    Times are in any one unit, and so are sizes. Each is one number, or a value for each chunk unless said otherwise.

    Args:
        schedule: From `make_schedule` or `Schedule.parse`.
        forward: The time of F.
        backward: The time of B, by default that of I and W together.
        backward_input: The time of I, which a split schedule needs.
        backward_weight: The time of W, likewise.
        recompute: Added to each B and I.
        comm: The time of a transfer between ranks: a number, or a matrix [sender][receiver].
        transfer: Added to `comm`, for each boundary between chunks. For tensors of differing sizes.
        send: "blocking" keeps the sender busy during its transfer, and "overlapped" does not.
        gap: The runtime's time between two actions of a rank.
        pairs: The halves of an OVERLAP_F_B are "separate" actions; or "sequential", with both outputs sent after the
            second, as in PyTorch; or "atomic", which also waits for both inputs.
        pair_cost: The time of a pair, as a share of its halves' sum.
        grad_reduce: For each rank, its gradient reduction, after its last action.
        optimizer: For each rank, its optimizer step, once all have reduced.
        slowdown: For each rank, a factor on its actions' times.
        activation: The memory that a forward leaves for its backward.
        activation_kept: The memory held between I and W, by default `activation`.
        workspace: Further memory while a B or I runs.
        resident: For each rank, the memory that it always holds.
        noise: Also draw noisy steps, for `Result.samples` and `Result.quantile`.

    Raises:
        DeadlockError: The order cannot run.
        UserError: A value is out of range, or a list has the wrong length.
    """
    if not isinstance(schedule, Schedule):
        raise UserError(f"schedule is a {type(schedule).__name__}; make one with make_schedule or Schedule.parse.")
    times = checked_times(
        schedule.placement,
        schedule.splits_backward,
        forward=forward,
        backward=backward,
        backward_input=backward_input,
        backward_weight=backward_weight,
        recompute=recompute,
        comm=comm,
        transfer=transfer,
        send=send,
        gap=gap,
        slowdown=slowdown,
    )
    memory = checked_memory(schedule.placement, activation, activation_kept, workspace, resident)
    reduction = amounts("grad_reduce", grad_reduce, (schedule.ranks,), "rank")
    update = amounts("optimizer", optimizer, (schedule.ranks,), "rank")
    choice("pairs", pairs, PAIRS)
    amount("pair_cost", pair_cost, most=10, positive=True)
    if noise is not None:
        if not isinstance(noise, Noise):
            raise UserError(f"noise is {noise!r}; give a Noise, such as Noise(jitter=0.05).")
        noise.check_size(len(schedule))

    graph = Graph(schedule, hold_pairs=pairs != "separate")
    duration, arrival, pause = (table.take(schedule.cell) for table in (times.compute, times.arrival, times.pause))
    first, second = schedule.pairs, schedule.pairs + 1
    duration[first] *= pair_cost
    duration[second] *= pair_cost
    timed = duration if pairs == "separate" else _joined(schedule, duration, pause, gap, atomic=pairs == "atomic")
    start = graph.starts(np.append(timed, 0.0)[graph.after] + arrival, timed + pause)
    if pairs == "atomic":
        start[first] = start[second]
        start[second] += duration[first]

    samples = None
    if noise is not None:
        samples = (sample_ends(graph, timed, arrival, pause, noise) + reduction[:, None]).max(0) + update.max()
    return Result(schedule, start, duration, reduction, update, memory, samples)


def _joined(schedule: Schedule, duration: Floats, pause: Floats, gap: float, atomic: bool) -> Floats:
    """Move each pair's first send behind its second half, and if it is atomic, its first half's work too."""
    first, second = schedule.pairs, schedule.pairs + 1
    pause[second] += pause[first] - gap
    pause[first] = 0
    if not atomic:
        return duration
    timed = duration.copy()
    timed[second] += timed[first]
    timed[first] = 0
    return timed
