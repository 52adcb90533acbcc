"""Running means of training figures, kept on the device so that a step never waits for the host."""

from collections import Counter

import torch
from torch import Tensor

from lit_tasks.distributed import gather


class RunningMeans:
    """Per-sample means over an epoch, and the first step whose loss was not finite."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._counts: Counter[str] = Counter()
        self._first_bad_step: Tensor | None = None

    def add(self, means: dict[str, Tensor], count: int) -> None:
        for name, mean in means.items():
            # Squared errors in the user's units can overflow float32, but MPS has nothing wider.
            total = mean.detach().to(torch.float32 if mean.is_mps else torch.float64) * count
            self._sums[name] = total + self._sums[name] if name in self._sums else total
            self._counts[name] += count

    def watch(self, loss: Tensor, step: int) -> None:
        seen = self._first_bad_step
        if seen is None:
            seen = torch.full((), -1, device=loss.device)
        self._first_bad_step = torch.where((seen < 0) & ~loss.detach().isfinite(), step, seen)

    def first_bad_step(self) -> int | None:
        """Wait for the device and for every rank."""
        steps = gather(-1 if self._first_bad_step is None else int(self._first_bad_step))
        return min((step for step in steps if step >= 0), default=None)

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.state().items()}

    def reset(self) -> None:
        self._sums, self._counts = {}, Counter()

    def state(self) -> dict[str, tuple[float, int]]:
        """Return each figure's sum and count over all ranks."""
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
