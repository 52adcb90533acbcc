"""What classification and regression share: a backbone and a head, built, saved and exported."""

import dataclasses
import json
from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn

from lit_tasks.checkpoint import ENTRY, own_entry, plain
from lit_tasks.console import say
from lit_tasks.errors import UserError, check_choice
from lit_tasks.task import Task
from lit_tasks.training.ema import EMAWeights
from lit_tasks.vision import backbones
from lit_tasks.vision.batches import Collector, Labels
from lit_tasks.vision.blocks import blocks_of
from lit_tasks.vision.formats import exports
from lit_tasks.vision.lora import add_lora
from lit_tasks.vision.network import ImageNetwork
from lit_tasks.vision.options import Options
from lit_tasks.vision.preprocessing import Preprocessing
from lit_tasks.weights import for_module

if TYPE_CHECKING:
    from schedule_model import LayeredModel

_BACKBONE = "network.backbone.model."


class ImageTask(Task):
    """An image task's options, network and checkpoint. `ImageTraining` adds the steps.

    The network is built once the data has named the classes or targets.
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
        self.ema = EMAWeights(self)

    @abstractmethod
    def _describe(self, labels: Labels | None) -> dict[str, Any]:
        """Return the `names` of the outputs, and whatever else gives them their meaning."""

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
        if source.preprocessing != self.preprocessing:
            say(f"Warning: {path} was trained with {source.preprocessing}, and this run uses {self.preprocessing}.")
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
        self.network = network.to(self.building_device)

    @property
    def _uses_softmax(self) -> bool:
        return False

    def rebuild(self, blueprint: dict[str, Any]) -> None:
        if self._blueprint is not None and self.fitting and self._shape(self._blueprint) == self._shape(blueprint):
            self._blueprint = blueprint  # callbacks may already hold this network's parameters
        else:
            self.assemble(backbones.rebuild(blueprint["backbone"]), blueprint)

    @staticmethod
    def _shape(blueprint: dict[str, Any]) -> list[Any]:
        return [blueprint[key] for key in ("backbone", "names", "mode")]

    @property
    def _probes(self) -> bool:
        return self.fact("mode") != "finetune"

    def is_probe_epoch(self, epoch: int) -> bool:
        return self.fact("mode") == "probe" or (self._probes and epoch == 0)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[ENTRY]["shadows"] = self.ema.save(checkpoint["state_dict"])
        checkpoint[ENTRY]["features"] = self._features.state()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        entry = own_entry(checkpoint)
        weights = self._current_names(checkpoint["state_dict"])
        self.ema.reset()
        if self.fitting and "shadows" in entry:
            renamed = {role: self._current_names(part) for role, part in entry["shadows"]["weights"].items()}
            self.ema.load(weights, entry["shadows"] | {"weights": renamed})
            if entry["features"] and self.trainer.is_global_zero:
                self._features.add(*entry["features"])
        checkpoint["state_dict"] = for_module(self, weights)

    def _current_names(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        inner = {key.removeprefix(_BACKBONE): value for key, value in weights.items() if key.startswith(_BACKBONE)}
        outer = {key: value for key, value in weights.items() if not key.startswith(_BACKBONE)}
        return outer | {_BACKBONE + key: value for key, value in self.network.backbone.current_names(inner).items()}

    def parts_to_shard(self) -> list[nn.Module]:
        return blocks_of(self.network)

    def layered(self, micro_batch_size: int, length: int | None = None) -> "LayeredModel":
        """Return the network as a chain of layers, with a microbatch of noise, for `schedule_model.profile`."""
        from lit_tasks.vision.layered import layered

        return layered(self, micro_batch_size, length)

    def check_pipeline(self) -> None:
        if not self._probes and getattr(self.network.backbone.model, "aux_logits", False):
            raise UserError(
                "A pipeline is one chain of layers, so it cannot train this backbone's auxiliary heads. "
                "Use --model.mode auto or lora from pretrained weights, or another backbone."
            )

    def weight_copies(self) -> list[dict[str, Tensor]]:
        return self.ema.copies()

    def export(self, format: str, output: Path, checkpoint: Path | None = None, opset: int | None = None) -> list[Path]:
        check_choice("format", format, self.export_formats)
        return exports.write(self, format, Path(output), checkpoint, opset)
