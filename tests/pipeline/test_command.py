"""From a profile to an export, as the manual has it."""

import signal
from functools import partial
from pathlib import Path

import pytest
import torch

from tests import ranks
from tests.helpers import checkpoint, classifier, differing, metrics, rows_of
from tests.pipeline.parts import largest_difference, plan_for

MODEL = ["--config", "classify-demo", "--model.backbone", "timm/test_vit", "--model.image_size", 32]
PIPELINE = ["--trainer.strategy", "lit_tasks.PipelineStrategy", "--trainer.strategy.plan", "plan.json"]
TWO = ["--trainer.accelerator", "cpu", "--trainer.devices", 2]


def fit(colours, folder, epochs=2):
    options = ["--data.root", colours, "--data.batch_size", 8, "--model.optimizer", "sgd"]
    return ["fit", *MODEL, *options, "--trainer.max_epochs", epochs, "--trainer.default_root_dir", folder]


@pytest.mark.slow
def test_a_planned_run_leaves_an_ordinary_run_folder(run, colours):
    quick = ["--device", "cpu", "--ranks", 1, "--rounds", 1]
    run("schedule", "profile", *MODEL, *quick, "--micro_batch_size", 2, "--output", "profile.json")
    layout = ["--devices", 2, "--ranks", 2, "--global_batch", 8, "--bandwidth", 10]
    run("schedule", "plan", "--profile", "profile.json", *layout, "--output", "plan.json")
    ranks.command(*fit(colours, "piped"), *PIPELINE, *TWO)
    run(*fit(colours, "alone"))
    for name in ("last", "best"):
        assert largest_difference(*(checkpoint(folder, name)["state_dict"] for folder in ("piped", "alone"))) < 1e-5
    assert metrics("piped") == pytest.approx(metrics("alone"), abs=1e-5)
    assert "Confusion" in Path("piped/report.html").read_text(encoding="utf-8")
    assert str(Path("plan.json").resolve()) in Path("piped/config.yaml").read_text(encoding="utf-8")

    saved = ["--ckpt_path", "piped/checkpoints/last.ckpt"]
    run("predict", *saved, "--input", colours / "test", "--output", "predictions.csv")
    assert len(rows_of("predictions.csv")) == 6
    run("export", *saved, "--format", "state-dict", "--output", "weights.pth")
    assert torch.load("weights.pth", weights_only=True)
    run("fit", *saved, "--trainer.strategy", "auto", "--trainer.devices", 1, "--trainer.max_epochs", 3)
    assert checkpoint("piped")["global_step"] == 9


@pytest.mark.slow
def test_sigterm_to_the_last_rank_saves_a_run_that_resumes_exactly(colours):
    plan_for(partial(classifier, backbone="timm/test_vit"), "zb-h1").save("plan.json")
    ranks.command(*fit(colours, "unbroken"), *PIPELINE, *TWO)
    stop = '--trainer.callbacks+={"class_path": "tests.pipeline.parts.SignalLastRank", "init_args": {"step": 4}}'
    ends = ranks.start(*fit(colours, "stopped"), *PIPELINE, *TWO, stop).wait()
    assert [end.status for end in ends] == [128 + signal.SIGTERM] * 2, ends
    assert checkpoint("stopped")["global_step"] in (4, 5)
    ranks.command("fit", "--ckpt_path", "stopped/checkpoints/last.ckpt")
    assert not differing(checkpoint("stopped")["state_dict"], checkpoint("unbroken")["state_dict"])
    scores = ranks.command("validate", "--ckpt_path", "stopped/checkpoints/best.ckpt", *PIPELINE, *TWO)[0].out
    assert f"{metrics('stopped')['val/loss']:.4g}"[:-1] in scores
