"""The sample data of the demo recipes, for notebooks and for seeing how input is laid out."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from datamodules.base import DataModule
from lit_tasks.errors import UserError


def demo_data(workload: str) -> Path:
    """Generate a demo's data in the cache, and return what its data module takes as the first argument.

    Args:
        workload: A demo recipe's name, without "-demo".
    """
    makers = dict(_makers(DataModule))
    if workload not in makers:
        raise UserError(f"There is no demo data for {workload!r}. Choose one of: {', '.join(sorted(makers))}.")
    return makers[workload]()


def _makers(kind: Any) -> Iterator[tuple[str, Callable[[], Path]]]:
    for subclass in kind.__subclasses__():
        yield from filter(None, [subclass.demo_maker])
        yield from _makers(subclass)
