"""Write an image task's predictions as a CSV or JSON file."""

import json
import re
from typing import Any

import lightning
import torch
from torch import Tensor

from lit_tasks.checkpoint import output_path
from lit_tasks.console import say
from lit_tasks.errors import UserError
from lit_tasks.files import PathLike, check_outputs, csv_text, write_text
from lit_tasks.vision.batches import Collector
from lit_tasks.vision.predictions import columns_of

# Names that promise another format.
_OTHER_FORMATS = re.compile(r"\.(tsv|jsonl|ndjson|xls.?|ods|parquet|feather|np[yz]|pth?|pkl|h5|xml|html?|ya?ml|gz|zip)")
_OUR_JSON = re.compile(rb'\[\n\{"path": .*, "(confidence|novelty)": ')


class ImagePredictionWriter(lightning.Callback):
    """Writes a row for each image that `Trainer.predict` reads from one of our image data modules."""

    def __init__(self, output: PathLike = "predictions.csv") -> None:
        """
        Args:
            output: The CSV or JSON file, or a folder to put predictions.csv in.
        """
        self._named = output_path(output)
        in_folder = self._named.is_dir() or str(output).endswith(("/", "\\"))
        self._output = self._named / "predictions.csv" if in_folder else self._named
        if _OTHER_FORMATS.fullmatch(self._output.suffix.lower()):
            raise UserError(f"--output {output}: predictions are written as .csv or .json.")
        self._answers = Collector()

    def on_predict_start(self, trainer: Any, task: Any) -> None:
        self._answers.clear()
        if not hasattr(trainer.datamodule, "samples"):
            raise UserError(
                "ImagePredictionWriter names each row by its file, so it needs one of our image data modules."
            )
        if trainer.is_global_zero:
            first = ["label", "confidence"] if task.names_option == "classes" else task.names
            header = re.escape(csv_text([["path", *first]]).rstrip("\n").encode(errors="replace"))
            earlier = re.compile(
                rb"%b(\n|,p\(|,novelty|,[^\n]*_low,)|path,label,confidence|%b" % (header, _OUR_JSON.pattern)
            )
            check_outputs(self._named, [self._output], [trainer.datamodule.predicted], earlier.match)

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
        # With ./ a name such as =1.jpg is safe in a spreadsheet, and still a path.
        paths = [("./" if name[0] in "=+-@" else "") + name for name in names]
        columns = columns_of(task, paths, answers, novelty[:, 0] if novelty.numel() else None)
        rows = zip(*columns.values(), strict=True)
        if self._output.suffix.lower() == ".json":
            text = "[\n" + ",\n".join(json.dumps(dict(zip(columns, row, strict=True))) for row in rows) + "\n]\n"
        else:
            text = csv_text([list(columns), *rows])
        write_text(self._output, text)
        skipped = len(trainer.datamodule.findings.skipped)
        say(
            f"Wrote {len(paths)} predictions to {self._output}."
            + (f" {skipped} input(s), named above, have none." if skipped else "")
        )
        if "unfamiliar" not in columns:
            say("No photo is marked as unfamiliar: that takes a model that this release has trained and validated.")
        elif count := sum(columns["unfamiliar"]):
            say(f"{count} of them are marked as unfamiliar. Of photos like the validation set's, 1 in 20 is.")
