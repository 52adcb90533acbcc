"""Fit a Trainer to a task before a run."""

import contextlib
from typing import Any

import torch
from lightning.pytorch.callbacks import LearningRateFinder, StochasticWeightAveraging
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from lit_tasks import trust
from lit_tasks.checkpoint import class_path
from lit_tasks.errors import UserError, check_range
from lit_tasks.strategies import fsdp
from lit_tasks.training import private
from lit_tasks.training.base import TaskCallback, of_kind, place_in_order


def placeholder() -> nn.Parameter:
    """Stand for all of a network that is not built yet, in an optimizer."""
    return nn.Parameter(torch.empty(0))


def _named(owner: Any) -> dict[str, Any]:
    return {"class_path": class_path(type(owner)), "init_args": dict(owner.hparams)}


class Setup(TaskCallback):
    """Checks the Trainer's flags, orders its callbacks, and serves what was made before the network was."""

    def attach(self, trainer: Any, task: Any) -> None:
        fsdp.adopt(trainer)
        private.use_gloo_without_nccl(trainer, self.undo)
        if task.fitting and not hasattr(trainer.datamodule, "scan"):
            # Callbacks copy or freeze the network in their `setup`. If it is too early, the task's own says why.
            with contextlib.suppress(UserError):
                task.adapt_to({"loader": private.given_training_loader(trainer)})

    def begin(self, trainer: Any, task: Any, stage: str) -> None:
        trainer.callbacks = sorted(trainer.callbacks, key=place_in_order)
        if trainer.precision in ("16-true", "bf16-true", "64-true"):
            raise UserError(
                f"--trainer.precision {trainer.precision} is not supported; use 32, 16-mixed or bf16-mixed."
            )
        if stage != "fit":
            return
        check_range("trainer.accumulate_grad_batches", trainer.accumulate_grad_batches, 1)
        check_range("trainer.check_val_every_n_epoch", trainer.check_val_every_n_epoch, 1)
        if task.open_ended and of_kind(trainer, StochasticWeightAveraging) and trainer.max_epochs != -1:
            raise UserError("StochasticWeightAveraging averages the last epochs. Set --trainer.max_epochs.")
        if isinstance(trainer.strategy, DDPStrategy):
            private.allow_unused_parameters(trainer.strategy, self.undo)
        if not trainer.fast_dev_run:
            trust.remember(trust.code_named([_named(each) for each in (task, trainer.datamodule) if each is not None]))

    def on_fit_start(self, trainer: Any, task: Any) -> None:
        own = list(task.parameters())
        for optimizer in trainer.optimizers:
            first = optimizer.param_groups[0]["params"]
            if [parameter.shape for parameter in first] == [(0,)] and first[0] not in set(own):
                if of_kind(trainer, LearningRateFinder):
                    raise UserError("The rate finder needs an optimizer made in `configure_optimizers`, not before it.")
                optimizer.state.clear()
                first[:] = own
