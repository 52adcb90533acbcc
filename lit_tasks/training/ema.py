"""Other versions of the weights that training changes: their running average, and the best so far."""

from typing import Any

import torch
from torch import Tensor, nn

from lit_tasks.distributed import is_sharded, own_part, sharded_like, whole

Weights = dict[str, Tensor]
_STATISTICS = ("running_mean", "running_var")


class EMAWeights:
    """Holds the copies, and puts one in the module for a while without losing the weights that are being trained.

    Frozen parameters are never copied, and of the buffers only normalisation statistics are.
    """

    def __init__(self, module: nn.Module, prefix: str = "") -> None:
        """Only the tensors whose names start with `prefix` are shadowed."""
        self._module, self._prefix = module, prefix
        self.reset()

    def reset(self) -> None:
        self._average: Weights = {}
        self._best: Weights = {}
        self._set_aside: Weights = {}
        self._updates = 0

    def _live(self) -> Weights:
        statistics = {k: b for k, b in self._module.named_buffers() if k.endswith(_STATISTICS)}
        trained = {name: p.data for name, p in self._module.named_parameters() if p.requires_grad}
        return {name: tensor for name, tensor in (trained | statistics).items() if name.startswith(self._prefix)}

    def copies(self) -> list[Weights]:
        """For a pipeline, which keeps only a part of each on a rank."""
        return [self._average, self._best, self._set_aside]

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


def _copy(weights: Weights) -> Weights:
    return {name: tensor.clone() for name, tensor in weights.items()}
