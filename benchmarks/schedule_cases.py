"""The schedule simulator's cases. Both sides make an interleaved order, and then time it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from benchmarks import schedule_baseline
from benchmarks.harness import Case, Clock
from benchmarks.schedule_baseline import BACKWARD, COMM, FORWARD

# Ranks, chunks a rank, and microbatches.
_LARGE, _SMALL = (64, 4, 1024), (8, 2, 64)
_SAMPLES = 100


def cases() -> Iterator[Case]:
    def case(name: str, target: float, shape: Sequence[int], samples: int, on_request: bool = True) -> Case:
        ours, theirs = (partial(side, shape, samples) for side in (_ours, _theirs))
        rounds: dict[str, Any] = {"rounds": 3, "warm_up": 0} if shape == _LARGE else {"rounds": 51, "warm_up": 3}
        return Case(name, "MindSpeed's procedure, rewritten", ours, theirs, target, on_request=on_request, **rounds)

    yield case("schedule-samples", 800, _LARGE, _SAMPLES, on_request=False)
    yield case("schedule-once", 30, _LARGE, 1)
    yield case("schedule-small-samples", 150, _SMALL, _SAMPLES)
    yield case("schedule-small-once", 10, _SMALL, 1)


def _ours(shape: Sequence[int], samples: int, clock: Clock) -> None:
    from schedule_model import Noise, make_schedule, simulate

    ranks, local, microbatches = shape
    noise = Noise(jitter=0.05, samples=samples) if samples > 1 else None
    for _ in clock:
        schedule = make_schedule("interleaved-1f1b", ranks, local, microbatches=microbatches)
        result = simulate(schedule, FORWARD, BACKWARD, comm=COMM, send="blocking", noise=noise)
        clock.results["makespan"] = result.makespan


def _theirs(shape: Sequence[int], samples: int, clock: Clock) -> None:
    for _ in clock:
        clock.results["makespan"] = schedule_baseline.makespan(*shape)
    # Its samples are so many runs of this same simulation, which would take ten minutes a round at the large shape.
    clock.record.seconds[:] = [seconds * samples for seconds in clock.record.seconds]
