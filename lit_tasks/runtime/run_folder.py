"""Choose a run's folder, without ever taking another run's."""

import os
import time
from itertools import count
from pathlib import Path

from lit_tasks.errors import UserError
from lit_tasks.runtime.checkpoint import own_entry, read_checkpoint
from lit_tasks.runtime.weights import write_tensors

CONFIG = "config.yaml"
CHECKPOINTS = "checkpoints"
# How the first process tells the ranks that it starts.
_CHOSEN = "LIT_TASKS_RUN_FOLDER"


def run_of(checkpoint: Path | None) -> Path | None:
    """Return the run folder that a checkpoint lies in, if it does."""
    if checkpoint is None:
        return None
    folder = checkpoint.absolute().parent
    return folder.parent if folder.name == CHECKPOINTS and (folder.parent / CONFIG).is_file() else None


def choose(asked: str | None, checkpoint: Path | None, name: str, first_rank: bool) -> Path:
    """Return the folder asked for, or the one whose last.ckpt is resumed, or a new one under runs/."""
    # Going on from an earlier checkpoint is a new run: in the old folder it would replace later and better ones.
    own = run_of(checkpoint) if checkpoint is not None and checkpoint.name == "last.ckpt" else None
    if not first_rank:
        return Path(os.environ.get(_CHOSEN) or asked or own or "runs")
    folder = Path(asked).expanduser() if asked else own or _new_folder(name)
    if own is None or own.resolve() != folder.resolve():
        if (folder / CONFIG).exists() or any((folder / CHECKPOINTS).glob("*.ckpt")):
            raise UserError(
                f"{folder} holds a run already, or a {CONFIG} that this run would replace. Choose another "
                f"--trainer.default_root_dir, or resume with --ckpt_path {folder / CHECKPOINTS / 'last.ckpt'}."
            )
        if folder.is_file():
            raise UserError(f"--trainer.default_root_dir {folder} is a file.")
    os.environ[_CHOSEN] = str(folder.absolute())
    return folder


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


def carry_best(checkpoint: Path, folder: Path, best_scores: dict[str, float]) -> None:
    """Copy the checkpoint with these scores along, when a run goes on in another folder."""
    target = folder / CHECKPOINTS / "best.ckpt"
    for path in (checkpoint, checkpoint.with_name("best.ckpt")):
        if target.exists() or not path.is_file():
            continue
        content = read_checkpoint(path)
        if content["global_step"] == best_scores["step"] and own_entry(content)["best"]["scores"] == best_scores:
            write_tensors(target, content)
