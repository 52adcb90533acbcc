"""The columns of an image model's predictions, and their CSV or JSON file. An ONNX export uses this without torch."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_tasks.console import say
from lit_tasks.errors import UserError
from lit_tasks.files import PathLike, check_outputs, csv_text, output_path, write_text

# With more classes than this, a single-label prediction has no column for each.
MOST_PROBABILITY_COLUMNS = 1000
# Names that promise another format.
_OTHER_FORMATS = re.compile(r"\.(tsv|jsonl|ndjson|xls.?|ods|parquet|feather|np[yz]|pth?|pkl|h5|xml|html?|ya?ml|gz|zip)")

Column = tuple[str, list[Any]]
Columns = dict[str, list[Any]]


def columns_of(task: Any, paths: list[Any], answers: Any, novelty: Any) -> Columns:
    """Take a task's tensors. The columns of the first release come first, in their order."""
    if task.names_option == "classes":
        own = of_classes(task.names, task.multi_label, answers.float().numpy())
    else:
        own = of_targets(task.names, answers.float().numpy())
        for name, low, high in task.intervals(answers):
            own += [(f"{name}_low", _numbers(low.numpy())), (f"{name}_high", _numbers(high.numpy()))]
    if novelty is not None:
        own.append(("novelty", _numbers(novelty.float().numpy())))
        if (limit := task.calibration.get("unfamiliar_above")) is not None:
            own.append(("unfamiliar", (novelty > limit).int().tolist()))
    return after_paths(paths, own)


def after_paths(paths: list[Any], own: Iterable[Column]) -> Columns:
    columns: Columns = {"path": paths}
    for name, values in own:
        while name in columns:  # a target may be called "novelty"
            name += "_"
        columns[name] = values
    return columns


def label_texts(names: Sequence[str], multi_label: bool, probabilities: NDArray[Any]) -> list[str]:
    if not multi_label:
        return [names[place] for place in probabilities.argmax(1)]
    return [";".join(names[place] for place in np.flatnonzero(row > 0.5).tolist()) for row in probabilities]


def of_classes(names: Sequence[str], multi_label: bool, probabilities: NDArray[Any]) -> list[Column]:
    # A multi-label row is as sure as the least sure of its yes-or-no decisions.
    confidence = np.maximum(probabilities, 1 - probabilities).min(1) if multi_label else probabilities.max(1)
    each = zip(names, probabilities.T, strict=True) if multi_label or len(names) <= MOST_PROBABILITY_COLUMNS else ()
    chances = [(f"p({name})", _numbers(column)) for name, column in each]
    return [("label", label_texts(names, multi_label, probabilities)), ("confidence", _numbers(confidence)), *chances]


def of_targets(names: Sequence[str], values: NDArray[Any]) -> list[Column]:
    return [(name, _numbers(column)) for name, column in zip(names, values.T, strict=True)]


def _numbers(values: NDArray[Any]) -> list[float]:
    """Give each float32 the fewest digits that identify it."""
    return [float(str(value)) for value in values.astype(np.float32)]


class PredictionFile:
    """`output` is a CSV or JSON file, or a folder to put predictions.csv in."""

    def __init__(self, output: PathLike) -> None:
        self._named = output_path(output)
        in_folder = self._named.is_dir() or str(output).endswith(("/", "\\"))
        self._path = self._named / "predictions.csv" if in_folder else self._named
        if _OTHER_FORMATS.fullmatch(self._path.suffix.lower()):
            raise UserError(f"--output {output}: predictions are written as .csv or .json.")

    def check(self, targets: Sequence[str] | None, inputs: list[Path]) -> None:
        """Refuse to replace anything but earlier predictions. A classifier has no `targets`."""
        first = targets or ["label", "confidence"]
        header = re.escape(csv_text([["path", *first]]).rstrip("\n").encode(errors="replace"))
        as_csv = rb"%b(\n|,p\(|,novelty|,[^\n]*_low,)|path,label,confidence" % header
        as_json = rb'\[\n\{"path": .*, ("confidence"|"novelty"|%b): ' % re.escape(json.dumps(first[-1]).encode())
        check_outputs(self._named, [self._path], inputs, re.compile(b"%b|%b" % (as_csv, as_json)).match)

    def write(self, columns: Columns, skipped: int) -> None:
        # With ./ a name such as =1.jpg is safe in a spreadsheet, and still a path.
        paths = [("./" if name[0] in "=+-@" else "") + name for name in columns["path"]]
        rows = zip(*(columns | {"path": paths}).values(), strict=True)
        if self._path.suffix.lower() == ".json":
            text = "[\n" + ",\n".join(json.dumps(dict(zip(columns, row, strict=True))) for row in rows) + "\n]\n"
        else:
            text = csv_text([list(columns), *rows])
        write_text(self._path, text)
        unanswered = f" {skipped} input(s), named above, have none." if skipped else ""
        say(f"Wrote {len(paths)} predictions to {self._path}.{unanswered}")
