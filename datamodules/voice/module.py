"""`VoiceDataModule`: the split, the batches, and the hand-over to the task."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from datamodules.base import DataModule
from datamodules.voice import buckets, datasets
from datamodules.voice.demo import demo_experiment
from datamodules.voice.experiment import Item, read_experiment
from datamodules.voice.inputs import find_sources
from datamodules.voice.layout import Layout
from datamodules.voice.lists import Finder
from datamodules.voice.splits import held_out, repeats
from lit_tasks.errors import UserError, check_range
from lit_tasks.files import PathLike, csv_text, write_text
from lit_tasks.voice.encoder import DEFAULT_ENCODER
from lit_tasks.voice.module import Speaker
from lit_tasks.voice.versions import VERSIONS, Version

# In frames of 20 ms.
_BEST_REFERENCE_LENGTH = 250
_CODEBOOK_SAMPLE = 40_000


class VoiceDataModule(DataModule):
    """An experiment folder, made by `lightning prepare` or by the WebUI of GPT-SoVITS.

    Attributes:
        items: Each split's clips, after `setup`.
        sources: The recordings that `predict` converts, after `setup`.
        predicted: What `predict_on` was given.
    """

    source_options = ("root", "test_root", "reference")
    epoch_options = ("batch_frames", "repeat_small")
    evaluates_singly = True
    demo_maker = ("voice", demo_experiment)

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        test_root: str | Path | None = None,
        val_fraction: float = 0.1,
        split_seed: int = 0,
        repeat_small: bool = True,
        skip_bad: bool = False,
        demo: bool = False,
        batch_size: int = 2,
        batch_frames: int | None = None,
        reference: str | Path | None = None,
        reference_text: str | None = None,
        text: str | None = None,
        language: str = "en",
        encoding: str | None = None,
        audio_folder: str | Path | None = None,
        num_workers: int | None = None,
        seed: int | None = None,
    ) -> None:
        """
        Args:
            root: The experiment folder.
            test_root: Another, whose every clip `lightning test` scores.
            val_fraction: The share of clips held out, from 1 to 64 of them. With 0, there is no validation.
            split_seed: Seeds that split. It is apart from `seed`, so that runs share a validation set.
            repeat_small: Repeat a set of under 100 clips within each epoch, as GPT-SoVITS does.
            skip_bad: Leave out damaged clips and lines.
            demo: Use generated sample data if no data is given.
            batch_size: Clips in a batch on each device.
            batch_frames: In its place, fill each batch up to so many mel frames; a second has about 100.
            reference: For `predict`, 3 to 10 s of the voice; by default a training clip that the checkpoint holds.
            reference_text: What is said in it; by default the .txt file beside it.
            text: For `predict` on one recording, what is said in it; by default the .txt file beside it.
            language: That of these transcripts: en, zh, yue, ja or ko.
            encoding: That of their files, if it is not Unicode.
            audio_folder: For `predict` on a list, where its recordings are, whatever its paths say.
            num_workers: Loader processes for each device; by default some on CUDA, and none elsewhere.
            seed: Seeds the order and the noise; by default the seed of `seed_everything`, or a random one.
        """
        super().__init__(batch_size, num_workers, seed)
        check_range("data.val_fraction", val_fraction, 0, 1, "[)")
        check_range("data.batch_frames", batch_frames, 100)
        if reference is None and reference_text is not None:
            raise UserError("--data.reference_text needs --data.reference.")
        self.items: dict[str, list[Item]] = {}
        self.sources: list[datasets.Source] = []
        self.split_was_made = val_fraction > 0
        self._reference: datasets.Source | None = None
        self._root = Path()

    @classmethod
    def outdated_by(cls, given: set[str], stored: dict[str, Any]) -> set[str]:
        return {"skip_bad"} if given & {"root", "test_root"} else set()

    @property
    def _version(self) -> Version:
        return self.input_spec.get("version", VERSIONS["v4"])

    @property
    def predicted_files(self) -> list[Path]:
        return [source.path for source in self.sources]

    def scan(self, stage: str) -> None:
        if stage == "predict":
            self._find_recordings()
            return
        option = "test_root" if stage == "test" else "root"
        if self.hparams[option] is None and not (self.hparams["demo"] and option == "root"):
            raise UserError(f"Give an experiment folder as --data.{option}. `lightning prepare` makes one.")
        self._root = Path(self.hparams[option] or demo_experiment(self.input_spec.get("untrained", False)))
        items = read_experiment(self._root, self._version, self.findings)
        self.findings.settle(self.hparams["skip_bad"])
        if not items:
            raise UserError(f"{self._root} has no usable clip.")
        self.items = {"test": items} if stage == "test" else self._split(items)
        if stage == "validate" and not self.items["val"]:
            raise UserError("--data.val_fraction is 0, so there is nothing to validate on.")
        if stage == "fit":
            train, held = self.items["train"], len(self.items["val"])
            again = f" An epoch goes through them {self._repeats} times." if self._repeats > 1 else ""
            seconds = sum(item.length for item in train) / 50
            self.findings.note(f"{len(train)} training clips ({seconds:.0f} s), and {held} held out.{again}")

    def _split(self, items: list[Item]) -> dict[str, list[Item]]:
        options = self.hparams
        held = held_out((item.digest for item in items), options["val_fraction"], options["split_seed"], self._root)
        return {
            "train": [item for item in items if item.digest not in held],
            "val": [item for digest in held for item in items if item.digest == digest],
        }

    def _find_recordings(self) -> None:
        if self.predicted is None:
            raise UserError("Say what to convert: --input, or in Python datamodule.predict_on(path).")
        options, folder = self.hparams, self.hparams["audio_folder"]
        finder = Finder(options["language"], options["encoding"], folder and Path(folder).expanduser(), "--data.")
        if options["reference"] is not None:
            path = Path(options["reference"])
            (self._reference,) = find_sources(path, options["reference_text"], finder, self.findings, True)
        self.sources = find_sources(self.predicted, options["text"], finder, self.findings, False)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.collate = functools.partial(datasets.gathered, self._version)

    def info(self, stage: str) -> dict[str, Any]:
        return (
            {} if stage == "predict" else {"speaker": self._speaker(self.items["test" if stage == "test" else "train"])}
        )

    def _speaker(self, items: list[Item]) -> Speaker:
        def sample_speech() -> Tensor:
            stride = -(-sum(item.length for item in items) // _CODEBOOK_SAMPLE)
            return torch.cat([item.load().speech.T.float() for item in items[::stride]])

        chosen = min(items, key=lambda item: abs(item.length - _BEST_REFERENCE_LENGTH))
        clip, encoder = chosen.load(), Layout(self._root).encoder() or {"name": DEFAULT_ENCODER, "digest": None}
        reference = {
            "pcm": chosen.pcm(),
            "speech": clip.speech.clone(),
            "text": clip.text,
            "normalized": chosen.normalized,
        }
        return Speaker(self._root.name, encoder, reference, sample_speech)

    def dataset(self, split: str) -> Dataset[Any]:
        if split == "predict":
            return datasets.Recordings(self.sources, self._reference)
        return (datasets.TrainingClips if split == "train" else datasets.ScoredClips)(self.items[split])

    def val_dataloader(self) -> Any:
        return super().val_dataloader() if self.items["val"] else []

    @property
    def _repeats(self) -> int:
        return repeats(len(self.items["train"])) if self.hparams["repeat_small"] else 1

    def plan_epoch(self, count: int, rank: int, ranks: int, random: np.random.Generator) -> list[list[int]]:
        lengths, seed = [item.length for item in self.items["train"]] * self._repeats, int(random.integers(2**63))
        if (frames := self.hparams["batch_frames"]) is None:
            batches = buckets.batches_of_size(lengths, self.batch_size, rank, ranks, seed)
        else:
            batches = buckets.batches_within(lengths, frames / self._version.stretch, rank, ranks, seed)
        return [[place % count for place in batch] for batch in batches]

    def fingerprint(self) -> str:
        rows = [[(item.cached.name, item.text) for item in self.items.get(split, [])] for split in ("train", "val")]
        return hashlib.sha256(json.dumps(rows).encode()).hexdigest()

    def save_split(self, path: PathLike) -> None:
        rows = ((item.name, split) for split in ("train", "val") for item in self.items[split])
        write_text(path, csv_text([("clip", "split"), *rows]))
