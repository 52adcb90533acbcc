"""Say when a validation or a test shows that the model, or its score, is not to be trusted."""

from typing import Any

# A class is rare with this share of the commonest one's training photos, or less.
_RARE = 0.25
_FEW_PHOTOS = 5
_MOST_NAMED = 8
_REMEDY = (
    "Check the labels and the report's mistakes. Then try more photos, a larger --model.image_size, or a stronger "
    "--model.backbone."
)


def against_baseline(task: Any, scores: dict[str, float], stage: str, name: str) -> list[str]:
    own, baseline = scores.get(f"{stage}/{name}"), scores.get(f"baseline/{name}")
    if own is None or baseline is None:
        return []
    sign, end = (1, "low") if task.higher_is_better else (-1, "high")
    figures = f"{stage}/{name} is {own:.4g}, and {task.baseline_name.lower()} scores {baseline:.4g}"
    if sign * (own - baseline) <= 0:
        return [f"the model does not beat the baseline: {figures}. {_REMEDY}"]
    if sign * (scores.get(f"{stage}/{name}_{end}", own) - baseline) <= 0:
        return [
            f"the model is not clearly better than the baseline: {figures}, which is within the error bar. "
            "More photos to score it on would tell."
        ]
    return []


def of_classes(task: Any, review: dict[str, Any]) -> list[str]:
    if (shares := task.fact("frequencies")) is None or "recall" not in review:
        return []
    missed, rare_missed, unproven = list[str](), list[str](), list[str]()
    columns = zip(task.names, shares, review["recall"].tolist(), review["support"].tolist(), strict=True)
    commonest = 1 if task.multi_label else max(shares)
    for name, share, recall, count in columns:
        rare, found = (
            share <= _RARE * commonest,
            f"'{name}' ({recall * count if count else 0:.0f} of {count:.0f} found)",
        )
        if recall == 0 or (rare and recall < 0.5):
            (rare_missed if rare else missed).append(found)
        elif rare and count < _FEW_PHOTOS:
            unproven.append(found)
    balance = "" if task.hparams["balance_classes"] else " Try --model.balance_classes true."
    messages = (
        (rare_missed, f"the model misses the rare class {_joined(rare_missed)}.{balance} More photos of it help most."),
        (
            missed,
            f"the model never finds the class {_joined(missed)}. The confusion matrix shows what it says instead.",
        ),
        (unproven, f"the rare class {_joined(unproven)} has too few photos here to be judged. Add some.{balance}"),
    )
    return [message for names, message in messages if names]


def _joined(classes: list[str]) -> str:
    more = f" and {len(classes) - _MOST_NAMED} more" if len(classes) > _MOST_NAMED else ""
    return ", ".join(classes[:_MOST_NAMED]) + more
