"""End a run that has stopped improving, or whose losses or weights are not finite."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from lit_tasks.console import say
from lit_tasks.distributed import gather, own_part
from lit_tasks.errors import UserError
from lit_tasks.training.base import TaskCallback, logs_at


def diverged(what: str) -> UserError:
    return UserError(
        f"{what}, so training has stopped. No checkpoint was written from then on, and the earlier ones are "
        "intact. Lower --model.lr, set --trainer.gradient_clip_val, or use a higher --trainer.precision."
    )


def require_finite_weights(checkpoint: dict[str, Any]) -> None:
    weights = [tensor for tensor in checkpoint["state_dict"].values() if tensor.is_floating_point()]
    if not all(gather(all(own_part(tensor).isfinite().all() for tensor in weights))):
        raise diverged(f"The weights are not finite after step {checkpoint['global_step']}")


class Stopping(TaskCallback):
    """Stops when the task has a `reason_to_stop`, and raises on a loss that is not finite, before any save."""

    def on_train_start(self, trainer: Any, task: Any) -> None:
        self._stop_if_due(trainer, task, trainer.current_epoch)

    def on_train_batch_end(self, trainer: Any, task: Any, *args: Any) -> None:
        # Looking is free on one CPU. Elsewhere it waits for the device, so it is done when the logger waits too.
        if (task.device.type == "cpu" and trainer.world_size == 1) or logs_at(trainer, trainer.global_step):
            task.means.require_finite()

    def on_validation_end(self, trainer: Any, task: Any) -> None:
        if task.fitting and not trainer.sanity_checking:
            task.means.require_finite()
            if not task.validated and not all(map(math.isfinite, task.last_metrics.values())):
                raise diverged(f"The validation loss is not finite after step {trainer.global_step}")

    def on_train_epoch_end(self, trainer: Any, task: Any) -> None:
        task.means.require_finite()
        self._stop_if_due(trainer, task, trainer.current_epoch + 1)

    def _stop_if_due(self, trainer: Any, task: Any, epochs_done: int) -> None:
        if not trainer.should_stop and (reason := task.reason_to_stop(epochs_done)):
            say(f"Stopping: {reason}.")
            trainer.should_stop = True


class RunningMeans:
    """Per-sample means over an epoch, and the first step whose loss was not finite.

    They stay on the device, so that a step never waits for the host.
    """

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._counts: Counter[str] = Counter()
        self._first_bad_step: Tensor | None = None
        self.calls = 0

    def add(self, means: dict[str, Tensor], count: int, step: int) -> None:
        self.calls += 1
        for name, mean in means.items():
            # Squared errors in the user's units can overflow float32, but MPS has nothing wider.
            total = mean.detach().to(torch.float32 if mean.is_mps else torch.float64) * count
            self._sums[name] = total + self._sums[name] if name in self._sums else total
            self._counts[name] += count
            if name.endswith("loss"):
                self._watch(mean, step)

    def _watch(self, loss: Tensor, step: int) -> None:
        seen = self._first_bad_step
        if seen is None:
            seen = torch.full((), -1, device=loss.device)
        self._first_bad_step = torch.where((seen < 0) & ~loss.detach().isfinite(), step, seen)

    def require_finite(self) -> None:
        """This waits for the device and for every rank."""
        steps = gather(-1 if self._first_bad_step is None else int(self._first_bad_step))
        if bad := [step for step in steps if step >= 0]:
            raise diverged(f"The training loss is not finite at step {min(bad)}")

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.state().items()}

    def reset(self) -> None:
        self._sums, self._counts = {}, Counter()

    def state(self) -> dict[str, tuple[float, int]]:
        """Return each metric's sum and count over all ranks."""
        ranks = gather({name: (float(total), self._counts[name]) for name, total in self._sums.items()})
        merged: dict[str, tuple[float, int]] = {}
        for rank in ranks:
            for name, (total, count) in rank.items():
                before = merged.get(name, (0.0, 0))
                merged[name] = (before[0] + total, before[1] + count)
        return merged

    def load(self, state: dict[str, tuple[float, int]], device: torch.device) -> None:
        dtype = torch.float32 if device.type == "mps" else torch.float64
        self._sums = {name: torch.tensor(total, dtype=dtype, device=device) for name, (total, _) in state.items()}
        self._counts = Counter({name: count for name, (_, count) in state.items()})
