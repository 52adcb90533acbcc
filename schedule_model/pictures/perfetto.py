"""The Trace Event format, which ui.perfetto.dev and chrome://tracing open."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from schedule_model.step import Step

KIND_NAMES = ("forward", "backward", "input backward", "weight backward")
# The format counts microseconds, and our times are taken as milliseconds.
_SCALE = 1000


def trace(results: Mapping[str, Step]) -> dict[str, Any]:
    events: list[dict[str, Any]] = []
    for process, (title, result) in enumerate(results.items(), 1):
        schedule, labels = result.schedule, result.schedule.labels()
        held = result.memory.levels(schedule)[1]
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}})
        for rank, actions in enumerate(schedule.by_rank(np.arange(len(schedule)))):
            place = {"pid": process, "tid": rank + 1}
            events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": f"rank {rank}"}})
            for at in actions.tolist():
                span = _span(labels[at], KIND_NAMES[schedule.kind[at]], result.start[at], result.duration[at])
                counter = {"ph": "C", "name": f"memory of rank {rank}", "ts": span["ts"] + span["dur"]}
                events += [span | place, counter | {"pid": process, "args": {"held": float(held[at])}}]
            for name, start, length in (
                ("gradient reduction", result.rank_ends[rank], result.grad_reduce[rank]),
                ("optimizer", result.optimizer_start, result.optimizer[rank]),
            ):
                if length:
                    events.append(_span(name, name, start, length) | place)
    return {"displayTimeUnit": "ms", "traceEvents": events}


def _span(name: str, category: str, start: float, length: float) -> dict[str, Any]:
    # Whole nanoseconds, so that rounding never makes neighbours overlap, which viewers would nest or drop.
    first, end = (round(float(time) * _SCALE, 3) for time in (start, start + length))
    return {"ph": "X", "name": name, "cat": category, "ts": first, "dur": round(end - first, 3)}
