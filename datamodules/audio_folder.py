"""Recordings for a codec, from a folder tree or a file list."""

import hashlib
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from datamodules.audio import demo
from datamodules.audio.clips import Clip, readable_clips
from datamodules.audio.segments import RandomSegments, Reader, WholeClips, fixed_segments, hold_out
from datamodules.base import DataModule
from datamodules.checking import hash_number
from datamodules.split_names import SPLIT_NAMES
from lit_tasks.codec.networks.architecture import Architecture
from lit_tasks.errors import UserError, check_choice, check_range, listed
from lit_tasks.files import PathLike, csv_text, write_text
from lit_tasks.media.audio import exactly, inspect_audio, is_audio_name, resampled
from lit_tasks.media.files import visible_entries
from lit_tasks.media.lists import is_list, recordings_at

_LARGEST_EPOCH = 50_000
_OPTIONS = {"train": "root", "val": "val_root", "test": "test_root"}


class AudioFolderDataModule(DataModule):
    """Random segments to train on and fixed ones to score, at the task's sample rate and in its channels.

    Attributes:
        clips: Each split's recordings, after `setup`.
        split_was_made: Whether validation was cut from the training data.
    """

    source_options = tuple(_OPTIONS.values())
    epoch_options = ("segment_seconds", "sampling", "epoch_size")
    evaluates_singly = True
    demo_maker = ("codec", demo.vowels_folder)

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        val_root: str | Path | None = None,
        test_root: str | Path | None = None,
        segment_seconds: float = 1.0,
        sampling: str = "duration",
        epoch_size: int | None = None,
        mix_probability: float = 0.0,
        gain_db: list[float] | None = None,
        val_fraction: float = 0.05,
        split_seed: int = 0,
        val_seconds: float = 5.0,
        val_segments: int = 64,
        skip_bad: bool = True,
        demo: bool = False,
        batch_size: int = 16,
        num_workers: int | None = None,
        seed: int | None = None,
    ) -> None:
        """
        Args:
            root: A folder tree, a text file that lists recordings, or one recording.
            val_root: The same for validation. Without it, or train/ and val/ folders in `root`, a split is made.
            test_root: The same for `lightning test`.
            segment_seconds: The length of a training example. Shorter files are padded with silence.
            sampling: "duration" draws segments evenly over all the audio; "file" draws one from each file an epoch.
            epoch_size: Segments in an epoch, when sampling by duration; by default all the audio, up to 50,000.
            mix_probability: How often a second segment is added to the first, as AcademiCodec's SoundStream does.
            gain_db: The range of a random gain for each example, such as [-30,0], so that quiet audio is learnt too.
            val_fraction: The share of the audio that a made split holds out.
            split_seed: Seeds that split. It is apart from `seed`, so that runs share a validation set.
            val_seconds: The longest segment that is scored.
            val_segments: The most segments that are scored.
            skip_bad: Name damaged files and go on without them. If false, they stop the run.
            demo: Use generated sample data if no data is given.
            batch_size: Segments in a batch on each device.
            num_workers: Loader processes for each device; by default some on CUDA, and none elsewhere.
            seed: Seeds the segments and their order; by default the seed of `seed_everything`, or a random one.
        """
        super().__init__(batch_size, num_workers, seed)
        check_range("data.segment_seconds", segment_seconds, 0.01, 120)
        check_choice("data.sampling", sampling, ("duration", "file"))
        check_range("data.epoch_size", epoch_size, 1, 10**7)
        check_range("data.mix_probability", mix_probability, 0, 1)
        check_range("data.val_fraction", val_fraction, 0, 0.5, "(]")
        check_range("data.val_seconds", val_seconds, 0.1, 120)
        check_range("data.val_segments", val_segments, 1, 100_000)
        if gain_db is not None and not (len(gain_db) == 2 and -100 <= gain_db[0] <= gain_db[1] <= 100):
            raise UserError("--data.gain_db must be the lowest and the highest gain within ±100 dB, such as [-30,0].")
        if epoch_size is not None and sampling == "file":
            raise UserError("--data.epoch_size applies only with --data.sampling duration.")
        self.clips: dict[str, list[Clip]] = {}
        self.split_was_made = self._split_in_place = False

    def scan(self, stage: str) -> None:
        if stage == "predict":
            if self.predicted is None:
                raise UserError("Say what to predict on: --input, or in Python datamodule.predict_on(path).")
            self.clips["predict"] = self._read(self.predicted, "--input", skip=True)
            return
        sources = self._sources()
        wanted = {"fit": "val", "validate": "val", "test": "test"}[stage]
        self.split_was_made, self._split_in_place = wanted not in sources, stage == "fit"
        if "train" not in sources and (stage == "fit" or self.split_was_made):
            raise UserError("Say where the audio is: --data.root, with a folder tree or a file list.")
        needed = [split for split in ("train", wanted) if split in sources]
        for split in needed if stage == "fit" else needed[-1:]:
            self.clips[split] = self._read(sources[split], f"--data.{_OPTIONS[split]}", self.hparams["skip_bad"])
        if stage == "fit":
            if self.split_was_made:
                self.clips["train"], self.clips["val"] = self._split(self.clips["train"])
            self._examine()

    def _split(self, clips: list[Clip]) -> tuple[list[Clip], list[Clip]]:
        return hold_out(clips, self.hparams["val_fraction"], self.hparams["split_seed"])

    def _unseen(self, split: str) -> list[Clip]:
        """Of unsplit data, return what the task was not trained on; if that is unknown, the seeded split."""
        clips, seen = self.clips["train"], self.trained_on
        unseen = [clip for clip in clips if hash_number(clip.info.digest) not in (seen or ())]
        if seen is None or len(unseen) < len(clips):
            train, held_out = self._split(clips)
            if seen in (None, {hash_number(clip.info.digest) for clip in train}):
                unseen = held_out
        if not unseen:
            raise UserError(f"The checkpoint was trained on all of this audio. Give --data.{_OPTIONS[split]}.")
        self.findings.note(f"The data has no '{split}' split. Scoring the {_amount(unseen)} held out from training.")
        return unseen

    def info(self, stage: str) -> dict[str, Any]:
        hashes = [hash_number(clip.info.digest) for clip in self.clips.get("train", ())]
        return {"trained_on": torch.tensor(hashes)} if stage == "fit" else {}

    @property
    def predicted_files(self) -> list[Path]:
        return [clip.path for clip in self.clips["predict"]]

    def as_recorded(self, index: int, audio: np.ndarray, rate: int) -> tuple[Iterable[np.ndarray], int]:
        """Return a prediction at its recording's own rate and length."""
        info = self.clips["predict"][index].info
        audio = audio[:, 0] if audio.ndim > 1 and audio.shape[1] != info.channels else audio
        return exactly(resampled([audio], rate, info.rate), info.frames), info.rate

    def _sources(self) -> dict[str, Path]:
        given = {split: Path(self.hparams[name]) for split, name in _OPTIONS.items() if self.hparams[name] is not None}
        if not given and self.hparams["demo"]:
            return {"train": demo.vowels_folder()}
        if "train" not in given or not given["train"].is_dir():
            return given
        root = given["train"]
        folders = [entry.name for entry in visible_entries(root) if entry.is_dir()]
        splits = {SPLIT_NAMES[name.lower()]: root / name for name in folders if name.lower() in SPLIT_NAMES}
        if "train" not in splits or len(splits) < 2:
            return given
        used = {path.name for path in splits.values()}
        if others := [
            e.name for e in visible_entries(root) if e.name not in used and (e.is_dir() or is_audio_name(e.name))
        ]:
            self.findings.warn(f"{listed(others)} in {root}: outside {listed(sorted(used))}, so ignored.")
        return splits | {split: path for split, path in given.items() if split != "train"}

    def _read(self, source: Path, option: str, skip: bool) -> list[Clip]:
        named = recordings_at(source, option, self.findings.fault, self.findings.note)
        if source.is_file() and not is_list(source):
            inspect_audio(source)  # a bad file that was given on its own is an error
        clips = readable_clips(named, source.absolute(), self.findings)
        self.findings.settle(skip)
        if not clips:
            raise UserError(f"{option} {source} has no readable audio.")
        if mixed := sum(clip.info.channels > self.input_spec.get("channels", 1) for clip in clips):
            self.findings.note(
                f"{mixed} of {len(clips)} file(s) have more channels than the model, and are averaged to mono."
            )
        return clips

    def _examine(self) -> None:
        train, val, findings = self.clips["train"], self.clips["val"], self.findings
        made = f", in a split made with seed {self.hparams['split_seed']}" if self.split_was_made else ""
        findings.note(f"{_amount(train)} for training and {_amount(val)} for validation{made}.")
        clips = list({clip.path: clip for clip in train + val}.values())
        if not any(clip.info.peak for clip in train):
            raise UserError("All of the training audio is silent.")
        for what, names in (
            ("are silent", [clip.name for clip in clips if not clip.info.peak]),
            ("go past full scale, and are not clipped", [clip.name for clip in clips if clip.info.peak > 1.1]),
        ):
            if names:
                findings.warn(f"{len(names)} file(s) {what}: {listed(names, 5)}.")
        if not self.split_was_made:
            trained = {clip.info.digest: clip for clip in train}
            for clip in val:
                if clip.info.digest in trained:
                    findings.warn(
                        f"{clip.name} in validation is the same as {trained[clip.info.digest].name} in training."
                    )
        if low := [clip for clip in clips if clip.info.rate < self._rate]:
            findings.note(
                f"{len(low)} of {len(clips)} file(s) have a lower rate than the model's {self._rate} Hz, down to "
                f"{min(clip.info.rate for clip in low)} Hz, and so lack its highest frequencies."
            )

    @property
    def _rate(self) -> int:
        return self.input_spec.get("sample_rate", Architecture.sample_rate)

    def dataset(self, split: str) -> Dataset[Any]:
        if split in ("val", "test") and self.split_was_made and not self._split_in_place:
            self.clips[split] = self._unseen(split)
        options, clips = self.hparams, self.clips[split]
        reader = Reader(self._rate, self.input_spec.get("channels", 1))
        if split == "predict":
            return WholeClips(clips, reader)
        if split != "train":
            return WholeClips(fixed_segments(clips, options["val_seconds"], options["val_segments"]), reader)
        whole = math.ceil(sum(clip.seconds for clip in clips) / options["segment_seconds"])
        size = options["epoch_size"] or min(max(whole, self.batch_size), _LARGEST_EPOCH)
        samples = round(options["segment_seconds"] * self._rate)
        size = size if options["sampling"] == "duration" else None
        return RandomSegments(clips, reader, samples, size, options["mix_probability"], options["gain_db"])

    def fingerprint(self) -> str:
        rows = [[(c.info.digest, c.start, c.stop) for c in self.clips.get(split, [])] for split in ("train", "val")]
        return hashlib.sha256(json.dumps(rows).encode()).hexdigest()

    def save_split(self, path: PathLike) -> None:
        """Write which stretch of which file is for training, and which for validation."""
        rows: list[list[str | float]] = [["path", "start_seconds", "end_seconds", "split"]]
        for split in ("train", "val"):
            rows += [[str(c.path), c.start / c.info.rate, c.stop / c.info.rate, split] for c in self.clips[split]]
        write_text(path, csv_text(rows))


def _amount(clips: list[Clip]) -> str:
    seconds = sum(clip.seconds for clip in clips)
    time = (
        f"{seconds / 3600:.1f} h"
        if seconds > 7200
        else f"{seconds / 60:.1f} min"
        if seconds > 120
        else f"{seconds:.1f} s"
    )
    return f"{time} in {len(clips)} file(s)"
