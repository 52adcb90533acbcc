"""Choose a run's folder, without ever taking another run's."""

import contextlib
import errno
import os
import shutil
import sys
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from lit_tasks.checkpoint import own_entry, read_checkpoint
from lit_tasks.cli.arguments import CHECKPOINTS, CONFIG, CommandLine
from lit_tasks.console import say
from lit_tasks.errors import UserError
from lit_tasks.files import write_text
from lit_tasks.task import Task
from lit_tasks.weights import write_tensors

LOGS = "tensorboard"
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
    folder = Path(asked or own or "").expanduser()
    if folder.is_file():
        raise UserError(f"--trainer.default_root_dir {folder} is a file.")
    if command.continues and checkpoint is None:
        _require_untrained(folder)
    elif not command.continues and (own is None or own.resolve() != folder.resolve()):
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
    if found := [*(folder / CHECKPOINTS).glob("*.ckpt"), *folder.glob("metrics.json")]:
        raise UserError(
            f"{folder} holds a run with {found[0].name} but no {CHECKPOINTS}/last.ckpt, and it will not be restarted. "
            "Give another checkpoint as --ckpt_path, with another --trainer.default_root_dir."
        )
    if (folder / CONFIG).exists() and b"config_version:" not in (folder / CONFIG).read_bytes():
        raise UserError(f"This run would replace {folder / CONFIG}. Choose another --trainer.default_root_dir.")


def claim(folder: Path, config: str, checkpoint: Path | None, task: Any) -> None:
    """Make the folder this run's, now that the data and the model have passed their checks."""
    write_text(folder / CONFIG, config)
    if checkpoint is not None and isinstance(task, Task) and task.best is not None:
        _carry_best(checkpoint, folder, task.best["scores"])
    say(f"Run folder: {folder}")


@contextlib.contextmanager
def occupying(folder: Path, new: bool) -> Iterator[None]:
    """Keep other commands out of the folder. If it is `new` and the run is refused, it is removed again."""
    lock = folder / _LOCK
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = lock.open("ab")
    except OSError as error:
        raise UserError(
            f"Could not write in {folder}: {error.strerror}. Choose another --trainer.default_root_dir."
        ) from error
    with file:
        if _is_held(file):
            raise UserError(f"Another command is training in {folder}. Stop it, or choose another folder.")
        try:
            yield
        finally:
            file.close()
            with contextlib.suppress(OSError):
                lock.unlink()
                # Lightning opens its log before the data is checked.
                if new and {entry.name for entry in folder.iterdir()} <= {LOGS}:
                    shutil.rmtree(folder)


def _is_held(file: BinaryIO) -> bool:
    """Take a lock that ends with this process, however it ends. Some file systems, and Windows, have none."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno in (errno.EACCES, errno.EAGAIN)
    return False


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
    """Copy the checkpoint with these scores along, when a run goes on in another folder."""
    target = folder / CHECKPOINTS / "best.ckpt"
    for path in (checkpoint, checkpoint.with_name("best.ckpt")):
        if target.exists() or not path.is_file():
            continue
        content = read_checkpoint(path)
        if content["global_step"] == best_metrics["step"] and own_entry(content)["best"]["scores"] == best_metrics:
            write_tensors(target, content)
