"""Choose a run's folder, without ever taking another run's."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import filelock
import yaml

from lit_tasks import trust
from lit_tasks.checkpoint import own_entry, read_checkpoint
from lit_tasks.cli.arguments import CommandLine
from lit_tasks.console import say
from lit_tasks.errors import UserError
from lit_tasks.files import CHECKPOINTS, CONFIG, LOGS, METRICS, as_path, is_local, same_place, sample_of, write_text
from lit_tasks.task import Task
from lit_tasks.weights import write_tensors

_LOCK = ".lock"
_RESTART_COUNTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")


def run_of(checkpoint: Path | None) -> Path | None:
    """Return the run folder that a checkpoint lies in, if it does."""
    if checkpoint is None:
        return None
    folder = checkpoint.absolute().parent
    return folder.parent if folder.name == CHECKPOINTS and (folder.parent / CONFIG).is_file() else None


def choose(asked: str | None, command: CommandLine, leads: bool) -> Path:
    """Return the folder asked for, or the one whose last.ckpt is resumed, or a new one under runs/.

    Every rank checks, so that none waits for one that has refused. Only the one that `leads` makes a folder.
    """
    checkpoint = command.checkpoint
    # Going on from an earlier checkpoint is a new run: in the old folder it would replace later and better ones.
    own = run_of(checkpoint) if checkpoint is not None and checkpoint.name == "last.ckpt" else None
    if not asked and own is None:
        if any(os.environ.get(name, "0") != "0" for name in _RESTART_COUNTS):
            say("Warning: this job was restarted, and begins a new run. --ckpt_path last would have let it go on.")
        return _new_folder(command.name or "run") if leads else Path("runs")
    folder = as_path(asked or own)
    if folder.is_file():
        raise UserError(f"--trainer.default_root_dir {folder} is a file.")
    if command.continues and checkpoint is None:
        _require_untrained(folder)
    elif not command.continues and (own is None or not same_place(own, folder)):
        _require_unused(folder)
    return folder


def _require_unused(folder: Path) -> None:
    if (folder / CONFIG).exists() or any((folder / CHECKPOINTS).glob("*.ckpt")):
        raise UserError(
            f"{folder} holds a run already, or a {CONFIG} that this run would replace. Choose another "
            "--trainer.default_root_dir, or resume with --ckpt_path last."
        )


def _require_untrained(folder: Path) -> None:
    """A run that was killed before its first save has left a config at most, and may start again."""
    if found := [*(folder / CHECKPOINTS).glob("*.ckpt"), *folder.glob(METRICS)]:
        raise UserError(
            f"{folder} holds a run with {found[0].name} but no {CHECKPOINTS}/last.ckpt, and it will not be restarted. "
            "Give another checkpoint as --ckpt_path, with another --trainer.default_root_dir."
        )
    if (folder / CONFIG).exists() and b"config_version:" not in sample_of(folder / CONFIG):
        raise UserError(f"This run would replace {folder / CONFIG}. Choose another --trainer.default_root_dir.")


def claim(folder: Path, config: str, checkpoint: Path | None, task: Any) -> None:
    """Make the folder this run's, now that the data and the model have passed their checks."""
    write_text(folder / CONFIG, config)
    trust.remember(trust.code_named(yaml.safe_load(config)))
    if checkpoint is not None and isinstance(task, Task) and task.best is not None:
        _carry_best(checkpoint, folder, task.best["scores"])
    say(f"Run folder: {folder}")


@contextlib.contextmanager
def occupying(folder: Path, new: bool) -> Iterator[None]:
    """Keep other commands out of the folder. If it is `new` and the run is refused, it is removed again."""
    if not is_local(folder):  # object stores have no locks
        yield
        return
    lock = filelock.FileLock(folder / _LOCK, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _LOCK).touch()
    except OSError as error:
        raise UserError(
            f"Could not write in {folder}: {error.strerror}. Choose another --trainer.default_root_dir."
        ) from error
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another command is training in {folder}. Stop it, or choose another folder.") from None
    except (OSError, NotImplementedError):
        pass  # some file systems have no locks
    try:
        yield
    finally:
        lock.release()
        with contextlib.suppress(OSError):
            (folder / _LOCK).unlink(missing_ok=True)
            # Lightning opens its log before the data is checked.
            if new and {entry.name for entry in folder.iterdir()} <= {LOGS}:
                shutil.rmtree(folder)


def _new_folder(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in count(1):
        folder = Path("runs") / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            if not folder.exists():
                raise
        else:
            break
    return folder


def _carry_best(checkpoint: Path, folder: Path, best_metrics: dict[str, float]) -> None:
    """Copy the checkpoint with these metrics along, when a run goes on in another folder."""
    target = folder / CHECKPOINTS / "best.ckpt"
    for path in (checkpoint, checkpoint.with_name("best.ckpt")):
        if target.exists() or not path.is_file():
            continue
        content = read_checkpoint(path)
        best = own_entry(content)["best"]
        if content["global_step"] == best_metrics["step"] and best and best["scores"] == best_metrics:
            write_tensors(target, content)
