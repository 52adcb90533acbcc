"""Other versions of the weights that training changes: their exponential moving average (EMA), and the best so far."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lit_tasks.console import say
from lit_tasks.distributed import copy_from_first_rank, data_share, is_sharded, own_part, sharded_like, whole
from lit_tasks.training.base import TaskCallback, averagers

Weights = dict[str, Tensor]
_STATISTICS = ("running_mean", "running_var")


class EMAWeights:
    """Holds the copies, and puts one in the module for a while without losing the weights that are being trained.

    Frozen parameters are never copied, and of the buffers only normalisation statistics are.
    """

    def __init__(self, module: nn.Module, prefix: str = "") -> None:
        """Only the tensors whose names start with `prefix` are copied."""
        self._module, self._prefix = module, prefix
        # Whether a fit leaves the weights that validated best in the module.
        self.ends_with_best = False
        self.reset()

    def reset(self) -> None:
        self._average: Weights = {}
        self._best: Weights = {}
        self._set_aside: Weights = {}
        self._updates = 0
        # Set while steps do not train the weights.
        self.paused = False

    def _live(self) -> Weights:
        statistics = {k: b for k, b in self._module.named_buffers() if k.endswith(_STATISTICS)}
        trained = {name: p.data for name, p in self._module.named_parameters() if p.requires_grad}
        return {name: tensor for name, tensor in (trained | statistics).items() if name.startswith(self._prefix)}

    def copies(self) -> list[Weights]:
        """For a pipeline, which keeps only a part of each on a rank."""
        return [self._average, self._best, self._set_aside]

    def rename(self, renamed: Callable[[Weights], Weights]) -> None:
        self._average, self._best = renamed(self._average), renamed(self._best)

    def update_average(self, decay: float) -> None:
        """Move the average towards the weights, faster at first, so that a short run forgets its start."""
        live = self._live()
        self._average = {
            name: sharded_like(value.to(live[name].device), live[name])
            for name, value in (self._average or _copy(live)).items()
        }
        weight = 1 - min(decay, (1 + self._updates) / (10 + self._updates))
        torch._foreach_lerp_([own_part(self._average[name]) for name in live], [*map(own_part, live.values())], weight)
        self._updates += 1

    def keep_as_best(self) -> None:
        self._best = {name: value.to("cpu", copy=True) for name, value in self._live().items()}

    def gather_shards(self) -> None:
        """Make the copies whole, as a sharded module is after training."""
        for weights in (self._average, self._best):
            weights.update({name: whole(value).cpu() for name, value in weights.items() if is_sharded(value)})

    def statistics(self) -> list[Tensor]:
        """Return the normalisation statistics and their averages, which each rank takes from its own batches."""
        parts = (self._live(), self._average)
        return [tensor for part in parts for name, tensor in part.items() if name.endswith(_STATISTICS)]

    def show_average(self) -> None:
        self._show(self._average)

    @property
    def shows_best(self) -> bool:
        """Whether `show_best` shows weights that were kept as the best."""
        return bool(self._best)

    def show_best(self) -> None:
        self._show(self._best or self._average)

    def show_training_weights(self) -> None:
        self._show(self._set_aside)
        self._set_aside = {}

    def _show(self, weights: Weights) -> None:
        if weights:
            live = self._live()
            self._set_aside = self._set_aside or _copy(live)
            for name, tensor in live.items():
                own_part(tensor).copy_(own_part(sharded_like(weights[name], tensor)))

    def save(self, state_dict: Weights) -> dict[str, Any]:
        """Make `state_dict` hold the weights to use, and return the rest of what resuming needs."""
        training = self._set_aside
        if self._average and not training:
            training = self._live()
            state_dict.update(self._average)
        weights = {"training": training, "average": self._average, "best": self._best}
        return {"weights": weights, "updates": self._updates}

    def load(self, state_dict: Weights, saved: dict[str, Any]) -> None:
        """Make `state_dict` hold the weights to train on."""
        state_dict.update(saved["weights"]["training"])
        self._average, self._best = saved["weights"]["average"], saved["weights"]["best"]
        self._updates = saved["updates"]


class EMA(TaskCallback):
    """Averages `task.ema` with the task's `ema_decay`, and validates and ends with the average.

    It stands back where the user gives one of Lightning's own averaging callbacks.
    """

    def begin(self, trainer: Any, task: Any, stage: str) -> None:
        self._stands_back = bool(averagers(trainer))
        if stage == "fit":
            task.ema.show_training_weights()  # the same Trainer may be going on after an earlier fit

    def on_train_start(self, trainer: Any, task: Any) -> None:
        self._step = trainer.global_step
        if self._stands_back:
            task.ema.reset()
            if task.hparams["ema_decay"] is not None:
                say(f"{type(averagers(trainer)[0]).__name__} takes the place of --model.ema_decay.")

    def on_train_batch_end(self, trainer: Any, task: Any, *args: Any) -> None:
        stepped, self._step, decay = trainer.global_step != self._step, trainer.global_step, task.hparams["ema_decay"]
        if stepped and decay is not None and not (task.ema.paused or self._stands_back):
            task.ema.update_average(decay)

    def on_validation_start(self, trainer: Any, task: Any) -> None:
        if task.fitting and not trainer.sanity_checking:
            _share_statistics(trainer, task)
            task.ema.show_average()
            self.undo.callback(task.ema.show_training_weights)

    def on_validation_end(self, trainer: Any, task: Any) -> None:
        if task.fitting and task.improved and task.ema.ends_with_best and not self._stands_back:
            task.ema.keep_as_best()
        self.undo.close()

    def on_train_end(self, trainer: Any, task: Any) -> None:
        _share_statistics(trainer, task)
        task.ema.gather_shards()

    def on_fit_end(self, trainer: Any, task: Any) -> None:
        task.ema.show_best()


def _share_statistics(trainer: Any, task: Any) -> None:
    """Every rank scores, and ends with, the batch-norm statistics that the checkpoint holds."""
    if data_share(trainer.strategy)[1] == trainer.world_size:
        copy_from_first_rank(task.ema.statistics())


def _copy(weights: Weights) -> Weights:
    return {name: tensor.clone() for name, tensor in weights.items()}
