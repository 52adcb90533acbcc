"""A whole small workload, written from public names alone: it learns the slope of the points in a text file."""

import json
from pathlib import Path

import torch
from lightning.pytorch.callbacks import BasePredictionWriter

from datamodules import DataModule
from lit_tasks import Task, UserError


class Points:
    def __init__(self, rows, noise=0.0):
        self.rows, self.noise = rows, noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, draw):
        return torch.tensor(self.rows[draw.item]) + self.noise * draw.random().normal()


class PointsDataModule(DataModule):
    source_options = ("file",)

    def __init__(self, file: str | None = None, batch_size: int = 4):
        super().__init__(batch_size)

    def scan(self, stage):
        path = self.predicted if stage == "predict" else Path(self.hparams.file)
        self.rows = [[float(word) for word in line.split()] for line in path.read_text(encoding="utf-8").splitlines()]
        if not self.rows:
            raise UserError(f"{path} has no points.")
        self.findings.note(f"{len(self.rows)} points.")

    def dataset(self, split):
        return Points(self.rows, 0.01 * (split == "train"))

    def fingerprint(self):
        return str(self.rows)

    def info(self, stage):
        return {"inputs": len(self.rows[0]) - 1} if stage == "fit" else {}


class NumbersWriter(BasePredictionWriter):
    def __init__(self, output="numbers.txt"):
        super().__init__("epoch")
        self.output = Path(output)

    def write_on_epoch_end(self, trainer, task, predictions, batch_indices):
        self.output.write_text(" ".join(f"{value:.2f}" for value in torch.cat(predictions)), encoding="utf-8")


def slope_section(task, data):
    return [f"<h2>Slope {task.best['review']['slope']:.1f}</h2>"]


class Slope(Task):
    default_datamodule = f"{__name__}.PointsDataModule"
    prediction_writer = NumbersWriter
    report_sections = (slope_section,)
    export_formats = ("json",)

    def __init__(self, lr: float = 0.3):
        super().__init__()
        self.line = None

    @property
    def blueprint(self):
        return self.line and {"inputs": self.line.in_features}

    def rebuild(self, blueprint):
        self.line = torch.nn.Linear(blueprint["inputs"], 1, bias=False)

    def adapt_to(self, info):
        if self.line is None:
            self.rebuild(info)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)

    def errors(self, batch):
        return (self.predict_step(batch[:, :-1]) - batch[:, -1]).square()

    def training_step(self, batch, batch_idx):
        loss = self.errors(batch).mean()
        self.track({"loss": loss}, len(batch))
        return loss

    def on_validation_start(self):
        self.seen = []

    def validation_step(self, batch, batch_idx):
        self.seen.append(self.errors(batch))

    def on_validation_epoch_end(self):
        self.record({"loss": float(torch.cat(self.seen).mean())}, review={"slope": float(self.line.weight[0, 0])})

    def predict_step(self, batch, batch_idx=0):
        return self.line(batch)[:, 0]

    def export(self, format, output, checkpoint=None, digits: int = 3):
        Path(output).write_text(json.dumps(round(self.line.weight.item(), digits)), encoding="utf-8")
        return [output]
