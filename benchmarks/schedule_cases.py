"""The schedule simulator's cases. Both sides make an interleaved order, and then time it."""

from collections.abc import Iterator
from functools import partial

from benchmarks import schedule_baseline
from benchmarks.harness import Case, Clock
from benchmarks.schedule_baseline import BACKWARD, COMM, FORWARD

# Ranks, chunks a rank, and microbatches.
_SHAPE = (64, 4, 1024)
_SAMPLES = 100


def cases() -> Iterator[Case]:
    peer = "MindSpeed's procedure, rewritten"
    yield Case("schedule-samples", peer, partial(_ours, _SAMPLES), partial(_theirs, _SAMPLES), 800, rounds=3, warm_up=0)
    yield Case("schedule-once", peer, partial(_ours, 1), partial(_theirs, 1), rounds=3, warm_up=0, on_request=True)


def _ours(samples: int, clock: Clock) -> None:
    from schedule_model import Noise, make_schedule, simulate

    ranks, local, microbatches = _SHAPE
    noise = Noise(jitter=0.05, samples=samples) if samples > 1 else None
    for _ in clock:
        schedule = make_schedule("interleaved-1f1b", ranks, local, microbatches=microbatches)
        result = simulate(schedule, FORWARD, BACKWARD, comm=COMM, send="blocking", noise=noise)
        clock.results["makespan"] = result.makespan


def _theirs(samples: int, clock: Clock) -> None:
    for _ in clock:
        clock.results["makespan"] = schedule_baseline.makespan(*_SHAPE)
    # Its samples are so many runs of this same simulation, a quarter of an hour in all.
    clock.record.seconds[:] = [seconds * samples for seconds in clock.record.seconds]
