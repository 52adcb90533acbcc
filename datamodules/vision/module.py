"""What the two image data modules share: the check, the split, and the hand-over to the task."""

import contextlib
import copy
import hashlib
import json
import math
from abc import abstractmethod
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import torch

from datamodules.base import DataModule
from datamodules.checking import hash_number
from datamodules.findings import Findings
from datamodules.tables.table import Table, TableFormat, read_table
from datamodules.vision import check, look_alikes
from datamodules.vision.augmentation import Augmentation
from datamodules.vision.dataset import ImageDataset, collate
from datamodules.vision.inputs import photos_to_predict
from datamodules.vision.sample import PackedSamples, Sample
from datamodules.vision.splits import make_split
from lit_tasks.errors import UserError, check_range, listed
from lit_tasks.files import PathLike, csv_text, write_text
from lit_tasks.options import from_hparams
from lit_tasks.vision.batches import Labels
from lit_tasks.vision.preprocessing import Preprocessing

_SPLITS_READ = {"fit": {"train", "val"}, "validate": {"val"}, "test": {"test"}}
# What a stage reads only to find near-copies of its own photos.
_SPLITS_COMPARED = {"fit": {"test"}, "validate": set(), "test": {"train", "val"}}
_SPLIT_OPTIONS = ("val_fraction", "split_seed", "group")
_ORDER = {None: 0, "train": 0, "val": 1, "test": 2}
_HOW_TO_GIVE = {
    "train": "a train/ folder, or --data.table",
    "val": "a val/ folder, or --data.val_table",
    "test": "a test/ folder, or --data.test_table",
}


class ImageDataModule(DataModule):
    """The base of `ImageFolderDataModule` and `ImageTableDataModule`.

    Attributes:
        samples: Each split's photos, after `setup`.
        split_was_made: Whether validation was cut from the training data.
        near_copies: Each held-out photo that has a near-copy in an earlier split, that copy, and their similarity.
    """

    source_options = ("root", "table", "val_table", "test_table")
    stratified: ClassVar[bool]
    collate = staticmethod(collate)

    def __init__(
        self,
        *,
        val_table: str | Path | None = None,
        test_table: str | Path | None = None,
        image_column: str | int | None = None,
        group: str | int | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        val_fraction: float = 0.2,
        split_seed: int = 0,
        train_on_all: bool = False,
        skip_bad: bool = False,
        vertical_flip: bool = False,
        jitter: float = 0.0,
        hue: float = 0.0,
        patch_size: int | None = None,
        cache_megabytes: int = 512,
        demo: bool = False,
        batch_size: int = 16,
        num_workers: int | None = None,
        seed: int | None = None,
    ) -> None:
        """
        Args:
            val_table: The validation table. Without one, or a val/ folder, a split is made.
            test_table: The table that `lightning test` scores.
            image_column: The name or number of the column of images; by default the one that names files.
            group: A column whose equal values stay on one side of the split that is made.
            encoding: The tables' encoding, where it is not Unicode and cannot be worked out.
            sheet: The sheet of a workbook; by default the first that names images.
            val_fraction: The share that a made split holds out.
            split_seed: Seeds that split. It is apart from `seed`, so that runs share a validation set.
            train_on_all: Train on the validation photos too, once the settings are chosen. There are then no scores.
            skip_bad: Leave out damaged files, bad rows, and training copies of validation images.
            vertical_flip: Turn half of the training photos upside down.
            jitter: Scale brightness and contrast by up to this share.
            hue: Shift the hue by up to this share of the colour circle; 0.5 makes colour meaningless.
            patch_size: Train on random squares of this side, cut from the resized photo.
            cache_megabytes: Memory for each device that keeps decoded photos between epochs; 0 is off.
            demo: Use generated sample data if no data is given.
            batch_size: Images in a batch on each device.
            num_workers: Loader processes for each device; by default some on CUDA, and threads elsewhere.
            seed: Seeds the order and the augmentation; by default the seed of `seed_everything`, or a random one.
        """
        super().__init__(batch_size, num_workers, seed)
        if val_fraction == 0:
            raise UserError("--data.val_fraction must be above 0. To hold nothing out, use --data.train_on_all true.")
        check_range("data.val_fraction", val_fraction, 0, 1, "()")
        check_range("data.cache_megabytes", cache_megabytes, 0, 2**20)
        from_hparams(Augmentation, self.hparams)
        self._format = TableFormat(encoding, sheet, None if image_column is None else str(image_column))
        self.samples: dict[str, Sequence[Sample]] = {}
        self.split_was_made = False
        self.near_copies: list[look_alikes.Pair] = []
        self._fingerprint = ""
        # For each training and validation photo in the order found, whether it is one of the latter.
        self._held_out = b""

    @abstractmethod
    def _demo_sources(self) -> dict[str, Path]: ...

    @abstractmethod
    def _samples_in(self, table: Table, first: bool) -> list[Sample]:
        """Read a table's labels. Tables after the `first` must offer the same ones."""

    @abstractmethod
    def _examine(self, samples: list[Sample], stage: str) -> list[Sample]:
        """Check the labels of the readable samples, which have their splits, and return those to keep."""

    @abstractmethod
    def _labels(self) -> Labels: ...

    @abstractmethod
    def _targets(self, split: str) -> torch.Tensor:
        """Encode a split's labels for the task. This may drop samples from the split."""

    @abstractmethod
    def _label_columns(self, sample: Sample) -> dict[str, str | float]:
        """Return a sample's cells in the saved split."""

    @classmethod
    def outdated_by(cls, given: set[str], stored: dict[str, Any]) -> set[str]:
        sources = super().outdated_by(given, stored)
        if stored.get("table") and not given & {"root", "table", "input"}:
            sources -= {"root"}  # another split of the same data has its images in the same place
        # These described the old files. Labels and targets keep their names from one table to the next.
        return sources and sources | {"encoding", "sheet", "decimal", "group", "image_column", "skip_bad"}

    def _merged(self, samples: list[Sample]) -> list[Sample]:
        return samples

    def _find(self, sources: dict[str, Path], splits: set[str]) -> list[Sample]:
        tables = {"train": sources.get("table"), "val": sources.get("val_table"), "test": sources.get("test_table")}
        # A split with no table of its own comes out of the main one.
        if any(tables[split] is None for split in splits):
            splits = splits | {"train"}
        samples: list[Sample] = []
        read = [(split, path) for split, path in tables.items() if split in splits and path is not None]
        for split, path in read:
            table = read_table(path, sources.get("root"), self._format, self.findings)
            implied = None if split == "train" and tables["val"] is None else split
            for sample in self._samples_in(table, first=split == read[0][0]):
                sample.split = sample.split or implied
                # A table with a split column may be given for one split, and then only those rows are meant.
                if split in ("train", sample.split):
                    samples.append(sample)
        return samples

    def scan(self, stage: str) -> None:
        if stage == "predict":
            self.samples["predict"] = self._inputs_to_predict()
            return
        sources = {name: Path(self.hparams[name]) for name in self.source_options if self.hparams[name] is not None}
        if not sources and self.hparams["demo"]:
            sources = self._demo_sources()
        wanted = _SPLITS_READ[stage]
        found = self._find(sources, wanted)
        source = next(iter(sources.values()))
        given = {sample.split for sample in found}
        if stage == "fit" and given and not given & {"train", None}:
            self.findings.settle(self.hparams["skip_bad"])  # a misspelt split is the likelier cause
            raise _nothing_in("train", source)
        others = self._other_splits(found, sources, _SPLITS_COMPARED[stage])
        found = [sample for sample in found if sample.split in wanted | {"train", None}]
        white_level = self.input_spec.get("white_level")
        samples = self._merged(check.readable(found, source, self.findings, white_level, training=stage == "fit"))
        pairs = look_alikes.near_copy_pairs(samples) if samples else []
        if samples:
            look_alikes.cluster(samples, pairs, self.stratified)
        # Unsplit data can be tested on too, if the checkpoint says which part it has seen.
        self.split_was_made = ("val" in wanted and "val" not in given) or given == {None}
        if stage == "fit" and self.hparams["train_on_all"]:
            self.split_was_made = False
            for sample in samples:
                sample.split = "train"
        elif self.split_was_made and stage == "fit" and samples:
            self._cut_validation(samples)
        elif self.hparams["group"] is not None and stage == "fit":
            self._warn_of_shared_groups(samples)
        samples = self._examine(self._without_leaks(samples) if stage == "fit" else samples, stage)
        self.findings.settle(self.hparams["skip_bad"])
        if others := check.readable(others, source, Findings(quiet=True), white_level):
            pairs = look_alikes.near_copy_pairs(samples + others)
        self._name_near_copies(pairs, {id(sample) for sample in samples + others}, stage)
        for sample in samples:
            sample.thumbnail = ""
        if stage != "fit" and self.split_was_made:
            self.samples[wanted.copy().pop()] = samples  # `dataset` narrows them, once the checkpoint is loaded
        else:
            self._keep(samples, wanted)
        for split in sorted(wanted - ({"val"} if stage == "fit" and self.hparams["train_on_all"] else set())):
            if not self.samples[split]:
                raise _nothing_in(split, source)
        if stage == "fit":
            self._summarise()

    def _keep(self, samples: list[Sample], splits: set[str]) -> None:
        self.samples |= {split: PackedSamples(s for s in samples if s.split == split) for split in splits}
        if "train" in splits:
            rows = [[(s.digest, s.label) for s in samples if s.split == split] for split in ("train", "val")]
            self._fingerprint = hashlib.sha256(json.dumps(rows).encode()).hexdigest()
            self._held_out = bytes(sample.split == "val" for sample in samples if sample.split in splits)

    def _other_splits(self, found: list[Sample], sources: dict[str, Path], splits: set[str]) -> list[Sample]:
        """Find what this stage does not read. Whatever is wrong with it is for the stage that does."""
        read = {sample.file for sample in found if sample.split not in splits or sample.split == "train"}
        if splits and ("test_table" in sources or "table" not in sources):
            reader = copy.copy(self)
            reader.findings = Findings(quiet=True)
            with contextlib.suppress(UserError):
                found = reader._find(sources, splits)
        return [sample for sample in found if (sample.split or "train") in splits and sample.file not in read]

    def _name_near_copies(self, pairs: list[look_alikes.Pair], kept: set[int], stage: str) -> None:
        closest: dict[int, look_alikes.Pair] = {}
        for *photos, similarity in pairs:
            seen, held_out = sorted(photos, key=lambda sample: _ORDER[sample.split])
            matters = stage == "fit" or held_out.split in _SPLITS_READ[stage]
            if matters and _ORDER[seen.split] < _ORDER[held_out.split] and {id(seen), id(held_out)} <= kept:
                closest.setdefault(id(held_out), (held_out, seen, similarity))
        self.near_copies = list(closest.values())
        # Those of the very same pixels in train and val have been named.
        if new := [f"{a} of {b}" for a, b, _ in self.near_copies if a.look != b.look or a.split == "test"]:
            self.findings.warn(
                f"{len(new)} held-out image(s) are near-copies of one in another split, which flatters the scores: "
                f"{listed(new, 5)}. Keep each pair on one side."
            )

    def _cut_validation(self, samples: list[Sample]) -> None:
        try:
            make_split(samples, self.hparams["val_fraction"], self.hparams["split_seed"], self.stratified)
        except UserError:
            self.findings.settle(self.hparams["skip_bad"])  # faults may be why so few are left
            raise

    def _summarise(self) -> None:
        made = f", in a split made with seed {self.hparams['split_seed']} that keeps look-alikes together"
        made = made if self.split_was_made else ""
        self.findings.note(
            f"{len(self.samples['train'])} training and {len(self.samples['val'])} validation images{made}."
        )

    def _warn_of_shared_groups(self, samples: list[Sample]) -> None:
        train, val = ({sample.group for sample in samples if sample.split == split} for split in ("train", "val"))
        for group in sorted(group for group in train & val if group is not None):
            self.findings.warn(f"the group '{group}' is in both train and val, which flatters the scores.")

    def _without_leaks(self, samples: list[Sample]) -> list[Sample]:
        """Warn of copies. With `skip_bad`, drop the training copies of validation images."""
        leaked: set[int] = set()
        for same in check.copies(samples):
            first, held_out = same[0], next((sample for sample in same if sample.split == "val"), None)
            for sample in same:
                if held_out is not None and sample.split == "train":
                    message = f"{held_out} is identical to {sample}, a training image"
                    if self.hparams["skip_bad"]:
                        self.findings.fault(message)
                        leaked.add(id(sample))
                    else:
                        self.findings.warn(f"{message}. --data.skip_bad true leaves the training copy out.")
                if sample.label != first.label:
                    labels = " and ".join(", ".join(map(str, each.label)) for each in (first, sample))
                    self.findings.warn(f"{first} and {sample} are the same image with different labels: {labels}.")
                elif sample is not first and sample.file == first.file and sample.split == first.split:
                    self.findings.warn(f"{first} is listed again in {sample.line}, and counts twice.")
        return [sample for sample in samples if id(sample) not in leaked]

    def _inputs_to_predict(self) -> list[Sample]:
        if self.predicted is None:
            raise UserError("Say what to predict on: --input, or in Python datamodule.predict_on(path).")
        root, white_level = self.hparams["root"], self.input_spec.get("white_level")
        return photos_to_predict(self.predicted, root and Path(root), self._format, white_level, self.findings)

    def info(self, stage: str) -> dict[str, Any]:
        if stage != "fit":
            return {}
        hashes = [hash_number(sample.digest) for sample in self.samples["train"]]
        return {"labels": self._labels(), "trained_on": torch.tensor(hashes)}

    def dataset(self, split: str) -> ImageDataset:
        spec = self.input_spec
        if split in ("val", "test") and self.split_was_made and not self._fitting:
            self._keep_unseen(split)
        elif split in ("val", "test") and not self._fitting:
            self._warn_if_trained_on(split)
        targets = None if split == "predict" else self._targets(split)
        paths = (sample.file for sample in self.samples[split])
        geometry, plain_epochs = spec.get("preprocessing", Preprocessing()), spec.get("plain_epochs", 0)
        groups = None if split == "predict" else torch.tensor([sample.cluster for sample in self.samples[split]])
        if "preprocessing" in spec and (not self._fitting or plain_epochs == math.inf):
            return ImageDataset(paths, targets, geometry, groups=groups)  # each photo is seen once, as it is
        augmentation = from_hparams(Augmentation, self.hparams) if split == "train" else None
        return ImageDataset(paths, targets, geometry, augmentation, plain_epochs, self._cache_bytes(split), groups)

    def val_dataloader(self) -> Any:
        return [] if self._fitting and self.hparams["train_on_all"] else super().val_dataloader()

    def _warn_if_trained_on(self, split: str) -> None:
        seen = self.trained_on or set()
        if known := [str(sample) for sample in self.samples[split] if hash_number(sample.digest) in seen]:
            self.findings.warn(
                f"the model was trained on {len(known)} of these {len(self.samples[split])} images, which flatters "
                f"the scores: {listed(known, 3)}."
            )

    def _cache_bytes(self, split: str) -> int:
        counts = {name: len(self.samples.get(name, ())) for name in ("train", "val")}
        return self.hparams["cache_megabytes"] * 2**20 * counts.get(split, 0) // max(sum(counts.values()), 1)

    def _keep_unseen(self, split: str) -> None:
        """Of unsplit data, score what the task was not trained on; if that is unknown, the seeded split."""
        samples = list(self.samples[split])
        if all(sample.split == "val" for sample in samples):
            return
        if (seen := self.trained_on) is None:
            self._cut_validation(samples)
            self.samples[split] = [sample for sample in samples if sample.split == "val"]
        else:
            self.samples[split] = [sample for sample in samples if hash_number(sample.digest) not in seen]
        if not self.samples[split]:
            raise UserError(f"The checkpoint was trained on all of these images. Give {_HOW_TO_GIVE[split]}.")
        self.findings.note(
            f"The data has no '{split}' split. "
            f"Scoring {len(self.samples[split])} of its {len(samples)} images, those held out from training."
        )

    def fingerprint(self) -> str:
        return self._fingerprint

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        differs = self._fitting and state_dict["fingerprint"] != self._fingerprint
        if differs and self.split_was_made and self._task is not None and (seen := self.trained_on) is not None:
            # What looks alike depends on the release and on rounding, so a run keeps the split that it began with.
            saved = state_dict["settings"]
            same = all(saved.get(f"--data.{name}") == self.hparams[name] for name in _SPLIT_OPTIONS)
            if same and not saved.get("--data.train_on_all"):
                self._split_as_trained(seen)
        super().load_state_dict(state_dict)

    def _split_as_trained(self, seen: set[int]) -> None:
        splits = iter(self.samples["train"]), iter(self.samples["val"])
        samples = [next(splits[held_out]) for held_out in self._held_out]
        for sample in samples:
            sample.split = "train" if hash_number(sample.digest) in seen else "val"
        self._keep(samples, {"train", "val"})
        self.findings.note(f"The run goes on with its own split, of {len(self.samples['val'])} validation images.")

    def save_split(self, path: PathLike) -> None:
        """Write the training and validation images as a table that can be given back as `table`."""
        first, samples = self.samples["train"][0], chain(self.samples["train"], self.samples["val"])
        group = self.hparams["group"]
        header = ["image", *self._label_columns(first), *([] if group is None else [str(group)]), "split"]
        rows = (
            [s.file, *self._label_columns(s).values(), *([] if group is None else [s.group or ""]), str(s.split)]
            for s in samples
        )
        write_text(path, csv_text(chain([header], rows)))


def _nothing_in(split: str, source: Path) -> UserError:
    return UserError(f"There are no usable '{split}' images in {source}. They come from {_HOW_TO_GIVE[split]}.")
