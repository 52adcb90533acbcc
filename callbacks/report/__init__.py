"""Write a run's metrics.json, report.html and split.csv."""

import json
import time
from pathlib import Path
from typing import Any

import lightning

from callbacks.report import codec, images, listening, page
from lit_tasks.codec.task import CodecTask
from lit_tasks.console import say
from lit_tasks.errors import UserError
from lit_tasks.files import write_text
from lit_tasks.media.listening import LISTEN
from lit_tasks.task import Task
from lit_tasks.vision.task import ImageTask
from lit_tasks.voice.base import DEMO

_SECONDS_BETWEEN_REPORTS = 60
_NOISY_DEMO = "The demo's base is untrained, so it and the tuned model make loud noise. Turn the volume down."


class RunReport(lightning.Callback):
    """Writes into `default_root_dir` as training goes, so that a killed run has its scores and a report too."""

    def __init__(self) -> None:
        self._next_report = 0.0

    def on_train_start(self, trainer: Any, task: lightning.LightningModule) -> None:
        self._next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        if trainer.is_global_zero and getattr(trainer.datamodule, "split_was_made", False):
            trainer.datamodule.save_split(Path(trainer.default_root_dir) / "split.csv")

    def on_train_epoch_end(self, trainer: lightning.Trainer, task: lightning.LightningModule) -> None:
        self._write_metrics(trainer, task)
        if time.monotonic() > self._next_report:
            self._write_report(trainer, task, "Training was still going on when this was written.")

    def on_fit_end(self, trainer: lightning.Trainer, task: lightning.LightningModule) -> None:
        self._write_metrics(trainer, task)
        if (path := self._write_report(trainer, task)) is None:
            return
        if isinstance(task, Task) and task.best is not None:
            metrics, baseline = task.best["scores"], task.best["scores"].get(task.monitor.replace("val/", "baseline/"))
            beside = "" if baseline is None else f"; {task.baseline_phrase} scores {baseline:.4g}"
            say(f"Best {task.monitor}: {metrics[task.monitor]:.4g}, in epoch {metrics['epoch']}{beside}.")
        say(f"Report: {path}")

    def on_exception(
        self, trainer: lightning.Trainer, task: lightning.LightningModule, exception: BaseException
    ) -> None:
        # Only once this run has the folder, and only for stops that leave the process in good order.
        if self._next_report and isinstance(exception, UserError | SystemExit):
            reason = "It was asked to." if isinstance(exception, SystemExit) else str(exception)
            try:
                self._write_metrics(trainer, task)
                self._write_report(trainer, task, f"Training stopped early. {reason}")
            except UserError as error:
                say(str(error))  # the error that stopped the run is the one to raise

    def _write_metrics(self, trainer: lightning.Trainer, task: lightning.LightningModule) -> None:
        if trainer.is_global_zero and isinstance(task, Task) and task.best is not None:
            write_text(
                Path(trainer.default_root_dir) / "metrics.json", json.dumps(task.best["scores"], indent=2) + "\n"
            )

    def _write_report(self, trainer: Any, task: lightning.LightningModule, status: str = "") -> Path | None:
        if not (trainer.is_global_zero and isinstance(task, Task)):
            return None
        folder, data = Path(trainer.default_root_dir), trainer.datamodule
        sections = [page.paragraph(status, "status")] if status else []
        if task.best is None:
            sections.append(page.paragraph("No validation has finished, so there are no scores."))
        else:
            sections.append(page.metrics_section(task))
            if comparisons := task.best["review"].get(LISTEN):
                if task.hparams.get("base") == DEMO:
                    sections.append(page.paragraph(_NOISY_DEMO, "status"))
                sections.append(listening.listening_section(comparisons))
            if len(task.history) > 1:
                sections.append(page.curves_section(task))
            if isinstance(task, ImageTask):
                sections += images.sections(task, getattr(data, "samples", {}).get("val"))
            if isinstance(task, CodecTask):
                sections += codec.sections(task)
        if (findings := getattr(data, "findings", None)) is not None:
            sections.append(page.data_section(findings.notes, findings.skipped))
        sections.append(page.settings_section({"Model": task.hparams, "Data": data.hparams if data else {}}))
        write_text(folder / "report.html", page.document(f"{type(task).__name__}: {folder.absolute().name}", sections))
        self._next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        return folder / "report.html"
