"""Single- and multi-label image classification."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms import v2

from lit_tasks.checkpoint import own_entry
from lit_tasks.console import say
from lit_tasks.errors import UserError, check_range, listed
from lit_tasks.task import Metrics
from lit_tasks.vision import suspects, verdicts
from lit_tasks.vision.batches import Classes, Labels
from lit_tasks.vision.decisions import Decision, auroc_ratio
from lit_tasks.vision.formats.jetson import placeholder_names
from lit_tasks.vision.metrics import (
    multi_label_metrics,
    multi_label_ratios,
    single_label_metrics,
    single_label_ratios,
    top_k_accuracy,
)
from lit_tasks.vision.module import ImageTask
from lit_tasks.vision.predictions import label_texts
from lit_tasks.vision.uncertainty import Ratio

# Stands for the share of a class that a plain loader never gives.
_RAREST = 1e-9


class ImageClassifier(ImageTask):
    """Classify photos. Calling it gives logits [B, classes] for RGB images, uint8 or from 0 to 1."""

    default_datamodule = "datamodules.ImageFolderDataModule"
    export_formats = ("onnx", "onnx-int8", "safetensors", "state-dict", "jetson")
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
        if self.blueprint is None:
            raise UserError(
                "The data decides a classifier's monitor, so name it yourself: 'val/accuracy', "
                "'val/balanced_accuracy' with `balance_classes`, or 'val/f1' for several labels a photo."
            )
        if self.multi_label:
            return "val/f1"  # accuracy over cells is high for a model that never says anything
        return "val/balanced_accuracy" if self.hparams["balance_classes"] else "val/accuracy"

    @property
    def headline_metrics(self) -> list[str]:
        if self.multi_label:
            return ["f1", "auroc", "accuracy", "exact_match", "loss"]
        # Top-k is always perfect unless there are more than k classes.
        top_k = [f"top{self.hparams['top_k']}_accuracy"] if 1 < self.hparams["top_k"] < len(self.names) else []
        return ["accuracy", *top_k, "balanced_accuracy", *["auroc"] * (len(self.names) == 2), "loss"]

    @property
    def uses_softmax(self) -> bool:
        return not self.multi_label

    @property
    def _probe_leaves_little_to_learn(self) -> bool:
        probed = [row.get("train/accuracy", 0) for row in self.history if row["epoch"] == 0]
        probed = probed or [self.calibration.get("probe_metrics", {}).get("accuracy", 0)]  # with no validation
        return not self.multi_label and probed[-1] >= 0.99

    @property
    def input_spec(self) -> dict[str, Any]:
        if self._blueprint is None:
            return {"white_level": self.hparams["white_level"]}
        return super().input_spec | {"multi_label": self.multi_label, "unnamed": self._is_unnamed}

    @property
    def _is_unnamed(self) -> bool:
        return self._blueprint is not None and self.names == placeholder_names(len(self.names))

    def adapt_to(self, info: Mapping[str, Any]) -> None:
        self._name_classes(info.get("classes", []))
        super().adapt_to(info)

    def _name_classes(self, names: list[str]) -> None:
        """Give names to the classes of a file that stored none. Its trainer numbered the folders in this order."""
        if self._blueprint and self._is_unnamed and len(names) == len(self.names) and names != self.names:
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
                entry["options"] = self.options_in(checkpoint) | {"classes": own["names"]}
            if saved["names"] == own["names"]:
                entry["blueprint"] = saved | {"frequencies": own["frequencies"]}
        super().on_load_checkpoint(checkpoint)

    def _outline(self, loader: Any) -> dict[str, Any]:
        names, own = self.hparams.get("classes"), getattr(getattr(loader, "dataset", None), "classes", None)
        if names is None and own is None:
            raise UserError("Without datamodules.ImageFolderDataModule, give ImageClassifier its `classes`.")
        return {"names": [str(name) for name in names or own or ()], "multi_label": False, "frequencies": None}

    def _checked(self, targets: Tensor) -> Tensor:
        count, on_cpu = len(self.fact("names")), targets.is_cpu
        if self.multi_label:
            if targets.shape[1:] != (count,) or (on_cpu and ((targets < 0) | (targets > 1)).any()):
                raise UserError(f"Multi-label targets are 0 or 1, in the shape [batch, {count}].")
            return targets
        targets = targets[:, 0] if targets.shape[1:] == (1,) else targets
        if targets.ndim != 1:
            raise UserError(
                f"Labels are class numbers of the shape [batch], not {list(targets.shape)}. For one-hot labels take "
                "argmax(1); for several labels a photo, use ImageFolderDataModule with multi_label."
            )
        if on_cpu and (wrong := targets[(targets < 0) | (targets >= count) | (targets != targets.long())]).numel():
            raise UserError(
                f"A label is {wrong[0].item():g}, and this model's {count} classes are numbered 0 to {count - 1}. "
                "Renumber the labels, or give all of the `classes`."
            )
        return targets.long()

    def _labels_of(self, targets: Tensor) -> Classes:
        own = getattr(getattr(self.trainer.train_dataloader, "dataset", None), "classes", None)
        if isinstance(own, list) and own != self.names and sorted(own, key=str) == sorted(self.names):
            raise UserError(f"The dataset numbers its classes as {listed(own)}. Give `classes` in that order.")
        counts = (targets.sum(0) if self.multi_label else targets.bincount(minlength=len(self.names))).tolist()
        if absent := [name for name, count in zip(self.names, counts, strict=True) if not count]:
            say(f"Warning: no training image has the class {listed(absent)}.")
        return Classes(self.names, counts, len(targets), self.multi_label)

    def _describe(self, labels: Labels) -> dict[str, Any]:
        if not isinstance(labels, Classes):
            raise UserError("ImageClassifier needs datamodules.ImageFolderDataModule, which reads label tables too.")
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
        if self.hparams["balance_classes"]:
            share = torch.tensor(self.fact("frequencies"), device=self.device).clamp(min=_RAREST)
            self._class_weights = (1 - share).clamp(min=1e-3) / share if self.multi_label else 1 / (share * len(share))

    def _encode(self, targets: Tensor) -> Tensor:
        if self.multi_label:
            return targets.float()
        # one_hot checks its input's range on the host.
        return (targets[:, None] == torch.arange(self.network.head.out_features, device=targets.device)).float()

    def strata(self, encoded: Tensor) -> Tensor:
        return super().strata(encoded) if self.multi_label else encoded.argmax(1)

    def _mix(self, images: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        alphas = ((v2.MixUp, self.hparams["mixup"]), (v2.CutMix, self.hparams["cutmix"]))
        if not (mixers := [kind(alpha=alpha) for kind, alpha in alphas if alpha]):
            return images, encoded
        mixer = mixers[int(torch.randint(len(mixers), ()))]
        return mixer(images if images.is_floating_point() else images / 255, encoded)

    def _loss(self, outputs: Tensor, encoded: Tensor) -> Tensor:
        if self.multi_label:
            smoothed = encoded * (1 - self.hparams["label_smoothing"]) + self.hparams["label_smoothing"] / 2
            return functional.binary_cross_entropy_with_logits(outputs, smoothed, pos_weight=self._class_weights)
        return functional.cross_entropy(
            outputs, encoded, self._class_weights, label_smoothing=self.hparams["label_smoothing"]
        )

    def plain_loss(self, outputs: Tensor, encoded: Tensor) -> Tensor:
        if self.multi_label:
            return functional.binary_cross_entropy_with_logits(outputs, encoded) * encoded.shape[1]
        return functional.cross_entropy(outputs, encoded)

    def doubt(self, outputs: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        return (suspects.doubt_labels if self.multi_label else suspects.doubt_classes)(outputs, encoded)

    def spelt(self, answers: Tensor) -> list[str]:
        return label_texts(self.names, self.multi_label, answers.float().cpu().numpy())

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
            metrics, review = multi_label_metrics(logits.double(), targets)
        else:
            metrics, review = single_label_metrics(logits.double(), targets, self.hparams["top_k"])
        areas = [area for each in self._decisions(logits, targets).values() if (area := each.auroc()) is not None]
        return metrics | ({"auroc": sum(areas) / len(areas)} if areas else {}), review

    def _decisions(self, logits: Tensor, targets: Tensor) -> dict[str, Decision]:
        """Return each yes-or-no question that the model answers. Of two classes, it is about the rarer."""
        names, logits = self.names, logits.double()
        if self.multi_label:
            return {name: Decision(logits[:, place], targets[:, place] > 0.5) for place, name in enumerate(names)}
        if len(names) != 2:
            return {}
        shares = self.fact("frequencies") or [0.5, 0.5]
        rarer = int(shares[1] <= shares[0])
        return {names[rarer]: Decision(logits[:, rarer] - logits[:, 1 - rarer], targets == rarer)}

    def _calibrated(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        return {"thresholds": {name: each.best_threshold() for name, each in self._decisions(outputs, targets).items()}}

    def _ratios(self, outputs: Tensor, targets: Tensor) -> dict[str, Ratio]:
        ratios = multi_label_ratios(outputs, targets) if self.multi_label else {}
        ratios = ratios or single_label_ratios(outputs, targets, self.hparams["top_k"])
        decisions = [each for each in self._decisions(outputs, targets).values() if each.is_open]
        return ratios | ({"auroc": auroc_ratio(decisions)} if decisions else {})

    def warnings_about(self, scores: Metrics, review: dict[str, Any], stage: str) -> list[str]:
        return super().warnings_about(scores, review, stage) + verdicts.of_classes(self, review)

    def _evaluate(self, outputs: Tensor, targets: Tensor, stage: str) -> tuple[Metrics, Metrics, dict[str, Any]]:
        result, review = self._score(outputs, targets)
        details = {
            f"{stage}/{score}/{name}": value
            for score in ("precision", "recall")
            for name, value in zip(self.names, review[score].tolist(), strict=True)
            if not math.isnan(value)
        }
        curves = {}
        for name, decision in self._decisions(outputs, targets).items():
            if decision.is_open:
                own = {"auroc": decision.auroc(), "average_precision": decision.average_precision()}
                if (threshold := self.calibration.get("thresholds", {}).get(name)) is not None:
                    own |= {"threshold": threshold} | decision.at(threshold)
                details |= {f"{stage}/{key}/{name}": value for key, value in own.items() if value is not None}
                curves[name] = decision.curve()
        review["curves"] = curves
        if (frequencies := self.fact("frequencies")) is not None:
            # The baseline answers every photo with the training frequencies.
            share = torch.tensor(frequencies, dtype=torch.float64).clamp(min=_RAREST)
            guess = (share.logit(1e-6) if self.multi_label else share.log()).expand_as(outputs)
            details |= {f"baseline/{name}": value for name, value in self._score(guess, targets)[0].items()}
        return result, details, review

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid() if self.multi_label else outputs.softmax(1)

    def forward(self, images: Tensor) -> Tensor:
        return self._from_pixels(images)
