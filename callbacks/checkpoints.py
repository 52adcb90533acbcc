"""Keep a run's last.ckpt and best.ckpt."""

import time
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.callbacks import Checkpoint, StochasticWeightAveraging

from lit_tasks.console import say
from lit_tasks.distributed import any_rank
from lit_tasks.errors import UserError, check_range
from lit_tasks.files import CHECKPOINTS, as_path, remove_unfinished, same_place
from lit_tasks.task import Task
from lit_tasks.training.base import of_kind
from lit_tasks.training.resume import save_atomically

# However slow the disk, saving in mid-epoch takes no more than this share of the time.
_MOST_TIME_SAVING = 0.05


class RunCheckpoints(Checkpoint):
    """Writes to `default_root_dir/checkpoints`: last.ckpt often, and best.ckpt whenever the task has improved."""

    option_group = "checkpoints"

    def __init__(
        self,
        every_n_seconds: float | None = 60,
        every_n_steps: int | None = None,
        keep_every_n_epochs: int | None = None,
    ) -> None:
        """
        Args:
            every_n_seconds: Rewrite last.ckpt this often within an epoch. It is always written after an epoch.
            every_n_steps: Also rewrite it after every so many steps.
            keep_every_n_epochs: Keep a checkpoint of every so many epochs, as epoch-010.ckpt and so on.
        """
        check_range("checkpoints.every_n_seconds", every_n_seconds, 0)
        check_range("checkpoints.every_n_steps", every_n_steps, 1)
        check_range("checkpoints.keep_every_n_epochs", keep_every_n_epochs, 1)
        self._seconds, self._steps, self._kept_epochs = every_n_seconds, every_n_steps, keep_every_n_epochs
        self.best_model_path = self.last_model_path = self._folder = ""
        self._next_save = 0.0
        self._step_seen = 0

    def _path(self, trainer: lightning.Trainer, name: str) -> Path:
        return as_path(self._folder or trainer.default_root_dir) / CHECKPOINTS / f"{name}.ckpt"

    def setup(self, trainer: lightning.Trainer, task: lightning.LightningModule, stage: str) -> None:
        self._folder = trainer.strategy.broadcast(trainer.default_root_dir)  # only the first rank knows a new one
        save_atomically(trainer)

    def save_last(self, trainer: lightning.Trainer) -> None:
        started = time.monotonic()
        self.last_model_path = str(self._path(trainer, "last"))
        trainer.save_checkpoint(self.last_model_path, weights_only=False)
        now = time.monotonic()
        self._next_save = now + max(self._seconds or 0, (now - started) / _MOST_TIME_SAVING)

    def on_fit_start(self, trainer: lightning.Trainer, task: lightning.LightningModule) -> None:
        last = self._path(trainer, "last")
        resumes_it = trainer.ckpt_path is not None and same_place(trainer.ckpt_path, last)
        if last.exists() and not resumes_it and self.last_model_path != str(last):
            raise UserError(f"{last} belongs to another run. Choose another default_root_dir, or resume from it.")

    def on_train_start(self, trainer: lightning.Trainer, task: lightning.LightningModule) -> None:
        best = self._path(trainer, "best")
        self._step_seen = trainer.global_step
        if trainer.is_global_zero:
            remove_unfinished(best.parent)
        is_best = False
        if isinstance(task, Task) and task.best is not None:
            # A fine-tune has scored the weights that it starts from, and has not stepped since.
            is_best = task.best["scores"]["step"] == task.start_scores.get("step") == trainer.global_step
            if is_best or trainer.strategy.broadcast(best.is_file()):
                self.best_model_path = str(best)
            else:
                say(f"{best} is missing, so the best checkpoint is chosen from here on.")
                task.best = None
        # From now on the run can be resumed, and a folder that cannot be written is found before any work is lost.
        self.save_last(trainer)
        if is_best:
            trainer.save_checkpoint(self.best_model_path, weights_only=False)

    def on_train_batch_end(self, trainer: lightning.Trainer, *args: Any) -> None:
        step = trainer.global_step
        if step == self._step_seen:
            return  # gradients are being accumulated, and a checkpoint does not hold them
        self._step_seen = step
        if step == trainer.max_steps:
            trainer.should_stop = True  # this, unlike max_steps itself, makes Lightning validate before it stops
        if (self._steps and step % self._steps == 0) or self._time_is_up(trainer):
            self.save_last(trainer)

    def _time_is_up(self, trainer: lightning.Trainer) -> bool:
        # Ranks must agree, which costs a wait, so several of them ask only now and then.
        if self._seconds is None or (trainer.world_size > 1 and trainer.global_step % 10):
            return False
        return any_rank(trainer.is_global_zero and time.monotonic() >= self._next_save)

    def on_validation_end(self, trainer: lightning.Trainer, task: lightning.LightningModule) -> None:
        if isinstance(task, Task) and task.improved and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.best_model_path = str(self._path(trainer, "best"))
            trainer.save_checkpoint(self.best_model_path, weights_only=False)

    def on_train_epoch_end(self, trainer: lightning.Trainer, task: lightning.LightningModule) -> None:
        epochs = trainer.current_epoch + 1
        if self._kept_epochs and epochs % self._kept_epochs == 0 and trainer.is_last_batch:
            trainer.save_checkpoint(str(self._path(trainer, f"epoch-{epochs:03}")), weights_only=False)
        self.save_last(trainer)  # also when a limit ends the run in mid-epoch

    def on_train_end(self, trainer: lightning.Trainer, task: lightning.LightningModule) -> None:
        if of_kind(trainer, StochasticWeightAveraging):  # it may only now have put its average in the module
            self.save_last(trainer)
            say(f"The weights that StochasticWeightAveraging averaged are in {self.last_model_path}.")
