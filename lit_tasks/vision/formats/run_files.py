"""Find the other checkpoints of the run that a checkpoint belongs to."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from lit_tasks.checkpoint import own_entry, read_checkpoint


def last_of_run(checkpoint: Path) -> dict[str, Any]:
    """Read the run's last.ckpt if it lies beside this one and goes on from it, and else this one."""
    given, last_path = read_checkpoint(checkpoint), checkpoint.with_name("last.ckpt")
    if last_path == checkpoint or not last_path.is_file():
        return given
    last = read_checkpoint(last_path)
    return last if continues(last, given) else given


def continues(later: dict[str, Any], earlier: dict[str, Any]) -> bool:
    before = own_entry(earlier)["history"]
    return bool(before) and own_entry(later)["history"][: len(before)] == before


def by_epoch(history: list[dict[str, float]]) -> list[dict[str, float]]:
    """Keep each epoch's last validation. A metric that a subclass's own step did not give reads as NaN."""
    return list({row["epoch"]: defaultdict(lambda: math.nan, row) for row in history if "train/loss" in row}.values())
