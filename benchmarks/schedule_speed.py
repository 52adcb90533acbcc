"""Time the simulator against MindSpeed's procedure, the planner, and the command's start.

python -m benchmarks.schedule_speed

The baseline stands in for MindSpeed's `TimeCostBlack`. It follows that procedure: named jobs in a dictionary, and
passes over the ranks that each try one more job. It gives the corrected time, and 100 samples are 100 simulations.
Both sides make the order and then time it.
"""

import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter

import numpy as np

from schedule_model import Device, Noise, ShapeCosts, Transformer, make_schedule, plan, simulate

FORWARD, BACKWARD, COMM = 1000.0, 2000.0, 300.0


def baseline_orders(ranks: int, local: int, microbatches: int) -> list[list[str]]:
    orders = []
    for rank in range(ranks):
        own = range(rank, ranks * local, ranks)
        groups = [range(first, min(first + ranks, microbatches)) for first in range(0, microbatches, ranks)]
        forwards = [f"{chunk}F:{number}" for group in groups for chunk in own for number in group]
        backwards = [f"{chunk}B:{number}" for group in groups for chunk in own[::-1] for number in group]
        warm = min(len(forwards), ranks - 1 - rank if local == 1 else 2 * (ranks - 1 - rank) + (local - 1) * ranks)
        steady = [job for pair in zip(forwards[warm:], backwards, strict=False) for job in pair]
        orders.append(forwards[:warm] + steady + backwards[len(forwards) - warm :])
    return orders


def baseline(ranks: int, local: int, microbatches: int) -> float:
    orders, chunks = baseline_orders(ranks, local, microbatches), range(ranks * local)
    chain = [f"{chunk}F" for chunk in chunks] + [f"{chunk}B" for chunk in chunks[::-1]]
    home = {link: int(link[:-1]) % ranks for link in chain}
    matrix = [[COMM * (sender != receiver) for receiver in range(ranks)] for sender in range(ranks)]
    length = {
        f"{link}:{number}": FORWARD if "F" in link else BACKWARD for link in chain for number in range(microbatches)
    }
    start: dict[str, float | None] = dict.fromkeys(length)

    def delivered(job: str) -> float | None:
        link = job.split(":")[0]
        onward = chain[min(chain.index(link) + 1, len(chain) - 1)]
        began = start[job]
        return None if began is None else began + length[job] + matrix[home[link]][home[onward]]

    done = [0] * ranks
    while done != [len(order) for order in orders]:
        for rank, order in enumerate(orders):
            if done[rank] < len(order):
                link, number = order[done[rank]].split(":")
                place = chain.index(link)
                free = delivered(order[done[rank] - 1]) if done[rank] else 0.0
                ready = delivered(f"{chain[place - 1]}:{number}") if place else 0.0
                if free is not None and ready is not None:
                    start[order[done[rank]]] = max(free, ready)
                    done[rank] += 1
    return max((start[order[-1]] or 0.0) + length[order[-1]] for order in orders)


def ours(ranks: int, local: int, microbatches: int, noise: Noise | None = None) -> float:
    schedule = make_schedule("interleaved-1f1b", ranks, local, microbatches=microbatches)
    return simulate(schedule, FORWARD, BACKWARD, comm=COMM, send="blocking", noise=noise).makespan


def median_seconds(works: Sequence[Callable[[], object]], repeats: int, calls: int = 1) -> list[float]:
    """The works take turns of so many calls, so that a change in the machine's pace touches all alike."""
    seconds = np.zeros((repeats, len(works)))
    for repeat, place in np.ndindex(seconds.shape):
        started = perf_counter()
        for _ in range(calls):
            works[place]()
        seconds[repeat, place] = (perf_counter() - started) / calls
    return np.median(seconds, axis=0).tolist()


def main() -> None:
    assert baseline(8, 2, 64) == ours(8, 2, 64)
    for shape, repeats, calls in (((8, 2, 64), 21, 10), ((64, 4, 1024), 3, 1)):
        works = [partial(baseline, *shape), partial(ours, *shape), partial(ours, *shape, Noise(jitter=0.05))]
        slow, one, noisy = median_seconds(works, repeats, calls)
        print(
            f"p, v, m = {shape}: baseline {slow * 1e3:.1f} ms; one simulation {one * 1e3:.2f} ms, {slow / one:.1f} "
            f"times as fast; 100 noisy samples {noisy * 1e3:.1f} ms, {100 * slow / noisy:.0f} times as fast"
        )
    for microbatches in (64, 256, 1024, 4096):
        actions, seconds = 2 * 256 * microbatches, median_seconds([partial(ours, 64, 4, microbatches)], 3)[0]
        print(f"{actions:9,} actions: {seconds / actions * 1e9:.0f} ns each")
    costs = ShapeCosts(Transformer(96, 12288, 96, 2048), Device.load("a100-80gb"))
    print(f"planning 175B on 1,024 GPUs: {median_seconds([partial(plan, costs, 1024, 1536)], 3)[0]:.2f} s")
    options = "schedule simulate --schedule 1f1b --ranks 4 --microbatches 8 --forward 1 --backward 2"
    command = partial(subprocess.run, [sys.executable, "-m", "cli", *options.split()], check=True, capture_output=True)
    print(f"`schedule simulate`, start to end: {median_seconds([command], 5)[0]:.2f} s")


if __name__ == "__main__":
    main()
