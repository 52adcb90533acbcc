"""Messages and progress bars, shown once however many processes train."""

import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from lightning_utilities.core.rank_zero import rank_zero_only
from tqdm.auto import tqdm

T = TypeVar("T")


def is_first_rank() -> bool:
    """Answer from what importing Lightning learnt of the launcher, and later from the Trainer."""
    return getattr(rank_zero_only, "rank", 0) == 0


def say(message: str) -> None:
    if is_first_rank():
        tqdm.write(message, file=sys.stderr)


def bar(label: str, total: float, unit: str, **options: Any) -> Any:
    # In a log file, every redraw is one more line.
    pause = 0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else 10
    return tqdm(
        desc=label, total=total, unit=unit, leave=False, mininterval=pause, disable=not is_first_rank(), **options
    )


def progress(items: Iterable[T], label: str, total: int, unit: str) -> Iterable[T]:
    """Show a bar once the work has taken half a second."""
    return bar(label, total, unit, iterable=items, delay=0.5)
