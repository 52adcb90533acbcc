"""Fit a linear head on frozen features, with the weight penalty chosen by cross-validation."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_tasks.console import progress

Loss = Callable[[Tensor, Tensor], Tensor]

# In units of features per image, so that they stand for the same beliefs about the outputs' spread at any size.
# The weakest is still a real limit: separable classes would otherwise drive the head to certainty.
_PENALTIES = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01)
_PENALTY_FOR_TINY_SETS = 0.1
FOLDS = 4
_MOST_ROWS_TO_CHOOSE_ON = 8000
# The features may be mapped from a file, so nothing copies more of them at a time.
BLOCK_ROWS = 8000
# The strongest penalty whose held-out loss is within this factor of the best.
_TOLERANCE = 1.02


@dataclass(frozen=True)
class Scaling:
    """Centres features, and gives them a variance of 1 on average."""

    centre: Tensor
    factor: Tensor

    @classmethod
    def of(cls, features: Tensor, blocks: list[tuple[int, float]] | None = None) -> "Scaling":
        """`blocks` has the width of each kind of feature, and the spread that it gets beside the others, or 0."""
        parts, blocks = features.split(BLOCK_ROWS), blocks or [(features.shape[1], 1.0)]
        centre = torch.stack([part.float().sum(0) for part in parts]).sum(0) / len(features)
        variances = torch.stack([(part - centre).square().sum(0) for part in parts]).sum(0) / len(features)
        norm = (sum(width for width, spread in blocks if spread) / sum(spread**2 for _, spread in blocks)) ** 0.5
        factors = [
            # Below the floor, what varies is rounding.
            (norm * spread / (own.sum() + 1e-10 * means.square().sum()).sqrt().clamp(min=1e-12)).expand(width)
            for (width, spread), own, means in zip(
                blocks, *(each.split([width for width, _ in blocks]) for each in (variances, centre)), strict=True
            )
        ]
        return cls(centre, torch.cat(factors))

    def __call__(self, rows: Tensor) -> Tensor:
        return (rows - self.centre) * self.factor


@dataclass(frozen=True)
class Validated:
    """The penalty that cross-validation chose, its mean held-out loss, and each row's out-of-fold outputs."""

    penalty: float
    loss: float
    outputs: Tensor


def fit_probe(features: Tensor, targets: Tensor, strata: Tensor, loss: Loss) -> tuple[Tensor, Tensor]:
    """Return the weight [K, D] and bias [K] that minimise `loss` plus an L2 penalty.

    Args:
        features: [N, D], in the order of the files.
        targets: [N, K].
        strata: [N] integers; each fold gets its share of every stratum.
        loss: The loss of outputs against targets, as a mean over the images.
    """
    scaling, rows = Scaling.of(features), rows_to_choose_on(len(features))
    folds = make_folds(strata[rows], torch.full_like(strata[rows], -1))
    penalty = cross_validate(scaling(features[rows]), targets[rows], folds, loss).penalty
    return solve(features, targets, loss, penalty, scaling)


def rows_to_choose_on(count: int) -> Tensor:
    return torch.arange(0, count, -(-count // _MOST_ROWS_TO_CHOOSE_ON))


def solve(
    features: Tensor, targets: Tensor, loss: Loss, penalty: float, scaling: Scaling, iterations: int = 200
) -> tuple[Tensor, Tensor]:
    """Return a weight and a bias for the features as they are."""
    ((weight, bias),) = _solutions(features, targets, loss, (penalty,), iterations, scaling)
    weight = weight * scaling.factor
    return weight, bias - weight @ scaling.centre


def cross_validate(inputs: Tensor, targets: Tensor, folds: Tensor, loss: Loss) -> Validated:
    outputs = inputs.new_zeros(len(_PENALTIES), *targets.shape)
    for fold in progress(range(FOLDS), "Fitting the probe", FOLDS, "fold"):
        out = folds == fold
        if out.any() and not out.all():
            for place, (weight, bias) in enumerate(_solutions(inputs[~out], targets[~out], loss, _PENALTIES, 30)):
                outputs[place, out] = inputs[out] @ weight.T + bias
    if not (scored := folds >= 0).any():
        return Validated(_PENALTY_FOR_TINY_SETS, 0.0, outputs[0])
    losses = [float(loss(each[scored], targets[scored])) for each in outputs]
    place = next(place for place, value in enumerate(losses) if not value > min(losses) * _TOLERANCE)
    return Validated(_PENALTIES[place], min(losses), outputs[place].clone())


def make_folds(strata: Tensor, groups: Tensor) -> Tensor:
    """Return each row's fold, or -1 for one that is never held out because its stratum has no other group.

    Args:
        strata: Each fold gets its share of every stratum.
        groups: A group stays in one fold. With -1 for unknown, a stratum is cut into runs, since neighbouring files
            are often near-copies.
    """
    members: defaultdict[int, list[int]] = defaultdict(list)
    for row, stratum in enumerate(strata.tolist()):
        members[stratum].append(row)
    given, folds, placed = groups.tolist(), [-1] * len(strata), dict[object, int]()
    for stratum, rows in members.items():
        keys = [given[row] if given[row] >= 0 else (stratum, at * FOLDS // len(rows)) for at, row in enumerate(rows)]
        sizes, filled = Counter(keys), [0] * FOLDS
        if len(sizes) > 1:
            for key, size in sorted(sizes.items(), key=lambda item: (item[0] not in placed, -item[1])):
                filled[placed.setdefault(key, filled.index(min(filled)))] += size
            for row, key in zip(rows, keys, strict=True):
                folds[row] = placed[key]
    return torch.tensor(folds, device=strata.device)


def _solutions(
    inputs: Tensor,
    targets: Tensor,
    loss: Loss,
    penalties: tuple[float, ...],
    iterations: int,
    prepared: Callable[[Tensor], Tensor] = lambda rows: rows,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Solve for each penalty in turn, starting from the previous solution."""
    weight = targets.new_zeros(targets.shape[1], inputs.shape[1], requires_grad=True)
    bias = targets.new_zeros(targets.shape[1], requires_grad=True)
    if len(inputs) <= BLOCK_ROWS:
        inputs, prepared = prepared(inputs), lambda rows: rows
    for penalty in (relative * inputs.shape[1] / len(inputs) for relative in penalties):
        solver = torch.optim.LBFGS([weight, bias], max_iter=iterations, history_size=10, line_search_fn="strong_wolfe")

        def objective(penalty: float = penalty) -> Tensor:
            weight.grad = bias.grad = None
            values = []
            for rows, wanted in zip(inputs.split(BLOCK_ROWS), targets.split(BLOCK_ROWS), strict=True):
                value = loss(prepared(rows) @ weight.T + bias, wanted) + penalty / 2 * weight.square().sum()
                (value := value * (len(rows) / len(inputs))).backward()
                values.append(value.detach())
            return torch.stack(values).sum()

        solver.step(objective)
        yield weight.detach().clone(), bias.detach().clone()
