"""Kill runs with SIGKILL at random moments, and run the same command again: `python -m tests.scaling.kills`."""

import argparse
import os
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from lit_tasks.checkpoint import read_checkpoint
from tests import ranks
from tests.helpers import differing, metrics
from tests.scaling.workloads import NAMES, command_for, final_weights, in_folder


def kill_repeatedly(fit, folder, kills, seed=0, processes=1):
    """Return how many kills fell where. last.ckpt must open after each, and the run must end as an unbroken one."""
    fit, chance, fell = [*fit, "--checkpoints.every_n_steps=1"], random.Random(seed), Counter()
    ranks.command(*fit, *in_folder(folder / "unbroken"), ranks=processes)
    while fell.total() < kills:
        run = Path(tempfile.mkdtemp(dir=folder))
        while fell.total() < kills and not (run / "rank0.pt").exists():
            job = ranks.start(*fit, *in_folder(run), ranks=processes)
            _wait_for_a_moment(job, run, chance, in_a_save=fell.total() % 2 == 0)
            before = _unfinished(run)
            job.kill()
            if job.wait()[0].status == 0:
                break  # it had finished
            fell["in a save" if before & _unfinished(run) else "elsewhere"] += 1
            if (run / "checkpoints/last.ckpt").exists():
                read_checkpoint(run / "checkpoints/last.ckpt")
        ranks.command(*fit, *in_folder(run), ranks=processes)
        assert not differing(final_weights(run), final_weights(folder / "unbroken"))
        assert metrics(run) == metrics(folder / "unbroken")
    return fell


def _unfinished(run):
    return set(run.glob("checkpoints/.*.unfinished"))


def _wait_for_a_moment(job, run, chance, in_a_save):
    """Let up to three saves begin. Then return at once, or a while later."""
    seen = _unfinished(run)
    wanted = len(seen) + chance.randint(in_a_save, 3)
    while len(seen) < wanted and job.processes[0].is_alive():
        seen |= _unfinished(run)
        time.sleep(0.0002)
    time.sleep(0 if in_a_save else chance.uniform(0, 0.3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20, help="for each workload")
    parser.add_argument("--ranks", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(LIT_TASKS_CACHE=f"{scratch}/cache", OMP_NUM_THREADS="1")
        for name in NAMES:
            fit = command_for(name, Path(scratch, name, "data"))
            fell = kill_repeatedly(fit, Path(scratch, name), args.kills, processes=args.ranks)
            print(f"{name}: {dict(fell)}; last.ckpt always opened, and the runs ended as an unbroken one", flush=True)
