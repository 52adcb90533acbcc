"""Keep the frozen base in the type that autocast would otherwise make of it at every step."""

from typing import Any

import torch
from torch import Tensor, nn

from lit_tasks.distributed import is_sharded
from lit_tasks.products import Linear
from lit_tasks.training.base import TaskCallback, averagers

_TYPES = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


class FrozenInAutocastType(TaskCallback):
    """The losses stay the same. The float32 weights wait on the CPU, and come back when training ends."""

    def on_train_start(self, trainer: Any, task: Any) -> None:
        self._halved: list[Tensor] = []
        self.undo.callback(self._halved.clear)
        if trainer.precision not in _TYPES or averagers(trainer):  # they hold a float32 copy of every weight
            return
        for layer in task.network.velocity.modules():
            if isinstance(layer, Linear) and not any(p.requires_grad or is_sharded(p) for p in layer.parameters()):
                self.undo.callback(_restore, layer, [each.detach().cpu() for each in layer.parameters()])
                self._halved += layer.to(_TYPES[trainer.precision]).parameters()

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
    for parameter, value in zip(layer.float().parameters(), values, strict=True):
        parameter.copy_(value)
