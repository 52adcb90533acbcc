"""Say when the best validation of either stage is no better than its baseline."""

from collections.abc import Iterable

from lit_tasks.task import Metrics, Task


def against_baseline(task: Task, scores: Metrics, names: Iterable[str], remedy: str) -> list[str]:
    """`names` are the metrics to compare, of which lower is better."""
    worse = [
        f"val/{name} is {own:.4g}, against {baseline:.4g}"
        for name in names
        if (own := scores.get(f"val/{name}")) is not None
        and (baseline := scores.get(f"baseline/{name}")) is not None
        and own >= baseline
    ]
    return [f"the best checkpoint does not beat {task.baseline_phrase}: {'; '.join(worse)}. {remedy}"] if worse else []
