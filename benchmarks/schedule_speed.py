"""Time what has no peer: the simulator as schedules grow, the planner, and the command's start.

python -m benchmarks.schedule_speed
"""

import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from statistics import median

from schedule_model import Device, ShapeCosts, Transformer, make_schedule, plan, simulate
from tests.reference.modern.runs import shape_of


def _seconds(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    return median(timeit.repeat(work, timer=clock, number=1, repeat=3))


def _simulate(microbatches: int) -> None:
    simulate(make_schedule("interleaved-1f1b", 64, 4, microbatches=microbatches), 1, 2, comm=0.3, send="blocking")


def main() -> None:
    for microbatches in (64, 256, 1024, 4096):
        actions, seconds = 2 * 256 * microbatches, _seconds(partial(_simulate, microbatches))
        print(f"{actions:9,} actions: {seconds / actions * 1e9:.0f} ns each")
    costs = ShapeCosts(Transformer(96, 12288, 96, 2048), Device.load("a100-80gb"))
    print(f"planning 175B on 1,024 GPUs: {_seconds(partial(plan, costs, 1024, 1536), time.process_time):.2f} CPU s")
    costs = ShapeCosts(shape_of("deepseek-v3", sequence_length=4096), Device.load("h800-80gb"))
    print(f"planning DeepSeek-V3 on 2,048: {_seconds(partial(plan, costs, 2048, 15_360), time.process_time):.2f} CPU s")
    options = "schedule simulate --schedule 1f1b --ranks 4 --microbatches 8 --forward 1 --backward 2"
    command = partial(subprocess.run, [sys.executable, "-m", "cli", *options.split()], check=True, capture_output=True)
    print(f"`schedule simulate`, start to end: {_seconds(command):.2f} s")


if __name__ == "__main__":
    main()
