"""Which clips are held out, and how often a small set is repeated. Both stages do these alike."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from lit_tasks.errors import UserError

SMALL_SET = 100
_MOST_HELD_OUT = 64


def held_out(digests: Iterable[str], share: float, seed: int, root: Path) -> list[str]:
    """Choose by content, so that most of the held-out clips stay held out when more are added."""
    order = sorted(set(digests), key=lambda digest: hashlib.sha256(f"{seed} {digest}".encode()).digest())
    if share and len(order) < 2:
        raise UserError(f"{root} has one clip, so none can be held out. Add more, or --data.val_fraction 0.")
    return order[: min(max(round(share * len(order)), 1), len(order) - 1, _MOST_HELD_OUT)] if share else []


def repeats(count: int) -> int:
    return max(2, SMALL_SET // count) if count < SMALL_SET else 1
