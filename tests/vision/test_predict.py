"""Asking a trained image task about photos, from Python and from the command."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import lit_tasks
from lit_tasks import UserError
from tests.helpers import rows_of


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
