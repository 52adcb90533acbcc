"""The schedule simulator's cases. Both sides make an interleaved order, and then time it."""

from collections.abc import Iterator, Sequence
from functools import partial

from benchmarks import schedule_baseline
from benchmarks.harness import Case, Clock
from benchmarks.schedule_baseline import BACKWARD, COMM, FORWARD

# Ranks, chunks a rank, and microbatches.
_LARGE, _SMALL = (64, 4, 1024), (8, 2, 64)
_SAMPLES = 100


def cases() -> Iterator[Case]:
    yield _case("schedule-once", 60, _LARGE, 1, on_request=False)
    yield _case("schedule-samples", 800, _LARGE, _SAMPLES)
    yield _case("schedule-small-samples", 150, _SMALL, _SAMPLES)
    yield _case("schedule-small-once", 10, _SMALL, 1)


def _case(name: str, target: float, shape: Sequence[int], samples: int, on_request: bool = True) -> Case:
    # A turn of one small simulation would mostly time a process waking up.
    repeats, rounds, warm_up = (1, 3, 0) if shape == _LARGE else (100, 9, 1)
    ours, theirs = (partial(side, shape, samples, repeats) for side in (_ours, _theirs))
    peer = "MindSpeed's procedure, rewritten" + f", one run's time multiplied by {samples}" * (samples > 1)
    return Case(name, peer, ours, theirs, target, rounds=rounds, warm_up=warm_up, on_request=on_request)


def _ours(shape: Sequence[int], samples: int, repeats: int, clock: Clock) -> None:
    from schedule_model import Noise, make_schedule, simulate

    ranks, local, microbatches = shape
    noise = Noise(jitter=0.05, samples=samples) if samples > 1 else None
    for _ in clock:
        for _ in range(repeats):
            schedule = make_schedule("interleaved-1f1b", ranks, local, microbatches=microbatches)
            result = simulate(schedule, FORWARD, BACKWARD, comm=COMM, send="blocking", noise=noise)
            clock.results["makespan"] = result.makespan


def _theirs(shape: Sequence[int], samples: int, repeats: int, clock: Clock) -> None:
    for _ in clock:
        for _ in range(repeats):
            clock.results["makespan"] = schedule_baseline.makespan(*shape)
    # Its samples are so many runs of this same simulation, which would take ten minutes a round at the large shape.
    clock.record.seconds[:] = [seconds * samples for seconds in clock.record.seconds]
