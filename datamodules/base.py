"""The base of every data module: sharding, per-sample seeding and a saved position."""

import functools
import os
import pickle
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

import lightning
import numpy as np
import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader, Dataset

from datamodules.findings import Findings
from datamodules.loaders import FirstEpoch, OwnShare, TrainingLoader
from datamodules.sampling import STEP, Position, RemainingBatches, evaluation_share, random_stream, shuffled_batches
from datamodules.workers import default_workers, leave_signals_to_the_trainer, start_method
from lit_tasks.distributed import data_share, gather, rank_of_ranks, require_agreement
from lit_tasks.errors import UserError, check_range
from lit_tasks.files import PathLike
from lit_tasks.hooks import keep_our_hooks
from lit_tasks.options import SavedOptions
from lit_tasks.strategies.fsdp import is_sharding
from lit_tasks.task import Task
from lit_tasks.training import private

_DEVICES = "the number of devices"
_BATCH_SIZE = "--data.batch_size"
_ACCUMULATION = "--trainer.accumulate_grad_batches"


class DataModule(SavedOptions, lightning.LightningDataModule, ABC):
    """Makes a resumed run see the batches and the random numbers of an unbroken one.

    A subclass supplies `scan`, `dataset` and `fingerprint`. Its datasets are indexed by `Draw`, and take all
    their randomness from it. It may replace `plan_epoch` (for length buckets, say) and `collate`.
    """

    # The options that say where the data is. They are stored as absolute paths, and overridden together.
    source_options: ClassVar[tuple[str, ...]] = ()
    # The options that give an epoch other samples, and so can change only between epochs.
    epoch_options: ClassVar[tuple[str, ...]] = ()
    collate: Callable[[list[Any]], Any] | None = None
    # For samples that differ in length outside training, and whose scores padding would change.
    evaluates_singly: ClassVar[bool] = False
    # The name by which `demo_data` knows this workload, and the function that makes its sample data.
    demo_maker: ClassVar[tuple[str, Callable[[], Path]] | None] = None

    def __init__(self, batch_size: int = 16, num_workers: int | None = None, seed: int | None = None) -> None:
        """
        Args:
            batch_size: Samples in a batch on each device.
            num_workers: Loader processes for each device; by default some on CUDA, and none elsewhere.
            seed: Seeds the order and the augmentation; by default the seed of `seed_everything`, or a random one.
        """
        super().__init__()
        check_range("data.batch_size", batch_size, 1)
        check_range("data.num_workers", num_workers, 0, 256)
        check_range("data.seed", seed, 0)
        self._save_options()
        for name in self.source_options:
            if self.hparams.get(name) == "":
                raise UserError(f"--data.{name} is empty.")
            if self.hparams.get(name) is not None:
                self.hparams[name] = os.path.abspath(os.path.expanduser(self.hparams[name]))  # noqa: PTH100, PTH111
        self.findings = Findings()
        self._seed = 0
        self._position = Position()
        self._scanned: str | None = None
        self._refusal: str | None = None
        # The samples in a batch over all devices, in a checkpoint whose epochs were cut up differently.
        self._earlier_batch: int | None = None
        # Whether the position is a checkpoint's, and so within or past the epoch that the Trainer is about to open.
        self._restored = False
        self._restorers: list[Callable[[], None]] = []
        self.predicted: Path | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        keep_our_hooks(cls, lambda name: name.startswith("on_") or name == "teardown")

    @property
    def batch_size(self) -> int:
        return self.hparams["batch_size"]

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        self.hparams["batch_size"] = size

    @property
    def num_workers(self) -> int | None:
        return self.hparams["num_workers"]

    @num_workers.setter
    def num_workers(self, count: int | None) -> None:
        self.hparams["num_workers"] = count

    @property
    def hparams_initial(self) -> Any:
        """What loggers get: the options as they are now, after any tuning."""
        return self._logged_options(self.trainer and self.trainer.lightning_module, "data.")

    @property
    def _task(self) -> Task | None:
        module = self.trainer.lightning_module if self.trainer else None
        return module if isinstance(module, Task) else None

    @property
    def input_spec(self) -> dict[str, Any]:
        """What the task asks of its batches; nothing, if there is no task of ours."""
        return self._task.input_spec if self._task else {}

    @property
    def trained_on(self) -> set[int] | None:
        """The short hashes of the files that the task was trained on, if they are known."""
        hashes = self._task.trained_on if self._task else None
        return None if hashes is None else set(hashes.tolist())

    def info(self, stage: str) -> dict[str, Any]:
        """Return what the task's `adapt_to` gets, after `scan`."""
        return {}

    def predict_on(self, input: PathLike) -> Self:
        """Choose what `Trainer.predict` reads: a file, a folder tree, or a table or list of files."""
        self.predicted = Path(input).expanduser()
        return self

    @abstractmethod
    def scan(self, stage: str) -> None:
        """Find and check all that a stage reads, filling `findings`. It runs on one rank of each node."""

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
        if self.trainer is None or self.trainer.state.fn is None:
            return
        try:
            self._scan(self.trainer.state.fn.value)
        except UserError as error:
            if self.trainer.world_size == 1:
                raise
            self._refusal = str(error)  # raised by all ranks together, or the others would wait for this one

    def _scan(self, stage: str) -> None:
        self.findings = Findings()
        self.scan(stage)
        self._scanned = stage

    def _share_scan(self, trainer: lightning.Trainer) -> None:
        """Hand what each node's first rank found to the node's other ranks."""
        refusal, self._refusal = self._refusal, None
        ranks = gather((trainer.node_rank, self._scanned is not None, refusal))
        for node, _, refusal in ranks:
            if refusal is not None:
                raise UserError(f"On node {node}: {refusal}" if node else refusal)
        for rank, (node, scanned, _) in enumerate(ranks):
            if scanned and trainer.num_devices > 1:
                found = trainer.strategy.broadcast(self._packed() if rank == trainer.global_rank else None, rank)
                if found and node == trainer.node_rank and rank != trainer.global_rank:
                    vars(self).update(pickle.loads(found))

    def _packed(self) -> bytes | None:
        try:
            return pickle.dumps({name: value for name, value in vars(self).items() if name != "trainer"})
        except (pickle.PicklingError, TypeError, AttributeError):
            return None  # a subclass holds something that cannot travel, so each rank looks for itself

    def setup(self, stage: str) -> None:
        if self.trainer is not None and self.trainer.world_size > 1:
            self._share_scan(self.trainer)
        if self._scanned != stage:
            self._scan(getattr(stage, "value", stage))
        self._scanned = None  # the files may have changed by the next call
        if stage == "fit":
            self._seed, self._restored = self._choose_seed(), False
            self._position.epoch, self._position.batch = self.trainer.current_epoch if self.trainer else 0, 0
            if self.trainer is not None and self.trainer.world_size > 1:
                require_agreement({"the data": self.fingerprint(), "the seed": self._seed} | self._settings())
        if self._task is not None:
            # Here rather than in the task's setup, so that the network exists when the callbacks' setup runs.
            self._task.adapt_to(self.info(getattr(stage, "value", stage)))

    def _choose_seed(self) -> int:
        if self.hparams["seed"] is not None:
            return self.hparams["seed"]
        if "PL_GLOBAL_SEED" in os.environ or self.trainer is None:
            return int(os.environ.get("PL_GLOBAL_SEED", 0))
        return gather(zlib.crc32(torch.get_rng_state().numpy().tobytes()))[0]

    @property
    def _fitting(self) -> bool:
        return self.trainer is not None and self.trainer.state.fn == "fit"

    def _rank_of_ranks(self) -> tuple[int, int]:
        return data_share(self.trainer.strategy) if self.trainer else rank_of_ranks()

    def train_dataloader(self) -> DataLoader[Any]:
        dataset: Any = self.dataset("train")
        trainer: Any = self.trainer
        if trainer is not None and not (trainer.callbacks or self._restored):
            self._position.batch = 0  # the Tuner is starting a trial of another batch size
        if trainer is not None and self._position.batch == 0:
            # A checkpoint that was imported has an epoch, but no position.
            self._position.epoch = max(self._position.epoch, trainer.current_epoch)
        deal = functools.partial(self._deal, len(dataset), self.batch_size)
        batches = OwnShare(deal, self._rank_of_ranks, self._begin_epoch)
        if trainer is not None and self._earlier_batch is not None:
            self._carry_position(trainer, self._earlier_batch, len(batches))
            self._earlier_batch = None
        return TrainingLoader(dataset, batch_sampler=batches, **self._loader_options(dataset))

    def _deal(self, count: int, size: int, rank: int, ranks: int) -> RemainingBatches:
        position = FirstEpoch(self._position) if getattr(self.trainer, "overfit_batches", 0) else self._position
        return RemainingBatches(functools.partial(self._plan_at, size, count, rank, ranks), position, self._seed)

    def _plan_at(self, size: int, *arguments: Any) -> list[list[int]]:
        """A loader keeps the batch size that it was made with, though a `Tuner` has since set another."""
        current, self.batch_size = self.batch_size, size
        try:
            return self.plan_epoch(*arguments)
        finally:
            self.batch_size = current

    def _begin_epoch(self, epoch: int) -> None:
        """Counting alone would miss an epoch that a hook cut short, and a loader that is used without this module."""
        if not self._restored:
            self._position.epoch, self._position.batch = epoch, 0
        self._restored = False

    def _carry_position(self, trainer: lightning.Trainer, earlier_batch: int, batches: int) -> None:
        """Go on from the last whole step that does not pass the samples already seen."""
        limit = trainer.limit_train_batches
        done = length = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
        if self._position.batch:
            seen = self._position.batch * earlier_batch
            done = min(seen // (self.batch_size * self._rank_of_ranks()[1]), length - 1)
            done = self._position.batch = done - done % trainer.accumulate_grad_batches
        private.move_within_epoch(trainer, done)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("val")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("predict")

    def _evaluation_loader(self, split: str) -> DataLoader[Any]:
        dataset: Any = self.dataset(split)
        # Sharded weights are gathered in each pass, so all ranks must make the same passes.
        lockstep = is_sharding(self.trainer)
        place = (lambda: (0, 1)) if lockstep and self.evaluates_singly else self._rank_of_ranks
        share = OwnShare(functools.partial(evaluation_share, len(dataset), even=lockstep), place)
        size = 1 if self.evaluates_singly else self.batch_size
        return DataLoader(dataset, batch_size=size, sampler=share, **self._loader_options(dataset))

    def _loader_options(self, dataset: Dataset[Any]) -> dict[str, Any]:
        on_cuda = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        workers = self.num_workers
        if workers is None:  # on a CPU, they would take cores from training
            devices = self.trainer.num_devices if self.trainer else 1
            workers = default_workers(devices, (dataset, self.collate)) if on_cuda else 0
        return {
            "num_workers": workers,
            "multiprocessing_context": start_method() if workers else None,
            "persistent_workers": workers > 0,
            "pin_memory": on_cuda,
            "collate_fn": self.collate,
            "worker_init_fn": leave_signals_to_the_trainer,
        }

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        # The position is counted here, since the loader runs ahead and the Trainer's own count is restored late.
        if self.trainer is not None and self.trainer.training:
            position = self._position
            key = (self._seed, STEP, position.epoch, position.batch, self._rank_of_ranks()[0])
            self._seed_step(self.trainer.strategy.root_device, int(random_stream(*key).integers(2**63)))
            position.batch += 1
            if position.batch >= self.trainer.num_training_batches:
                position.epoch, position.batch = position.epoch + 1, 0
        module = self.trainer and self.trainer.lightning_module
        if module and is_overridden("on_before_batch_transfer", module):  # Lightning calls only one of the two
            return module.on_before_batch_transfer(batch, dataloader_idx)
        return batch

    def _seed_step(self, device: torch.device, seed: int) -> None:
        module = torch.get_device_module(device)
        if not self._restorers:
            self._restorers.append(functools.partial(torch.set_rng_state, torch.get_rng_state()))
            if hasattr(module, "get_rng_state_all"):
                self._restorers.append(functools.partial(module.set_rng_state_all, module.get_rng_state_all()))
            elif device.type != "cpu":
                self._restorers.append(functools.partial(module.set_rng_state, module.get_rng_state()))
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            module.manual_seed(seed)

    def teardown(self, stage: str) -> None:
        """Give the process its random numbers back, or the last step's seed would fix all that it draws later."""
        while self._restorers:
            self._restorers.pop()()

    def on_exception(self, exception: BaseException) -> None:
        DataModule.teardown(self, "fit")

    def _settings(self) -> dict[str, Any]:
        """What shapes training beside the task's own options, under the names that the user knows."""
        harmless = {*self.source_options, "num_workers", "seed"}
        settings = {f"--data.{name}": value for name, value in self.current_options().items() if name not in harmless}
        if self.trainer is not None:
            names = ("accumulate_grad_batches", "gradient_clip_val", "precision")
            settings |= {f"--trainer.{name}": getattr(self.trainer, name) for name in names}
        return settings | {_DEVICES: self._rank_of_ranks()[1]}

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self._position.epoch,
            "batch": self._position.batch,
            "seed": self._seed,
            "settings": self._settings(),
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
        if self.hparams["seed"] not in (None, state_dict["seed"]):
            raise UserError(f"--data.seed is {self.hparams['seed']} here and {state_dict['seed']} in the checkpoint.")
        if state_dict["epoch"] or state_dict["batch"]:
            self._name_changes(state_dict)
        self._seed, self._restored = state_dict["seed"], True
        self._position.epoch, self._position.batch = state_dict["epoch"], state_dict["batch"]

    def _name_changes(self, saved: dict[str, Any]) -> None:
        before, now = saved["settings"], self._settings()
        changed = [name for name in now if name in before and now[name] != before[name]]
        for name in changed:
            if saved["batch"] and name.removeprefix("--data.") in self.epoch_options:
                raise UserError(
                    f"The checkpoint is from the middle of an epoch, so {name} must stay {before[name]}, "
                    f"not {now[name]}."
                )
        for name in changed:
            self.findings.note(f"From here on, {name} is {now[name]}; it was {before[name]}.")
        if {_DEVICES, _BATCH_SIZE, _ACCUMULATION, *(f"--data.{name}" for name in self.epoch_options)} & {*changed}:
            self.findings.note("The order of the samples will differ from that of an unbroken run.")
            self._earlier_batch = before[_BATCH_SIZE] * before[_DEVICES]
