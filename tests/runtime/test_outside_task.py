"""A new workload needs no change to the packages."""

import shutil
from pathlib import Path

import pytest

from tests import interface
from tests.helpers import checkpoint, differing, metrics, write
from tests.test_imports import imports_of

SOURCE = Path(__file__).with_name("outside_task.py")
FIT = ["fit", "--model=slopes.Slope", "--data=slopes.PointsDataModule", "--data.file=points.txt"]
BEST = "run/checkpoints/best.ckpt"


def test_it_imports_public_names_alone():
    ours = [name for name in imports_of(SOURCE) if name.startswith(interface.PACKAGES)]
    assert ours and set(ours) <= interface.listed().keys()


def test_it_trains_resumes_reports_predicts_and_exports(run):
    shutil.copy(SOURCE, "slopes.py")
    write("points.txt", "".join(f"{x / 6} {x / 6 * 2.04}\n" for x in range(-6, 6)))
    run(*FIT, "--trainer.max_epochs=10", "--trainer.default_root_dir=run")
    assert metrics("run")["val/loss"] < 1e-3
    report = Path("run/report.html").read_text(encoding="utf-8")
    assert "<h2>Slope 2.0</h2>" in report and "12 points." in report

    run(*FIT, "--trainer.max_steps=4", "--trainer.default_root_dir=stopped")
    run("fit", "--ckpt_path=stopped/checkpoints/last.ckpt", "--trainer.max_steps=-1", "--trainer.max_epochs=10")
    assert not differing(checkpoint("stopped")["state_dict"], checkpoint("run")["state_dict"])

    assert "val/loss" in run("validate", "--ckpt_path", BEST).out
    run("predict", "--ckpt_path", BEST, "--input", write("new.txt", "1\n-2\n"), "--output=found.txt")
    found = Path("found.txt").read_text(encoding="utf-8").split()
    assert list(map(float, found)) == pytest.approx([2.04, -4.08], abs=0.03)
    run("export", "--ckpt_path", BEST, "--format=json", "--output=slope.json", "--digits=1")
    assert Path("slope.json").read_text(encoding="utf-8") == "2.0"
    assert "json" in run("export", "--ckpt_path", BEST, "--format=onnx", "--output=a.onnx", status=1).err

    assert "is an input" in run("predict", "--ckpt_path", BEST, "--input=new.txt", "--output=new.txt", status=1).err
    for own, reason in ((BEST, "is named as a checkpoint"), ("run/metrics.json", "belongs to the run")):
        assert reason in run("export", "--ckpt_path", BEST, "--format=json", "--output", own, status=1).err
