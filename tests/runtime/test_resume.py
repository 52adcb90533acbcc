"""A resumed run must equal an unbroken one, bit for bit, wherever it was stopped."""

import shutil
from pathlib import Path

import lightning
import pytest

import callbacks
from datamodules import ImageFolderDataModule, ImageTableDataModule
from lit_tasks import UserError
from tests.helpers import CLASSIFY, checkpoint, classifier, differing, metrics, photo, regressor, trainer

# 21 photos in batches of 4 make 5 batches: the last photo joins the fifth.
SETUPS = {
    "finetune": ({"mixup": 0.3, "cutmix": 1.0, "ema_decay": 0.9}, {}, {}),
    "probe then refine": ({"mode": "lora", "ema_decay": 0.9}, {}, {}),
    "workers": ({"optimizer": "sgd"}, {"num_workers": 1}, {}),
    "accumulation": ({}, {}, {"accumulate_grad_batches": 2}),
    "validation in mid-epoch": ({"mode": "lora"}, {}, {"val_check_interval": 2}),
    "validation every other epoch": ({}, {}, {"check_val_every_n_epoch": 2}),
    "a limit in steps": ({}, {}, {"max_steps": 13}),
    "limited batches": ({}, {}, {"limit_train_batches": 3}),
}
QUICK = {"finetune", "accumulation", "limited batches"}


class SaveEverywhere(lightning.pytorch.callbacks.Checkpoint):
    def __init__(self):
        self.paths, self.step = [], 0

    def save(self, trainer, *_):
        if not trainer.sanity_checking:
            self.paths.append(f"{len(self.paths)}.ckpt")
            trainer.save_checkpoint(self.paths[-1], weights_only=False)

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step > self.step:
            self.step = trainer.global_step
            self.save(trainer)

    on_train_start = on_validation_end = on_train_epoch_end = save

    def on_validation_batch_end(self, trainer, task, outputs, batch, batch_idx):
        if batch_idx == 0:
            self.save(trainer)


class Curves(lightning.pytorch.loggers.Logger):
    name, version = "curves", 0

    def __init__(self):
        self.points = []

    def log_metrics(self, metrics, step=None):
        self.points += [(step, name, value) for name, value in metrics.items() if "/" in name]

    def log_hyperparams(self, *_):
        pass


@pytest.mark.parametrize("setup", [pytest.param(s, marks=() if s in QUICK else pytest.mark.slow) for s in SETUPS])
def test_resuming_from_any_moment(colours, setup):
    model, data, loop = SETUPS[setup]

    def fit(ckpt_path=None, **options):
        task = classifier(**model)
        photos = ImageFolderDataModule(colours, batch_size=4, jitter=0.2, **data)
        curves = Curves()
        logging = {"logger": curves, "log_every_n_steps": 2}
        trainer(max_epochs=3, **logging, **loop, **options).fit(task, photos, ckpt_path=ckpt_path)
        return task, curves.points

    saver = SaveEverywhere()
    unbroken, all_points = fit(callbacks=[saver])
    for path in saver.paths[: len(saver.paths) * 2 // 3 + 1]:
        resumed, points = fit(path)
        assert points and points == all_points[-len(points) :], path
        assert resumed.history == unbroken.history, path
        assert not differing(resumed.state_dict(), unbroken.state_dict()), path


@pytest.mark.parametrize("steps", [2, 6, 8])
def test_a_stock_trainer_stopped_by_max_steps_resumes_exactly(levels, steps):
    def fit(limit, ckpt_path=None):
        task, loop = regressor(mode="lora"), trainer(max_steps=limit)
        loop.fit(task, ImageTableDataModule(levels, batch_size=4, flip=True), ckpt_path=ckpt_path)
        loop.save_checkpoint(f"{limit}.ckpt", weights_only=False)
        return task

    fit(steps)
    resumed, unbroken = fit(18, f"{steps}.ckpt"), fit(18)
    assert resumed.history == unbroken.history
    assert not differing(resumed.state_dict(), unbroken.state_dict())


@pytest.mark.parametrize(
    ("stop", "lift"),
    [
        (["--trainer.max_steps", 7], ["--trainer.max_steps", -1]),
        (["--trainer.max_steps", 5], ["--trainer.max_steps", -1]),
        (["--trainer.max_epochs", 1], ["--trainer.max_epochs", 3]),
        (["--trainer.max_time", '{"milliseconds": 60}'], ["--trainer.max_time", "00:01:00:00"]),
    ],
)
def test_the_command_resumes_a_moved_run(run, colours, classified, stop, lift):
    fit = [*CLASSIFY, "--data.root", colours, "--data.batch_size", 4, "--trainer.max_epochs", 3]
    run(*fit, *stop, "--trainer.default_root_dir", "run")
    assert 0 < checkpoint("run")["global_step"] < 15 and "val/accuracy" in metrics("run")
    shutil.move("run", "moved")
    run("fit", "--config", "moved/config.yaml", "--ckpt_path", "moved/checkpoints/last.ckpt", *lift)
    assert checkpoint("moved")["global_step"] == 15
    assert not differing(checkpoint("moved")["state_dict"], checkpoint(classified)["state_dict"])
    assert not Path("run").exists() and not Path("runs").exists()


def test_resuming_into_another_folder_keeps_the_best_and_spares_the_first(run, classified):
    last = classified / "checkpoints/last.ckpt"
    before = last.read_bytes()
    run("fit", "--ckpt_path", last, "--trainer.max_epochs", 4, "--trainer.default_root_dir", "on")
    assert last.read_bytes() == before and len(checkpoint("on")["lit_tasks"]["history"]) == 4
    assert checkpoint("on", "best")["global_step"] == metrics("on")["step"]


def test_going_on_from_an_earlier_checkpoint_is_a_new_run(run, regressed):
    early = regressed / "checkpoints/epoch-002.ckpt"
    assert (
        "holds a run already" in run("fit", "--ckpt_path", early, "--trainer.default_root_dir", regressed, status=1).err
    )
    run("fit", "--ckpt_path", early, "--trainer.max_epochs", 3)
    (folder,) = Path("runs").iterdir()
    assert checkpoint(regressed)["global_step"] == 30 and checkpoint(folder)["global_step"] == 18
    assert checkpoint(folder, "best")["global_step"] == metrics(folder)["step"]


def test_a_notebook_does_not_overwrite_a_run_either(classified, colours):
    shutil.copytree(classified, "run")
    with pytest.raises(UserError, match="belongs to another run"):
        trainer(default_root_dir="run", callbacks=[callbacks.RunCheckpoints()]).fit(
            classifier(), ImageFolderDataModule(colours)
        )


def test_a_finished_run_says_so(run, classified):
    shutil.copytree(classified, "run")
    Path("run/report.html").unlink()
    assert "Nothing was trained" in run("fit", "--ckpt_path", "run/checkpoints/last.ckpt").err
    assert Path("run/report.html").is_file()


def test_a_flag_that_contradicts_the_checkpoint_is_refused(run, classified, colours):
    last = classified / "checkpoints/last.ckpt"
    said = run("fit", "--ckpt_path", last, "--model.lr", 0.5, status=1).err
    assert "--model.lr is 0.5 here and None in the checkpoint" in said and "--model.init_from" in said
    assert "--seed_everything is 7 here and 0" in run("fit", "--ckpt_path", last, "--seed_everything", 7, status=1).err
    with pytest.raises(UserError, match=r"--model\.lr is 0\.5"):
        trainer(max_epochs=4).fit(classifier(lr=0.5), ImageFolderDataModule(colours), ckpt_path=last)


def test_changed_data_is_refused_and_moved_data_is_not(run, colours):
    shutil.copytree(colours, "data")
    run(*CLASSIFY, "--data.root", "data", "--trainer.max_steps", 1, "--trainer.default_root_dir", "run")
    resume = ["fit", "--ckpt_path", "run/checkpoints/last.ckpt", "--trainer.max_steps", 2]
    extra = photo(Path("data/train/red/new.png"), seed=99)
    assert "The data differs" in run(*resume, status=1).err
    extra.unlink()
    shutil.move("data", "elsewhere")
    run(*resume, "--data.root", "elsewhere")


def test_early_stopping_stays_stopped(colours):
    def fit(ckpt_path=None):
        task, loop = (
            classifier(lr=0, mode="lora", patience=2),
            trainer(max_epochs=9, callbacks=[callbacks.RunCheckpoints()]),
        )
        loop.fit(task, ImageFolderDataModule(colours), ckpt_path=ckpt_path)
        return [row["epoch"] for row in task.history]

    assert fit() == fit("checkpoints/last.ckpt") == [0, 1, 2]
