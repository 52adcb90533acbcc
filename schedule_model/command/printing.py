"""Results and plans as text."""

import os
import sys
from itertools import groupby
from pathlib import Path

from schedule_model.planning.plans import Plan
from schedule_model.result import Result
from schedule_model.wording import size_text, table, time_text, wrapped


def show(text: str) -> None:
    """Print, and go on if the reader has left, as `head` does: there may be files still to write."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def result_text(result: Result, shows_memory: bool) -> str:
    schedule = result.schedule

    def time(value: float) -> str:
        return time_text(value, result.physical)

    def rough(value: float) -> str:
        return time(float(f"{value:.5g}"))

    lines = [
        f"{schedule.name}: {schedule.ranks} ranks, {schedule.chunks} chunks, {schedule.microbatches} microbatches",
        f"step time     {time(result.step_time)}",
        f"makespan      {time(result.makespan)}, with a bubble of {time(result.bubble)} ({result.bubble_rate:.2%})",
        f"longest span  {time(result.longest_span)}, with a bubble of {result.span_bubble_rate:.2%}",
    ]
    if result.samples is not None:
        quantiles = ", ".join(f"{share:.0%} {rough(result.quantile(share))}" for share in (0.05, 0.5, 0.95, 0.99))
        lines.append(f"quantiles     {quantiles}, of {len(result.samples):,} noisy steps")
    columns = {
        "rank": [str(rank) for rank in range(schedule.ranks)],
        "first start": list(map(time, result.start[schedule.bounds[:-1]])),
        "last end": list(map(time, result.rank_ends)),
        "busy": list(map(time, result.busy)),
        "in flight": list(map(str, result.peak_in_flight)),
    }
    if shows_memory:
        columns["peak memory"] = [size_text(peak, result.physical) for peak in result.peak_memory]
    return "\n".join([*lines, "", table(list(columns), list(zip(*columns.values(), strict=True)), left=())])


def plan_text(plan: Plan) -> str:
    layout = plan.layout
    runs = [(size, len(list(same))) for size, same in groupby(layout.partition)]
    sizes = ", ".join(
        f"{size} ({times} times)" if times > 3 else ", ".join([str(size)] * times) for size, times in runs
    )
    ends = ", counting the embedding and the head" if plan.costs.has_ends else ""
    lines = [
        plan.costs.description,
        layout.summary(),
        f"{layout.microbatches} microbatches; layers in each chunk{ends}: {sizes}",
    ]
    return wrapped(lines)
