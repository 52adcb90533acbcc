"""Score the weights that a run starts from, and say how the run compares with them."""

from typing import Any

from lit_tasks.training import private
from lit_tasks.training.base import TaskCallback

# Losses within these are the noise of a small validation set.
_TOLERATED = {"stoi": 0.005, "pesq": 0.05}


class ScoreStart(TaskCallback):
    """Validates before the first step. It comes before the callbacks that save, so that they can keep the start."""

    def on_train_start(self, trainer: Any, task: Any) -> None:
        if task.begin_fine_tune():
            task.scores_start = True
            try:
                private.validate_as_sanity_check(trainer)
            finally:
                task.scores_start = False


def verdicts(task: Any, scores: dict[str, float], review: dict[str, Any]) -> list[str]:
    """Say where a fine-tune's best validation is not simply better than its start."""
    found: list[str] = []
    monitor, keeps_tokens = task.monitor, task.options.mode == "decoder"
    if not review.get("against_start"):
        return found
    if review["is_start"] and task.history:
        reached = min(row[monitor] for row in task.history)
        found.append(
            f"This run did not beat its starting model: {monitor} was {scores[monitor]:.4g} before the first step, "
            f"and at best {reached:.4g} after it. The best checkpoint is the starting model. Lower --model.lr, or "
            "train for longer."
        )
    for name, tolerated in _TOLERATED.items():
        if (now := scores.get(f"val/{name}")) is not None and now < scores.get(f"baseline/{name}", now) - tolerated:
            found.append(
                f"The mel distance is lower, but {name.upper()} fell from {scores[f'baseline/{name}']:.3g} to "
                f"{now:.3g}. Listen before you use this model."
            )
    which, row = ("last", task.history[-1]) if review["is_start"] and task.history else ("best", scores)
    if not keeps_tokens and (changed := row.get("val/tokens_changed")):
        found.append(
            f"In the {which} checkpoint, {changed:.1%} of the tokens have changed, so it cannot decode the starting "
            "model's codes. --model.mode decoder keeps them all."
        )
    return found
