"""Photos and the numbers to predict from them, from a table."""

import math
from pathlib import Path
from typing import Any

import torch

from datamodules.tables.numbers import DECIMAL_MARKS
from datamodules.tables.table import Table
from datamodules.tables.targets import read_targets
from datamodules.vision import demo, layouts
from datamodules.vision.module import ImageDataModule
from datamodules.vision.sample import Sample
from lit_tasks.errors import UserError, check_choice, listed
from lit_tasks.vision.batches import Targets


class ImageTableDataModule(ImageDataModule):
    """The data of `lit_tasks.ImageRegressor`.

    Attributes:
        targets: The names of the target columns, after `setup`.
    """

    stratified = False
    demo_maker = ("regress", demo.counts_table)

    def __init__(
        self,
        table: str | Path | None = None,
        *,
        target: str | int | list[str] | None = None,
        root: str | Path | None = None,
        decimal: str | None = None,
        missing_targets: bool = False,
        flip: bool = False,
        min_crop_area: float = 1.0,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            table: A CSV, text, JSON or Excel file that lists images and their values.
            target: The name or number of the target column, or a list of them; by default the only numeric one.
            root: The folder of the images; by default paths are relative to the table. Alone, a folder with its table.
            decimal: "point" or "comma", where the numbers leave that open (1,250).
            missing_targets: Learn from rows in which some of the targets are empty or N/A.
            flip: Mirror half of the training photos. It is off because it changes angles and positions.
            min_crop_area: Train on random parts with at least this share of the area. Crops change counts and sizes.
        """
        super().__init__(**kwargs)
        check_choice("data.decimal", decimal, [*DECIMAL_MARKS, None])
        self.targets: list[str] = []
        self._marks_seen: set[str] = set()

    @classmethod
    def outdated_by(cls, given: set[str], stored: dict[str, Any]) -> set[str]:
        return super().outdated_by(given - {"root"}, stored)  # a new root says only where the same tables' images went

    def _demo_sources(self) -> dict[str, Path]:
        return {"table": demo.counts_table()}

    def _find(self, sources: dict[str, Path], splits: set[str]) -> list[Sample]:
        ask = "Give a table of images and their values with --data.table FILE."
        if not sources:
            raise UserError(ask)
        if sources.keys() != {"root"}:
            if "train" not in splits:
                layouts.warn_of_own_table(sources, self.findings)
            return super()._find(sources, splits)
        root = layouts.unwrapped(sources["root"], self.findings)
        if not (tables := layouts.label_tables(root, splits, self._format, self.findings)):
            raise UserError(f"{root} has no table that lists its images. {ask}")
        return layouts.split_by_folder(super()._find(tables, splits), root)

    def _samples_in(self, table: Table, first: bool) -> list[Sample]:
        options = self.hparams
        if first:
            self._marks_seen = set()
            self.targets = self.input_spec.get("targets") or []
        names, samples = read_targets(
            table,
            options["target"],
            self.targets,
            options["group"],
            options["decimal"],
            self._marks_seen,
            options["missing_targets"],
        )
        self.targets = names
        return samples

    def _examine(self, samples: list[Sample], stage: str) -> list[Sample]:
        logs = self.input_spec.get("positive_targets")
        if logs and (without_log := [str(s) for s in samples if any(float(value) <= 0 for value in s.label)]):
            raise UserError(
                f"--model.log_targets needs positive targets, but zero or negative ones have no logarithm: "
                f"{listed(without_log)}. Turn it off."
            )
        return samples

    def _summarise(self) -> None:
        super()._summarise()
        for place, (name, column) in enumerate(zip(self.targets, self._labels().values.T, strict=True)):
            if not len(values := column[~column.isnan()]):
                raise UserError(f"No training image has a value for '{name}'. Leave it out of --data.target.")
            gaps = f", and is missing for {len(column) - len(values)} image(s)" if len(values) < len(column) else ""
            self.findings.note(f"The target '{name}' runs from {values.min():g} to {values.max():g} in training{gaps}.")
            if (val := self.samples.get("val")) and all(math.isnan(float(sample.label[place])) for sample in val):
                self.findings.warn(f"no validation image has a value for '{name}', so the scores say nothing about it.")

    def _labels(self) -> Targets:
        return Targets(self.targets, self._targets("train"))

    def _targets(self, split: str) -> torch.Tensor:
        return torch.tensor([sample.label for sample in self.samples[split]], dtype=torch.float32)

    def _label_columns(self, sample: Sample) -> dict[str, str | float]:
        cells = ("" if math.isnan(float(value)) else value for value in sample.label)
        return dict(zip(self.targets, cells, strict=True))
