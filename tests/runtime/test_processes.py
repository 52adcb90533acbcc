"""Signals and several ranks, through the real command in real processes."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.helpers import CLASSIFY, COMMAND, REGRESS, checkpoint, differing, metrics, rows_of, spawn, write

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
TWO_RANKS = ["--trainer.accelerator", "cpu", "--trainer.devices", 2]
SIGNALLER = """
import os, lightning
class Signal(lightning.Callback):
    def __init__(self, number: int, rank: int = 0):
        self.number, self.rank = number, rank
    def on_train_batch_start(self, trainer, *_):
        if (trainer.global_step, trainer.global_rank) == (int(os.environ.get("SIGNAL_AT", -1)), self.rank):
            os.kill(os.getpid(), self.number)
"""


def signalled(number, rank=0):
    write("signaller.py", SIGNALLER)
    callback = {"class_path": "signaller.Signal", "init_args": {"number": int(number), "rank": rank}}
    return [f"--trainer.callbacks+={json.dumps(callback)}"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits_non_zero(run, colours, classified, number, monkeypatch):
    fit = [*CLASSIFY, "--data.root", colours, "--data.batch_size", 4, "--trainer.max_epochs", 3, *signalled(number)]
    result = spawn(*fit, "--trainer.default_root_dir", "run", env=os.environ | {"SIGNAL_AT": "9"})
    assert result.returncode == 128 + number and "Traceback" not in result.stderr
    assert checkpoint("run")["global_step"] == 10
    run("fit", "--ckpt_path", "run/checkpoints/last.ckpt")
    assert not differing(checkpoint("run")["state_dict"], checkpoint(classified)["state_dict"])
    assert metrics("run") == metrics(classified)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a worker who signalled it")
def test_a_signal_to_every_process_spares_the_workers_until_the_save(colours):
    fit = [
        *CLASSIFY,
        "--data.root",
        colours,
        "--data.batch_size",
        2,
        "--data.num_workers",
        1,
        "--trainer.max_epochs",
        500,
    ]
    process = subprocess.Popen(
        [*COMMAND, *map(str, fit), "--trainer.default_root_dir=run"],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    while not Path("run/metrics.json").exists():
        assert process.poll() is None
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGTERM)
    said = process.communicate(timeout=60)[1]
    assert process.returncode == 143 and "Stopped on request" in said and "Traceback" not in said, said


def test_a_kill_during_a_save_loses_nothing(run, colours):
    fit = [*CLASSIFY, "--data.root", colours, "--data.batch_size", 4, "--checkpoints.every_n_steps", 1]
    process = subprocess.Popen([*COMMAND, *map(str, fit), "--trainer.default_root_dir=run"], stderr=subprocess.DEVNULL)
    folder = Path("run/checkpoints")
    while not ((folder / "best.ckpt").exists() and list(folder.glob(".last*"))):
        assert process.poll() is None
        time.sleep(0.0005)
    process.kill()
    process.wait()
    run("fit", "--ckpt_path", folder / "last.ckpt")
    run(*fit, "--trainer.default_root_dir", "unbroken")
    assert not differing(checkpoint("run")["state_dict"], checkpoint("unbroken")["state_dict"])
    assert sorted(path.name for path in folder.iterdir()) == ["best.ckpt", "last.ckpt"]


def test_two_ranks_stopped_and_resumed_match_one_process(run, levels):
    # 24 training rows, and 6 to validate in batches that do not divide evenly. Frozen batch norm keeps ranks alike.
    fit = [
        *REGRESS,
        "--data.table",
        levels,
        "--model.mode",
        "lora",
        "--model.optimizer",
        "sgd",
        "--trainer.max_epochs",
        3,
    ]
    stopping = os.environ | {"SIGNAL_AT": "7"}
    flags = [*TWO_RANKS, "--data.batch_size", 2, *signalled(signal.SIGTERM, rank=1)]
    stopped = spawn(*fit, *flags, env=stopping)
    (folder,) = Path("runs").iterdir()
    assert stopped.returncode != 0 and checkpoint(folder)["global_step"] == 8, stopped.stderr
    assert stopped.stderr.count("24 training and 6 validation") == 1
    resumed = spawn("fit", "--ckpt_path", folder / "checkpoints/last.ckpt")
    assert resumed.returncode == 0, resumed.stderr

    run(*fit, "--data.batch_size", 4, "--model.lr", 0.03, "--trainer.default_root_dir", "one")
    ours, single = checkpoint(folder), checkpoint("one")
    assert ours["global_step"] == single["global_step"] == 18
    torch.testing.assert_close(ours["state_dict"], single["state_dict"], atol=1e-3, rtol=1e-3)


def test_two_ranks_count_each_image_once(run, classified, colours):
    best = classified / "checkpoints/best.ckpt"
    scored = spawn("validate", "--ckpt_path", best, *TWO_RANKS, "--output", "two/metrics.json")
    assert scored.returncode == 0, scored.stderr
    assert metrics("two")["val/loss"] == pytest.approx(metrics(classified)["val/loss"], rel=1e-5)
    # One image leaves the second rank with nothing of its own.
    predicted = spawn("predict", "--ckpt_path", best, *TWO_RANKS, "--input", colours / "val/red/0.png")
    assert predicted.returncode == 0 and len(rows_of("predictions.csv")) == 1, predicted.stderr


def test_weights_come_back_from_ddp_notebook(colours):
    script = f"""
import lightning, torch, lit_tasks, datamodules
task = lit_tasks.ImageClassifier("timm/test_resnet", pretrained=False, image_size=32, mode="probe")
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp_notebook", max_epochs=1, logger=False)
trainer.fit(task, datamodules.ImageFolderDataModule({str(colours)!r}))
print("said", task.classes[task.eval()(task.preprocessing({str(colours / "val/red/0.png")!r})[None]).argmax()])
"""
    result = subprocess.run([sys.executable, write("notebook.py", script)], capture_output=True, text=True, timeout=300)
    assert "said red" in result.stdout, result.stderr
