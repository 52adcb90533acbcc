"""The default recipes on real photos with hub models. Run with `make test-real`; see docs/development.md."""

import math
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import lit_tasks
from tests.helpers import as_the_runtime_feeds, metrics, rows_of

pytestmark = pytest.mark.real
BEST = "run/checkpoints/best.ckpt"


def classify_and_predict(run, recipe, fruit):
    run("fit", "--config", recipe, "--data.root", fruit, "--trainer.default_root_dir", "run")
    run("predict", "--ckpt_path", BEST, "--input", fruit / "val")
    rows = rows_of("predictions.csv")
    right = sum(row["label"] == Path(row["path"]).parent.name for row in rows)
    assert len(rows) == 244 and right / 244 == pytest.approx(metrics("run")["val/accuracy"])
    return rows


def onnx_outputs(run, paths):
    run("export", "--ckpt_path", BEST, "--format", "onnx", "--output", "model.onnx")
    images = torch.stack(list(map(lit_tasks.load(BEST).preprocessing, paths))) / 255
    return onnxruntime.InferenceSession("model.onnx").run(None, {"image": images.numpy()})[0]


def test_classify(run, real_data):
    rows = classify_and_predict(run, "classify", real_data / "grocery-fruit")[::10]
    assert metrics("run")["val/accuracy"] >= 0.82
    confidence = onnx_outputs(run, [row["path"] for row in rows]).max(1)
    np.testing.assert_allclose(confidence, [float(row["confidence"]) for row in rows], atol=1e-4, rtol=0)


def test_classify_jetson(run, real_data):
    rows = classify_and_predict(run, "classify-jetson", real_data / "grocery-fruit")
    assert metrics("run")["val/accuracy"] >= 0.66
    run("export", "--ckpt_path", BEST, "--format", "jetson", "--output", "jetson")
    session = onnxruntime.InferenceSession("jetson/resnet18.onnx")
    labels = Path("jetson/labels.txt").read_text(encoding="utf-8").splitlines()
    for row in rows:
        shown = session.run(None, {"input_0": as_the_runtime_feeds(row["path"], 224)})[0][0]
        assert (labels[shown.argmax()], shown.max()) == (
            row["label"],
            pytest.approx(float(row["confidence"]), abs=1e-4),
        )


def test_regress(run, real_data):
    apples = real_data / "apple-count"
    fit = ["fit", "--config", "regress", "--data.target", "apples"]
    run(
        *fit,
        "--data.table",
        apples / "train.csv",
        "--data.val_table",
        apples / "val.csv",
        "--trainer.default_root_dir",
        "run",
    )
    assert metrics("run")["val/rmse"] <= 3.0 and metrics("run")["baseline/rmse"] == pytest.approx(5.14, abs=0.005)

    run("predict", "--ckpt_path", BEST, "--input", apples / "val.csv")
    rows = rows_of("predictions.csv")
    errors = [float(a["apples"]) - float(b["apples"]) for a, b in zip(rows, rows_of(apples / "val.csv"), strict=True)]
    assert math.sqrt(sum(error**2 for error in errors) / 192) == pytest.approx(metrics("run")["val/rmse"], rel=1e-5)
    outputs = onnx_outputs(run, [apples / row["path"] for row in rows[::10]])
    np.testing.assert_allclose(outputs[:, 0], [float(row["apples"]) for row in rows[::10]], atol=1e-4, rtol=0)
