"""The small Trainer callbacks that the command line adds to every run."""

from collections.abc import Callable
from typing import Any

import lightning
from lightning.pytorch import callbacks

from lit_tasks.console import bar, say
from lit_tasks.task import Task
from lit_tasks.training.base import logs_at


class ProgressBar(callbacks.ProgressBar):
    """One bar at a time on stderr, which leaves stdout to results, and a line of metrics after each validation."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: Any = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def _advance(self, label: str, batch_idx: int, total: float) -> None:
        if self._bar is not None:
            self._bar.update()
        elif self._enabled:
            self._bar = bar(label, total, "batch", initial=batch_idx)

    def _close(self, *args: Any) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def on_train_batch_start(self, trainer: lightning.Trainer, task: Any, batch: Any, batch_idx: int) -> None:
        label = task.epoch_label() if isinstance(task, Task) else f"Epoch {trainer.current_epoch}"
        self._advance(label, batch_idx, trainer.num_training_batches)
        if self._bar is not None and logs_at(trainer, batch_idx):
            self._bar.set_postfix(trainer.progress_bar_metrics, refresh=False)

    def on_validation_batch_start(
        self, trainer: lightning.Trainer, task: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._advance("Validating", batch_idx, self.total_val_batches)

    def on_test_batch_start(
        self, trainer: lightning.Trainer, task: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._advance("Testing", batch_idx, trainer.num_test_batches[dataloader_idx])

    def on_predict_batch_start(
        self, trainer: lightning.Trainer, task: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._advance("Predicting", batch_idx, trainer.num_predict_batches[dataloader_idx])

    def on_validation_end(self, trainer: lightning.Trainer, task: Any) -> None:
        self._close()
        if isinstance(task, Task) and task.fitting and task.validated and not trainer.sanity_checking:
            row = task.history[-1]
            shown = [
                f"{name} {row[name]:.4g}"
                for name in dict.fromkeys(("train/loss", "val/loss", task.monitor))
                if name in row
            ]
            say(f"{task.epoch_label()}: {', '.join(shown)}{' (best)' if task.improved else ''}")

    on_validation_start = on_train_epoch_end = on_test_end = on_predict_epoch_end = on_exception = _close  # type: ignore[assignment]


class TimeLimit(callbacks.Timer):
    """Counts from the start of this command, so that a run which the limit stopped can be resumed as it is."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass

    def on_train_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        if (self.time_remaining() or 0) <= 0:
            say("Stopped at the time limit. Resuming from checkpoints/last.ckpt goes on from here.")


class StartOfRun(lightning.Callback):
    """Has the first rank claim the run's folder when training is about to begin."""

    def __init__(self, claim: Callable[[lightning.LightningModule], None]) -> None:
        self._claim = claim
        self._trained = False

    def on_train_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        if trainer.is_global_zero:
            self._claim(pl_module)

    def on_train_batch_start(self, *args: Any) -> None:
        self._trained = True

    def teardown(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule, stage: str) -> None:
        if not self._trained:
            say("Nothing was trained: the run has reached its end. Raise --trainer.max_epochs or max_steps to go on.")
