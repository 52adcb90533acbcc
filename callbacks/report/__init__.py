"""Write a run's metrics.json, report.html, split.csv and suspects.csv, and a test's report."""

import json
import re
import time
from pathlib import Path
from typing import Any

import lightning

from callbacks.report import page
from lit_tasks.checkpoint import declared
from lit_tasks.console import say
from lit_tasks.device import hardware_of
from lit_tasks.distributed import gather
from lit_tasks.errors import UserError
from lit_tasks.files import (
    METRICS,
    REPORT,
    SPLIT,
    TEST_REPORT,
    as_path,
    check_replaceable,
    is_run_folder,
    sample_of,
    write_text,
)
from lit_tasks.files import SUSPECTS as SUSPECTS
from lit_tasks.task import Task

_SECONDS_BETWEEN_REPORTS = 60
_OUR_METRICS = re.compile(rb'\{\s*"epoch": \d+,\s*"step": \d+,\s*"val/')
_OUR_REPORT = re.compile(rb'class="lit-report"')


class RunReport(lightning.Callback):
    """Writes into `default_root_dir` as training goes, so that a killed run has its scores and a report too."""

    def __init__(self) -> None:
        self._next_report = 0.0

    def on_fit_start(self, trainer: Any, task: lightning.LightningModule) -> None:
        refusal = None
        try:
            if trainer.is_global_zero:
                _check_folder(as_path(trainer.default_root_dir), task, trainer.datamodule)
        except UserError as error:
            refusal = str(error)
        if refusal := gather(refusal)[0]:  # every rank stops, or the others would wait
            raise UserError(refusal)

    def on_train_start(self, trainer: Any, task: lightning.LightningModule) -> None:
        self._next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        if trainer.is_global_zero and getattr(trainer.datamodule, "split_was_made", False):
            trainer.datamodule.save_split(as_path(trainer.default_root_dir) / SPLIT)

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
            bar = f" ({interval})" if (interval := page.error_bar(metrics, task.monitor)) else ""
            beside = "" if baseline is None else f"; {task.baseline_phrase} scores {baseline:.4g}"
            when = "before training" if task.best["review"].get("is_start") else f"in epoch {metrics['epoch']}{beside}"
            say(f"Best {task.monitor}: {metrics[task.monitor]:.4g}{bar}, {when}.")
        elif isinstance(task, Task) and not sum(trainer.num_val_batches):
            say("Nothing was validated, so there are no scores and no best.ckpt. The model is in last.ckpt.")
        say(f"Report: {path}")

    def on_test_end(self, trainer: Any, task: lightning.LightningModule) -> None:
        if not (trainer.is_global_zero and isinstance(task, Task) and task.test_report_sections and task.last_review):
            return
        path, data = as_path(trainer.default_root_dir) / TEST_REPORT, trainer.datamodule
        warnings = task.warnings_about(task.last_metrics, task.last_review, "test")
        scored = f"These are the scores of {trainer.ckpt_path or 'the model'} on the test data."
        sections = [*map(page.warning, warnings), page.scores_section(task, task.last_metrics, "test", scored)]
        sections += (page.Html(part) for make in task.test_report_sections for part in declared(make)(task, data))
        try:
            check_replaceable([path], [], _OUR_REPORT.search, "--trainer.default_root_dir")
            write_text(path, _document(trainer, task, "test", sections))
        except UserError as error:
            say(f"Warning: there is no report. {error}")  # the scores are still of use
        else:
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
            write_text(as_path(trainer.default_root_dir) / METRICS, json.dumps(task.best["scores"], indent=2) + "\n")

    def _write_report(self, trainer: Any, task: lightning.LightningModule, status: str = "") -> Path | None:
        if not (trainer.is_global_zero and isinstance(task, Task)):
            return None
        folder, data = as_path(trainer.default_root_dir), trainer.datamodule
        sections = [page.paragraph(status, "status")] if status else []
        warnings = task.warnings_about(task.best["scores"], task.best["review"], "val") if task.best else []
        audited = [audit.write(task, data, folder) for audit in _audits(task)]
        for warning in (warning for found, _ in audited for warning in found):
            warnings.append(warning)
            if not status:
                say(f"Warning: {warning}")
        sections += map(page.warning, warnings)
        if task.best is None:
            sections.append(page.paragraph("No validation has finished, so there are no scores."))
        else:
            sections.append(page.metrics_section(task))
            if len(task.history) > 1:
                sections.append(page.curves_section(task))
            for make in task.report_sections if task.best["review"] else ():
                sections += map(page.Html, declared(make)(task, data))
        sections += (part for _, parts in audited for part in parts)
        write_text(folder / REPORT, _document(trainer, task, folder.absolute().name, sections))
        self._next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        return folder / REPORT


def _document(trainer: Any, task: Task, title: str, sections: list[page.Html]) -> str:
    data, closing = trainer.datamodule, []
    if (findings := getattr(data, "findings", None)) is not None:
        closing.append(page.data_section(findings.notes, findings.skipped))
    options = {"Model": task.current_options(), "Data": data.hparams if data else {}}
    closing.append(page.settings_section(f"It ran on {hardware_of(trainer)}.", options))
    return page.document(f"{type(task).__name__}: {title}", sections + closing)


def _audits(task: lightning.LightningModule) -> list[Any]:
    return [declared(audit) for audit in task.report_audits] if isinstance(task, Task) else []


def _check_folder(folder: Path, task: lightning.LightningModule, data: Any) -> None:
    inputs = [data.hparams.get(name) for name in getattr(data, "source_options", ())]
    recognisers: dict[str, Any] = (
        {METRICS: _OUR_METRICS.match, REPORT: _OUR_REPORT.search} if isinstance(task, Task) else {}
    )
    if getattr(data, "split_was_made", False):
        # A table cannot say whose it is, so it goes with the run beside it.
        recognisers[SPLIT] = lambda _: is_run_folder(folder) or _OUR_REPORT.search(sample_of(folder / REPORT))
    for audit in _audits(task):
        recognisers |= audit.files
    for name, is_ours in recognisers.items():
        check_replaceable([folder / name], inputs, is_ours, "--trainer.default_root_dir")
