"""A learning-rate scheduler that is a function of the Trainer's position."""

from collections.abc import Callable
from typing import Any

import lightning
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class RateSchedule(LRScheduler):
    """It has no state, so a resumed run, a second `fit` and a checkpoint with no scheduler all get the right rate.

    Until training starts it leaves the optimizer at its own rate, from which another scheduler can take over.
    """

    def __init__(
        self, optimizer: Optimizer, task: lightning.LightningModule, rate: Callable[[int, int], float]
    ) -> None:
        """`rate` takes the epoch, and the number of the batch that completes the step."""
        self._task, self._rate = task, rate
        self._groups = len(optimizer.param_groups)  # one that a callback adds later has a rate of its own
        super().__init__(optimizer)

    def step(self, epoch: int | None = None) -> None:
        self.last_epoch += 1
        if self.last_epoch:
            trainer = self._task.trainer
            ended = trainer.is_last_batch
            self.seek(trainer.current_epoch + ended, 0 if ended else trainer.fit_loop.batch_idx + 1)

    def seek(self, epoch: int, batch_idx: int) -> None:
        """Set the rate of the step that this batch belongs to. A group may take a share of it, as its "lr_scale"."""
        trainer: Any = self._task.trainer
        size = trainer.accumulate_grad_batches
        rate = self._rate(epoch, min((batch_idx // size + 1) * size, trainer.num_training_batches) - 1)
        for group in self.optimizer.param_groups[: self._groups]:
            group["lr"] = rate * group.get("lr_scale", 1)

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass

    def every_step(self) -> Any:
        """Return this with its optimizer, as `configure_optimizers` does."""
        return {"optimizer": self.optimizer, "lr_scheduler": {"scheduler": self, "interval": "step"}}


def rate_schedules(trainer: Any) -> list[RateSchedule]:
    return [config.scheduler for config in trainer.lr_scheduler_configs if isinstance(config.scheduler, RateSchedule)]
