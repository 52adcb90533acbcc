"""Find likely wrong labels from out-of-fold predictions, and likely near-copies, in the probe's features."""

from typing import Any

import torch
from torch import Tensor

from lit_tasks.vision.linear_head import BLOCK_ROWS, FOLDS, Loss, Scaling, cross_validate, make_folds, solve
from lit_tasks.vision.similarity import near_copies

_MOST_ROWS_TO_CHOOSE_ON, _MOST_ROWS_TO_FIT_ON = 2000, 16_000
# How many times likelier another class must be, both as it is and relative to how common it is.
_ODDS, _MULTI_LABEL_ODDS = 3, 10
# In robust standard deviations of the errors.
_OUTLIER = 4
_MOST_PAIRS = 1000
# Among fewer photos, any two of one class are close beside the rest.
_FEWEST_FOR_PAIRS = 60
_SKETCH_WIDTH = 256


def out_of_fold(parts: list[Tensor], targets: Tensor, strata: Tensor, loss: Loss, scaling: Scaling) -> Tensor:
    """Predict the rows of all the parts, each by a head that has not seen it; NaN where there is none.

    Unlike the probe's folds, these part look-alikes on purpose, since those say most about a photo's label.
    """
    order = torch.randperm(len(targets), generator=torch.Generator().manual_seed(0))
    folds = torch.empty_like(strata)
    folds[order] = make_folds(strata[order], order)

    def features(rows: Tensor) -> Tensor:
        found, start = targets.new_empty(len(rows), parts[0].shape[1]), 0
        for part in parts:
            inside = (rows >= start) & (rows < start + len(part))
            found[inside], start = part[rows[inside] - start].to(found.device), start + len(part)
        return found

    few = order[:_MOST_ROWS_TO_CHOOSE_ON]
    validated = cross_validate(scaling(features(few)), targets[few], folds[few], loss)
    outputs = torch.full_like(targets, torch.nan)
    if len(few) == len(order):
        outputs[few] = validated.outputs.masked_fill(folds[few, None] < 0, torch.nan)
        return outputs
    for fold in range(FOLDS):
        known = order[folds[order].cpu() != fold][:_MOST_ROWS_TO_FIT_ON]
        weight, bias = solve(features(known), targets[known], loss, validated.penalty, scaling, 50)
        for rows in (folds.cpu() == fold).nonzero()[:, 0].split(BLOCK_ROWS):
            outputs[rows] = features(rows) @ weight.T + bias
    return outputs


def doubt_classes(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    given, priors = targets.argmax(1, keepdim=True), targets.sum(0).clamp(min=1).log()
    best, said = logits.scatter(1, given, -torch.inf).max(1, keepdim=True)
    margin = (best - logits.gather(1, given))[:, 0]
    evidence = margin.minimum(margin - (priors[said] - priors[given])[:, 0])
    return margin.sigmoid().where(evidence.exp() > _ODDS, 0), torch.zeros_like(targets).scatter(1, said, 1)


def doubt_labels(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    against = 1 - 2 * targets
    wrong = (logits * against).minimum((logits - targets.mean(0).logit(1e-6)) * against).exp() > _MULTI_LABEL_ODDS
    return (logits * against).sigmoid().where(wrong, 0).amax(1), targets.where(~wrong, 1 - targets)


def doubt_values(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    errors = (outputs - targets).abs()
    # The floor, in the targets' standard deviations, spares errors that stand out only because the rest are tiny.
    sizes = (errors / (1.4826 * errors.nanmedian(0).values).clamp(min=0.1)).nan_to_num().amax(1)
    return (1 - (_OUTLIER / 2 / sizes) ** 2).where(sizes > _OUTLIER, 0), outputs


def copy_candidates(train: Tensor, val: Tensor, scaling: Scaling) -> list[tuple[int, int, float]]:
    """Return a validation row, a training row and their similarity, for the pairs whose features all but coincide."""
    width = train.shape[1]
    sketch = torch.eye(width)
    if width > _SKETCH_WIDTH:  # a random projection keeps distances, in a fraction of the memory
        sketch = torch.randn(width, _SKETCH_WIDTH, generator=torch.Generator().manual_seed(0))
    parts = (some.to(scaling.centre.device) for part in (train, val) for some in part.split(BLOCK_ROWS))
    pairs = near_copies(torch.cat([scaling(some).cpu() @ sketch for some in parts]))
    across = [
        (second - len(train), first, value) for (first, second), value in pairs.items() if first < len(train) <= second
    ]
    return sorted(across, key=lambda pair: -pair[2])[:_MOST_PAIRS]


@torch.no_grad()
def find_suspects(task: Any, splits: list[tuple[Tensor, Tensor, Tensor]]) -> dict[str, list[Any]]:
    """Take the embeddings, encoded targets and indices of the training photos, and of any validation photos.

    Returns:
        "labels": the split, index, doubt and suggestion of each doubtful label. "copies": as `copy_candidates`.
    """
    parts, targets = [split[0] for split in splits], torch.cat([split[1].to(task.device) for split in splits])
    places = [(name, at) for name, split in zip(("train", "val"), splits, strict=False) for at in split[2].tolist()]
    own = Scaling.of(parts[0], task.network.embedding_blocks)
    scaling = Scaling(own.centre.to(task.device), own.factor.to(task.device))
    with torch.enable_grad():
        outputs = out_of_fold(parts, targets, task.strata(targets), task.plain_loss, scaling)
    doubts, likelier = task.doubt(outputs, targets)
    rows = doubts.nan_to_num().nonzero()[:, 0]
    found = zip(rows.tolist(), doubts[rows].tolist(), task.spelt(likelier[rows]), strict=True)
    pairs = copy_candidates(parts[0], parts[1], scaling) if len(parts) > 1 and len(places) >= _FEWEST_FOR_PAIRS else []
    return {
        "labels": [[*places[row], doubt, suggested] for row, doubt, suggested in found],
        "copies": [[int(splits[1][2][val]), int(splits[0][2][train]), value] for val, train, value in pairs],
    }
