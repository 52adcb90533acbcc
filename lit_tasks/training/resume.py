"""Make a resumed run equal an unbroken one, and a kill spare the last checkpoint."""

from typing import Any

from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lit_tasks.distributed import require_agreement
from lit_tasks.errors import UserError
from lit_tasks.training import private
from lit_tasks.training.base import TaskCallback, of_kind
from lit_tasks.training.schedule import rate_schedules
from lit_tasks.weights import read_tensors, write_tensors


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning stages a save in the temp folder, so a kill can corrupt it, and it swallows permission errors."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            write_tensors(path, checkpoint)

    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> dict[str, Any]:
        if weights_only is False:
            return super().load_checkpoint(path, map_location, weights_only=False)
        return read_tensors(path)


def save_atomically(trainer: Any) -> None:
    """This outlasts the run, since `trainer.save_checkpoint` is called after one too. A user's own plugin stays."""
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()


class ExactResume(TaskCallback):
    """Keeps the saved loop counters, the logged step and the rate right, and the ranks in agreement."""

    def begin(self, trainer: Any, task: Any, stage: str) -> None:
        save_atomically(trainer)
        self._resumed_at: int | None = None
        self._saved_groups: list[list[int]] | None = None

    def on_load_checkpoint(self, trainer: Any, task: Any, checkpoint: dict[str, Any]) -> None:
        self._resumed_at = checkpoint["global_step"]
        self._saved_groups = [_sizes(saved["param_groups"]) for saved in checkpoint.get("optimizer_states", ())]

    def on_fit_start(self, trainer: Any, task: Any) -> None:
        groups = [_sizes(optimizer.param_groups) for optimizer in trainer.optimizers]
        # A finetuning callback adds its groups again as it is restored.
        if self._saved_groups not in (None, groups) and not of_kind(trainer, BaseFinetuning):
            raise UserError(
                "The checkpoint was trained with other optimizers or other frozen weights. Resume with the same ones "
                "and the same callbacks, or start a new run with --model.init_from CHECKPOINT."
            )
        if trainer.world_size > 1:
            options = task.current_options().items()
            fixed = {f"--model.{name}": value for name, value in options if name not in task.free_options}
            limits = {f"--trainer.{name}": getattr(trainer, name) for name in ("max_epochs", "max_steps")}
            require_agreement({"the checkpoint to resume from": self._resumed_at} | fixed | limits)

    def on_train_start(self, trainer: Any, task: Any) -> None:
        self._starting = True

    def on_train_epoch_start(self, trainer: Any, task: Any) -> None:
        for schedule in rate_schedules(trainer):
            schedule.seek(trainer.current_epoch, 0)

    def on_train_batch_start(self, trainer: Any, task: Any, batch: Any, batch_idx: int) -> None:
        private.align_logged_step(trainer, after_batch=False)
        for schedule in rate_schedules(trainer) if self._starting or batch_idx == 0 else ():
            schedule.seek(trainer.current_epoch, batch_idx)
        self._starting = False

    def on_validation_epoch_end(self, trainer: Any, task: Any) -> None:
        if task.fitting and not trainer.sanity_checking:
            private.align_logged_step(trainer, after_batch=True)

    def on_save_checkpoint(self, trainer: Any, task: Any, checkpoint: dict[str, Any]) -> None:
        private.settle_loop_state(checkpoint, trainer, task.validated)


def _sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]
