"""Write an image task's predictions as a CSV file."""

from typing import Any

import lightning
import torch
from torch import Tensor

from lit_tasks.checkpoint import output_path
from lit_tasks.console import say
from lit_tasks.errors import UserError
from lit_tasks.files import PathLike, check_outputs, csv_text, write_text
from lit_tasks.vision.batches import Collector
from lit_tasks.vision.classifier import ImageClassifier


class ImagePredictionWriter(lightning.Callback):
    """Writes a row for each image that `Trainer.predict` reads from one of our image data modules."""

    def __init__(self, output: PathLike = "predictions.csv") -> None:
        """
        Args:
            output: The CSV file, or a folder to put predictions.csv in.
        """
        self._named = output_path(output)
        in_folder = self._named.is_dir() or str(output).endswith(("/", "\\"))
        self._output = self._named / "predictions.csv" if in_folder else self._named
        self._answers = Collector()

    def on_predict_start(self, trainer: Any, task: Any) -> None:
        self._answers.clear()
        if not hasattr(trainer.datamodule, "samples"):
            raise UserError(
                "ImagePredictionWriter names each row by its file, so it needs one of our image data modules."
            )
        if trainer.is_global_zero:
            header = csv_text([["path", *_columns(task, torch.empty(0, len(task.names)))[0]]]).encode(errors="replace")
            inputs = [trainer.datamodule.predicted]
            check_outputs(
                self._named, [self._output], inputs, lambda old: old.startswith((header, b"path,label,confidence"))
            )

    def on_predict_batch_end(
        self,
        trainer: lightning.Trainer,
        task: Any,
        outputs: Tensor,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._answers.add(outputs.cpu(), torch.empty(len(outputs), 0), batch["index"].cpu())

    def on_predict_end(self, trainer: Any, task: Any) -> None:
        answers, _, index = self._answers.gathered()
        if not trainer.is_global_zero:
            return
        samples = trainer.datamodule.samples["predict"]
        header, rows = _columns(task, answers)
        # With ./ a name such as =1.jpg is safe in a spreadsheet, and still a path.
        paths = [("./" if samples[i].name[0] in "=+-@" else "") + samples[i].name for i in index.tolist()]
        write_text(
            self._output, csv_text([["path", *header], *([p, *row] for p, row in zip(paths, rows, strict=True))])
        )
        skipped = len(trainer.datamodule.findings.skipped)
        say(
            f"Wrote {len(rows)} predictions to {self._output}."
            + (f" {skipped} input(s), named above, have none." if skipped else "")
        )


def _columns(task: Any, answers: Tensor) -> tuple[list[str], list[list[str | float]]]:
    names = task.names
    if not isinstance(task, ImageClassifier):
        return names, [_numbers(row) for row in answers]
    if not task.multi_label:
        confidence, chosen = answers.max(1)
        return ["label", "confidence"], [
            [names[c], p] for c, p in zip(chosen.tolist(), _numbers(confidence), strict=True)
        ]
    labels = [";".join(name for name, p in zip(names, row, strict=True) if p > 0.5) for row in answers.tolist()]
    # A row is as sure as the least sure of its yes-or-no decisions.
    numbers = torch.cat([answers.maximum(1 - answers).amin(1, keepdim=True), answers], 1)
    header = ["label", "confidence", *(f"p({name})" for name in names)]
    return header, [[label, *_numbers(row)] for label, row in zip(labels, numbers, strict=True)]


def _numbers(values: Tensor) -> list[str | float]:
    """Give each float32 the fewest digits that identify it."""
    return [float(str(value)) for value in values.float().numpy()]
