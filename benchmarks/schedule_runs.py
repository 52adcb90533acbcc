"""Predict real two-rank transformer runs under every schedule, from a profile taken beforehand. Needs an idle machine.

python -m benchmarks.schedule_runs [--model gpt2|llama] [--keep_awake] [--record FILE.json]
"""

import argparse
import json
import multiprocessing
import os
from functools import partial

import numpy as np

from schedule_model import SCHEDULES, Layout, estimate, profile, verify
from schedule_model.atomic import write_text
from schedule_model.orders import FIXED_CHUNKS_PER_RANK
from schedule_model.running.sources import from_transformers

COMMON = {"hidden_size": 256, "num_attention_heads": 4, "vocab_size": 2048, "bos_token_id": 0, "eos_token_id": 0}
MODELS = {
    "gpt2": COMMON | {"model_type": "gpt2", "num_hidden_layers": 7},
    "llama": COMMON | {"model_type": "llama", "num_hidden_layers": 7, "intermediate_size": 704},
}


def spin(core: int) -> None:
    """Take only the time that a core would have slept, and end with the benchmark."""
    os.sched_setaffinity(0, {core})
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    parent = os.getppid()
    while os.getppid() == parent:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="gpt2")
    parser.add_argument("--microbatches", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--record", help="write the profile and the measured steps here")
    parser.add_argument(
        "--keep_awake", action="store_true", help="on Linux, keep a virtual machine's cores from halting"
    )
    args = parser.parse_args()

    for core in os.sched_getaffinity(0) if args.keep_awake else ():
        multiprocessing.Process(target=spin, args=(core,), daemon=True).start()
    build = partial(from_transformers, MODELS[args.model], 128)
    costs = profile(build, [2], ranks=2, rounds=args.rounds)
    layouts = [Layout(name, 2, 2 * args.microbatches, 2, FIXED_CHUNKS_PER_RANK.get(name, 2)) for name in SCHEDULES]
    checks = verify([estimate(costs, layout) for layout in layouts], build, steps=args.steps)

    print(costs.description)
    measured = np.array([check.measured_ms for check in checks])
    predictions = {"profiled beforehand": [check.plan.step_ms for check in checks]}
    if fresh := [check.reprofiled_ms for check in checks if check.reprofiled_ms is not None]:
        predictions["profiled between the steps"] = fresh
    errors = np.array(list(predictions.values())) / measured - 1
    for name, time, own in zip(SCHEDULES, measured, errors.T, strict=True):
        print(f"{name:18} {time:6.1f} ms, error", *(f"{error:+.1%}" for error in own))
    for (title, predicted), own in zip(predictions.items(), np.abs(errors), strict=True):
        behind = measured[np.argmin(predicted)] / measured.min() - 1
        print(f"{title}: mean {own.mean():.1%}, worst {own.max():.1%}; the choice is {behind:.1%} behind the fastest")
    if args.record:
        write_text(args.record, json.dumps({"profile": costs.to_dict(), "runs": [c.to_dict() for c in checks]}) + "\n")


if __name__ == "__main__":
    main()
