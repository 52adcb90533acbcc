"""Photos and their classes, from class folders or from a label table."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from datamodules.findings import Findings
from datamodules.split_names import SPLIT_NAMES
from datamodules.tables.classes import read_classes, warn_of_similar_names
from datamodules.tables.table import Table, read_table
from datamodules.vision import demo, folders, layouts, plausibility
from datamodules.vision.module import ImageDataModule
from datamodules.vision.sample import Sample
from lit_tasks.errors import UserError, check_choice, listed
from lit_tasks.vision.batches import Classes

MAX_CLASSES = 50_000
LABEL_SOURCES = ("folders", "inner_folders", "names", "table")


class ImageFolderDataModule(ImageDataModule):
    """The data of `lit_tasks.ImageClassifier`.

    Attributes:
        classes: The training data's class names in code-point order, after `setup`.
    """

    stratified = True
    demo_maker = ("classify", demo.shapes_folder)

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        table: str | Path | None = None,
        labels_from: str | None = None,
        label: str | int | list[str] | None = None,
        multi_label: bool | None = None,
        label_separator: str | None = None,
        flip: bool = True,
        min_crop_area: float = 0.5,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            root: Holds CLASS/ folders, train/CLASS/ and val/CLASS/, or images and their table.
            table: A CSV, text, JSON or Excel file that lists images and their labels.
            labels_from: "folders", "inner_folders" (those that hold the photos), "names" (cat.1.jpg) or "table".
                By default it is worked out, and classes that look implausible are questioned.
            label: The name or number of the label column, or several columns of 0 and 1, one for each class.
            multi_label: Whether a photo may have any number of classes.
            label_separator: What parts several labels in a cell; by default any of ; | and a comma.
            flip: Mirror half of the training photos.
            min_crop_area: Train on random parts with at least this share of the area; 1 is off.
        """
        super().__init__(**kwargs)
        check_choice("data.labels_from", labels_from, [*LABEL_SOURCES, None])
        if label_separator == "":
            raise UserError("--data.label_separator is empty.")
        self.classes: list[str] = []
        self._flag_columns: list[str] = []
        self._found_names: list[list[str]] = []
        self._from_roboflow = False

    @property
    def _model_classes(self) -> list[str] | None:
        """The classes of a task that is built already. One from a file that stored no names takes the data's."""
        spec = self.input_spec
        fitting = (names for names in self._found_names if len(names) == len(spec["classes"]))
        return next(fitting, spec["classes"]) if spec.get("unnamed") else spec.get("classes")

    def scan(self, stage: str) -> None:
        self._found_names = []
        super().scan(stage)

    def info(self, stage: str) -> dict[str, Any]:
        return super().info(stage) | {"classes": self._model_classes or []}

    @property
    def _many(self) -> bool | None:
        """Whether the data is multi-label; None where nothing says so, and a cell with separators is suspect."""
        if self.hparams["multi_label"] is not None:
            return bool(self.hparams["multi_label"])
        if "multi_label" in self.input_spec:
            return bool(self.input_spec["multi_label"])
        several = isinstance(self.hparams["label"], list) and len(self.hparams["label"]) > 1
        return True if several or self.hparams["label_separator"] or self._from_roboflow else None

    @classmethod
    def outdated_by(cls, given: set[str], stored: dict[str, Any]) -> set[str]:
        # With a table, a new root may say only where its images went. `_find` looks.
        return super().outdated_by(given - {"root"} if stored.get("table") else given, stored)

    def _demo_sources(self) -> dict[str, Path]:
        return {"root": demo.shapes_folder()}

    def _find(self, sources: dict[str, Path], splits: set[str]) -> list[Sample]:
        if not sources:
            raise UserError("Give the photos with --data.root FOLDER, or a label table with --data.table FILE.")
        chosen, training = self.hparams["labels_from"], "train" in splits
        if sources.keys() == {"root"}:
            samples = self._find_under(sources["root"], splits)
        elif {"root", "table"} <= sources.keys() and self._is_other_data(sources["root"], sources["table"]):
            self.findings.note(f"{sources['root']} has no image of {sources['table']}, so its class folders are read.")
            samples = self._find_in_folders(sources["root"], splits)
        elif training and chosen not in (None, "table"):
            raise UserError(f"--data.labels_from is {chosen}, but a table is given. Leave out one of the two.")
        else:
            if not training:
                layouts.warn_of_own_table(sources, self.findings)
            samples = super()._find(sources, splits)
        if training and chosen is None and not self._many:
            plausibility.question_labels(samples, self.findings)
        return samples

    def _find_under(self, root: Path, splits: set[str]) -> list[Sample]:
        chosen, training = self.hparams["labels_from"], "train" in splits
        known = [] if training else self._model_classes or []
        root = layouts.unwrapped(root, self.findings, known)
        if chosen not in (None, "table") and not training:
            return self._find_in_folders(root, splits)
        names = layouts.class_folder_names(root)
        in_folders = not set(names).isdisjoint(known) or (len(names) > 1 and not plausibility.are_storage(names))
        columns = [option for option in ("label", "group", "image_column") if self.hparams[option] is not None]
        needs_table = chosen == "table" or bool(columns)
        wants_table = chosen == "table" or (chosen is None and (needs_table or not in_folders))
        if wants_table and (tables := layouts.label_tables(root, splits, self._format, self.findings)):
            return layouts.split_by_folder(super()._find(tables, splits), root)
        # A table's classifier can be scored on class folders, though its checkpoint remembers the columns.
        if needs_table and (training or not in_folders):
            asked = f"--data.{columns[0]} names a column" if columns else "--data.labels_from is table"
            raise UserError(f"{asked}, so it needs --data.table.")
        samples = self._find_in_folders(root, splits)
        if training and chosen is None:
            plausibility.question_folders(root, samples, self._format, self.findings)
        return samples

    def _find_in_folders(self, root: Path, splits: set[str]) -> list[Sample]:
        chosen = self.hparams["labels_from"]
        samples, split_folders = folders.class_folders(root, splits, chosen, self.findings)
        if "train" in split_folders and chosen not in ("inner_folders", "names"):
            self._found_names.append(folders.class_names(split_folders["train"]))
        return samples

    def _is_other_data(self, root: Path, table: Path) -> bool:
        """To score a table's classifier, a root may be where the table's images went, or class folders of others."""
        if self._fitting or (classes := self._model_classes) is None or not root.is_dir():
            return False
        tops = [root, *(path for path in root.iterdir() if path.name.lower() in SPLIT_NAMES and path.is_dir())]
        if set(classes).isdisjoint(name for top in tops for name in folders.class_names(top)):
            return False
        try:
            listing = read_table(table, root, self._format, Findings(), search=False)
        except UserError:
            return True
        return not any((sample := listing.sample(row)) and sample.path.is_relative_to(root) for row in listing.rows)

    def _samples_in(self, table: Table, first: bool) -> list[Sample]:
        options = self.hparams
        label = options["label"]
        if table.path.name == layouts.ROBOFLOW_TABLE and label is None:
            self._from_roboflow, label = True, [table.name(column) for column in table.spare_columns(None)]
            label = [name for name in label if name != options["group"]]
        flags, samples = read_classes(table, label, options["group"], self._many, options["label_separator"])
        if first:
            self._flag_columns = flags
        return samples

    def _merged(self, samples: list[Sample]) -> list[Sample]:
        if not self._many:
            return samples
        # A photo that stands in several class folders or rows is one photo with all those classes.
        merged: dict[tuple[str, str | None], Sample] = {}
        for sample in samples:
            first = merged.setdefault((sample.look, sample.split), sample)
            first.label = tuple(sorted({*map(str, first.label), *map(str, sample.label)}))
        return list(merged.values())

    def _examine(self, samples: list[Sample], stage: str) -> list[Sample]:
        if stage != "fit":
            self._found_names.append(_names(samples))
            if (classes := self._model_classes) is None:
                return samples  # `_targets` compares the names, once a checkpoint has brought its own
            return self._of_known_classes(samples, classes, "the model")
        warn_of_similar_names(samples, self.findings)
        self.classes = _names([sample for sample in samples if sample.split == "train"])
        self._found_names.append(self.classes)
        if unused := [name for name in self._flag_columns if name not in self.classes]:
            self.findings.warn(f"no training image has {listed(unused)}, so the model gets no output for that.")
        if len(self.classes) > MAX_CLASSES:
            raise UserError(
                f"There are {len(self.classes):,} classes; the limit is {MAX_CLASSES:,}. Check --data.label."
            )
        samples = self._of_known_classes(samples, self.classes, "train")
        unseen = sorted(set(self.classes) - set(_names([sample for sample in samples if sample.split == "val"])))
        if unseen and not self.hparams["train_on_all"]:
            self.findings.note(f"No validation images for {listed(unseen)}, so the scores say nothing about them.")
        return samples

    def _of_known_classes(self, samples: list[Sample], known: list[str], where: str) -> list[Sample]:
        unknown = set(_names(samples)) - set(known)
        for name in sorted(unknown):
            having = [str(sample) for sample in samples if name in sample.label]
            self.findings.fault(f"the class '{name}' is absent from {where}; its images are {listed(having, 3)}")
        return [sample for sample in samples if unknown.isdisjoint(sample.label)]

    def _summarise(self) -> None:
        super()._summarise()
        if len(self.classes) < (1 if self._many else 2):
            raise UserError(
                f"Classifying needs at least two classes, and the training data has [{listed(self.classes)}]."
            )
        counts = self._labels().counts
        sizes = f"{' to '.join(map(str, sorted({min(counts), max(counts)})))} training images each"
        self.findings.note(f"{len(self.classes)} classes, of {sizes}: {listed(self.classes)}.")

    def _labels(self) -> Classes:
        train = self.samples["train"]
        counts = Counter(name for sample in train for name in sample.label)
        return Classes(self.classes, [counts[name] for name in self.classes], len(train), bool(self._many))

    def _targets(self, split: str) -> torch.Tensor:
        classes = self._model_classes or self.classes or _names(self.samples[split])
        if not set(classes).issuperset(_names(self.samples[split])):
            self.samples[split] = self._of_known_classes(list(self.samples[split]), classes, "the model")
        samples = self.samples[split]
        self.findings.settle(self.hparams["skip_bad"])
        place: dict[object, int] = {name: index for index, name in enumerate(classes)}
        if not self._many:
            return torch.tensor([place[sample.label[0]] for sample in samples])
        flags = torch.zeros(len(samples), len(classes), dtype=torch.uint8)
        rows = [row for row, sample in enumerate(samples) for _ in sample.label]
        flags[rows, [place[name] for sample in samples for name in sample.label]] = 1
        return flags

    def _label_columns(self, sample: Sample) -> dict[str, str | float]:
        if self._flag_columns:
            return {name: int(name in sample.label) for name in self._flag_columns}
        name = self.hparams["label"] if isinstance(self.hparams["label"], str) else "label"
        return {name: json.dumps(sample.label, ensure_ascii=False) if self._many else sample.label[0]}


def _names(samples: Sequence[Sample]) -> list[str]:
    return sorted({str(name) for sample in samples for name in sample.label})
