"""What the image tasks change about when a Trainer validates, and about batch norm."""

from typing import Any

from lit_tasks.training import private
from lit_tasks.training.base import TaskCallback


class ValidationTiming(TaskCallback):
    """However seldom the Trainer validates, the finished probe and the final weights must be candidates for best."""

    def on_train_start(self, trainer: Any, task: Any) -> None:
        self._usual = private.validation_timing(trainer)
        self.undo.callback(private.set_validation_timing, trainer, self._usual)
        self.on_train_epoch_start(trainer, task)  # a run resumed in mid-epoch is not told that the epoch starts

    def on_train_epoch_start(self, trainer: Any, task: Any) -> None:
        epochs = trainer.current_epoch + 1
        skipped = epochs % (self._usual["check_val_every_n_epoch"] or 1) != 0
        must = task.is_probe_epoch(trainer.current_epoch) or (skipped and epochs == task.planned_epochs)
        private.set_validation_timing(trainer, self._usual, only_at_the_end=must)

    def on_train_end(self, trainer: Any, task: Any) -> None:
        self.undo.close()


class BatchNormWarmup(TaskCallback):
    def on_train_batch_start(self, trainer: Any, task: Any, *args: Any) -> None:
        if not task.probing and task.options.from_scratch:
            task.network.hasten_statistics(trainer.global_step)
