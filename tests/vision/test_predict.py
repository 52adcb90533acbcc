"""Asking a trained image task about photos, from Python and from the command."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import lit_tasks
from lit_tasks import UserError
from tests.helpers import REPOSITORY, rows_of


@pytest.fixture
def task(classified):
    return lit_tasks.load(classified / "checkpoints/best.ckpt")


def test_every_kind_of_photo_gets_the_commands_answer(run, task, classified, colours):
    path = colours / "val/red/0.png"
    for output in ("p.csv", "p.json", "p.csv", "p.json"):  # the second of each replaces the first
        run("predict", "--ckpt_path", classified / "checkpoints/best.ckpt", "--input", path, "--output", output)
    (expected,) = json.loads(Path("p.json").read_text(encoding="utf-8"))
    assert rows_of("p.csv") == [{name: str(value) for name, value in expected.items()}]
    assert task.train().predict(path) == pytest.approx(expected | {"path": str(path)}, abs=1e-5) and task.training
    array = np.asarray(image := Image.open(path))
    photos = [image, array, array / 255, np.asarray(image.convert("RGBA")), io.BytesIO(path.read_bytes())]
    for row in task.predict(photos) + task.predict(np.stack([array] * 20)):
        assert row == pytest.approx(expected | {"path": None}, abs=1e-5)
    assert task.predict([]) == []


@pytest.mark.parametrize(
    ("photo", "message"),
    [
        (np.full((8, 8, 3), 200.0), "from 200 to 200"),
        (np.zeros((3, 8, 8), np.uint8), r"not \[3, 8, 8\]"),
        (7, "not int"),
        ("nowhere.png", "nowhere.png is not a file"),
    ],
)
def test_what_is_no_photo_is_refused(task, photo, message):
    with pytest.raises(UserError, match=message):
        task.predict(photo)


def test_calling_the_task_refuses_what_it_would_misread(task, colours):
    with pytest.raises(UserError, match="Divide by 255"):
        task(task.preprocessing(colours / "val/red/0.png")[None].float())
    with pytest.raises(UserError, match=r"call task\.predict"):
        task(Image.new("RGB", (8, 8)))


def test_a_name_that_promises_another_format_is_refused(run, classified, colours):
    flags = ["--ckpt_path", classified / "checkpoints/best.ckpt", "--input", colours, "--output", "p.xlsx"]
    assert ".csv or .json" in run("predict", *flags, status=1).err


@pytest.fixture(scope="module")
def exported(classified, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"
    lit_tasks.load(classified / "checkpoints/best.ckpt").export("onnx", path, opset=17)
    return path


def test_an_onnx_export_gives_the_checkpoints_rows(run, task, exported, colours):
    photos = sorted(Path(shutil.copytree(colours / "val", "photos")).rglob("*.png"))
    Path("photos/cut.png").write_bytes(photos[0].read_bytes()[:40])
    Path("list.csv").write_text("".join(f"{path.as_posix()}\n" for path in photos), encoding="utf-8")
    for source, output in (("photos", "p.json"), ("list.csv", "p.json"), ("list.csv", "p.csv")):
        said = run("predict", f"--ckpt_path={exported}", "--input", source, "--output", output).err
        assert ("cut.png" in said and "1 input(s)" in said) == (source == "photos")
        rows = json.loads(Path("p.json").read_text(encoding="utf-8"))
        for row, path, expected in zip(rows, photos, task.predict(photos), strict=True):
            del expected["novelty"], expected["unfamiliar"]
            assert row == pytest.approx(expected | {"path": path.as_posix()}, abs=1e-4)
    assert [row["label"] for row in rows_of("p.csv")] == [row["label"] for row in rows]
    assert (
        "list.csv" in run("predict", "--ckpt_path", exported, "--input", "photos", "--output", "list.csv", status=1).err
    )


def test_a_regressors_export_answers_in_the_users_units(run):
    files = REPOSITORY / "tests/stored/files"
    task, photo = lit_tasks.load(files / "extras/last.ckpt"), next((files / "photos").rglob("*.png"))
    task.export("onnx", "model.onnx", opset=17)
    for _ in range(2):  # the second replaces the first
        run("predict", "--ckpt_path", "model.onnx", "--input", photo, "--output", "p.json")
    (row,), expected = json.loads(Path("p.json").read_text(encoding="utf-8")), task.predict(photo)
    assert row == pytest.approx({name: expected[name] for name in task.names} | {"path": photo.as_posix()}, abs=1e-3)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "is damaged, or is no ONNX file"),
        ({}, "does not say how to prepare a photo"),
        ({"lit_tasks": "{}"}, "--format onnx or onnx-int8"),
        ({"lit_tasks": '{"format_version": 2}'}, "Upgrade lit-tasks"),
        ({"lit_tasks": '{"format_version": 1}'}, "metadata of other.onnx is damaged"),
    ],
)
def test_an_onnx_file_that_does_not_describe_itself_is_refused(run, exported, colours, metadata, message):
    onnx.helper.set_model_props(model := onnx.load(exported), metadata or {})
    Path("other.onnx").write_bytes(model.SerializeToString()[: 999 if metadata is None else None])
    assert message in run("predict", "--ckpt_path", "other.onnx", "--input", colours, status=1).err
