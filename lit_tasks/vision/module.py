"""What classification and regression share: a backbone and a head, their optimizer, steps and checkpoint."""

import contextlib
import dataclasses
import json
import math
import os
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from lit_tasks.checkpoint import ENTRY, own_entry, read_any, task_from
from lit_tasks.console import progress, say
from lit_tasks.distributed import counts_samples
from lit_tasks.errors import UserError, check_choice
from lit_tasks.files import as_path, output_path
from lit_tasks.options import from_hparams
from lit_tasks.task import Metrics, Task
from lit_tasks.training.allocator import KeepFreedMemory
from lit_tasks.training.base import TaskCallback, evaluating, evaluation_batches, in_trial
from lit_tasks.training.ema import EMA, EMAWeights
from lit_tasks.training.schedule import RateSchedule
from lit_tasks.training.stopping import diverged
from lit_tasks.vision import backbones, extras, loaders, predictions, verdicts
from lit_tasks.vision.batches import Batch, Collector, Labels, unpack, with_groups
from lit_tasks.vision.blocks import blocks_of
from lit_tasks.vision.callbacks import BatchNormWarmup, ValidationTiming
from lit_tasks.vision.formats import exports, jetson, jetson_checkpoint
from lit_tasks.vision.lora import add_lora
from lit_tasks.vision.metrics import MEANINGS
from lit_tasks.vision.network import ImageNetwork
from lit_tasks.vision.novelty import Novelty, RenewReference
from lit_tasks.vision.optimization import make_optimizer, rate_factor
from lit_tasks.vision.options import Options
from lit_tasks.vision.preprocessing import Photo, Preprocessing
from lit_tasks.vision.probe import Probe, probe_for_trial
from lit_tasks.vision.uncertainty import Ratio, conformal_bound, error_bars
from lit_tasks.weights import for_module

if TYPE_CHECKING:
    from schedule_model import LayeredModel

_DEFAULT_EPOCHS = 10
_REFINING_EPOCHS_ON_CPU = 2
# The first gradients through a probed head are large, and unclipped they undo more than a short run can fix.
_REFINING_GRADIENT_NORM = 1.0
# The patch head's output grows exponentially with its features, and the usual rate throws it off.
_RATE_WITH_PATCHES = 0.3
# For `layered`. The data would settle this, and a head costs next to nothing either way.
_OUTPUTS_WITHOUT_DATA = 10
# The share of the validation photos whose novelty counts as familiar.
_FAMILIAR = 0.95
_PHOTOS_AT_ONCE = 16
_ONE_CHAIN = "A pipeline is one chain of layers"


class ImageTask(Task):
    """The base of `ImageClassifier` and `ImageRegressor`. The network is built once the outputs have their names.

    In every mode but "finetune", the first epoch is the `Probe`, which solves the head on frozen features.
    """

    prediction_writer = "callbacks.ImagePredictionWriter"
    report_sections = ("callbacks.report.images.sections",)
    test_report_sections = ("callbacks.report.images.test_sections",)
    report_audits = ("callbacks.report.images.SuspectsAudit",)
    importers: ClassVar = {
        "jetson-inference's checkpoints (bare weights start a run as --model.backbone_weights)": jetson_checkpoint.read
    }
    config_importers = (jetson.config_from_args,)
    metric_meanings: ClassVar = {**Task.metric_meanings, **MEANINGS}
    cuda_precision = "bf16-mixed"
    free_options = Task.free_options | {"pretrained", "backbone_weights", "init_from"}
    handed_back = (*Task.handed_back, "calibration", "_best_calibration", "suspects")
    # The option that lists the outputs' names.
    names_option: ClassVar[str]
    # The blueprint's entries that a trained head depends on: two heads are alike if they agree on the first,
    # and a head takes the second wherever it goes.
    head_facts: ClassVar[tuple[str, ...]]
    fitted_facts: ClassVar[tuple[str, ...]] = ()
    perfect_score: ClassVar[float]

    def __init__(
        self,
        backbone: str = "facebook/dinov2-small",
        *,
        pretrained: bool = True,
        backbone_weights: str | Path | None = None,
        init_from: str | Path | None = None,
        extra_features: list[str] | None = None,
        image_size: int | None = None,
        resize: str = "stretch",
        interpolation: str = "bicubic",
        crop_fraction: float = 1.0,
        white_level: int | None = None,
        mode: str = "auto",
        refine_share: float = 0.25,
        lora_rank: int = 8,
        lora_targets: list[str] | None = None,
        optimizer: str = "adamw",
        lr: float | None = None,
        momentum: float = 0.9,
        weight_decay: float | None = None,
        schedule: str = "cosine",
        ema_decay: float | None = None,
        patience: int | None = None,
    ) -> None:
        """
        Args:
            backbone: torchvision/NAME, timm/NAME, a Hugging Face OWNER/NAME, or a folder that holds such a model.
            pretrained: Start from the backbone's published weights.
            backbone_weights: A file or hub repository with other weights for the backbone.
            init_from: A checkpoint whose backbone and weights start a new run.
            extra_features: What the probe may add where that helps: "histogram", "patches" for regression, and the
                names of further backbones. By default the first two, with a Hugging Face backbone.
            image_size: The side of the network's input; by default the backbone's own.
            resize: "stretch" or "pad" the whole photo, or "crop" its centre.
            interpolation: "bicubic", "bilinear", or "nearest" as jetson-inference samples.
            crop_fraction: The share of the short side that "crop" keeps.
            white_level: The value that is white in 16-bit greyscale images, such as 4095 for a 12-bit camera.
            mode: "probe" fits only the head. "auto" then refines the top layers, and "lora" trains adapters; both
                end with the best weights, which may be the probe's. "finetune" trains everything from a new head.
            refine_share: The share of the backbone's weights that "auto" refines.
            lora_rank: The rank of the adapters.
            lora_targets: Endings of the names of the layers to adapt; by default all linear and convolution layers.
            optimizer: "adamw" or "sgd".
            lr: The peak learning rate; by default one that suits the mode and the backbone.
            momentum: SGD's momentum, or AdamW's first beta.
            weight_decay: By default 0.01 for AdamW and 0.0001 for SGD.
            schedule: "cosine" or "constant" after a short warm-up, or "step": a tenth every 30 epochs.
            ema_decay: Validate and save an EMA of the weights, with this decay.
            patience: Stop after this many epochs without a better validation score.
        """
        super().__init__(patience)
        self.network: ImageNetwork
        self.ema: EMAWeights = EMAWeights(self)
        # The `Probe` fills `features`, and has the training step sit out each batch for which it sets `probing`.
        self.features, self.patches, self.probing = Collector(), Collector(), False
        # The embeddings, encoded targets and indices of the validation that has just ended, for the `Probe`.
        self.held_out: tuple[Tensor, Tensor, Tensor] | None = None
        # What predictions need beside these weights: a reference of training photos, and bounds from validation.
        self.calibration: dict[str, Any] = {}
        self._best_calibration: dict[str, Any] = {}
        self._novelty: Novelty | None = None
        # Of the batch that `predict_step` last took.
        self.batch_novelty: Tensor | None = None
        self.suspects: dict[str, list[Any]] | None = None
        self._blueprint: dict[str, Any] | None = None
        self._outputs: defaultdict[int, Collector] = defaultdict(Collector)
        self._labels_known = False
        from_hparams(Options, self.hparams)

    @property
    def options(self) -> Options:
        """The options as `hparams` has them now, checked."""
        return from_hparams(Options, self.hparams)

    @abstractmethod
    def _describe(self, labels: Labels) -> dict[str, Any]:
        """Return the `names` of the outputs, and whatever else gives them their meaning."""

    @abstractmethod
    def _outline(self, loader: Any) -> dict[str, Any]:
        """Return as much of that as is known before a plain loader, or none, has been read."""

    @abstractmethod
    def _labels_of(self, targets: Tensor) -> Labels:
        """Check and sum up the targets of a plain loader."""

    @abstractmethod
    def _checked(self, targets: Tensor) -> Tensor:
        """Refuse targets of the wrong shape, and those of the wrong values if they are on the CPU."""

    @abstractmethod
    def _encode(self, targets: Tensor) -> Tensor:
        """Turn a batch's targets into floats [B, K], as `_loss` takes them."""

    @abstractmethod
    def _loss(self, outputs: Tensor, encoded: Tensor) -> Tensor: ...

    def probe_loss(self, outputs: Tensor, encoded: Tensor) -> Tensor:
        return self._loss(outputs, encoded)

    @abstractmethod
    def plain_loss(self, outputs: Tensor, encoded: Tensor) -> Tensor:
        """The loss without the user's weights or smoothing, for finding wrong labels."""

    @abstractmethod
    def doubt(self, outputs: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        """Return how doubtful out-of-fold outputs make each label, or 0, and the answers that are likelier."""

    @abstractmethod
    def spelt(self, answers: Tensor) -> list[str]:
        """Write each row of answers as a label."""

    def lowest(self, encoded: Tensor) -> Tensor:
        """Return the least that the patch head may answer."""
        return encoded.nan_to_num().amin(0) - 1

    @abstractmethod
    def _ratios(self, outputs: Tensor, targets: Tensor) -> dict[str, Ratio]:
        """Describe the headline metrics for `error_bars`."""

    @abstractmethod
    def _calibrated(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        """Return what a run's validation adds to `calibration`."""

    @abstractmethod
    def _batch_metrics(self, outputs: Tensor, encoded: Tensor) -> dict[str, Tensor]:
        """Return the batch means that are tracked beside the training loss."""

    @abstractmethod
    def _evaluate(self, outputs: Tensor, targets: Tensor, stage: str) -> tuple[Metrics, Metrics, dict[str, Any]]:
        """Score a whole split on the CPU, for `record`."""

    def _mix(self, images: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        return images, encoded

    def strata(self, encoded: Tensor) -> Tensor:
        return encoded.new_zeros(len(encoded), dtype=torch.long)

    @abstractmethod
    def answers(self, outputs: Tensor) -> Tensor:
        """Turn the network's outputs into probabilities, or into numbers in the user's units."""

    @property
    def blueprint(self) -> dict[str, Any] | None:
        return self._blueprint

    def fact(self, name: str) -> Any:
        """Return one entry of the blueprint."""
        if self._blueprint is None:
            raise UserError("This task has no network yet. Fit it, or open a checkpoint with lit_tasks.load.")
        return self._blueprint[name]

    @property
    def names(self) -> list[str]:
        """The classes or targets, in the order of the outputs."""
        return list(self.fact("names"))

    @property
    def preprocessing(self) -> Preprocessing:
        """Call this with a path or an image to get the tensor that the task takes."""
        return Preprocessing(**self.fact("preprocessing"))

    @property
    def input_spec(self) -> dict[str, Any]:
        if self._blueprint is None:
            return {name: self.hparams.get(name) for name in (self.names_option, "white_level")}
        plain_epochs = math.inf if self.fact("mode") == "probe" else int(self.probes)
        spec = {self.names_option: self.names, "preprocessing": self.preprocessing, "plain_epochs": plain_epochs}
        return spec | {"white_level": self.preprocessing.white_level}

    def adapt_to(self, info: Mapping[str, Any]) -> None:
        """Build the network for the training data, or check that the one already built fits it."""
        super().adapt_to(info)
        if not self.fitting and "labels" not in info:
            return
        self._labels_known = "labels" in info
        if self._blueprint is None:
            self._build(self._describe(info["labels"]) if "labels" in info else self._outline(info.get("loader")))
        elif "labels" in info:
            fitted = {key: self.fact(key) for key in self.fitted_facts if self.fact(key) is not None}
            described = self._describe(info["labels"])
            self._blueprint = self._blueprint | described | fitted
            self.hparams[self.names_option] = self.names

    def _build(self, described: dict[str, Any]) -> None:
        options = self.options
        if options.init_from is None:
            backbone = backbones.create(
                options.backbone, options.pretrained, options.backbone_weights, options.image_size
            )
            self.assemble(backbone, described, self._extras_for(backbone))
        else:
            self._inherit(options.init_from, described)

    def _extras_for(self, backbone: backbones.Backbone) -> list[Any]:
        options, counts = self.options, self.names_option == "targets"
        if (names := options.extra_features) is None:
            # The other libraries' own classifiers are to load the exported weights, and give the same answers.
            usual = backbone.spec["library"] == "transformers" and options.effective_mode != "finetune"
            return [extras.HISTOGRAM, *[extras.PATCHES] * counts] if usual else []
        if names and options.effective_mode == "finetune":
            say("Warning: a backbone that starts from scratch has no probe, so --model.extra_features are not tried.")
            return []
        if extras.PATCHES in names and not counts:
            raise UserError("--model.extra_features: 'patches' adds up amounts, so it is for regression only.")
        return [extras.named(name, options.pretrained) for name in names]

    def _source(self, path: str) -> "ImageTask":
        source = task_from(read_any(as_path(path), self.importers)[0])
        if not isinstance(source, ImageTask):
            raise UserError(f"{path} holds a {type(source).__name__}, not an image model.")
        return source

    def _inherit(self, path: str, described: dict[str, Any]) -> None:
        source = self._source(path)
        network = source.network.merged()
        spec = network.backbone.spec
        if self.options.image_size not in (None, spec["size"]):
            raise UserError(f"--model.image_size must stay {spec['size']}, as in --model.init_from {path}.")
        same_head = source.head_facts == self.head_facts and all(
            source.fact(k) == described[k] for k in self.head_facts
        )
        if same_head:
            described = described | {key: source.fact(key) for key in self.fitted_facts}
        # A head that is not solved again needs the extras that it was solved with.
        keeps_extras = same_head and self.options.effective_mode == "finetune"
        inherited = [extras.described(extra) for extra in network.extras]
        if not keeps_extras:
            further = [each for each in inherited if not isinstance(each, str) and self.options.extra_features is None]
            inherited = self._extras_for(network.backbone) + further * (self.options.effective_mode != "finetune")
        self.assemble(network.backbone.requires_grad_(True), described, inherited)
        if same_head:
            self.network.head.load_state_dict(network.head.state_dict())
        if keeps_extras:
            self.network.extras.load_state_dict(network.extras.state_dict())
            self.use_extras(network.used, [])
        if source.preprocessing != self.preprocessing:
            say(f"Warning: {path} was trained with {source.preprocessing}, and this run uses {self.preprocessing}.")
        say(f"Starting from the '{spec['name']}' backbone of {path}, with {'its' if same_head else 'a new'} head.")

    def assemble(self, backbone: backbones.Backbone, described: dict[str, Any], further: Sequence[Any] = ()) -> None:
        """Put a head on the backbone, and set what trains."""
        options, mode, outputs = self.options, self.options.effective_mode, len(described["names"])
        geometry = Preprocessing(
            backbone.spec["size"], options.resize, options.interpolation, options.crop_fraction, options.white_level
        )
        fresh = {"backbone": backbone.spec, "preprocessing": dataclasses.asdict(geometry), "mode": mode}
        self._blueprint = json.loads(json.dumps(fresh | described))
        self.hparams[self.names_option] = self.names
        mode = self.fact("mode")
        backbone.prepare_auxiliary_heads(outputs, trained=mode == "finetune")
        network = ImageNetwork(backbone, outputs, mode == "finetune" and self.uses_softmax, further)
        if further:
            self._blueprint["extras"] = json.loads(json.dumps([extra.spec for extra in network.extras]))
            network.used = list(self._blueprint.get("used", []))
        if mode == "lora":
            add_lora(network, options.lora_rank, options.lora_targets)
        elif mode != "finetune":
            network.train_only_top(options.refine_share if mode == "auto" else 0)
        self.network = network.to(self.building_device)
        self.ema.ends_with_best = self.probes

    def use_extras(self, used: list[int], reasons: list[str]) -> None:
        if self._blueprint is not None and self.network.extras:
            self.network.used, self._blueprint = list(used), self._blueprint | {"used": list(used), "reasons": reasons}

    @property
    def choice_of_features(self) -> str:
        reasons = (self._blueprint or {}).get("reasons")
        return f"By the probe's cross-validated loss, {'; '.join(reasons)}." if reasons else ""

    @property
    def uses_softmax(self) -> bool:
        return False

    def rebuild(self, blueprint: dict[str, Any]) -> None:
        if self._blueprint is not None and self.fitting and self._shape(self._blueprint) == self._shape(blueprint):
            self._blueprint = blueprint  # callbacks may already hold this network's parameters
            self.network.used = list(blueprint.get("used", []))
        else:
            further = [extras.described(spec) for spec in blueprint.get("extras", [])]
            self.assemble(backbones.rebuild(blueprint["backbone"]), blueprint, further)

    def set_extra_state(self, state: Tensor | dict[str, Any]) -> None:
        super().set_extra_state(state)
        # The weights that follow are those of the extras that their own probe chose.
        saved = state["blueprint"] if isinstance(state, dict) else json.loads(bytes(state.tolist()))
        if saved and self._blueprint and saved.get("extras") == self._blueprint.get("extras"):
            self.use_extras(saved.get("used", []), saved.get("reasons", []))

    @staticmethod
    def _shape(blueprint: dict[str, Any]) -> list[Any]:
        return [blueprint.get(key) for key in ("backbone", "names", "mode", "extras")]

    @property
    def probes(self) -> bool:
        return self.fact("mode") != "finetune"

    def is_probe_epoch(self, epoch: int) -> bool:
        return self.fact("mode") == "probe" or (self.probes and epoch == 0)

    def training_callbacks(self) -> list[TaskCallback]:
        own = [Probe(), EMA(), RenewReference(), ValidationTiming(), BatchNormWarmup(), KeepFreedMemory()]
        return [*super().training_callbacks(), *own]

    def setup(self, stage: str) -> None:
        if stage == "fit" and self._blueprint is None:
            self.adapt_to({})

    def epoch_label(self) -> str:
        return super().epoch_label() + (" (probe)" if self.is_probe_epoch(self.current_epoch) else "")

    @property
    def planned_epochs(self) -> float:
        """The Trainer's max_epochs, or else a length that suits the mode and the device and reaches max_steps."""
        trainer = self.trainer
        if not (self.open_ended and trainer.max_epochs in (1000, -1)):
            return trainer.max_epochs if trainer.max_epochs not in (None, -1) else math.inf
        usual = self.probes + _DEFAULT_EPOCHS
        if self.fact("mode") == "auto" and trainer.strategy.root_device.type == "cpu":
            usual = 1 if self._probe_leaves_little_to_learn else 1 + _REFINING_EPOCHS_ON_CPU
        steps = -(-trainer.num_training_batches // trainer.accumulate_grad_batches)
        return max(usual, math.ceil(trainer.max_steps / steps)) if math.isfinite(steps) else usual

    @property
    def _probe_leaves_little_to_learn(self) -> bool:
        return False

    def reason_to_stop(self, epochs_done: int) -> str | None:
        if epochs_done == 0 or epochs_done == self.trainer.max_epochs:
            return None
        if self.fact("mode") == "probe":
            return "the probe is solved"
        if self.fact("mode") == "auto" and self.best and self.best["scores"][self.monitor] == self.perfect_score:
            return f"{self.monitor} cannot get any better"
        if epochs_done >= self.planned_epochs == 1:
            return "the probe fits the training photos, so refining would gain little; --trainer.max_epochs 3 tries it"
        if epochs_done >= self.planned_epochs:
            return f"{epochs_done} epochs is the default for this mode and device; --trainer.max_epochs sets another"
        return super().reason_to_stop(epochs_done)

    def configure_optimizers(self) -> Any:
        options = self.options
        layers = set(self.modules()) - set(self.network.extras.modules())
        self._batch_normalised = any(isinstance(layer, nn.BatchNorm2d) for layer in layers)
        rate = options.peak_rate(self._batch_normalised)
        optimizer = make_optimizer(options.optimizer, self.parameters(), rate, options.momentum, options.weight_decay)
        return RateSchedule(optimizer, self, self._rate).every_step()

    def _rate(self, epoch: int, batch_idx: int) -> float:
        if self.is_probe_epoch(epoch):
            return 0.0
        options, epochs = self.options, max(self.planned_epochs - self.probes, 1)
        factor = rate_factor(
            options.schedule, epoch - self.probes, batch_idx, self.trainer.num_training_batches, epochs
        )
        if options.lr is None and self.network.uses_patches:
            factor *= _RATE_WITH_PATCHES
        return options.peak_rate(self._batch_normalised) * factor

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if self.probing:
            return
        if gradient_clip_val is None and self.probes:
            gradient_clip_val = _REFINING_GRADIENT_NORM
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def on_train_start(self) -> None:
        # A probed head fits the features as they are, and batch statistics or dropout would shift them.
        self.train().network.backbone.train(not self.probes)
        unread = self.global_step == 0 or any(self.fact(key) is None for key in self.fitted_facts)
        if unread and not self._labels_known:
            targets = loaders.training_targets(self.trainer, self.preprocessing.size, self._checked)
            self.adapt_to({"labels": self._labels_of(targets)})
        if self.probes and self.current_epoch == 0 and in_trial(self.trainer):
            probe_for_trial(self.trainer, self)

    def unpack(self, batch: Batch) -> tuple[Tensor, Tensor | None, Tensor | None]:
        images, targets, index = unpack(batch)
        # Loaders give channels last, for which MPS's batch norm has wrong gradients.
        layout = torch.channels_last if self.device.type in ("cpu", "cuda") else torch.contiguous_format
        return images.contiguous(memory_format=layout), targets, index

    def labelled(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return a batch's images, its targets as `_loss` takes them, and each sample's place in its split."""
        images, targets, index = self.unpack(batch)
        return images, self._encode(self._checked(loaders.required(targets))), index

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        if self.probing:
            return self._sit_out()
        images, encoded, _ = self.labelled(batch)
        images, mixed = self._mix(images, encoded)
        try:
            outputs, auxiliary = self.network.with_auxiliary(images)
        except ValueError as error:
            if len(images) > 1:
                raise
            raise UserError("This backbone's batch norm cannot train on one image. Raise --data.batch_size.") from error
        loss = self._loss(outputs, mixed)
        self.track({"loss": loss} | self._batch_metrics(outputs.detach(), encoded), len(images))
        return sum((weight * self._loss(extra.float(), mixed) for weight, extra in auxiliary), loss)

    def pipeline_step(self, batch: Batch, train_on: Callable[..., dict[str, Tensor]]) -> Tensor:
        """What `PipelineStrategy` calls in the place of `training_step`."""
        if self.probing:
            return self._sit_out()
        images, encoded, _ = self.labelled(batch)
        images, mixed = self._mix(images, encoded)
        metrics = train_on([images], [mixed, encoded], self.step_metrics)
        self.track(metrics, len(images) * counts_samples(self.trainer))
        return metrics["loss"].clone().requires_grad_()

    def _sit_out(self) -> Tensor:
        self.track({}, 0)
        return self.network.head.bias.sum() * 0  # DDP and the gradient scaler need a backward pass

    def step_metrics(self, outputs: Tensor, mixed: Tensor, encoded: Tensor) -> dict[str, Tensor]:
        return {"loss": self._loss(outputs, mixed)} | self._batch_metrics(outputs.detach(), encoded)

    def on_validation_start(self) -> None:
        self.fact("names")  # says so if there is no network yet
        self._outputs.clear()

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        images, targets, index = self.unpack(batch)
        # A run's metrics are to be those that `predict` and the exports give, whatever precision trains it.
        with torch.autocast(self.device.type, enabled=False) if self.fitting else contextlib.nullcontext():
            parts, targets = self.network.with_embedding(images), self._checked(loaders.required(targets))
        if counts_samples(self.trainer):
            self._outputs[dataloader_idx].add(with_groups(torch.cat(parts, 1), batch), targets, index)

    def on_validation_epoch_end(self) -> None:
        for place in range(len(evaluation_batches(self.trainer))):
            collector = self._outputs.pop(place, Collector())
            if self.scoring and collector.in_use():
                self._record_split(*collector.gathered(), place)
            collector.clear()

    def _record_split(self, values: Tensor, targets: Tensor, index: Tensor, dataloader_idx: int) -> None:
        count, targets = len(self.fact("names")), self._checked(targets)
        outputs, embeddings, groups = values[:, :count].clone(), values[:, count:-1], values[:, -1].long()
        if not outputs.isfinite().all():
            raise diverged(f"The network's outputs are not finite after step {self.global_step}")
        novelty, calibrates = self.novelty(embeddings), self.fitting and dataloader_idx == 0
        if calibrates:
            limit = None if novelty is None else conformal_bound(novelty, _FAMILIAR, or_largest=True)
            self.calibration = self.calibration | {"unfamiliar_above": limit} | self._calibrated(outputs, targets)
            self.held_out = (embeddings, self._encode(targets), index)
        stage = "test" if self.trainer.testing else "val"
        metrics, details, review = self._evaluate(outputs, targets, stage)
        ratios = {name: ratio for name, ratio in self._ratios(outputs, targets).items() if name in metrics}
        details |= {f"{stage}/{name}": value for name, value in error_bars(ratios, groups).items()}
        if novelty is not None and (limit := self.calibration.get("unfamiliar_above")) is not None:
            details[f"{stage}/unfamiliar"] = float((novelty > limit).double().mean())
        self.record(metrics, details, review | {"index": index}, dataloader_idx)
        if calibrates and self.improved:
            self._best_calibration = self.calibration

    on_test_start, test_step, on_test_epoch_end = on_validation_start, validation_step, on_validation_epoch_end

    def on_fit_end(self) -> None:
        if self.ema.shows_best:
            self.calibration = self._best_calibration
        super().on_fit_end()

    def on_test_end(self) -> None:
        self._warn(self.last_metrics, self.last_review, "test")

    def novelty(self, embeddings: Tensor) -> Tensor | None:
        """Return None for a model with no reference, as one from the first release or from an import has none."""
        if (reference := self.calibration.get("reference")) is None:
            return None
        if self._novelty is None or self._novelty.reference is not reference:
            self._novelty = Novelty(reference, self.network.embedding_blocks)
        return self._novelty(embeddings)

    def warnings_about(self, scores: Metrics, review: dict[str, Any], stage: str) -> list[str]:
        return verdicts.against_baseline(self, scores, stage, self.monitor.removeprefix("val/"))

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Return probabilities [B, classes], or predictions [B, targets] in the user's units."""
        self.fact("names")  # says so if there is no network yet
        outputs, embeddings = self.network.with_embedding(self.unpack(batch)[0])
        self.batch_novelty = self.novelty(embeddings)
        return self.answers(outputs)

    @torch.no_grad()
    def predict(self, images: Photo | Sequence[Photo]) -> Any:
        """Return a dictionary with the columns of `lightning predict`, or for a list of photos a list of them.

        Args:
            images: A path, an open file, a Pillow image or an RGB array [height, width, 3], or a list of them.
        """
        several = isinstance(images, list | tuple | Iterator) or getattr(images, "ndim", 0) == 4
        photos: list[Any] = list(images) if several else [images]  # type: ignore[arg-type]
        rows, prepared, starts = [], self.preprocessing, range(0, len(photos), _PHOTOS_AT_ONCE)
        with evaluating(self):
            for start in progress(starts, "Predicting", len(starts), "batch"):
                some, self.batch_novelty = photos[start : start + _PHOTOS_AT_ONCE], None
                answers = self.predict_step({"image": torch.stack([*map(prepared, some)]).to(self.device)}, 0)
                paths = [os.fspath(photo) if isinstance(photo, str | os.PathLike) else None for photo in some]
                columns = predictions.columns_of(self, paths, answers.cpu(), self.batch_novelty)
                rows += [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return rows if several else rows[0]

    def _from_pixels(self, images: Tensor) -> Tensor:
        self.fact("names")  # says so if there is no network yet
        loaders.require_pixels(images, self.fitting)
        return self.network(images)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[ENTRY] |= {
            "features": self.features.state(),
            "patches": self.patches.state(),
            "calibration": self.calibration,
            "best_calibration": self._best_calibration if self.probes else {},
            "suspects": self.suspects,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        checkpoint["state_dict"] = for_module(self, self._current_names(checkpoint["state_dict"]))
        self.ema.rename(self._current_names)
        entry = own_entry(checkpoint)
        self.calibration, self._best_calibration = entry.get("calibration", {}), entry.get("best_calibration", {})
        self.suspects = entry.get("suspects")
        if "patches" not in entry and (saved := entry.get("features")):  # the first release kept no groups
            entry = entry | {"features": [with_groups(saved[0], {}), *saved[1:]]}
        for name, collector in (("features", self.features), ("patches", self.patches)):
            collector.clear()
            if self.fitting and self.trainer.is_global_zero and (saved := entry.get(name)):
                collector.add(*saved)

    def _current_names(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        for name, backbone in self.named_modules():
            if isinstance(backbone, backbones.Backbone):
                prefix = f"{name}.model."
                inner = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
                weights = {key: value for key, value in weights.items() if not key.startswith(prefix)}
                weights |= {prefix + key: value for key, value in backbone.current_names(inner).items()}
        return weights

    def parts_to_shard(self) -> list[nn.Module]:
        return blocks_of(self.network)

    def layered(self, micro_batch_size: int, length: int | None = None) -> "LayeredModel":
        """Return the network as a chain of layers, with a microbatch of noise, for `schedule_model.profile`."""
        from lit_tasks.vision.layered import layered

        if length is not None:
            raise UserError("--sequence_length does not apply to images. Their side is --model.image_size.")
        if self._blueprint is None:
            options = self.options
            if options.init_from is None:
                backbone = backbones.create(options.backbone, False, None, options.image_size)  # any weights will do
            else:
                backbone = self._source(options.init_from).network.merged().backbone.requires_grad_(True)
            names = self.hparams.get(self.names_option) or [str(number) for number in range(_OUTPUTS_WITHOUT_DATA)]
            self.assemble(backbone, {"names": names, "multi_label": False})
        if self.network.used:
            raise UserError(f"{_ONE_CHAIN}, and this model has extras beside it. Train with --model.extra_features [].")
        return layered(self.network, not self.probes, self.names_option == "classes", micro_batch_size)

    def check_pipeline(self) -> None:
        if self._blueprint is not None and self.network.extras and not self.network.used:
            if self.options.extra_features or self.trainer.ckpt_path:
                raise UserError(f"{_ONE_CHAIN}, with no extras beside it. Start a run with --model.extra_features [].")
            say(f"{_ONE_CHAIN}, so the probe has no --model.extra_features to choose among.")
            self.network.drop_extras()
            del self._blueprint["extras"]
        if not self.probes and getattr(self.network.backbone.model, "aux_logits", False):
            raise UserError(
                f"{_ONE_CHAIN}, so it cannot train this backbone's auxiliary heads. "
                "Use --model.mode auto or lora from pretrained weights, or another backbone."
            )

    def export(
        self,
        format: str,
        output: Path,
        checkpoint: Path | None = None,
        opset: int | None = None,
        input: str | Path | None = None,
    ) -> list[Path]:
        check_choice("format", format, self.export_formats)
        return exports.write(self, format, output_path(output), checkpoint, opset, input)
