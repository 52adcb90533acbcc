"""The checkpoint contract, a Lightning checkpoint with one more entry: reading it, and making it from other files."""

import inspect
import pkgutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lit_tasks.distributed import alone
from lit_tasks.errors import UserError, first_line, listed
from lit_tasks.files import PathLike
from lit_tasks.options import is_ours
from lit_tasks.weights import for_module, read_tensors

ENTRY = "lit_tasks"
FORMAT_VERSION = 1
_REQUIRED = {"class_path": str, "blueprint": dict, "history": list}


def read_checkpoint(path: PathLike) -> dict[str, Any]:
    checkpoint = read_tensors(path)
    own_entry(checkpoint, str(path))
    return checkpoint


def own_entry(checkpoint: Mapping[str, Any], name: str = "The file") -> dict[str, Any]:
    """Return what lit-tasks added to a checkpoint, refusing other programs' files and later formats."""
    entry = checkpoint.get(ENTRY)
    if not isinstance(entry, dict) or not isinstance(entry.get("format_version"), int):
        raise UserError(f"{name} is not a lit-tasks checkpoint. `lightning import` converts other programs' files.")
    if entry["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{name} has format version {entry['format_version']}, and this lit-tasks reads up to "
            f"{FORMAT_VERSION}. Upgrade lit-tasks."
        )
    if lacking := [key for key, kind in _REQUIRED.items() if not isinstance(entry.get(key), kind)]:
        raise UserError(f"{name} is a damaged checkpoint: it has no {listed(lacking)}.")
    return entry


def class_path(kind: type) -> str:
    """Name our classes as users import them, so that stored files outlive a move between modules."""
    package = kind.__module__.partition(".")[0]
    if is_ours(kind) and getattr(sys.modules[package], kind.__name__, None) is kind:
        return f"{package}.{kind.__name__}"
    return f"{kind.__module__}.{kind.__qualname__}"


def declared(value: Any) -> Any:
    """Return what a task declares, by its path or as the class or function itself."""
    return pkgutil.resolve_name(value) if isinstance(value, str) else value


def constructor_options(checkpoint: Mapping[str, Any], key: str = "hyper_parameters") -> dict[str, Any]:
    """Leave out the names that a stock LightningCLI adds."""
    return {name: value for name, value in checkpoint.get(key, {}).items() if not name.startswith("_")}


def load(path: PathLike, base: PathLike | None = None) -> Any:
    """Return the task that a checkpoint holds, on the CPU and in eval mode. Nothing is downloaded or imported.

    Args:
        path: The checkpoint.
        base: For a checkpoint that leaves out its frozen base, where that is, if it has moved.
    """
    return task_from(read_checkpoint(path), base)


def task_from(checkpoint: dict[str, Any], base: PathLike | None = None) -> Any:
    name, options = own_entry(checkpoint)["class_path"], constructor_options(checkpoint)
    kind = _imported_class(name)
    if base is not None and "base" not in options:
        raise UserError(f"A {name} has no base.")
    _require_options(checkpoint, [])
    try:
        task = kind(**options | ({} if base is None else {"base": base}))
    except TypeError as error:
        raise UserError(f"The checkpoint's options do not fit {name}: {first_line(error)}") from error
    restore(task, checkpoint)
    return task.eval()


def _imported_class(name: str) -> Any:
    """A file must not choose what gets imported."""
    module, _, attribute = name.rpartition(".")
    kind = getattr(sys.modules.get(module), attribute, None)
    if not (isinstance(kind, type) and hasattr(kind, "checkpoint_entry")):
        raise UserError(f"The checkpoint holds a {name}. Import the module that defines that task, then load it.")
    return kind


def restore(task: Any, checkpoint: dict[str, Any]) -> None:
    """Make a task the one in a checkpoint, outside a Trainer."""
    task.on_load_checkpoint(checkpoint)
    try:
        task.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        raise UserError(f"The checkpoint's weights do not fit its network: {str(error)[:400]}") from error


def _require_options(checkpoint: Mapping[str, Any], given: list[str]) -> None:
    if lacking := [name for name in own_entry(checkpoint).get("unstored_options", []) if name not in given]:
        raise UserError(
            f"The checkpoint could not store the option {listed(lacking)}. Give it again, in a --config or to "
            "load_from_checkpoint."
        )


def refuse_conflicts(task: Any, checkpoint: Mapping[str, Any]) -> None:
    """Name each option that differs from a checkpoint's, since one of the two would silently lose."""
    kind = own_entry(checkpoint)["class_path"]
    # A notebook's class may since have been moved to a module.
    if kind not in (name for each in type(task).__mro__ for name in (class_path(each), f"__main__.{each.__name__}")):
        raise UserError(f"The checkpoint holds a {kind}, not a {class_path(type(task))}.")
    _require_options(checkpoint, task.unstored_options)
    saved = task.options_in(checkpoint)
    conflicts = [
        f"--model.{name} is {_shown(value)} here and {_shown(saved[name])} in the checkpoint"
        for name, value in task.current_options().items()
        if name in saved and value != saved[name] and name not in task.free_options
        if not (value is None and name in task.inferred_options)
    ]
    if conflicts:
        raise UserError(
            f"{'; '.join(conflicts)}. A checkpoint keeps its settings. To train on from its weights with other "
            "settings, start a new run with --model.init_from CHECKPOINT in the place of --ckpt_path."
        )


def require_resumable(checkpoint: Mapping[str, Any]) -> None:
    if "optimizer_states" not in checkpoint:
        raise UserError("The checkpoint holds weights alone, so it cannot be resumed. Give it as --model.init_from.")


def _shown(value: Any) -> str:
    return f"[{listed(value)}]" if isinstance(value, list) else repr(value)


@dataclass
class Imported:
    """What an importer has read from another program's file.

    Attributes:
        class_path: The task that it becomes.
        weights: By the task's names. Those left out stay as the task builds them.
        blueprint: Only where the options do not say all of it.
        entry: Further values for the checkpoint's entry.
    """

    class_path: str
    options: dict[str, Any]
    weights: dict[str, Any] = field(default_factory=dict)
    blueprint: dict[str, Any] | None = None
    epochs: int = 0
    steps: int = 0
    optimizer_states: list[dict[str, Any]] = field(default_factory=list)
    entry: dict[str, Any] = field(default_factory=dict)


def read_any(path: Path, importers: Mapping[str, Any], **flags: Any) -> tuple[dict[str, Any], bool]:
    """Return a file as a Lightning checkpoint, and whether one of `importers` had to convert it."""
    content, failure = {}, None
    try:
        content = read_tensors(path)
    except UserError as error:
        failure = error  # an importer may know better how to open it
    if ENTRY in content:
        own_entry(content, str(path))
    if ENTRY in content or (not flags and "pytorch-lightning_version" in content):
        return content, False
    for importer in map(declared, importers.values()):
        taken = inspect.signature(importer).parameters
        if found := importer(content, path, **{name: value for name, value in flags.items() if name in taken}):
            for name in flags.keys() - taken.keys():
                raise UserError(f"--{name} does not apply to a file such as {path}.")
            return imported_checkpoint(found), True
    raise failure or UserError(f"{path} is neither a lit-tasks checkpoint nor one of these: {'; '.join(importers)}.")


def imported_checkpoint(found: Imported) -> dict[str, Any]:
    import lightning

    from lit_tasks.training import private

    task = _imported_class(found.class_path)(**found.options)
    if found.blueprint is None:
        task.adapt_to({})
    else:
        task.rebuild(found.blueprint)
    task.load_state_dict(for_module(task, task.state_dict() | found.weights))
    checkpoint = {
        "epoch": found.epochs,
        "global_step": found.steps,
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": task.state_dict(),
        "loops": private.loops_after(found.epochs, found.steps),
        "optimizer_states": found.optimizer_states,
        "lr_schedulers": [],
        "callbacks": {},
    }
    with alone():  # the first rank reads a file ahead of the others, when it checks the data
        task.on_save_checkpoint(checkpoint)
    checkpoint[ENTRY] |= {"imported": True} | found.entry
    return checkpoint
