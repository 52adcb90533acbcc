"""Messages and progress bars, shown once however many processes train."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from lightning.pytorch.utilities import rank_zero_only
from tqdm.auto import tqdm

T = TypeVar("T")


def is_first_rank() -> bool:
    """Answer even before there is a Trainer, from what the launcher put in the environment."""
    return getattr(rank_zero_only, "rank", 0) == 0


@rank_zero_only
def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def progress(items: Iterable[T], label: str, total: int, unit: str) -> Iterable[T]:
    """Show a bar once the work has taken half a second."""
    return tqdm(items, desc=label, total=total, unit=unit, delay=0.5, leave=False, disable=not is_first_rank())
