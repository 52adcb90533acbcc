"""Manual optimization of several networks that honours the Trainer's accumulation, clipping and precision."""

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

import lightning
import torch
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lit_tasks.errors import UserError
from lit_tasks.training import precision, private
from lit_tasks.training.base import TaskCallback
from lit_tasks.training.schedule import rate_schedules


class ManualSteps:
    """One backward pass serves every optimizer, and their updates together count as one step."""

    def __init__(self, module: lightning.LightningModule) -> None:
        self._module = module

    @property
    def _scaler(self) -> Any:
        return getattr(self._module.trainer.precision_plugin, "scaler", None)

    def loss_scale(self) -> Tensor:
        one = torch.ones((), device=self._module.device)
        return one if self._scaler is None else self._scaler.scale(one)

    def backward(self, loss: Tensor, batch_idx: int) -> bool:
        """Add a batch's share of the gradients, and say whether the step is complete."""
        trainer = self._module.trainer
        usual = trainer.accumulate_grad_batches
        # An epoch's last step may have fewer batches, and still takes their mean.
        batches = min(usual, trainer.num_training_batches - batch_idx // usual * usual)
        complete = batch_idx % usual + 1 == batches or trainer.is_last_batch
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.autocast(loss.device.type, enabled=False))
            if not complete and isinstance(trainer.strategy, ParallelStrategy):
                stack.enter_context(trainer.strategy.block_backward_sync())
            self._module.manual_backward(
                loss / batches, inputs=[p for p in self._module.parameters() if p.requires_grad]
            )
        return complete

    def step(self) -> None:
        """Update with each optimizer that has gradients, move the schedulers on, and clear the gradients."""
        trainer, scale = self._module.trainer, self.loss_scale()
        every: Any = self._module.optimizers()
        every = every if isinstance(every, list) else [every]
        first, *others = [optimizer for optimizer in every if _gradients(optimizer)] or every[:1]
        first.step()
        for optimizer in others:
            if self._scaler is not None:
                # The scaler may have changed its scale after the last update, and would divide by the new one.
                torch._foreach_mul_(_gradients(optimizer), self.loss_scale() / scale)
            trainer.strategy.optimizer_step(optimizer.optimizer, lambda: None)
        _step_schedulers(trainer, "step", trainer.fit_loop.batch_idx)
        if trainer.is_last_batch:
            _step_schedulers(trainer, "epoch", trainer.current_epoch)
        self._module.zero_grad()


def _step_schedulers(trainer: Any, interval: str, number: int) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")  # its optimizer may be waiting
        for config in trainer.lr_scheduler_configs:
            due = config.interval == interval and (number + 1) % config.frequency == 0
            if due and not isinstance(config.scheduler, ReduceLROnPlateau):
                trainer.lightning_module.lr_scheduler_step(config.scheduler, None)


def _gradients(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


class ManualOptimization(TaskCallback):
    """Does around `ManualSteps`, or a subclass's own manual step, what Lightning does only in automatic mode."""

    def attach(self, trainer: Any, task: Any) -> None:
        # Lightning is about to refuse its clipping and accumulation flags.
        self._manual = task.fitting and not task.automatic_optimization
        if self._manual:
            task.automatic_optimization = True
            self.undo.callback(setattr, task, "automatic_optimization", False)

    def begin(self, trainer: Any, task: Any, stage: str) -> None:
        self.undo.close()

    def on_train_batch_start(self, trainer: Any, task: Any, batch: Any, batch_idx: int) -> None:
        self._step, self._has_gradients = trainer.global_step, False

    def on_before_backward(self, trainer: Any, task: Any, loss: Tensor) -> None:
        self._has_gradients = True

    def on_train_batch_end(self, trainer: Any, task: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.global_step != self._step:
            task.after_step()
            for schedule in rate_schedules(trainer):
                schedule.step()
        elif self._manual and not self._has_gradients and isinstance(outputs, Mapping) and "loss" in outputs:
            raise UserError(
                f"{type(task).__name__}.training_step returns a loss that nothing trains on, since its optimization is "
                "manual. Call self.manual_backward(loss) and step self.optimizers()."
            )

    def on_train_epoch_end(self, trainer: Any, task: Any) -> None:
        for config in trainer.lr_scheduler_configs if self._manual and task.validated else ():
            if isinstance(config.scheduler, ReduceLROnPlateau):
                task.lr_scheduler_step(config.scheduler, task.last_metrics[task.monitor])


class ManualExtras(TaskCallback):
    """Clipping and timed checkpoints, which come after the user's callbacks, as they do in automatic mode."""

    runs_first = False

    def on_before_optimizer_step(self, trainer: Any, task: Any, optimizer: Any) -> None:
        if not task.automatic_optimization:
            precision.clip(trainer, optimizer)

    def on_train_batch_end(self, trainer: Any, task: Any, *args: Any) -> None:
        if not task.automatic_optimization:
            private.save_timed_checkpoints(trainer)
