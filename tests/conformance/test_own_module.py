"""A LightningModule that knows nothing of us, through every verb."""

import json
from pathlib import Path

import lightning
import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from torch.utils.data import DataLoader

from tests.helpers import checkpoint, differing, rows_of

INPUTS = torch.linspace(-1, 1, 20).reshape(10, 2)
LAST = "run/checkpoints/last.ckpt"


class Line(lightning.LightningModule):
    def __init__(self, outputs: int = 1):
        super().__init__()
        self.save_hyperparameters()
        self.layer, self.example_input_array = torch.nn.Linear(2, outputs), INPUTS

    def forward(self, inputs):
        return self.layer(inputs)

    def training_step(self, batch, batch_idx):
        return self(batch).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("error", self(batch).square().mean())

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Points(lightning.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(INPUTS, batch_size=4)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


@pytest.fixture
def answers(run):
    classes = ["--model", f"{__name__}.Line", "--data", f"{__name__}.Points", "--model.outputs=3"]
    run("fit", *classes, "--trainer.max_epochs=1", "--trainer.default_root_dir=run")
    run("fit", "--ckpt_path", LAST, "--trainer.max_epochs=2")
    assert checkpoint("run")["global_step"] == 6
    return Line.load_from_checkpoint(LAST)(INPUTS).detach()


@pytest.mark.parametrize("verb", ["validate", "test"])
def test_scoring(run, answers, verb):
    run(verb, "--ckpt_path", LAST, "--output=scores.json")
    run(verb, "--ckpt_path", LAST, "--output=scores.json")
    scores = json.loads(Path("scores.json").read_text(encoding="utf-8"))
    assert scores == pytest.approx({"error": float(answers.square().mean())})


def test_predicting(run, answers):
    run("predict", "--ckpt_path", LAST, "--output=rows.csv")
    rows = [[float(row[f"output_{column}"]) for column in range(3)] for row in rows_of("rows.csv")]
    torch.testing.assert_close(torch.tensor(rows), answers)
    run("predict", "--ckpt_path", LAST)
    torch.testing.assert_close(torch.load("predictions.pt", weights_only=True)["predictions"], answers)


def test_a_checkpoint_away_from_its_run_keeps_its_options(run, answers):
    Path(LAST).rename("moved.ckpt")
    run("predict", "--ckpt_path=moved.ckpt", "--model", f"{__name__}.Line", "--data", f"{__name__}.Points")
    torch.testing.assert_close(torch.load("predictions.pt", weights_only=True)["predictions"], answers)
    assert "--model" in run("predict", "--ckpt_path=moved.ckpt", status=1).err


def test_exporting(run, answers):
    for format in ("state-dict", "safetensors", "onnx"):
        run("export", "--ckpt_path", LAST, "--format", format, "--output", f"model.{format}")
    weights = checkpoint("run")["state_dict"]
    assert not differing(torch.load("model.state-dict", weights_only=True), weights)
    assert not differing(safetensors.torch.load_file("model.safetensors"), weights)
    session = onnxruntime.InferenceSession("model.onnx")
    np.testing.assert_allclose(session.run(None, {session.get_inputs()[0].name: INPUTS.numpy()})[0], answers, atol=1e-6)


@pytest.mark.usefixtures("answers")
def test_verbs_with_no_meaning_for_it_name_the_remedy(run):
    assert "encode_files" in run("encode", "--ckpt_path", LAST, "--input=a.wav", "--output=a.ltc", status=1).err
    assert "--ckpt_path" in run("import", LAST, "--output=again.ckpt", status=1).err
