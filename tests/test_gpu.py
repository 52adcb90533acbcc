"""Run with `pytest -m gpu`. These use the Python interface, with random weights."""

import itertools

import pytest

import lit_tasks
from callbacks import ImagePredictionWriter, RunCheckpoints, RunReport
from datamodules import ImageFolderDataModule, ImageTableDataModule
from lit_tasks import UserError
from tests.helpers import (
    SyncIsAnError,
    classifier,
    differing,
    fitted,
    metrics,
    regressor,
    rows_of,
    tiny_dinov2,
    trainer,
)

pytestmark = pytest.mark.gpu
CUDA = {"accelerator": "cuda", "devices": 1}


def learning_cases():
    """LoRA takes long on a simulated device, so there each task runs it in one precision."""
    simulated = {("classify", "16-mixed"), ("regress", "bf16-mixed")}
    for kind, precision in itertools.product(["classify", "regress"], ["32-true", "16-mixed", "bf16-mixed"]):
        yield kind, "finetune", precision
        yield pytest.param(
            kind, "lora", precision, marks=() if (kind, precision) in simulated else pytest.mark.real_gpu
        )


@pytest.mark.parametrize(("kind", "mode", "precision"), list(learning_cases()))
def test_both_tasks_learn_and_reopen_on_the_cpu(colours, levels, kind, mode, precision):
    options = {"mode": mode, "ema_decay": 0.9}
    if kind == "classify":
        task, data = classifier(**options, balance_classes=True), ImageFolderDataModule(colours, batch_size=4)
    else:
        task, data = regressor(**options), ImageTableDataModule(levels, batch_size=4)
    fitted(task, data, 12, **CUDA, precision=precision, callbacks=[RunCheckpoints(), RunReport()])
    scores = metrics(".")
    assert scores["val/accuracy"] == 1 if kind == "classify" else scores["val/rmse"] < scores["baseline/rmse"] / 2
    on_cpu = trainer().validate(lit_tasks.load("checkpoints/best.ckpt"), data, verbose=False)[0]
    assert on_cpu["val/loss"] == pytest.approx(scores["val/loss"], abs=0.05)


@pytest.mark.parametrize("kind", ["classify", "regress"])
@pytest.mark.parametrize("mode", ["finetune", "lora"])
def test_a_training_step_never_waits_for_the_device(colours, levels, kind, mode):
    if kind == "classify":
        task = classifier(mode=mode, ema_decay=0.9, mixup=0.2, cutmix=1.0, balance_classes=True, label_smoothing=0.1)
        data = ImageFolderDataModule(colours, batch_size=4)
    else:
        task, data = regressor(mode=mode, log_targets=True), ImageTableDataModule(levels, batch_size=4)
    # Not the first batch, which builds caches, nor the last, which solves the probe.
    assert len(fitted(task, data, 2, **CUDA, precision="bf16-mixed", callbacks=[SyncIsAnError(1, 2, 3)]).history) == 2


@pytest.mark.parametrize("steps", [2, 7])
def test_resuming_on_cuda_is_exact_and_works_on_the_cpu(colours, steps):
    def fit(limit, ckpt_path=None, **device):
        task = classifier(mode="lora", ema_decay=0.9, mixup=0.2)
        loop = trainer(max_steps=limit, deterministic=True, **device)
        loop.fit(task, ImageFolderDataModule(colours, batch_size=4), ckpt_path=ckpt_path)
        loop.save_checkpoint(f"{limit}.ckpt", weights_only=False)
        return task

    fit(steps, **CUDA)
    resumed, unbroken = fit(15, f"{steps}.ckpt", **CUDA), fit(15, **CUDA)
    assert resumed.history == unbroken.history and not differing(resumed.state_dict(), unbroken.state_dict())
    assert fit(15, f"{steps}.ckpt").history[-1]["val/loss"] == pytest.approx(unbroken.history[-1]["val/loss"], abs=0.05)


def test_the_probe_chooses_extras_on_cuda_and_their_steps_never_wait(levels):
    task = lit_tasks.ImageRegressor(tiny_dinov2("./blind", blind=True), extra_features=["histogram", "patches"])
    watchers = [SyncIsAnError(1, 2, 3), RunCheckpoints(), RunReport()]
    fitted(task, ImageTableDataModule(levels, batch_size=4), 2, **CUDA, precision="bf16-mixed", callbacks=watchers)
    on_cpu = lit_tasks.load("checkpoints/best.ckpt").predict(photo := levels.parent / "photos/1.png")
    assert task.network.used == [0] and task.cuda().predict(photo) == pytest.approx(on_cpu, abs=0.1)


def test_a_non_finite_loss_is_caught_between_logging_steps(colours):
    with pytest.raises(UserError, match="not finite"):
        fitted(
            classifier(optimizer="sgd", lr=1e20),
            ImageFolderDataModule(colours, batch_size=4),
            **CUDA,
            callbacks=[RunCheckpoints()],
        )
    assert lit_tasks.load("checkpoints/last.ckpt").history == []


def test_predictions_on_cuda_match_the_cpu(levels):
    task = fitted(regressor(), ImageTableDataModule(levels), **CUDA)
    for name, device in (("cuda.csv", CUDA), ("cpu.csv", {})):
        trainer(**device, callbacks=[ImagePredictionWriter(name)]).predict(
            task, ImageTableDataModule().predict_on(levels)
        )
    on_cuda, on_cpu = ([float(row["level"]) for row in rows_of(name)] for name in ("cuda.csv", "cpu.csv"))
    assert len(on_cuda) == 30 and on_cuda == pytest.approx(on_cpu, rel=1e-2)
