"""Signals, dead ranks, requeues, other numbers of devices, kills and disks."""

import ctypes
import os
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path

import lightning
import pytest

from tests import ranks
from tests.helpers import checkpoint, differing, metrics, write
from tests.scaling.kills import kill_repeatedly
from tests.scaling.workloads import NAMES, STEPS_AN_EPOCH, final_weights, in_folder, signalling

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def stopped(fit, step, rank=1, number=signal.SIGTERM, **options):
    ends = ranks.start(*fit, env=signalling(rank, step, number) | options.pop("env", {}), **options).wait()
    assert [end.status for end in ends] == [128 + number] * len(ends), ends
    assert "Stopped on request" in ends[0].err and not any("Traceback" in end.err for end in ends)
    assert checkpoint("run")["global_step"] == step + 1
    return ends


def test_two_ranks_with_workers_stop_in_mid_epoch_and_resume_exactly(unbroken):
    # The codec's warm-up ends two steps later.
    fit = [*unbroken.fit, *in_folder("run"), "--data.num_workers=1"]
    stopped(fit, step=5, rank=NAMES.index(unbroken.name) % 2, number=signal.SIGTERM)
    ranks.command(*fit)
    for rank in (0, 1):
        assert not differing(final_weights("run", rank), final_weights(unbroken.folder))
    assert checkpoint("run")["lit_tasks"]["history"] == checkpoint(unbroken.folder)["lit_tasks"]["history"]


class SignalInValidation(lightning.Callback):
    def on_validation_batch_start(self, trainer, *_):
        if (trainer.global_rank, trainer.current_epoch) == (1, 1):
            os.kill(os.getpid(), signal.SIGINT)
            trainer.callbacks.remove(self)


@pytest.mark.slow
def test_ctrl_c_to_one_rank_in_validation(unbroken):
    fit = [*unbroken.fit, *in_folder("run")]
    ends = ranks.start(*fit, f"--trainer.callbacks+={__name__}.SignalInValidation").wait()
    assert [end.status for end in ends] == [130, 130] and len(checkpoint("run")["lit_tasks"]["history"]) == 1
    ranks.command(*fit)
    assert not differing(final_weights("run"), final_weights(unbroken.folder))
    assert metrics("run") == metrics(unbroken.folder)


@pytest.mark.parametrize(
    ("array", "job"), [({}, "4242"), ({"SLURM_ARRAY_JOB_ID": 4242, "SLURM_ARRAY_TASK_ID": 0}, "4242_0")]
)
def test_slurms_warning_saves_and_requeues(two_ranks, array, job):
    write("bin/scontrol", '#!/bin/sh\necho "$@" >> asked\n').chmod(0o755)
    path = {"PATH": f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}"} | array
    stopped([*two_ranks("regress").fit, *in_folder("run")], 1, number=signal.SIGUSR1, launcher="slurm", env=path)
    assert Path("asked").read_text(encoding="utf-8") == f"requeue {job}\n" and not list(Path("run").glob("hpc*"))


@pytest.mark.parametrize("dead", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_dead_rank_ends_the_others_with_its_name(commands, dead):
    job = ranks.start(*commands("regress"), *in_folder("run"), ranks=3, env=signalling(dead, 4, signal.SIGKILL))
    ends = job.wait()
    assert [end.status for end in ends] == [-9 if rank == dead else 1 for rank in range(3)]
    said = "".join(end.err for end in ends)
    assert f"error: Rank {dead} has died" in said and "Traceback" not in said
    assert checkpoint("run")["global_step"] == 3


class FaultOnOneRank(lightning.Callback):
    """The first rank stands still, as it would in NCCL's wait for a rank that has gone."""

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_rank == 1:
            raise ZeroDivisionError("a user's own bug")
        signal.pause()


@pytest.mark.slow
def test_a_rank_that_cannot_notice_a_fault_is_ended_all_the_same(commands):
    first, second = ranks.start(*commands("regress"), f"--trainer.callbacks+={__name__}.FaultOnOneRank").wait()
    assert (first.status, second.status) == (1, 1) and "Traceback" in second.err
    assert "error: Rank 1 stopped. ZeroDivisionError: a user's own bug" in first.err


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, STEPS_AN_EPOCH - 1, 5])
def test_resuming_on_one_device_says_that_the_order_differs(run, unbroken, step):
    fit = [*unbroken.fit, *in_folder("run")]
    stopped(fit, step)
    said = run(*fit).err
    assert "the number of devices is 1; it was 2" in said and "The order of the samples will differ" in said
    history = checkpoint("run")["lit_tasks"]["history"]
    assert [row["epoch"] for row in history] == [0, 1, 2]
    length = history[2]["step"] - history[1]["step"]
    done, epoch = (step + 1) % STEPS_AN_EPOCH, step // STEPS_AN_EPOCH
    assert history[epoch]["step"] == step + 1 + (length - 2 * done if done else 0)


class Seen(lightning.Callback):
    def on_train_batch_start(self, trainer, task, batch, batch_idx):
        with Path(f"seen-{trainer.current_epoch}").open("a", encoding="utf-8") as file:
            file.write("".join(f"{index}\n" for index in batch["index"].tolist()))


@pytest.mark.slow
@pytest.mark.parametrize(("step", "flags"), [(2, []), (0, ["--data.batch_size=3"])])
def test_no_photo_is_passed_over_when_more_devices_go_on(commands, step, flags):
    fit = [*commands("regress"), *in_folder("run"), f"--trainer.callbacks+={__name__}.Seen", "--trainer.max_epochs=2"]
    stopped(fit, step, rank=0, ranks=1)
    ranks.command(*fit, *flags)
    first, second = (Counter(Path(f"seen-{epoch}").read_text(encoding="utf-8").split()) for epoch in (0, 1))
    assert len(first) == len(second) == second.total() == 16 and first.total() == 18
    assert [row["epoch"] for row in checkpoint("run")["lit_tasks"]["history"]] == [0, 1]


def test_a_requeued_job_names_what_it_cannot_go_on_from(run, two_ranks):
    unbroken = two_ranks("codec")
    fit, last = [*unbroken.fit, *in_folder("run")], Path("run/checkpoints/last.ckpt")
    assert "needs --trainer.default_root_dir" in run(*unbroken.fit, "--ckpt_path=last", status=1).err
    write("run/config.yaml", "mine: true\n")
    assert "would replace run/config.yaml" in run(*fit, status=1).err
    shutil.copy(unbroken.folder / "config.yaml", "run")
    run(*fit, "--trainer.max_steps=1")
    assert "--model.lr is 0.5 here" in run(*fit, "--model.lr=0.5", status=1).err
    assert "--data.epoch_size must stay 16" in run(*fit, "--data.epoch_size=20", status=1).err
    assert "The data differs" in run(*fit, "--data.split_seed=5", status=1).err
    said = run(*fit, "--data.mix_probability=0.5", "--trainer.max_steps=2").err
    assert "From here on, --data.mix_probability is 0.5; it was 0.0" in said and "order" not in said
    last.write_bytes(last.read_bytes()[:-1000])
    assert "last.ckpt is damaged" in run(*fit, status=1).err
    last.unlink()
    assert "it will not be restarted" in run(*fit, status=1).err


def test_a_job_cannot_join_one_that_is_still_running(run, commands):
    fit = [*commands("regress"), *in_folder("run"), "--trainer.max_epochs=5000"]
    job = ranks.start(*fit, ranks=1)
    job.wait_until(Path("run/checkpoints/last.ckpt").exists)
    try:
        assert "Another command is training in run" in run(*fit, "--trainer.max_steps=1", status=1).err
    finally:
        job.kill()
    job.wait()
    run(*fit, "--trainer.max_steps=1")


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_kills_never_leave_an_unreadable_checkpoint(commands, name, tmp_path):
    assert kill_repeatedly(commands(name), tmp_path, kills=3).total() == 3


class DiskFails(lightning.Callback):
    """From the second epoch on, no large file can be written, or no file at all in the checkpoints' folder."""

    def on_train_epoch_start(self, trainer, task):
        import resource

        if trainer.current_epoch != 1:
            return
        if os.environ["DISK"] == "full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
            return
        if os.geteuid() == 0:  # give up the capabilities by which root writes anywhere
            assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
        Path("run/checkpoints").chmod(0o555)


@pytest.mark.parametrize(
    ("disk", "cause", "processes"),
    [("full", "File too large", 1), pytest.param("unwritable", "Permission denied", 2, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("name", NAMES)
def test_a_failed_save_is_named_and_spares_the_checkpoint(commands, name, disk, cause, processes):
    fit = [*commands(name), *in_folder("run"), f"--trainer.callbacks+={__name__}.DiskFails"]
    first, *others = ranks.start(*fit, ranks=processes, env={"DISK": disk}).wait()
    Path("run/checkpoints").chmod(0o755)
    assert [end.status for end in (first, *others)] == [1] * processes and "Traceback" not in first.err, first.err
    assert "Could not write" in first.err and cause in first.err and not any(end.err for end in others)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]
    assert len(checkpoint("run")["lit_tasks"]["history"]) == 1


class SignalInPrediction(lightning.Callback):
    def on_predict_batch_start(self, *_):
        os.kill(os.getpid(), int(os.environ["NUMBER"]))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, -15), (signal.SIGINT, 130)])
def test_a_signal_ends_a_prediction_too(classified, colours, number, status):
    predict = ["predict", f"--ckpt_path={classified}/checkpoints/best.ckpt", f"--input={colours}"]
    flag = f"--trainer.callbacks+={__name__}.SignalInPrediction"
    (end,) = ranks.start(*predict, flag, ranks=1, env={"NUMBER": int(number)}).wait()
    assert end.status == status and not Path("predictions.csv").exists()
