"""Single- and multi-label image classification."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms import v2

from lit_tasks.checkpoint import own_entry
from lit_tasks.console import say
from lit_tasks.errors import UserError, check_range, listed
from lit_tasks.task import Metrics
from lit_tasks.vision.batches import Classes, Labels
from lit_tasks.vision.formats.jetson import placeholder_names
from lit_tasks.vision.metrics import multi_label_metrics, single_label_metrics, top_k_accuracy
from lit_tasks.vision.training import ImageTraining


class ImageClassifier(ImageTraining):
    """Classify photos. Calling it gives logits [B, classes] for RGB images, uint8 or from 0 to 1."""

    default_datamodule = "datamodules.ImageFolderDataModule"
    export_formats = ("onnx", "safetensors", "state-dict", "jetson")
    baseline_name = "Always the commonest answer"
    higher_is_better = True
    inferred_options = frozenset({"classes", "image_size"})
    names_option = "classes"
    head_facts = ("names", "multi_label")
    perfect_score = 1.0

    def __init__(
        self,
        backbone: str = "facebook/dinov2-small",
        *,
        classes: list[str] | None = None,
        balance_classes: bool = False,
        label_smoothing: float = 0.0,
        mixup: float = 0.0,
        cutmix: float = 0.0,
        top_k: int = 5,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            backbone: torchvision/NAME, timm/NAME, a Hugging Face OWNER/NAME, or a folder that holds such a model.
            classes: The order of the outputs; by default the data's class names in code-point order.
            balance_classes: Weight the loss so that every class counts alike, and pick the best by mean recall.
            label_smoothing: The share of each label that is spread over all the classes.
            mixup: Mixup's alpha; 0 is off.
            cutmix: CutMix's alpha; 0 is off. With both on, each batch gets one of them.
            top_k: Also report top-k accuracy for this k.
        """
        super().__init__(backbone, **kwargs)
        check_range("model.label_smoothing", label_smoothing, 0, 1, "[)")
        check_range("model.mixup", mixup, 0)
        check_range("model.cutmix", cutmix, 0)
        check_range("model.top_k", top_k, 1)
        if classes is not None and len(set(classes)) != len(classes):
            raise UserError(f"--model.classes names a class twice: {listed(classes)}.")
        if self.options.mode == "probe" and (mixup or cutmix):
            raise UserError("--model.mode probe sees each photo once and unchanged, so it takes no mixup or cutmix.")
        self._balanced, self._smoothing, self._top_k = balance_classes, label_smoothing, top_k
        self._mixers = [kind(alpha=alpha) for kind, alpha in ((v2.MixUp, mixup), (v2.CutMix, cutmix)) if alpha]
        self._class_weights: Tensor | None = None

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the outputs."""
        return self.names

    @property
    def multi_label(self) -> bool:
        return bool(self.fact("multi_label"))

    @property
    def monitor(self) -> str:
        if self.multi_label:
            return "val/f1"  # accuracy over cells is high for a model that never says anything
        return "val/balanced_accuracy" if self._balanced else "val/accuracy"

    @property
    def headline_metrics(self) -> list[str]:
        if self.multi_label:
            return ["f1", "accuracy", "exact_match", "loss"]
        # Top-k is always perfect unless there are more than k classes.
        top_k = [f"top{self._top_k}_accuracy"] if 1 < self._top_k < len(self.names) else []
        return ["accuracy", *top_k, "balanced_accuracy", "loss"]

    @property
    def _uses_softmax(self) -> bool:
        return not self.multi_label

    @property
    def _probe_leaves_little_to_learn(self) -> bool:
        probed = [row.get("train/accuracy", 0) for row in self.history if row["epoch"] == 0]
        return not self.multi_label and bool(probed) and probed[-1] >= 0.99

    def name_classes(self, names: list[str]) -> None:
        """Give names to the classes of a file that stored none. Its trainer numbered the folders in this order."""
        if self._blueprint is not None and self.names == placeholder_names(len(names)) != names:
            say(f"The checkpoint has no class names, so they are taken from the data: {listed(names)}.")
            self._blueprint = self._blueprint | {"names": names}
            self.hparams["classes"] = names

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        entry = own_entry(checkpoint)
        saved, own = entry["blueprint"], self._blueprint
        if own is not None and saved["frequencies"] is None:
            # An imported file knows less about its classes than the data has told this task.
            if saved["names"] == placeholder_names(len(own["names"])):
                saved = saved | {"names": own["names"]}
                checkpoint["hyper_parameters"] = checkpoint["hyper_parameters"] | {"classes": own["names"]}
            if saved["names"] == own["names"]:
                entry["blueprint"] = saved | {"frequencies": own["frequencies"]}
        super().on_load_checkpoint(checkpoint)

    def _describe(self, labels: Labels | None) -> dict[str, Any]:
        if labels is None:
            names = self.hparams.get("classes")
            if names is None or self._balanced:
                raise UserError("Without an ImageFolderDataModule, give `classes`, and leave `balance_classes` off.")
            return {"names": names, "multi_label": False, "frequencies": None}
        if not isinstance(labels, Classes):
            raise UserError("ImageClassifier needs datamodules.ImageFolderDataModule, which reads label tables too.")
        self.name_classes(labels.names)
        names = self.names if self.blueprint else self.hparams.get("classes") or labels.names
        if set(names) != set(labels.names):
            raise UserError(
                f"The model's classes differ from the training data's. Only in the model: "
                f"[{listed(sorted(set(names) - set(labels.names)))}]. Only in the data: "
                f"[{listed(sorted(set(labels.names) - set(names)))}]. "
                "--model.init_from CHECKPOINT carries a backbone over to other classes."
            )
        many = labels.multi_label
        if self.blueprint and many != self.multi_label:
            raise UserError(f"This model needs --data.multi_label {str(self.multi_label).lower()}.")
        shares = {name: count / labels.images for name, count in zip(labels.names, labels.counts, strict=True)}
        return {"names": names, "multi_label": many, "frequencies": [shares[name] for name in names]}

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._balanced:
            share = torch.tensor(self.fact("frequencies"), device=self.device)
            self._class_weights = (1 - share).clamp(min=1e-3) / share if self.multi_label else 1 / (share * len(share))

    def _encode(self, targets: Tensor) -> Tensor:
        if self.multi_label:
            return targets.float()
        # one_hot checks its input's range on the host.
        return (targets[:, None] == torch.arange(self.network.head.out_features, device=targets.device)).float()

    def _strata(self, encoded: Tensor) -> Tensor:
        return super()._strata(encoded) if self.multi_label else encoded.argmax(1)

    def _mix(self, images: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        if not self._mixers:
            return images, encoded
        mixer = self._mixers[int(torch.randint(len(self._mixers), ()))]
        return mixer(images if images.is_floating_point() else images / 255, encoded)

    def _loss(self, outputs: Tensor, encoded: Tensor) -> Tensor:
        if self.multi_label:
            smoothed = encoded * (1 - self._smoothing) + self._smoothing / 2
            return functional.binary_cross_entropy_with_logits(outputs, smoothed, pos_weight=self._class_weights)
        return functional.cross_entropy(outputs, encoded, self._class_weights, label_smoothing=self._smoothing)

    def _batch_metrics(self, outputs: Tensor, encoded: Tensor) -> dict[str, Tensor]:
        if self.multi_label:
            return {"accuracy": ((outputs > 0) == (encoded > 0.5)).float().mean()}
        classes = encoded.argmax(1)
        return {
            "accuracy": top_k_accuracy(outputs, classes, 1),
            "top5_accuracy": top_k_accuracy(outputs, classes, 5),
        }

    def _score(self, logits: Tensor, targets: Tensor) -> tuple[Metrics, dict[str, Any]]:
        if self.multi_label:
            return multi_label_metrics(logits.double(), targets)
        return single_label_metrics(logits.double(), targets, self._top_k)

    def _evaluate(self, outputs: Tensor, targets: Tensor, stage: str) -> tuple[Metrics, Metrics, dict[str, Any]]:
        result, review = self._score(outputs, targets)
        details = {
            f"{stage}/{score}/{name}": value
            for score in ("precision", "recall")
            for name, value in zip(self.names, review[score].tolist(), strict=True)
            if not math.isnan(value)
        }
        if (frequencies := self.fact("frequencies")) is not None:
            # The baseline answers every photo with the training frequencies.
            share = torch.tensor(frequencies, dtype=torch.float64)
            guess = (share.logit(1e-6) if self.multi_label else share.log()).expand_as(outputs)
            details |= {f"baseline/{name}": value for name, value in self._score(guess, targets)[0].items()}
        return result, details, review

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid() if self.multi_label else outputs.softmax(1)

    def forward(self, images: Tensor) -> Tensor:
        self.fact("names")  # says so if there is no network yet
        return self.network(images)
