"""Fit a linear head on frozen features, with the weight penalty chosen by cross-validation."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from lit_tasks.console import progress

Loss = Callable[[Tensor, Tensor], Tensor]

# In units of features per image, so that they stand for the same beliefs about the outputs' spread at any size.
# The weakest is still a real limit: separable classes would otherwise drive the head to certainty.
_PENALTIES = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01)
_PENALTY_FOR_TINY_SETS = 0.1
_FOLDS = 4
_MOST_ROWS_TO_CHOOSE_ON = 8000
# The features may be mapped from a file, so nothing copies more of them at a time.
BLOCK_ROWS = 8000
# The strongest penalty whose held-out loss is within this factor of the best: near-duplicates across folds make
# weak penalties look better than they are.
_TOLERANCE = 1.02


def fit_probe(features: Tensor, targets: Tensor, strata: Tensor, loss: Loss) -> tuple[Tensor, Tensor]:
    """Return the weight [K, D] and bias [K] that minimise `loss` plus an L2 penalty.

    Args:
        features: [N, D], in the order of the files.
        targets: [N, K].
        strata: [N] integers; each fold gets its share of every stratum.
        loss: The loss of outputs against targets, as a mean over the images.
    """
    centre = features.mean(0)
    squares = sum((part - centre).square().mean() * (len(part) / len(features)) for part in features.split(BLOCK_ROWS))
    scale = torch.as_tensor(squares).sqrt().clamp(min=1e-12)

    def standardised(rows: Tensor) -> Tensor:
        return (rows - centre) / scale

    stride = -(-len(features) // _MOST_ROWS_TO_CHOOSE_ON)
    penalty = _choose_penalty(standardised(features[::stride]), targets[::stride], strata[::stride], loss)
    *_, (weight, bias) = _solutions(features, targets, loss, (penalty,), 200, standardised)
    weight = weight / scale
    return weight, bias - weight @ centre


def _choose_penalty(inputs: Tensor, targets: Tensor, strata: Tensor, loss: Loss) -> float:
    folds = _folds(strata.cpu()).to(inputs.device)
    held_out = torch.zeros(len(_PENALTIES))
    for fold in progress(range(_FOLDS), "Fitting the probe", _FOLDS, "fold"):
        out = folds == fold
        if out.any():
            for place, (weight, bias) in enumerate(_solutions(inputs[~out], targets[~out], loss, _PENALTIES, 30)):
                held_out[place] += float(loss(inputs[out] @ weight.T + bias, targets[out]) * out.sum())
    good = (held_out <= held_out.min() * _TOLERANCE).nonzero()
    return _PENALTIES[int(good[0])] if held_out.min() > 0 else _PENALTY_FOR_TINY_SETS


def _folds(strata: Tensor) -> Tensor:
    """Cut each stratum into runs. Neighbouring files are often near-duplicates, and a run keeps them together."""
    folds = torch.full_like(strata, -1)  # a stratum's only member is never held out
    for stratum in strata.unique():
        members = (strata == stratum).nonzero()[:, 0]
        if len(members) > 1:
            folds[members] = torch.arange(len(members)) * _FOLDS // len(members)
    return folds


def _solutions(
    inputs: Tensor,
    targets: Tensor,
    loss: Loss,
    penalties: tuple[float, ...],
    iterations: int,
    prepared: Callable[[Tensor], Tensor] = lambda rows: rows,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Solve for each penalty in turn, starting from the previous solution."""
    weight = inputs.new_zeros(targets.shape[1], inputs.shape[1], requires_grad=True)
    bias = inputs.new_zeros(targets.shape[1], requires_grad=True)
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
