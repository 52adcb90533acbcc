"""Scores of a whole split at once, so that none depends on the batch size or the number of devices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics.functional import classification

from lit_tasks.vision.uncertainty import Ratio

Metrics = dict[str, float]
WORST_SHOWN = 24
MEANINGS = {
    "accuracy": "The share of right answers",
    "top_accuracy": "The right class is among the first few",
    "balanced_accuracy": "Accuracy with each class counting equally",
    "f1": "Precision and recall of the labels; 1 is best",
    "auroc": "How well the probabilities rank the photos; 0.5 is chance",
    "exact_match": "The share of photos with every label right",
    "rmse": "Root mean square error, in your units",
    "mae": "Mean absolute error, in your units",
    "r2": "The share of the variance explained; 1 is best",
    "log_rmse": "RMSE of the logarithms; 0.1 is about 10% off",
}


def top_k_accuracy(logits: Tensor, classes: Tensor, k: int) -> Tensor:
    """Unlike torchmetrics' version this checks nothing on the host, so a training step can call it."""
    chosen = logits.argmax(1, keepdim=True) if k == 1 else logits.topk(min(k, logits.shape[1])).indices
    return (chosen == classes[:, None]).any(1).sum() / logits.new_full((), len(logits))


def single_label_metrics(logits: Tensor, classes: Tensor, top_k: int) -> tuple[Metrics, dict[str, Any]]:
    count = logits.shape[1]
    confidence, predicted = logits.softmax(1).max(1)
    per_class, present = _per_class(classification.multiclass_stat_scores(predicted, classes, count, average=None))
    pairs, frequency = torch.stack([classes, predicted], 1).unique(dim=0, return_counts=True)
    metrics = {
        "loss": torch.nn.functional.cross_entropy(logits, classes),
        "accuracy": top_k_accuracy(logits, classes, 1),
        **{f"top{k}_accuracy": top_k_accuracy(logits, classes, k) for k in {5, top_k}},
        "balanced_accuracy": per_class["recall"][present].mean(),
    }
    wrong = (predicted != classes).nonzero()[:, 0]
    worst = wrong[confidence[wrong].argsort(descending=True, stable=True)][:WORST_SHOWN]
    review = {
        "confusion": torch.cat([pairs, frequency[:, None]], 1),  # true class, predicted class, images
        "mistakes": [
            {"row": row, "true": [int(classes[row])], "said": [int(predicted[row])], "sure": float(confidence[row])}
            for row in worst.tolist()
        ],
    }
    return _floats(metrics), review | per_class


def multi_label_metrics(logits: Tensor, labels: Tensor) -> tuple[Metrics, dict[str, Any]]:
    said, truth = (logits > 0).long(), labels.long()
    columns = range(logits.shape[1])
    counts = torch.stack([classification.binary_stat_scores(said[:, c], truth[:, c]) for c in columns])
    metrics = {
        "loss": torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype)),
        "accuracy": (said == truth).double().mean(),
        "f1": classification.binary_f1_score(said.flatten(), truth.flatten()),
        "exact_match": (said == truth).all(1).double().mean(),
    }
    sure = (logits.abs().sigmoid() * (said != truth)).amax(1)
    worst = sure.argsort(descending=True, stable=True)[: min(WORST_SHOWN, int((sure > 0).sum()))]
    mistakes = [
        {"row": row, "true": _places(truth[row]), "said": _places(said[row]), "sure": float(sure[row])}
        for row in worst.tolist()
    ]
    return _floats(metrics), {"mistakes": mistakes, "outcomes": counts[:, :4]} | _per_class(counts)[0]


def single_label_ratios(logits: Tensor, classes: Tensor, top_k: int) -> dict[str, Ratio]:
    right = logits.argmax(1, keepdim=True) == classes[:, None]
    among = (logits.topk(min(top_k, logits.shape[1])).indices == classes[:, None]).any(1, keepdim=True)
    each, members = torch.ones_like(right), classes[:, None] == classes.unique()
    return {
        "accuracy": Ratio(right, each),
        f"top{top_k}_accuracy": Ratio(among, each),
        "balanced_accuracy": Ratio(members & right, members),
    }


def multi_label_ratios(logits: Tensor, labels: Tensor) -> dict[str, Ratio]:
    def count(flags: Tensor) -> Tensor:
        return flags.sum(1, keepdim=True)

    said, truth = logits > 0, labels > 0.5
    right, each = count(said == truth), torch.ones(len(logits), 1)
    return {
        "accuracy": Ratio(right, each * logits.shape[1]),
        "f1": Ratio(count(said & truth), (count(said) + count(truth)) / 2),
        "exact_match": Ratio(right == logits.shape[1], each),
    }


def _per_class(counts: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """Precision is NaN for a class that was never predicted, and recall for one with no images."""
    hits, false_alarms, _, _, support = counts.double().unbind(1)
    return {"precision": hits / (hits + false_alarms), "recall": hits / support, "support": support}, support > 0


def regression_metrics(predicted: Tensor, true: Tensor, floors: list[float | None]) -> Metrics:
    """Score [N, K] predictions. A score that is undefined for these targets is left out.

    Args:
        predicted: In the user's units.
        true: The same shape, and NaN where a target is missing.
        floors: For each target, the value below which log-RMSE counts everything alike; None where it has no log.
    """
    ratios = regression_ratios(predicted, true, floors) if not true.isnan().all() else {}
    return _floats({name: ratio.score() for name, ratio in ratios.items()})


def regression_ratios(predicted: Tensor, true: Tensor, floors: list[float | None]) -> dict[str, Ratio]:
    predicted, true, known = predicted.double(), true.double(), ~true.isnan()

    def pooled(errors: Tensor, finish: Callable[[Tensor], Tensor] = torch.clone) -> Ratio:
        return Ratio(errors.where(known, 0).sum(1, keepdim=True), known.sum(1, keepdim=True), finish)

    errors = (predicted - true).where(known, 0)
    ratios = {"mse": pooled(errors**2), "rmse": pooled(errors**2, torch.sqrt), "mae": pooled(errors.abs())}
    if (deviations := (true - true.nanmean(0)).where(known, 0) ** 2).any(0).all():
        ratios["r2"] = Ratio(errors**2, deviations, lambda share: 1 - share)
    if None not in floors and not (true <= 0).any():
        floor = torch.tensor(floors, dtype=torch.float64)
        ratios["log_rmse"] = pooled((predicted.maximum(floor).log() - true.maximum(floor).log()) ** 2, torch.sqrt)
    return ratios


def log_floor(training_targets: Tensor) -> float | None:
    smallest = float(training_targets[~training_targets.isnan()].min())
    return min(smallest, 1.0) if smallest > 0 else None


def _places(flags: Tensor) -> list[int]:
    return flags.nonzero()[:, 0].tolist()


def _floats(metrics: dict[str, Tensor]) -> Metrics:
    return {name: float(value) for name, value in metrics.items()}
