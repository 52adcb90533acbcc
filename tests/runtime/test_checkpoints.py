import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from lightning.pytorch.plugins import MixedPrecision

import lit_tasks
from callbacks import RunCheckpoints
from datamodules import ImageFolderDataModule
from lit_tasks import UserError
from lit_tasks.files import replacing
from tests.helpers import CLASSIFY, checkpoint, classifier, differing, fitted, metrics, trainer

IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def test_a_checkpoint_carries_its_version_class_labels_and_preprocessing(classified):
    entry = checkpoint(classified, "best")["lit_tasks"]
    assert (entry["format_version"], entry["class_path"]) == (1, "lit_tasks.ImageClassifier")
    assert entry["blueprint"]["names"] == ["blue", "green", "red"]
    assert entry["blueprint"]["preprocessing"]["size"] == 32
    path = classified / "checkpoints/best.ckpt"
    task = lit_tasks.load(path)
    assert type(task) is lit_tasks.ImageClassifier and not any(layer.training for layer in task.modules())
    assert torch.equal(lit_tasks.ImageClassifier.load_from_checkpoint(path).eval()(IMAGES), task(IMAGES))


def test_a_notebook_checkpoint_holds_plain_values_and_serves_the_command(run, colours):
    task, loop = classifier(lr=np.float32(0.5), top_k=np.int64(2)), trainer(max_epochs=1, enable_checkpointing=True)
    loop.fit(task, ImageFolderDataModule(Path(colours), batch_size=np.int64(8)))
    path = loop.checkpoint_callback.best_model_path
    assert torch.load(path, weights_only=True)["hyper_parameters"]["lr"] == 0.5
    assert f"{task.history[-1]['val/loss']:.6g}" in run("validate", "--ckpt_path", path).out


def test_a_task_that_is_not_built_takes_a_state_dict(classified):
    trained, blank = lit_tasks.load(classified / "checkpoints/best.ckpt"), classifier()
    blank.load_state_dict(trained.state_dict())
    assert blank.classes == trained.classes and torch.equal(blank.eval()(IMAGES), trained(IMAGES))


class Explosive:
    def __reduce__(self):
        return (os.mkdir, ("exploded",))


def test_files_that_cannot_be_opened_are_named(classified):
    good = checkpoint(classified)
    whole = (classified / "checkpoints/last.ckpt").read_bytes()
    Path("cut.ckpt").write_bytes(whole[: len(whole) // 2])
    middle = whole.index(good["state_dict"]["network.head.weight"].numpy().tobytes())
    Path("flipped.ckpt").write_bytes(whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :])
    torch.save({"state_dict": Explosive()}, "code.ckpt")
    torch.save({"state_dict": {}}, "foreign.ckpt")
    torch.save(good | {"state_dict": {}}, "hollow.ckpt")
    torch.save(good | {"lit_tasks": good["lit_tasks"] | {"format_version": 2}}, "later.ckpt")
    torch.save(good | {"lit_tasks": good["lit_tasks"] | {"class_path": "this.Task"}}, "other.ckpt")
    reasons = {"cut": "damaged", "flipped": "checksum", "code": "could run code", "foreign": "not a lit-tasks"}
    reasons |= {"hollow": "do not fit", "later": "Upgrade", "other": "Import the module", "absent": "does not exist"}
    for name, reason in reasons.items():
        with pytest.raises(UserError, match=reason):
            lit_tasks.load(f"{name}.ckpt")
    assert not Path("exploded").exists() and "this" not in sys.modules


def test_last_is_the_latest_and_best_is_the_first_of_equals(run, colours):
    flags = ["--model.mode", "lora", "--model.lr", 0, "--trainer.max_epochs", 3, "--trainer.default_root_dir", "run"]
    run(*CLASSIFY, "--data.root", colours, *flags)
    assert (checkpoint("run")["global_step"], checkpoint("run", "best")["global_step"], metrics("run")["step"]) == (
        6,
        2,
        2,
    )
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]


@pytest.mark.parametrize("option", [{"every_n_steps": 2}, {"every_n_seconds": 0}])
def test_last_is_rewritten_within_an_epoch(colours, option, monkeypatch):
    monkeypatch.setattr("callbacks.checkpoints._MOST_TIME_SAVING", 1e9)

    class Crash(RunCheckpoints):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 4:
                raise MemoryError

    with pytest.raises(MemoryError):
        fitted(classifier(), ImageFolderDataModule(colours, batch_size=4), callbacks=[Crash(**option)])
    assert checkpoint(".")["global_step"] == 4


def test_a_write_is_staged_beside_its_target_and_a_failure_spares_it():
    Path("file").write_bytes(b"old")
    with pytest.raises(UserError, match="No space left.*previous file is intact"), replacing("file") as file:  # noqa: RUF043
        file.write(b"new")
        assert len(list(Path().iterdir())) == 2
        raise OSError(28, "No space left on device")
    assert [(path.name, path.read_bytes()) for path in Path().iterdir()] == [("file", b"old")]


def test_a_stock_trainer_does_not_swallow_a_failed_save(colours):
    loop = trainer(max_epochs=1)
    loop.fit(classifier(), ImageFolderDataModule(colours))
    Path("blocked").touch()
    with pytest.raises(UserError, match="Could not write"):
        loop.save_checkpoint("blocked/last.ckpt", weights_only=False)


@pytest.mark.parametrize("poison", ["loss", "gradient"])
def test_a_non_finite_step_stops_the_run_and_spares_the_good_checkpoints(colours, poison):
    class Poisoned(lit_tasks.ImageClassifier):
        def _loss(self, outputs, encoded):
            return super()._loss(outputs, encoded) * (float("nan") if (poison, self.global_step) == ("loss", 7) else 1)

        def on_after_backward(self):
            if (poison, self.global_step) == ("gradient", 7):
                self.network.head.weight.grad.fill_(float("inf"))

    task = Poisoned(**classifier().hparams)
    with pytest.raises(UserError, match=r"not finite (at|after) step 8.*--model\.lr"):
        fitted(task, ImageFolderDataModule(colours, batch_size=4), 3, callbacks=[RunCheckpoints(every_n_steps=1)])
    assert (checkpoint(".")["global_step"], checkpoint(".", "best")["global_step"]) == (7, 5)
    assert all(tensor.isfinite().all() for tensor in checkpoint(".")["state_dict"].values())


def test_a_diverging_command_says_why_and_still_reports(run, colours):
    flags = ["--model.lr", 1e20, "--model.optimizer", "sgd", "--trainer.default_root_dir", "run"]
    assert "not finite" in run(*CLASSIFY, "--data.root", colours, *flags, status=1).err
    assert "Training stopped early" in Path("run/report.html").read_text(encoding="utf-8")
    assert lit_tasks.load("run/checkpoints/last.ckpt")(IMAGES).isfinite().all()


@pytest.mark.parametrize("mode", ["finetune", "lora"])
def test_training_under_a_gradient_scaler(colours, mode):
    # Trainer(precision="16-mixed") becomes bf16 on a CPU, and would never meet the scaler.
    scaler = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
    options = {"mode": mode, "optimizer": "sgd", "lr": 0.01}
    scaled = fitted(classifier(**options), ImageFolderDataModule(colours), 2, plugins=[scaler], gradient_clip_val=1)
    plain = fitted(classifier(**options), ImageFolderDataModule(colours), 2, gradient_clip_val=1)
    assert scaled.history[-1]["val/loss"] == pytest.approx(plain.history[-1]["val/loss"], abs=0.02)


def test_the_average_is_what_is_validated_saved_and_left_in_the_task(run, colours):
    task = fitted(
        classifier(ema_decay=0.9), ImageFolderDataModule(colours, batch_size=4), 2, callbacks=[RunCheckpoints()]
    )
    plain = fitted(classifier(), ImageFolderDataModule(colours, batch_size=4), 2)
    saved = checkpoint(".")
    training = saved["lit_tasks"]["shadows"]["weights"]["training"]
    assert not differing(saved["state_dict"] | training, plain.state_dict())
    assert "network.head.weight" in differing(saved["state_dict"], plain.state_dict())
    assert not differing(saved["state_dict"], task.state_dict())
    assert f"{task.history[-1]['val/loss']:.6g}" in run("validate", "--ckpt_path", "checkpoints/last.ckpt").out


def test_lightnings_own_averaging_sees_the_network(colours):
    averaged = fitted(classifier(), ImageFolderDataModule(colours), 2, callbacks=[EMAWeightAveraging(decay=0.5)])
    assert "network.head.weight" in differing(
        averaged.state_dict(), fitted(classifier(), ImageFolderDataModule(colours), 2).state_dict()
    )
    with pytest.raises(UserError, match="ema_decay"):
        fitted(classifier(mode="probe"), ImageFolderDataModule(colours), callbacks=[EMAWeightAveraging()])
