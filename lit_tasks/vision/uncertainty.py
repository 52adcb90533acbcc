"""Error bars for scores, and the conformal bounds behind prediction intervals and `unfamiliar`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_RESAMPLES = 400
_FEWEST_GROUPS, _MOST_GROUPS = 5, 5000
_Z = 1.96


class Ratio(NamedTuple):
    """A score as the mean, over columns, of one sum over another. Both tensors are [photos, columns].

    Attributes:
        finish: Turns that mean into the score. None marks a proportion.
    """

    above: Tensor
    below: Tensor
    finish: Callable[[Tensor], Tensor] | None = None

    def score(self) -> Tensor:
        return (self.finish or torch.clone)((self.above.double().sum(0) / self.below.sum(0)).nanmean())


def error_bars(ratios: dict[str, Ratio], groups: Tensor) -> dict[str, float]:
    """Return NAME_low and NAME_high, a 95% bootstrap interval.

    Whole groups are resampled, since ten shots of one scene say little more than one. A group of -1 is unknown.
    """
    alone = torch.arange(len(groups))
    numbers = groups.where(groups >= 0, -1 - alone).unique(return_inverse=True)[1]
    numbers = (numbers if numbers.max() + 1 >= _FEWEST_GROUPS else alone) % _MOST_GROUPS
    count = int(numbers.max()) + 1
    drawn = torch.randint(count, (_RESAMPLES, count), generator=torch.Generator().manual_seed(0))
    times = torch.zeros(drawn.shape, dtype=torch.float64).scatter_add(1, drawn, torch.ones(drawn.shape).double())
    bars: dict[str, float] = {}
    for name, ratio in ratios.items() if len(groups) > 1 else ():
        above, below = (times.new_zeros(count, p.shape[1]).index_add(0, numbers, p.double()) for p in ratio[:2])
        means = ((times @ above) / (times @ below)).nanmean(1)
        ends = (ratio.finish or torch.clone)(means).nanquantile(times.new_tensor([0.025, 0.975])).tolist()
        if ratio.finish is None:  # with no mistake among a few photos, every resample is perfect too
            totals = below.sum(0)
            ends += _wilson(
                float(ratio.score()), int((totals > 0).sum()) ** 2 / float((1 / totals[totals > 0]).sum() or 1)
            )
        elif count < _FEWEST_GROUPS:
            continue  # resamples of so few vary far too little
        if all(map(math.isfinite, ends)):
            bars |= {f"{name}_low": min(ends), f"{name}_high": max(ends)}
    return bars


def _wilson(share: float, count: float) -> list[float]:
    half = _Z * math.sqrt(max(share * (1 - share), 0) * count + _Z**2 / 4)
    return [min(max((share * count + _Z**2 / 2 + sign * half) / (count + _Z**2), 0), 1) for sign in (-1, 1)]


def conformal_bound(values: Tensor, coverage: float, or_largest: bool = False) -> float | None:
    """Return what a new value stays within, with this chance. With too few to say, None or else the largest."""
    values = values[~values.isnan()]
    rank = math.ceil((len(values) + 1) * coverage - 1e-9)
    rank = min(rank, len(values)) if or_largest else rank
    # A little more, so that rounding never puts the value that sets the bound outside it.
    return float(values.kthvalue(rank).values) * (1 + 1e-3) + 1e-5 if rank <= len(values) else None
