"""Write a regression run as the `logs` folder of the bubbliiiing-style script."""

import io
import time
from pathlib import Path
from typing import Any

from lit_tasks.checkpoint import own_entry, read_checkpoint, task_from
from lit_tasks.console import progress, say
from lit_tasks.errors import UserError
from lit_tasks.files import check_outputs, write_bytes, write_text
from lit_tasks.vision.formats.portable import write_state_dict
from lit_tasks.vision.formats.run_files import by_epoch, continues, last_of_run


def write_weights_folder(folder: Path, checkpoint: Path | None) -> list[Path]:
    """Write the periodic, best and last weights, and the loss lists. Losses are MSE in the user's units."""
    if checkpoint is None:
        raise UserError("This format is made from a run's checkpoints. For these weights alone, name a .pth file.")
    named = (folder / f"{kind}_epoch_weights.pth" for kind in ("last", "best"))
    check_outputs(folder, named, [checkpoint])
    last = last_of_run(checkpoint)
    epochs = by_epoch(own_entry(last)["history"])
    written: list[Path] = []

    def write(name: str, content: dict[str, Any]) -> None:
        task: Any = task_from(content)
        check_outputs(folder, [folder / name])
        write_state_dict(task, folder / name)
        written.append(folder / name)

    write("last_epoch_weights.pth", last)
    if name := _periodic_name(last):
        write(name, last)
    best = own_entry(last)["best"]
    siblings = sorted({checkpoint, *checkpoint.parent.glob("best.ckpt"), *checkpoint.parent.glob("epoch-*.ckpt")})
    for path in progress(siblings, "Exporting", len(siblings), "file"):
        content = read_checkpoint(path)
        if not continues(last, content):
            continue
        if content["global_step"] == best["scores"]["step"] and folder / "best_epoch_weights.pth" not in written:
            write("best_epoch_weights.pth", content)
        if path.name.startswith("epoch-") and (name := _periodic_name(content)) and folder / name not in written:
            write(name, content)
    if folder / "best_epoch_weights.pth" not in written:
        say(f"best_epoch_weights.pth is left out: the run's best.ckpt is not beside {checkpoint}.")

    logs = folder / time.strftime("loss_%Y_%m_%d_%H_%M_%S", time.localtime(checkpoint.stat().st_mtime))
    for name, score in (("epoch_loss.txt", "train/mse"), ("epoch_val_loss.txt", "val/mse")):
        write_text(logs / name, "".join(f"{row[score]}\n" for row in epochs))
        written.append(logs / name)
    write_bytes(logs / "epoch_loss.png", _curves(epochs))
    return [*written, logs / "epoch_loss.png"]


def _periodic_name(content: dict[str, Any]) -> str | None:
    """Name a checkpoint by its losses, if it was saved right after a validation."""
    rows = [row for row in by_epoch(own_entry(content)["history"]) if row["step"] == content["global_step"]]
    if not rows:
        return None
    return f"ep{int(rows[0]['epoch']) + 1:03d}-loss{rows[0]['train/mse']:.3f}-val_loss{rows[0]['val/mse']:.3f}.pth"


def _curves(epochs: list[dict[str, float]]) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for stage in ("train", "val"):
        axes.plot([row["epoch"] + 1 for row in epochs], [row[f"{stage}/mse"] for row in epochs], "o-", label=stage)
    axes.set(xlabel="epoch", ylabel="mean squared error")
    axes.legend()
    figure.savefig(picture := io.BytesIO(), format="png")
    return picture.getvalue()
