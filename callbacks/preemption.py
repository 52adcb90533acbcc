"""Save and exit when the run is asked to stop."""

import os
import signal
import subprocess
import threading
from contextlib import ExitStack
from typing import Any

import lightning
from lightning.fabric.plugins.environments import SLURMEnvironment

from callbacks.checkpoints import RunCheckpoints
from lit_tasks.console import say
from lit_tasks.distributed import any_rank, gather
from lit_tasks.errors import StoppedOnRequest
from lit_tasks.training import private


class Preemption(lightning.Callback):
    """On SIGTERM or Ctrl-C to any rank, finishes the step, writes last.ckpt, and exits with 128 plus the signal.

    In a SLURM job, SIGUSR1 does the same and requeues the job. Lightning's own handling saves nothing or saves in
    mid-step, exits with 0, and can leave the other ranks waiting.
    """

    def __init__(self) -> None:
        self._received = self._step_seen = self._shared_batches = 0
        self._accumulating = False
        self._undo = ExitStack()

    def setup(self, trainer: lightning.Trainer, task: lightning.LightningModule, stage: str) -> None:
        private.disable_signal_handlers(trainer, self._undo)

    def on_fit_start(self, trainer: lightning.Trainer, task: lightning.LightningModule) -> None:
        self._received = 0
        if threading.current_thread() is threading.main_thread():
            numbers = filter(None, (signal.SIGINT, signal.SIGTERM, _requeue_signal(trainer)))
            for number in dict.fromkeys(numbers):
                self._undo.callback(signal.signal, number, signal.signal(number, self._note) or signal.SIG_DFL)

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT == self._received:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._received = number

    def on_train_start(self, trainer: lightning.Trainer, task: lightning.LightningModule) -> None:
        self._step_seen, self._accumulating = trainer.global_step, False

    def on_train_batch_end(self, trainer: lightning.Trainer, *args: Any) -> None:
        self._accumulating, self._step_seen = trainer.global_step == self._step_seen, trainer.global_step
        self._exit_if_asked(trainer)

    def on_validation_start(self, trainer: lightning.Trainer, task: lightning.LightningModule) -> None:
        # Ranks can agree to stop only in the batches that all of them have.
        fitting = trainer.state.fn == "fit" and not trainer.sanity_checking
        self._shared_batches = min(gather(sum(trainer.num_val_batches))) if fitting else 0  # type: ignore[assignment]

    def on_validation_batch_end(self, trainer: lightning.Trainer, *args: Any, **kwargs: Any) -> None:
        self._shared_batches -= 1
        if self._shared_batches >= 0:
            self._exit_if_asked(trainer)

    def _exit_if_asked(self, trainer: lightning.Trainer) -> None:
        # A checkpoint does not hold accumulated gradients.
        if self._accumulating or not any_rank(bool(self._received)):
            return
        number = next(filter(None, gather(self._received)))
        savers = [saver for saver in trainer.checkpoint_callbacks if isinstance(saver, RunCheckpoints)]
        for saver in savers:
            saver.save_last(trainer)
            say(f"Stopped on request. Resume with: lightning fit --ckpt_path {saver.last_model_path}")
        if not savers:
            say("Stopped on request. Nothing was saved, since this run has no RunCheckpoints.")
        elif number == _requeue_signal(trainer) and trainer.is_global_zero:
            _requeue()
        raise StoppedOnRequest(128 + number)

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        self._undo.close()

    on_exception = teardown


def _requeue_signal(trainer: lightning.Trainer) -> int | None:
    cluster = private.cluster_environment(trainer)
    if isinstance(cluster, SLURMEnvironment):
        return cluster.requeue_signal if cluster.auto_requeue else None
    return getattr(signal, "SIGUSR1", None) if SLURMEnvironment.job_id() is not None else None


def _requeue() -> None:
    # One task of an array has the whole array's SLURM_JOB_ID.
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    job = f"{array}_{task}" if array and task else os.environ["SLURM_JOB_ID"]
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        say(f"SLURM job {job} could not be requeued ({error}). Submit it again.")
    else:
        say(f"SLURM job {job} is requeued.")
