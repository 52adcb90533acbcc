"""What classification and regression share: a backbone, a head, and the ways to train them."""

import dataclasses
import json
from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn

from lit_tasks.errors import UserError, check_choice
from lit_tasks.runtime import private
from lit_tasks.runtime.averaging import Shadows
from lit_tasks.runtime.checkpoint import ENTRY, own_entry, plain
from lit_tasks.runtime.console import say
from lit_tasks.runtime.task import Scores, Task
from lit_tasks.runtime.weights import for_module
from lit_tasks.vision import backbones, exports
from lit_tasks.vision.batches import Batch, Collector, Labels, unpack
from lit_tasks.vision.lora import add_lora
from lit_tasks.vision.network import ImageNetwork
from lit_tasks.vision.optimization import make_optimizer, rate_factor
from lit_tasks.vision.options import Options
from lit_tasks.vision.preprocessing import Preprocessing
from lit_tasks.vision.probe import fit_probe

_BACKBONE = "network.backbone.model."
_DEFAULT_EPOCHS = 10
_REFINING_EPOCHS_ON_CPU = 2
# The first gradients through a probed head are large, and unclipped they undo more than a short run can mend.
_REFINING_GRADIENT_NORM = 1.0


class ImageTask(Task):
    """The base of `ImageClassifier` and `ImageRegressor`.

    The network is built once the data has named the classes or targets. In every mode but "finetune", the first
    epoch is the probe: its steps only cache features, and the head is solved after the last of them.
    """

    free_options = Task.free_options | {"pretrained", "backbone_weights", "init_from"}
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
        image_size: int | None = None,
        resize: str = "stretch",
        interpolation: str = "bicubic",
        crop_fraction: float = 1.0,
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
            image_size: The side of the network's input; by default the backbone's own.
            resize: "stretch" or "pad" the whole photo, or "crop" its centre.
            interpolation: "bicubic", "bilinear", or "nearest" as jetson-inference samples.
            crop_fraction: The share of the short side that "crop" keeps.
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
            ema_decay: Validate and save a running average of the weights, with this decay.
            patience: Stop after this many epochs without a better validation score.
        """
        given = locals()
        super().__init__(patience)
        self.options = Options(
            **{field.name: plain(given[field.name], field.name) for field in dataclasses.fields(Options)}
        )
        self.network: ImageNetwork
        self._blueprint: dict[str, Any] | None = None
        self._features, self._outputs = Collector(), Collector()
        self._shadows = Shadows(self)
        self._peak_rate = 0.0

    @abstractmethod
    def _describe(self, labels: Labels | None) -> dict[str, Any]:
        """Return the `names` of the outputs, and whatever else gives them their meaning."""

    @abstractmethod
    def _encode(self, targets: Tensor) -> Tensor:
        """Turn a batch's targets into floats [B, K], as `_loss` takes them."""

    @abstractmethod
    def _loss(self, outputs: Tensor, encoded: Tensor) -> Tensor: ...

    @abstractmethod
    def _figures(self, outputs: Tensor, encoded: Tensor) -> dict[str, Tensor]:
        """Return the batch means that are tracked beside the training loss."""

    @abstractmethod
    def _judge(self, outputs: Tensor, targets: Tensor, stage: str) -> tuple[Scores, Scores, dict[str, Any]]:
        """Score a whole split on the CPU, for `record`."""

    @abstractmethod
    def answers(self, outputs: Tensor) -> Tensor:
        """Turn the network's outputs into probabilities, or into numbers in the user's units."""

    def _mix(self, images: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        return images, encoded

    def _strata(self, encoded: Tensor) -> Tensor:
        return encoded.new_zeros(len(encoded), dtype=torch.long)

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

    def adapt_to(self, labels: Labels | None) -> None:
        """Build the network for the training data, or check that the one already built fits it."""
        if self._blueprint is not None and labels is None:
            return
        described = self._describe(labels)
        if self._blueprint is not None:
            self._blueprint = self._blueprint | described | {key: self.fact(key) for key in self.fitted_facts}
            self.hparams[self.names_option] = self.names
            return
        options = self.options
        if options.init_from is None:
            backbone = backbones.create(
                options.backbone, options.pretrained, options.backbone_weights, options.image_size
            )
            self.assemble(backbone, described)
        else:
            self._inherit(options.init_from, described)

    def _inherit(self, path: str, described: dict[str, Any]) -> None:
        from lit_tasks.vision.importing import open_any

        source = open_any(Path(path))
        network = source.network.merged()
        spec = network.backbone.spec
        if self.options.image_size not in (None, spec["size"]):
            raise UserError(f"--model.image_size must stay {spec['size']}, as in --model.init_from {path}.")
        same_head = source.head_facts == self.head_facts and all(
            source.fact(k) == described[k] for k in self.head_facts
        )
        if same_head:
            described = described | {key: source.fact(key) for key in self.fitted_facts}
        self.assemble(network.backbone.requires_grad_(True), described)
        if same_head:
            self.network.head.load_state_dict(network.head.state_dict())
        say(f"Starting from the '{spec['name']}' backbone of {path}, with {'its' if same_head else 'a new'} head.")

    def assemble(self, backbone: backbones.Backbone, described: dict[str, Any]) -> None:
        """Put a head on the backbone, and set what trains."""
        options, mode, outputs = self.options, self.options.effective_mode, len(described["names"])
        geometry = Preprocessing(backbone.spec["size"], options.resize, options.interpolation, options.crop_fraction)
        fresh = {"backbone": backbone.spec, "preprocessing": dataclasses.asdict(geometry), "mode": mode}
        self._blueprint = json.loads(json.dumps(fresh | described))
        self.hparams[self.names_option] = self.names
        mode = self.fact("mode")
        backbone.prepare_auxiliary_heads(outputs, trained=mode == "finetune")
        network = ImageNetwork(backbone, outputs, rectified=mode == "finetune" and self._uses_softmax)
        if mode == "lora":
            add_lora(network, options.lora_rank, options.lora_targets)
        elif mode != "finetune":
            network.train_only_top(options.refine_share if mode == "auto" else 0)
        self.network = network.to(self.device)

    @property
    def _uses_softmax(self) -> bool:
        return False

    def rebuild(self, blueprint: dict[str, Any]) -> None:
        if self._blueprint is not None and self.resuming and self._shape(self._blueprint) == self._shape(blueprint):
            self._blueprint = blueprint  # callbacks may already hold this network's parameters
        else:
            self.assemble(backbones.rebuild(blueprint["backbone"]), blueprint)

    @staticmethod
    def _shape(blueprint: dict[str, Any]) -> list[Any]:
        return [blueprint[key] for key in ("backbone", "names", "mode")]

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.trainer.precision in ("16-true", "bf16-true", "64-true"):
            raise UserError(
                f"--trainer.precision {self.trainer.precision} is not supported; use 32, 16-mixed or bf16-mixed."
            )
        if stage != "fit":
            return
        self.adapt_to(None)  # our data modules have done this already, with their labels
        self._features.clear()
        if self.trainer.global_step == 0:
            self._shadows.reset()
        self._shadows.show_training_weights()  # the same Trainer may be going on after an earlier fit
        if self._probes and any(isinstance(callback, WeightAveraging) for callback in self.trainer.callbacks):  # type: ignore[attr-defined]
            raise UserError("Lightning's WeightAveraging would average the probe away. Use --model.ema_decay.")

    @property
    def _probes(self) -> bool:
        return self.fact("mode") != "finetune"

    def is_probe_epoch(self, epoch: int) -> bool:
        return self.fact("mode") == "probe" or (self._probes and epoch == 0)

    def epoch_label(self) -> str:
        return super().epoch_label() + (" (probe)" if self.is_probe_epoch(self.current_epoch) else "")

    @property
    def planned_epochs(self) -> int:
        """The Trainer's max_epochs, or a length that suits the mode and the device when that is open."""
        limit = self.trainer.max_epochs
        if limit not in (None, -1, private.FALLBACK_MAX_EPOCHS):
            return int(limit or 0)
        if self.fact("mode") == "auto" and self.trainer.strategy.root_device.type == "cpu":
            return 1 if self._probe_leaves_little_to_learn else 1 + _REFINING_EPOCHS_ON_CPU
        return self._probes + _DEFAULT_EPOCHS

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

    def configure_optimizers(self) -> torch.optim.Optimizer:
        options = self.options
        self._peak_rate = options.peak_rate(any(isinstance(layer, nn.BatchNorm2d) for layer in self.modules()))
        return make_optimizer(options.optimizer, self.parameters(), options.momentum, options.weight_decay)

    def on_train_start(self) -> None:
        super().on_train_start()
        # A probed head fits the features as they are, and batch statistics or dropout would shift them.
        self.train().network.backbone.train(not self._probes)

    def _unpack(self, batch: Batch) -> tuple[Tensor, Tensor | None, Tensor | None]:
        images, targets, index = unpack(batch)
        fast = self.device.type in ("cpu", "cuda")
        return images.contiguous(memory_format=torch.channels_last) if fast else images, targets, index

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, targets, index = self._unpack(batch)
        assert targets is not None
        encoded = self._encode(targets)
        if self.is_probe_epoch(self.current_epoch):
            with torch.no_grad():
                self._features.add(self.network.features(images), encoded, index)
            if self.trainer.is_last_batch:
                self._solve_probe()
                self._features.clear()
            return self.network.head.bias.sum() * 0  # DDP and the gradient scaler need a backward pass
        self._set_rate(batch_idx)
        images, mixed = self._mix(images, encoded)
        outputs, auxiliary = self.network.with_auxiliary(images)
        loss = self._loss(outputs, mixed)
        self.track({"loss": loss} | self._figures(outputs.detach(), encoded), len(images))
        return sum((weight * self._loss(extra.float(), mixed) for weight, extra in auxiliary), loss)

    def _set_rate(self, batch_idx: int) -> None:
        epoch, epochs = self.current_epoch - self._probes, max(self.planned_epochs - self._probes, 1)
        factor = rate_factor(self.options.schedule, epoch, batch_idx, self.trainer.num_training_batches, epochs)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self._peak_rate * factor
        if self.options.from_scratch:
            self.network.hasten_statistics(self.global_step)

    def _solve_probe(self) -> None:
        features, encoded, _ = (part.to(self.device) for part in self._features.gathered())
        if not features.isfinite().all():
            raise self._diverged("The backbone's features are not finite")
        head = self.network.head
        # Separate outputs share a mean, which must not weaken each of them against the penalty.
        separate = 1 if self._uses_softmax else head.out_features
        with torch.autocast(self.device.type, enabled=False):
            with torch.enable_grad():
                solution = fit_probe(
                    features, encoded, self._strata(encoded), lambda *pair: self._loss(*pair) * separate
                )
            with torch.no_grad():
                for parameter, value in zip((head.weight, head.bias), solution, strict=True):
                    parameter.copy_(self.trainer.strategy.broadcast(value.cpu()))
                outputs = head(features)
                self._tally.reset()
                self.track({"loss": self._loss(outputs, encoded)} | self._figures(outputs, encoded), len(features))

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.is_probe_epoch(self.current_epoch):
            optimizer.zero_grad(set_to_none=True)

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if self.is_probe_epoch(self.current_epoch):
            return
        if gradient_clip_val is None and self._probes:
            gradient_clip_val = _REFINING_GRADIENT_NORM
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        if self.options.ema_decay is not None and not self.is_probe_epoch(self.current_epoch):
            self._shadows.update_average(self.options.ema_decay)

    def on_validation_start(self) -> None:
        self._outputs.clear()
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            if self._features.in_use():
                self._solve_probe()  # a limit or a validation interval has cut into the probe's epoch
            self._shadows.show_average()

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        images, targets, index = self._unpack(batch)
        assert targets is not None
        self._outputs.add(self.network(images), targets, index)

    def on_validation_epoch_end(self) -> None:
        outputs, targets, index = self._outputs.gathered()
        self._outputs.clear()
        if not outputs.isfinite().all():
            raise self._diverged(f"The network's outputs are not finite after step {self.global_step}")
        scores, details, review = self._judge(outputs, targets, "test" if self.trainer.testing else "val")
        self.record(scores, details, review | {"index": index})
        if self.trainer.state.fn == "fit":
            if self.improved and self._probes:
                self._shadows.keep_as_best()
            self._shadows.show_training_weights()

    def on_test_start(self) -> None:
        self._outputs.clear()

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def predict_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return probabilities [B, classes], or predictions [B, targets] in the user's units."""
        return self.answers(self.network(self._unpack(batch)[0]))

    def on_train_end(self) -> None:
        if not self._validated and self._features.in_use():
            self._solve_probe()

    def on_fit_end(self) -> None:
        self._shadows.show_best()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[ENTRY]["shadows"] = self._shadows.save(checkpoint["state_dict"])
        checkpoint[ENTRY]["features"] = self._features.state()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        entry = own_entry(checkpoint)
        weights = self._current_names(checkpoint["state_dict"])
        self._shadows.reset()
        if self.resuming and "shadows" in entry:
            renamed = {role: self._current_names(part) for role, part in entry["shadows"]["weights"].items()}
            self._shadows.load(weights, entry["shadows"] | {"weights": renamed})
            if entry["features"] and self.trainer.is_global_zero:
                self._features.add(*entry["features"])
        checkpoint["state_dict"] = for_module(self, weights)

    def _current_names(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        inner = {key.removeprefix(_BACKBONE): value for key, value in weights.items() if key.startswith(_BACKBONE)}
        outer = {key: value for key, value in weights.items() if not key.startswith(_BACKBONE)}
        return outer | {_BACKBONE + key: value for key, value in self.network.backbone.current_names(inner).items()}

    def export(self, format: str, output: Path, checkpoint: Path | None = None, opset: int | None = None) -> list[Path]:
        check_choice("format", format, self.export_formats)
        return exports.write(self, format, Path(output), checkpoint, opset)
