"""Turn an image task's answers into the columns of its predictions."""

from typing import Any

import torch
from torch import Tensor

from lit_tasks.errors import UserError

# With more classes than this, a single-label prediction has no column for each.
MOST_PROBABILITY_COLUMNS = 1000
Columns = dict[str, list[Any]]


def columns_of(task: Any, paths: list[Any], answers: Tensor, novelty: Tensor | None) -> Columns:
    """Those of the first release come first, in their order."""
    own = _of_classes(task, answers) if task.names_option == "classes" else _of_targets(task, answers)
    if novelty is not None:
        own.append(("novelty", _numbers(novelty)))
        if (limit := task.calibration.get("unfamiliar_above")) is not None:
            own.append(("unfamiliar", (novelty > limit).int().tolist()))
    columns: Columns = {"path": paths}
    for name, values in own:
        while name in columns:  # a target may be called "novelty"
            name += "_"
        columns[name] = values
    return columns


def _of_classes(task: Any, answers: Tensor) -> list[tuple[str, list[Any]]]:
    names = task.names
    # A multi-label row is as sure as the least sure of its yes-or-no decisions.
    confidence = answers.maximum(1 - answers).amin(1) if task.multi_label else answers.amax(1)
    each = zip(names, answers.T, strict=True) if task.multi_label or len(names) <= MOST_PROBABILITY_COLUMNS else ()
    chances = [(f"p({name})", _numbers(column)) for name, column in each]
    return [("label", task.spelt(answers)), ("confidence", _numbers(confidence)), *chances]


def _of_targets(task: Any, answers: Tensor) -> list[tuple[str, list[Any]]]:
    columns = [(name, _numbers(column)) for name, column in zip(task.names, answers.T, strict=True)]
    for name, low, high in task.intervals(answers):
        columns += [(f"{name}_low", _numbers(low)), (f"{name}_high", _numbers(high))]
    return columns


def _numbers(values: Tensor) -> list[float]:
    """Give each float32 the fewest digits that identify it."""
    return [float(str(value)) for value in values.float().numpy()]


def require_pixels(images: Any, is_training: bool) -> None:
    """Refuse what `forward` would otherwise fail on, or silently misread."""
    if not isinstance(images, Tensor):
        raise UserError(
            f"Calling the task takes a tensor [batch, 3, height, width], and got {type(images).__name__}. "
            "For photos, call task.predict."
        )
    can_look = images.is_floating_point() and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
    # Looking waits for a device. Images that a loader has normalised stay under the limit, and are warned of there.
    if (
        can_look
        and images.numel()
        and (images.is_cpu or not is_training)
        and (peak := float(images.detach().max())) > 4
    ):
        raise UserError(f"Float images run from 0 to 1, and these reach {peak:.3g}. Divide by 255, or give uint8.")
