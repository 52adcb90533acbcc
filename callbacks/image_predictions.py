"""Write an image task's predictions as a CSV or JSON file."""

from typing import Any

import lightning
import torch
from torch import Tensor

from lit_tasks.console import say
from lit_tasks.errors import UserError
from lit_tasks.files import PathLike
from lit_tasks.vision.batches import Collector
from lit_tasks.vision.predictions import PredictionFile, columns_of


class ImagePredictionWriter(lightning.Callback):
    """Writes a row for each image that `Trainer.predict` reads from one of our image data modules."""

    def __init__(self, output: PathLike = "predictions.csv") -> None:
        """
        Args:
            output: The CSV or JSON file, or a folder to put predictions.csv in.
        """
        self._file = PredictionFile(output)
        self._answers = Collector()

    def on_predict_start(self, trainer: Any, task: Any) -> None:
        self._answers.clear()
        if not hasattr(trainer.datamodule, "samples"):
            raise UserError(
                "ImagePredictionWriter names each row by its file, so it needs one of our image data modules."
            )
        if trainer.is_global_zero:
            self._file.check(task.names if task.names_option == "targets" else None, [trainer.datamodule.predicted])

    def on_predict_batch_start(
        self, trainer: Any, task: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        task.batch_novelty = None  # a subclass's own step may give none

    def on_predict_batch_end(
        self,
        trainer: lightning.Trainer,
        task: Any,
        outputs: Tensor,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        novelty = torch.empty(len(outputs), 0) if task.batch_novelty is None else task.batch_novelty[:, None]
        self._answers.add(outputs.cpu(), novelty, batch["index"].cpu())

    def on_predict_end(self, trainer: Any, task: Any) -> None:
        answers, novelty, index = self._answers.gathered()
        if not trainer.is_global_zero:
            return
        names = [trainer.datamodule.samples["predict"][place].name for place in index.tolist()]
        columns = columns_of(task, names, answers, novelty[:, 0] if novelty.numel() else None)
        self._file.write(columns, len(trainer.datamodule.findings.skipped))
        if "unfamiliar" not in columns:
            say("No photo is marked as unfamiliar: that takes a model that this release has trained and validated.")
        elif count := sum(columns["unfamiliar"]):
            say(f"{count} of them are marked as unfamiliar. Of photos like the validation set's, 1 in 20 is.")
