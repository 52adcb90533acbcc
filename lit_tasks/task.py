"""What every workload's LightningModule shares: the checkpoint's entry, the history, and our callbacks."""

import json
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import lightning
import torch
from torch import Tensor, nn

from lit_tasks import checkpoint as contract
from lit_tasks.checkpoint import ENTRY, class_path, own_entry
from lit_tasks.console import say
from lit_tasks.errors import UserError, check_range
from lit_tasks.hooks import keep_our_hooks
from lit_tasks.options import SavedOptions
from lit_tasks.training import base, precision, private
from lit_tasks.training.ema import EMAWeights
from lit_tasks.training.history import History
from lit_tasks.training.resume import ExactResume
from lit_tasks.training.setup import Setup, placeholder
from lit_tasks.training.stopping import RunningMeans, Stopping, require_finite_weights

Metrics = dict[str, float]


class Task(SavedOptions, lightning.LightningModule, ABC):
    """The base of the workloads. It assumes nothing about the number of optimizers or the shape of a batch.

    A subclass builds its network from a `blueprint`, passes each step's losses to `track`, and passes each
    validation's metrics to `record`. docs/tasks.md describes what it may declare.
    """

    # Each of these is a path such as "package.Name". All but the first may be the class or function itself.
    default_datamodule: ClassVar[str | None] = None
    prediction_writer: ClassVar[Any] = None
    report_sections: ClassVar[tuple[Any, ...]] = ()
    test_report_sections: ClassVar[tuple[Any, ...]] = ()
    # Each has `files`, and a function `write` that puts them beside the report and returns warnings and sections.
    report_audits: ClassVar[tuple[Any, ...]] = ()
    fit_callbacks: ClassVar[tuple[Any, ...]] = ()
    importers: ClassVar[Mapping[str, Any]] = {}
    config_importers: ClassVar[tuple[Any, ...]] = ()

    export_formats: ClassVar[tuple[str, ...]] = ()
    metric_meanings: ClassVar[Mapping[str, str]] = {"loss": "What training minimises; lower is better"}
    higher_is_better: ClassVar[bool] = False
    later_wins_ties: ClassVar[bool] = False
    baseline_name, baseline_phrase = "Baseline", "the trivial baseline"
    # What the command line trains with on CUDA, unless --trainer.precision is given.
    cuda_precision: ClassVar[str | None] = None
    # What takes its place on a card that it does not suit. Where that does not either, it is float32.
    cuda_fallback_precision: ClassVar[str | None] = "16-mixed"
    # Whether the command line trains with TF32 and `cudnn.benchmark`, which needs batches of one shape.
    cuda_tuning: ClassVar[bool] = False
    # The options that name files. The run's config stores them as they are in `hparams`.
    source_options: ClassVar[tuple[str, ...]] = ()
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
        self._save_options()
        # Whether the Trainer was given no max_epochs.
        self.open_ended = False
        # Short hashes of the training files, which let unsplit data be scored fairly later. None if unknown.
        self.trained_on: Tensor | None = None
        self.ema: EMAWeights | None = None
        self.forget_run()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        keep_our_hooks(cls, lambda name: name.startswith("on_") or name in ("setup", "configure_callbacks"))

    def forget_run(self) -> None:
        self.history: list[Metrics] = []
        self.best: dict[str, Any] | None = None
        self.last_metrics: Metrics = {}
        self.last_review: dict[str, Any] = {}
        self.means = RunningMeans()
        self.validated = self.improved = False
        if self.ema is not None:
            self.ema.reset()

    @property
    @abstractmethod
    def blueprint(self) -> dict[str, Any] | None:
        """All that rebuilds the network without data or downloads, as JSON values; None until it is built."""

    @abstractmethod
    def rebuild(self, blueprint: dict[str, Any]) -> None:
        """Build the network that `blueprint` describes, with any weights."""

    @property
    def input_spec(self) -> dict[str, Any]:
        """What a data module must know to make this task's batches."""
        return {}

    def adapt_to(self, info: Mapping[str, Any]) -> None:
        """Take what a data module has found, before any callback's `setup`. With other data, `info` may be empty."""
        self.trained_on = info.get("trained_on", self.trained_on)

    def after_step(self) -> None:
        """Under `ManualOptimization`, update what learns without gradients. It may be called twice for a step."""

    def export(self, format: str, output: Path, checkpoint: Path | None = None) -> list[Path]:
        """Write one of `export_formats`, and return the files written. Further arguments are flags of the verb."""
        raise UserError(f"A {type(self).__name__} has no export. Give it `export_formats` and a method `export`.")

    @property
    def monitor(self) -> str:
        """The metric that picks the best checkpoint."""
        return "val/loss"

    @property
    def headline_metrics(self) -> list[str]:
        """The metrics that the report opens with, named without their stage."""
        return [self.monitor.removeprefix("val/")]

    @property
    def curve_metrics(self) -> list[str]:
        """The metrics that the report draws, named without their stage."""
        return list(dict.fromkeys(("loss", self.monitor.removeprefix("val/"))))

    @property
    def start_scores(self) -> Metrics:
        """Those of a validation before the first step, as a row of `history`, where the task makes one."""
        return {}

    @property
    def last_scores(self) -> Metrics:
        """The first release's name of `last_metrics`."""
        return self.last_metrics

    @property
    def trainer(self) -> lightning.Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: lightning.Trainer | None) -> None:
        # Before any hook runs, Lightning turns max_epochs=None into 1000 or -1, which a user may also have meant.
        if trainer is not None and (trainer is not self._attached or trainer.max_epochs not in (1000, -1)):
            self.open_ended = trainer.max_epochs is None
        lightning.LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]

    @property
    def _attached(self) -> lightning.Trainer | None:
        try:
            return self.trainer
        except RuntimeError:
            return None

    @property
    def fitting(self) -> bool:
        """Whether `fit` is running, so that a checkpoint loaded now is trained on rather than only used."""
        return (trainer := self._attached) is not None and trainer.state.fn == "fit" and not trainer.state.stopped

    @property
    def scoring(self) -> bool:
        """Whether this validation counts: it is neither the sanity check nor part of a `Tuner`'s trial."""
        return not self.trainer.sanity_checking and not base.in_trial(self.trainer)

    @property
    def building_device(self) -> torch.device:
        """Where a new network goes. In a fit, the strategy places it, and may never have it whole on a device."""
        return torch.device("cpu") if self.fitting else self.device

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Until the data has settled the network, a placeholder lets LightningCLI's --optimizer be made."""
        return iter([placeholder()]) if self.blueprint is None else super().parameters(recurse)

    @property
    def hparams_initial(self) -> Any:
        """What loggers get: the options as they are now, after any tuning."""
        return self._logged_options(getattr(self._attached, "datamodule", None), "model.")

    def training_callbacks(self) -> list[base.TaskCallback]:
        return [Setup(), ExactResume(), History(), Stopping(), precision.Unscaling()]

    def configure_callbacks(self) -> list[lightning.Callback]:
        return base.attached(self.training_callbacks(), self, self._attached)

    def clip_gradients(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        """Lightning refuses to clip a fused optimizer's gradients under mixed precision."""
        if not precision.is_fused_and_mixed(self.trainer, optimizer):
            super().clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
        else:
            precision.clip(self.trainer, optimizer, gradient_clip_val, gradient_clip_algorithm)

    def track(self, metrics: dict[str, Tensor], count: int) -> None:
        """Take a step's per-sample means; each one whose name ends in "loss" must stay finite."""
        self.means.add(metrics, count, self.global_step + 1)
        if base.logs_at(self.trainer, self.global_step + 1):
            for name, value in metrics.items():
                self.log(f"train/step_{name}", value, prog_bar=name == "loss", on_step=True, on_epoch=False)

    def record(
        self,
        metrics: Metrics,
        details: Metrics | None = None,
        review: dict[str, Any] | None = None,
        dataloader_idx: int = 0,
    ) -> None:
        """Take a finished validation or test, whose results are the same on every rank.

        Args:
            metrics: Those that are logged and drawn as curves, named without their stage.
            details: Further metrics, by full name, such as each class's recall and the baseline.
            review: What the report shows if this validation turns out the best.
            dataloader_idx: With several loaders, call this for each in turn. The first picks the best checkpoint.
        """
        if not self.scoring:
            return
        stage = "test" if self.trainer.testing else "val"
        named = {f"{stage}/{name}": float(value) for name, value in metrics.items()}
        logged = {} if dataloader_idx else named | ({} if self.fitting else details or {})
        if len(base.evaluation_batches(self.trainer)) > 1:
            logged |= {f"{name}/dataloader_idx_{dataloader_idx}": value for name, value in named.items()}
        if dataloader_idx == 0:
            logged = self.add_to_history(logged, details or {}, review or {})
        else:
            rows = [self.last_metrics, *self.history[-1:] * self.validated]
            for row in [*rows, self.best["scores"]] if self.best and self.improved else rows:
                row.update(logged)
        for name, value in {} if self.trainer.barebones else logged.items():
            # Every rank holds the same value: "max" says so to Lightning without changing it.
            options: dict[str, Any] = {"sync_dist": True, "reduce_fx": "max", "add_dataloader_idx": False}
            self.log(name, value, prog_bar=name == self.monitor, **options)

    def add_to_history(self, named: Metrics, details: Metrics, review: dict[str, Any]) -> Metrics:
        """Return the metrics, in a fit with the epoch's training means. `Stopping` ends a fit if one is not finite."""
        if self.fitting:
            named = named | {f"train/{name}": value for name, value in self.means.means().items()}
        self.last_metrics, self.last_review = named | details, review
        self.validated = self.fitting and self.monitor in named and all(map(math.isfinite, named.values()))
        self.improved = self.validated and self._beats_best(named[self.monitor])
        if self.validated:
            self.history.append({"epoch": self.current_epoch, "step": self.global_step} | named)
        if self.improved:
            self.best = {"scores": self.history[-1] | details, "review": review}
        return named

    def _beats_best(self, value: float) -> bool:
        if self.best is None:
            return True
        best = self.best["scores"][self.monitor]
        return self.later_wins_ties if value == best else (value > best) == self.higher_is_better

    def warnings_about(self, scores: Metrics, review: dict[str, Any], stage: str) -> list[str]:
        """Say why the best validation, or a test, should not be trusted, and what to try."""
        return []

    def on_fit_end(self) -> None:
        if self.best is not None and not self.trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._warn(self.best["scores"], self.best["review"], "val")

    def _warn(self, scores: Metrics, review: dict[str, Any], stage: str) -> None:
        for warning in self.warnings_about(scores, review, stage):
            say(f"Warning: {warning}")

    def epoch_label(self) -> str:
        return f"Epoch {self.current_epoch}"

    def reason_to_stop(self, epochs_done: int) -> str | None:
        """Say why no further epoch should run. It depends on saved state alone, so a resumed run agrees."""
        if (patience := self.hparams["patience"]) is None or self.best is None or not self.history:
            return None
        best = self.best["scores"]
        before_training = best["step"] < self.history[0]["step"]
        waited = min(self.history[-1]["epoch"], epochs_done - 1) - best["epoch"] + before_training
        return f"{self.monitor} has not improved for {waited} epoch(s)" if waited >= patience else None

    def checkpoint_entry(self) -> dict[str, Any]:
        """Return the entry that makes a Lightning checkpoint ours."""
        data = getattr(self._attached, "datamodule", None)
        return {
            "format_version": contract.FORMAT_VERSION,
            "class_path": class_path(type(self)),
            "data_class_path": self.default_datamodule if data is None else class_path(type(data)),
            "blueprint": self.blueprint,
            "options": self.current_options(),
            "unstored_options": self.unstored_options,
            "seed": int(seed) if (seed := os.environ.get("PL_GLOBAL_SEED")) and self.fitting else None,
            "trained_on": self.trained_on,
            "history": self.history,
            "best": self.best,
            "validated": self.validated,
            "tally": self.means.state(),
        }

    def options_in(self, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options that a task must have to go on from a checkpoint."""
        return dict(own_entry(checkpoint).get("options") or contract.constructor_options(checkpoint))

    # Here rather than in callbacks, which Lightning skips for weights-only saves and outside a Trainer.
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.means.require_finite()
        require_finite_weights(checkpoint)
        checkpoint[ENTRY], checkpoint["hyper_parameters"] = self.checkpoint_entry(), self.stored_options()
        if isinstance(data := getattr(self._attached, "datamodule", None), SavedOptions):
            checkpoint["datamodule_hyper_parameters"] = data.stored_options()
        if self.ema is not None:
            checkpoint[ENTRY]["shadows"] = self.ema.save(checkpoint["state_dict"])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        entry = own_entry(checkpoint)
        if self.fitting:
            contract.refuse_conflicts(self, checkpoint)
            contract.require_resumable(checkpoint)
        if not (self.fitting and entry.get("imported")):
            self.trained_on = entry["trained_on"]
        if self.blueprint != entry["blueprint"]:
            self.rebuild(entry["blueprint"])
        self.forget_run()
        self.history, self.best, self.validated = list(entry["history"]), entry["best"], entry["validated"]
        if self.fitting:
            if self.trainer.is_global_zero:
                self.means.load(entry["tally"], self.trainer.strategy.root_device)
            if self.ema is not None and "shadows" in entry:
                self.ema.load(checkpoint["state_dict"], entry["shadows"])

    # With the blueprint among the weights, an unbuilt task can take them, as it must after `ddp_notebook`.
    def get_extra_state(self) -> Tensor | dict[str, Any]:
        trainer = self._attached
        if trainer is not None and trainer.state.finished and private.is_forked_rank(trainer):
            return {name: getattr(self, name) for name in ("blueprint", *self.handed_back)}
        return torch.frombuffer(bytearray(json.dumps(self.blueprint).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor | dict[str, Any]) -> None:
        attributes = dict(state) if isinstance(state, dict) else {"blueprint": json.loads(bytes(state.tolist()))}
        if (blueprint := attributes.pop("blueprint")) and self.blueprint is None:
            self.rebuild(blueprint)
        vars(self).update({name: attributes[name] for name in self.handed_back if name in attributes})
