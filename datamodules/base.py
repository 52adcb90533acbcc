"""The base of every data module: sharding, per-sample seeding and a saved position."""

import multiprocessing
import os
import signal
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import lightning
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from datamodules.findings import Findings
from datamodules.sampling import STEP, Position, RemainingBatches, evaluation_share, random_stream, shuffled_batches
from lit_tasks.errors import UserError, check_range
from lit_tasks.runtime import private
from lit_tasks.runtime.checkpoint import make_options_storable, plain
from lit_tasks.runtime.distributed import data_share


class DataModule(lightning.LightningDataModule, ABC):
    """Makes a resumed run see the batches and the random numbers of an unbroken one.

    A subclass supplies `survey`, `dataset` and `fingerprint`. Its datasets are indexed by `Draw`, and take all
    their randomness from it. It may replace `plan_epoch` (for length buckets, say) and `collate`.
    """

    # The options that say where the data is. They are stored as absolute paths, and overridden together.
    source_options: ClassVar[tuple[str, ...]] = ()
    collate: Callable[[list[Any]], Any] | None = None
    # For samples that differ in length outside training, and whose scores padding would change.
    evaluates_singly: ClassVar[bool] = False

    def __init__(self, batch_size: int = 16, num_workers: int | None = None, seed: int | None = None) -> None:
        """
        Args:
            batch_size: Samples in a batch on each device.
            num_workers: Loader processes for each device; by default some on CUDA, and none elsewhere.
            seed: Seeds the order and the augmentation; by default the seed of `seed_everything`, or 0.
        """
        super().__init__()
        check_range("data.batch_size", batch_size, 1)
        check_range("data.num_workers", num_workers, 0, 256)
        check_range("data.seed", seed, 0)
        self.save_hyperparameters(logger=False)
        self.batch_size, self.num_workers, self._chosen_seed = plain([batch_size, num_workers, seed], "seed")
        make_options_storable(self)
        for name in self.source_options:
            if self.hparams.get(name) == "":
                raise UserError(f"--data.{name} is empty.")
            if self.hparams.get(name) is not None:
                self.hparams[name] = os.path.abspath(os.path.expanduser(self.hparams[name]))  # noqa: PTH100, PTH111
        self.findings = Findings()
        self._seed = 0
        self._position = Position()
        self._surveyed: str | None = None

    @abstractmethod
    def survey(self, stage: str) -> None:
        """Find and check all that a stage reads, filling `findings`. It runs on one rank first, to fill any cache."""

    @abstractmethod
    def dataset(self, split: str) -> Dataset[Any]:
        """Return "train", "val", "test" or "predict"."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Identify the training and validation data by content, wherever it is stored."""

    @classmethod
    def outdated_by(cls, given: set[str], stored: dict[str, Any]) -> set[str]:
        """Name the options stored in a checkpoint that no longer apply once the user points at other data."""
        return set(cls.source_options) if given & {*cls.source_options, "input"} else set()

    def plan_epoch(self, count: int, rank: int, ranks: int, random: np.random.Generator) -> list[list[int]]:
        """Return this rank's batches. Their number must be the same on every rank and in every epoch."""
        return shuffled_batches(count, self.batch_size, rank, ranks, random)

    def prepare_data(self) -> None:
        if self.trainer is not None and self.trainer.state.fn is not None:
            self._survey(self.trainer.state.fn.value)

    def _survey(self, stage: str) -> None:
        self.findings = Findings()
        self.survey(stage)
        self._surveyed = stage

    def setup(self, stage: str) -> None:
        if self._surveyed != stage:
            self._survey(getattr(stage, "value", stage))
        self._surveyed = None  # the files may have changed by the next call
        if self.trainer is not None:
            private.disable_sampler_injection(self.trainer)
        if stage == "fit":
            seed = self._chosen_seed
            self._seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
            self._position.epoch, self._position.batch = self.trainer.current_epoch if self.trainer else 0, 0

    @property
    def _fitting(self) -> bool:
        return self.trainer is not None and self.trainer.state.fn == "fit"

    @property
    def _rank_of_ranks(self) -> tuple[int, int]:
        return data_share(self.trainer.strategy) if self.trainer else (0, 1)

    def train_dataloader(self) -> DataLoader[Any]:
        dataset: Any = self.dataset("train")
        if self.trainer is not None and self._position.batch == 0:
            # A checkpoint that was imported has an epoch, but no position.
            self._position.epoch = max(self._position.epoch, self.trainer.current_epoch)
        batches = RemainingBatches(
            lambda random: self.plan_epoch(len(dataset), *self._rank_of_ranks, random), self._position, self._seed
        )
        return _PositionedLoader(dataset, batch_sampler=batches, **self._loader_options())

    def val_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("val")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("predict")

    def _evaluation_loader(self, split: str) -> DataLoader[Any]:
        dataset: Any = self.dataset(split)
        share = evaluation_share(len(dataset), *self._rank_of_ranks)
        size = 1 if self.evaluates_singly else self.batch_size
        return DataLoader(dataset, batch_size=size, sampler=share, **self._loader_options())

    def _loader_options(self) -> dict[str, Any]:
        on_cuda = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        workers = self.num_workers
        if workers is None:
            # On a CPU, workers take cores from training. Spawned ones would rerun a script that has no main guard.
            forks = (multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]) == "fork"
            cores = (os.cpu_count() or 1) // (self.trainer.num_devices if self.trainer else 1)
            workers = min(8, max(cores - 1, 0)) if on_cuda and forks else 0
        return {
            "num_workers": workers,
            "persistent_workers": workers > 0,
            "pin_memory": on_cuda,
            "collate_fn": self.collate,
            "worker_init_fn": _leave_signals_to_the_trainer,
        }

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        # The position is counted here, since the loader runs ahead and the Trainer's own count is restored late.
        if self.trainer is not None and self.trainer.training:
            position = self._position
            key = (self._seed, STEP, position.epoch, position.batch, self.trainer.global_rank)
            torch.manual_seed(int(random_stream(*key).integers(2**63)))
            position.batch += 1
            if position.batch >= self.trainer.num_training_batches:
                position.epoch, position.batch = position.epoch + 1, 0
        return batch

    def _epoch_layout(self) -> dict[str, Any]:
        return {"--data.batch_size": self.batch_size, "the number of devices": self._rank_of_ranks[1]}

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self._position.epoch,
            "batch": self._position.batch,
            "seed": self._seed,
            "layout": list(self._epoch_layout().values()),
            "fingerprint": self.fingerprint(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._fitting:
            return
        if state_dict["fingerprint"] != self.fingerprint():
            raise UserError(
                "The data differs from what the checkpoint was trained on: files, labels or the split have changed. "
                "Restore it to resume, or start a new run from these weights with --model.init_from CHECKPOINT."
            )
        if self._chosen_seed not in (None, state_dict["seed"]):
            raise UserError(f"--data.seed is {self._chosen_seed} here and {state_dict['seed']} in the checkpoint.")
        for (name, now), before in zip(self._epoch_layout().items(), state_dict["layout"], strict=True):
            if now != before and state_dict["batch"]:
                raise UserError(
                    f"The checkpoint is from the middle of an epoch, so {name} must stay {before}, not {now}."
                )
            if now != before:
                self.findings.note(f"From epoch {state_dict['epoch']} on, {name} is {now}; it was {before}.")
        self._seed = state_dict["seed"]
        self._position.epoch, self._position.batch = state_dict["epoch"], state_dict["batch"]


class _PositionedLoader(DataLoader[Any]):
    """Tells Lightning that it resumes, which it does, through the data module's position."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def _leave_signals_to_the_trainer(worker: int) -> None:
    """Terminals and schedulers signal every process, and the trainer needs its workers until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    if sys.platform == "linux" and parent is not None:

        def obey_only_the_parent() -> None:
            while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
                pass
            os._exit(0)

        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=obey_only_the_parent, daemon=True).start()
