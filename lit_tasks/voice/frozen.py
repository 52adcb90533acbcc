"""Hold the frozen base in half precision while it trains, wherever that changes no loss."""

from typing import Any

import torch
from torch import Tensor, nn

from lit_tasks.distributed import is_sharded
from lit_tasks.products import Linear
from lit_tasks.training.base import TaskCallback, averagers

_TYPES = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


class FrozenInHalfPrecision(TaskCallback):
    """Under autocast that is the type which it would make at every step, and otherwise the one that the base came in.

    What the weights were waits on the CPU, and comes back in float32 when training ends.
    """

    def on_train_start(self, trainer: Any, task: Any) -> None:
        self._halved: list[Tensor] = []
        self.undo.callback(self._halved.clear)
        if averagers(trainer):  # they hold a float32 copy of every weight
            return
        for layer in task.network.velocity.modules():
            if isinstance(layer, Linear) and not any(p.requires_grad or is_sharded(p) for p in layer.parameters()):
                self._halve(layer, _TYPES.get(trainer.precision))

    def _halve(self, layer: nn.Module, autocast: torch.dtype | None) -> None:
        if all(map(_fits_half, layer.parameters())):
            layer.half()
        elif autocast is None:
            return
        dtype = autocast or torch.float16
        lost = [each.detach().cpu() for each in layer.parameters() if each.dtype != dtype]
        self.undo.callback(_restore, layer, lost)
        self._halved += layer.to(dtype).parameters()

    def on_train_batch_start(self, trainer: Any, task: Any, batch: Any, batch_idx: int) -> None:
        if any(each.requires_grad for each in self._halved):
            self.restore()  # a finetuning callback has unfrozen some

    def on_train_end(self, trainer: Any, task: Any) -> None:
        self.restore()

    def restore(self) -> None:
        """Hold the base in float32 for the rest of the run."""
        self.undo.close()


@torch.no_grad()
def _restore(layer: nn.Module, values: list[Tensor]) -> None:
    for parameter, value in zip(layer.float().parameters(), values, strict=bool(values)):
        parameter.copy_(value)


def _fits_half(weight: Tensor) -> bool:
    return torch.equal(weight.half().to(weight.dtype), weight)


def smallest_copy(weight: Tensor) -> Tensor:
    return weight.to(torch.float16 if _fits_half(weight) else weight.dtype, copy=True)
