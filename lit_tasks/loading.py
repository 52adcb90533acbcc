"""Open a checkpoint without knowing its class."""

import sys
from typing import Any

from lit_tasks.checkpoint import own_entry, read_checkpoint
from lit_tasks.errors import UserError
from lit_tasks.files import PathLike
from lit_tasks.task import Task


def load(path: PathLike, base: PathLike | None = None) -> Any:
    """Return the task that a checkpoint holds, on the CPU and in eval mode. Nothing is downloaded.

    Args:
        path: The checkpoint.
        base: For a LoRA voice, where its base is, if that has moved.
    """
    return task_from(read_checkpoint(path), base)


def task_from(checkpoint: dict[str, Any], base: PathLike | None = None) -> Task:
    name = own_entry(checkpoint)["class_path"]
    module, _, attribute = name.rpartition(".")
    # A file must not choose what gets imported.
    kind = getattr(sys.modules.get(module), attribute, None)
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise UserError(f"The checkpoint holds a {name}. Import the module that defines that task, then load it.")
    if base is not None and "base" not in checkpoint["hyper_parameters"]:
        raise UserError(f"A {name} has no base.")
    task = kind(**checkpoint["hyper_parameters"] | ({} if base is None else {"base": base}))
    task.restore(checkpoint)
    return task.eval()
