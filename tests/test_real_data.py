"""The default recipes on real photos with hub models. Run with `make test-real`; see docs/development.md."""

import math
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torchmetrics.functional.classification import binary_auroc

import lit_tasks
from lit_tasks.vision.backbones.from_transformers import TransformersBackbone
from tests.helpers import as_the_runtime_feeds, metrics, rows_of, write

pytestmark = pytest.mark.real
BEST = "run/checkpoints/best.ckpt"


_FEATURES = {}


@pytest.fixture
def fruit(real_data, monkeypatch):
    """The photos. Several tests pass them through the same frozen backbone, which is done once for each photo."""
    forward = TransformersBackbone.forward

    def remembering(backbone, images):
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return forward(backbone, images)
        weights = float(sum(each.flatten()[:64].double().sum() for each in backbone.parameters()))
        keys = [(weights, hash(image.numpy().tobytes())) for image in images]
        if new := [place for place, key in enumerate(keys) if key not in _FEATURES]:
            _FEATURES.update(zip([keys[place] for place in new], forward(backbone, images[new])[0], strict=True))
        return torch.stack([_FEATURES[key] for key in keys]), []

    monkeypatch.setattr(TransformersBackbone, "forward", remembering)
    return real_data / "grocery-fruit"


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


@pytest.mark.parametrize(("recipe", "accuracy"), [("classify", 0.88), ("classify-best", 0.915)])
def test_classify(run, fruit, recipe, accuracy):
    rows = classify_and_predict(run, recipe, fruit)[::20]
    assert metrics("run")["val/accuracy"] >= accuracy
    assert "near-copy" not in {row["problem"] for row in rows_of("run/suspects.csv")}
    confidence = onnx_outputs(run, [row["path"] for row in rows]).max(1)
    np.testing.assert_allclose(confidence, [float(row["confidence"]) for row in rows], atol=1e-4, rtol=0)


def test_the_score_of_a_made_split_holds_on_new_photos(run, fruit):
    run("fit", "--config", "classify", "--data.root", fruit / "train", "--trainer.default_root_dir", "run")
    rows = lit_tasks.load(BEST).predict(sorted(fruit.glob("val/*/*")))
    right = [row["label"] == Path(row["path"]).parent.name for row in rows]
    assert metrics("run")["val/accuracy"] == pytest.approx(np.mean(right), abs=0.06)


def test_swapped_labels_are_the_suspects(run, fruit):
    photos, random = sorted(fruit.glob("train/*/*")), np.random.default_rng(0)
    names, swapped = sorted({path.parent.name for path in photos}), set(random.choice(photos, 30, replace=False))
    labels = [random.choice([n for n in names if (n != path.parent.name) == (path in swapped)]) for path in photos]
    write("swapped.csv", "image,label\n" + "".join(f"{path},{n}\n" for path, n in zip(photos, labels, strict=True)))
    run("fit", "--config=classify", "--data.table=swapped.csv", "--model.mode=probe", "--trainer.default_root_dir=run")
    suspects = {Path(row["path"]) for row in rows_of("run/suspects.csv") if row["problem"] == "label"}
    assert len(suspects & swapped) >= max(0.8 * len(suspects), 0.9 * len(swapped))


def test_novelty_tells_fruit_that_training_lacked(run, fruit):
    """The first four by name. A fourth apple beside four known ones is much harder; docs/results.md has both."""
    left_out = sorted(path.name for path in fruit.glob("train/*"))[:4]
    shutil.copytree(fruit, "eight", ignore=lambda *_: left_out)
    run("fit", "--config", "classify", "--data.root", "eight", "--trainer.default_root_dir", "run")
    rows = lit_tasks.load(BEST).predict(sorted(fruit.glob("val/*/*")))
    new = torch.tensor([Path(row["path"]).parent.name in left_out for row in rows])
    assert binary_auroc(torch.tensor([row["novelty"] for row in rows]) / 2, new.long()) >= 0.88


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
    assert metrics("run")["val/rmse"] <= 2.2 and metrics("run")["baseline/rmse"] == pytest.approx(5.14, abs=0.005)

    run("predict", "--ckpt_path", BEST, "--input", apples / "val.csv")
    rows = rows_of("predictions.csv")
    errors = [float(a["apples"]) - float(b["apples"]) for a, b in zip(rows, rows_of(apples / "val.csv"), strict=True)]
    assert math.sqrt(sum(error**2 for error in errors) / 192) == pytest.approx(metrics("run")["val/rmse"], rel=1e-5)
    outputs = onnx_outputs(run, [apples / row["path"] for row in rows[::10]])
    np.testing.assert_allclose(outputs[:, 0], [float(row["apples"]) for row in rows[::10]], atol=1e-4, rtol=0)
