"""Predict with our own ONNX export. This imports neither torch nor Lightning, which take seconds."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from lit_tasks.console import progress
from lit_tasks.errors import UserError, first_line
from lit_tasks.files import MARK, read_limited
from lit_tasks.vision import predictions
from lit_tasks.vision.preprocessing import Preprocessing

METADATA_VERSION = 1
# Protocol buffers hold no more.
_MOST_MEGABYTES = 2048
_PHOTOS_AT_ONCE = 8


class OnnxModel:
    """
    Attributes:
        targets: A regressor's, or None.
        preprocessing: The checkpoint's.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._session = path, _session(path)
        text = self._session.get_modelmeta().custom_metadata_map.get(MARK, "{}")
        if text == "{}":
            raise UserError(
                f"{path} does not say how to prepare a photo, or what its outputs mean. `lightning predict` takes an "
                "image model that `lightning export` wrote with --format onnx or onnx-int8."
            )
        try:
            self._described: dict[str, Any] = json.loads(text)
            if (version := self._described["format_version"]) > METADATA_VERSION:
                raise UserError(f"{path} is an export of version {version}. Upgrade lit-tasks to read it.")
            self.preprocessing = Preprocessing(**self._described["preprocessing"])
            self.targets: list[str] | None = self._described.get("targets")
            self._names: list[str] = self.targets or self._described["classes"]
        except UserError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"The metadata of {path} is damaged ({first_line(error)}). Export it again.") from error

    def predict(self, files: Sequence[str]) -> list[predictions.Column]:
        starts = range(0, len(files), _PHOTOS_AT_ONCE)
        batches = (files[start : start + _PHOTOS_AT_ONCE] for start in starts)
        answers = np.concatenate([*map(self._answers, progress(batches, "Predicting", len(starts), "batch"))])
        if self.targets:
            return predictions.of_targets(self._names, answers)
        return predictions.of_classes(self._names, self._described["multi_label"], answers)

    def _answers(self, files: Sequence[str]) -> Any:
        pixels = np.stack([self.preprocessing.pixels(file).transpose(2, 0, 1) for file in files])
        try:
            return self._session.run(None, {"image": pixels / np.float32(255)})[0]
        except Exception as error:  # the runtime's errors have no common class
            raise UserError(f"ONNX Runtime cannot run {self._path}: {first_line(error)[:300]}") from error


def _session(path: Path) -> Any:
    data, options = read_limited(path, _MOST_MEGABYTES, "model"), onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised too
    try:
        return onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise UserError(f"{path} is damaged, or is no ONNX file: {first_line(error)[:300]}") from error
