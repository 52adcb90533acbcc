"""What every workload's LightningModule shares: the checkpoint contract, its history and its guards."""

import json
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import lightning
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor

from lit_tasks.checkpoint import ENTRY, FORMAT_VERSION, class_path, make_options_storable, own_entry
from lit_tasks.console import say
from lit_tasks.distributed import gather, own_part, require_agreement
from lit_tasks.errors import UserError, check_range, listed
from lit_tasks.strategies import fsdp
from lit_tasks.strategies.pipeline import is_pipeline
from lit_tasks.training import private
from lit_tasks.training.resume import AtomicCheckpointIO
from lit_tasks.training.stopping import RunningMeans

Metrics = dict[str, float]


class Task(lightning.LightningModule, ABC):
    """The base of the workloads. It assumes nothing about the number of optimizers or the shape of a batch.

    A subclass builds its network from a `blueprint`, passes each step's losses to `track`, and passes each
    validation's scores to `record`.
    """

    default_datamodule: ClassVar[str]
    export_formats: ClassVar[tuple[str, ...]]
    baseline_name = "Baseline"
    baseline_phrase = "the trivial baseline"
    # What the command line trains with on CUDA, unless --trainer.precision is given.
    cuda_precision: ClassVar[str | None] = None
    # The options that name files. The run's config stores them as they are in `hparams`.
    source_options: ClassVar[tuple[str, ...]] = ()
    higher_is_better: ClassVar[bool] = False
    later_wins_ties: ClassVar[bool] = False
    # Options that say how a run starts or ends, and so may differ from a checkpoint's.
    free_options: ClassVar[frozenset[str]] = frozenset({"patience"})
    # Options that the data or a checkpoint fills in when they are None.
    inferred_options: ClassVar[frozenset[str]] = frozenset()
    # The attributes that training sets, and that come back with the weights from the ranks of `ddp_notebook`.
    handed_back: ClassVar[tuple[str, ...]] = ("history", "best", "last_metrics", "trained_on")

    def __init__(self, patience: int | None = None) -> None:
        """
        Args:
            patience: Stop after this many epochs without a better validation score.
        """
        super().__init__()
        check_range("model.patience", patience, 1)
        self.save_hyperparameters(logger=False)
        make_options_storable(self)
        self.patience = patience
        self.asked_epochs: int | None = None
        # Short hashes of the training files, which let unsplit data be scored fairly later. None if unknown.
        self.trained_on: Tensor | None = None
        self._forget_run()

    @property
    def trainer(self) -> lightning.Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: lightning.Trainer | None) -> None:
        # Before any hook runs, Lightning turns max_epochs=None into 1000 or -1, which a user may also have meant.
        if trainer is not None and trainer is not private.attached_trainer(self):
            self.asked_epochs = trainer.max_epochs
            fsdp.adopt(trainer, self)
        lightning.LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]

    def _forget_run(self) -> None:
        self.history: list[Metrics] = []
        self.best: dict[str, Any] | None = None
        self.last_metrics: Metrics = {}
        self.last_review: dict[str, Any] = {}
        self.improved = False
        self._means = RunningMeans()
        self._validated = False
        self._resumed_at: int | None = None

    @property
    def building_device(self) -> torch.device:
        """Where a new network goes. One that will be sharded or pipelined is never whole on a device."""
        spread = self.fitting and (fsdp.is_sharding(self.trainer) or is_pipeline(self.trainer))
        return torch.device("cpu") if spread else self.device

    @property
    def last_scores(self) -> Metrics:
        """The first release's name of `last_metrics`."""
        return self.last_metrics

    @property
    def monitor(self) -> str:
        """The score that picks the best checkpoint."""
        return "val/loss"

    @property
    def headline_metrics(self) -> list[str]:
        """The scores that the report opens with, named without their stage."""
        return ["loss"]

    @property
    def curve_metrics(self) -> list[str]:
        """The training figures and scores that the report draws, named without their stage."""
        return list(dict.fromkeys(("loss", self.monitor.removeprefix("val/"))))

    @property
    @abstractmethod
    def blueprint(self) -> dict[str, Any] | None:
        """All that rebuilds the network without data or downloads, as JSON values; None until it is built."""

    @abstractmethod
    def rebuild(self, blueprint: dict[str, Any]) -> None:
        """Build the network that `blueprint` describes, with any weights."""

    @abstractmethod
    def export(self, format: str, output: Path, checkpoint: Path | None = None) -> list[Path]:
        """Write one of `export_formats`, and return the files written. Further arguments are flags of the verb."""

    def track(self, metrics: dict[str, Tensor], count: int) -> None:
        """Take a step's per-sample means; each figure whose name ends in "loss" must stay finite."""
        self._means.add(metrics, count)
        for name, value in metrics.items():
            if name.endswith("loss"):
                self._means.watch(value, self.global_step + 1)
        if (self.global_step + 1) % private.logging_interval(self.trainer) == 0:
            for name, value in metrics.items():
                self.log(f"train/step_{name}", value, prog_bar=name == "loss", on_step=True, on_epoch=False)

    def record(self, metrics: Metrics, details: Metrics, review: dict[str, Any]) -> None:
        """Take a finished validation or test, whose results are the same on every rank.

        Args:
            scores: The figures that are logged and drawn as curves, named without their stage.
            details: Further figures, by full name, such as each class's recall and the baseline.
            review: What the report shows if this validation turns out the best.
        """
        stage = "test" if self.trainer.testing else "val"
        named = {f"{stage}/{name}": value for name, value in metrics.items()}
        fitting = self.fitting
        if self.trainer.sanity_checking:
            return
        if fitting:
            private.align_logged_step(self.trainer, after_batch=True)
            self._require_finite_losses()
            if not all(map(math.isfinite, named.values())):
                raise self._diverged(f"The validation loss is not finite after step {self.global_step}")
            named |= {f"train/{name}": value for name, value in self._means.means().items()}
        self.last_metrics, self.last_review = named | details, review
        for name, value in (named if fitting else self.last_metrics).items():
            # Every rank holds the same value: "max" says so to Lightning without changing it.
            self.log(name, value, prog_bar=name == self.monitor, sync_dist=True, reduce_fx="max")
        if fitting:
            row = {"epoch": self.current_epoch, "step": self.global_step} | named
            self.history.append(row)
            self._validated = True
            self.improved = self._beats_best(row[self.monitor])
            if self.improved:
                self.best = {"scores": row | details, "review": review}

    def _beats_best(self, score: float) -> bool:
        if self.best is None:
            return True
        best = self.best["scores"][self.monitor]
        return self.later_wins_ties if score == best else (score > best) == self.higher_is_better

    def epoch_label(self) -> str:
        return f"Epoch {self.current_epoch}"

    def reason_to_stop(self, epochs_done: int) -> str | None:
        """Say why no further epoch should run. It depends on saved state alone, so a resumed run agrees."""
        if self.patience is None or self.best is None or not self.history:
            return None
        waited = min(self.history[-1]["epoch"], epochs_done - 1) - self.best["scores"]["epoch"]
        return f"{self.monitor} has not improved for {waited} epoch(s)" if waited >= self.patience else None

    def _stop_if_due(self, epochs_done: int) -> None:
        if not self.trainer.should_stop and (reason := self.reason_to_stop(epochs_done)):
            say(f"Stopping: {reason}.")
            self.trainer.should_stop = True

    def _require_finite_losses(self) -> None:
        if (step := self._means.first_bad_step()) is not None:
            raise self._diverged(f"The training loss is not finite at step {step}")

    def _diverged(self, what: str) -> UserError:
        return UserError(
            f"{what}, so training has stopped. No checkpoint was written from then on, and the earlier ones are "
            "intact. Lower --model.lr, set --trainer.gradient_clip_val, or use a higher --trainer.precision."
        )

    def setup(self, stage: str) -> None:
        strategy = self.trainer.strategy
        if type(strategy.checkpoint_io) is TorchCheckpointIO:
            strategy.checkpoint_io = AtomicCheckpointIO()
        if self.trainer.precision in ("16-true", "bf16-true", "64-true"):
            raise UserError(
                f"--trainer.precision {self.trainer.precision} is not supported; use 32, 16-mixed or bf16-mixed."
            )
        if stage == "fit":
            check_range("trainer.accumulate_grad_batches", self.trainer.accumulate_grad_batches, 1)
            check_range("trainer.check_val_every_n_epoch", self.trainer.check_val_every_n_epoch, 1)
            private.allow_unused_parameters(self.trainer)
            if self.trainer.global_step == 0:
                self._forget_run()  # a resumed run gets its own back from the checkpoint

    def on_fit_start(self) -> None:
        if self.trainer.world_size > 1:
            fixed = {f"--model.{name}": value for name, value in self.hparams.items() if name not in self.free_options}
            limits = {f"--trainer.{name}": getattr(self.trainer, name) for name in ("max_epochs", "max_steps")}
            require_agreement({"the checkpoint to resume from": self._resumed_at} | fixed | limits)

    def on_train_start(self) -> None:
        self._stop_if_due(self.current_epoch)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        private.align_logged_step(self.trainer, after_batch=False)
        self._validated = self.improved = False
        if batch_idx == 0:
            self._means.reset()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        # Looking is free on one CPU. Elsewhere it waits for the device, so it is done when the logger waits too.
        free = self.device.type == "cpu" and self.trainer.world_size == 1
        if free or self.global_step % private.logging_interval(self.trainer) == 0:
            self._require_finite_losses()

    def on_train_epoch_end(self) -> None:
        self._require_finite_losses()
        self._stop_if_due(self.current_epoch + 1)

    def own_state(self) -> dict[str, Any]:
        """Return the entry that makes a Lightning checkpoint ours."""
        return {
            "format_version": FORMAT_VERSION,
            "class_path": class_path(type(self)),
            "data_class_path": self.default_datamodule,
            "blueprint": self.blueprint,
            "seed": int(seed) if (seed := os.environ.get("PL_GLOBAL_SEED")) and self.fitting else None,
            "trained_on": self.trained_on,
            "history": self.history,
            "best": self.best,
            "validated": self._validated,
            "tally": self._means.state(),
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._require_finite_losses()
        weights = [tensor for tensor in checkpoint["state_dict"].values() if tensor.is_floating_point()]
        if not all(gather(all(own_part(tensor).isfinite().all() for tensor in weights))):
            raise self._diverged(f"The weights are not finite after step {self.global_step}")
        checkpoint[ENTRY] = self.own_state()
        if (data := getattr(self.trainer, "datamodule", None)) is not None:
            checkpoint[ENTRY]["data_class_path"] = class_path(type(data))
        private.settle_loop_state(checkpoint, self.trainer, self._validated)

    @property
    def fitting(self) -> bool:
        """Whether `fit` is running, so that a checkpoint loaded now is trained on rather than only used."""
        trainer = private.attached_trainer(self)
        return trainer is not None and trainer.state.fn == "fit" and not trainer.state.stopped

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        entry = own_entry(checkpoint)
        if self.fitting:
            self.refuse_conflicts(checkpoint)
            self._resumed_at = checkpoint["global_step"]
        else:
            self.trained_on = entry["trained_on"]
        if self.blueprint != entry["blueprint"]:
            self.rebuild(entry["blueprint"])
        self.history, self.best, self._validated = list(entry["history"]), entry["best"], entry["validated"]
        if self.fitting and self.trainer.is_global_zero:
            self._means.load(entry["tally"], self.trainer.strategy.root_device)

    def restore(self, checkpoint: dict[str, Any]) -> None:
        """Become the task in a checkpoint, outside a Trainer."""
        self.on_load_checkpoint(checkpoint)
        try:
            self.load_state_dict(checkpoint["state_dict"])
        except RuntimeError as error:
            raise UserError(f"The checkpoint's weights do not fit its network: {str(error)[:400]}") from error

    def refuse_conflicts(self, checkpoint: Mapping[str, Any]) -> None:
        """Name each option that differs from a checkpoint's, since one of the two would silently lose."""
        saved, kind = checkpoint["hyper_parameters"], own_entry(checkpoint)["class_path"]
        if kind not in map(class_path, type(self).__mro__):
            raise UserError(f"The checkpoint holds a {kind}, not a {class_path(type(self))}.")
        conflicts = [
            f"--model.{name} is {_shown(value)} here and {_shown(saved[name])} in the checkpoint"
            for name, value in self.hparams.items()
            if name in saved and value != saved[name] and name not in self.free_options
            if not (value is None and name in self.inferred_options)
        ]
        if conflicts:
            raise UserError(
                f"{'; '.join(conflicts)}. A checkpoint keeps its settings. To train on from its weights with other "
                "settings, start a new run with --model.init_from CHECKPOINT in the place of --ckpt_path."
            )

    # With the blueprint among the weights, an unbuilt task can take them, as it must after `ddp_notebook`.
    def get_extra_state(self) -> Tensor | dict[str, Any]:
        trainer = private.attached_trainer(self)
        if trainer is not None and trainer.state.finished and private.is_forked_rank(trainer):
            return {name: getattr(self, name) for name in ("blueprint", *self.handed_back)}
        return torch.frombuffer(bytearray(json.dumps(self.blueprint).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor | dict[str, Any]) -> None:
        attributes = dict(state) if isinstance(state, dict) else {"blueprint": json.loads(bytes(state.tolist()))}
        if (blueprint := attributes.pop("blueprint")) and self.blueprint is None:
            self.rebuild(blueprint)
        vars(self).update({name: attributes[name] for name in self.handed_back if name in attributes})


def _shown(value: Any) -> str:
    return f"[{listed(value)}]" if isinstance(value, list) else repr(value)
