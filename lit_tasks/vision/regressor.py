"""Predict one or more numbers from a photo."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lit_tasks.errors import UserError, check_choice, listed
from lit_tasks.task import Metrics
from lit_tasks.vision import loaders, suspects, verdicts
from lit_tasks.vision.batches import Labels, Targets, unpack
from lit_tasks.vision.metrics import WORST_SHOWN, log_floor, regression_metrics, regression_ratios
from lit_tasks.vision.module import ImageTask
from lit_tasks.vision.uncertainty import Ratio, conformal_bound

_LOSSES: dict[str, Any] = {"mse": functional.mse_loss, "l1": functional.l1_loss, "huber": functional.huber_loss}
# float32 keeps about seven digits, so a smaller spread than this share of the mean is mostly rounding.
_SMALLEST_RELATIVE_SPREAD = 1e-5
_COVERAGE = 0.9


class ImageRegressor(ImageTask):
    """Predict numbers from photos. Calling it gives [B, targets] in the user's units, for RGB images."""

    default_datamodule = "datamodules.ImageTableDataModule"
    export_formats = ("onnx", "onnx-int8", "safetensors", "state-dict")
    baseline_name = "Always the training mean"
    later_wins_ties = True
    inferred_options = frozenset({"targets", "image_size"})
    names_option = "targets"
    head_facts = ("names", "log")
    fitted_facts = ("centre", "scale")
    perfect_score = 0.0

    def __init__(
        self,
        backbone: str = "facebook/dinov2-small",
        *,
        targets: list[str] | None = None,
        loss: str = "mse",
        log_targets: bool = False,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            backbone: torchvision/NAME, timm/NAME, a Hugging Face OWNER/NAME, or a folder that holds such a model.
            targets: The columns that the data must supply; by default those that --data.target chooses.
            loss: "mse", "l1", or "huber" with its bend at one standard deviation of the targets.
            log_targets: Learn the logarithm, for positive targets that span orders of magnitude.
        """
        super().__init__(backbone, **kwargs)
        check_choice("model.loss", loss, list(_LOSSES))
        self._scaling_on: dict[torch.device, tuple[Any, Tensor, Tensor]] = {}

    @property
    def targets(self) -> list[str]:
        """The targets' names, in the order of the outputs."""
        return self.names

    @property
    def monitor(self) -> str:
        return "val/rmse"

    @property
    def headline_metrics(self) -> list[str]:
        return ["rmse", "mae", "r2", "log_rmse"]

    @property
    def input_spec(self) -> dict[str, Any]:
        return super().input_spec | {"positive_targets": self.hparams["log_targets"]}

    def _outline(self, loader: Any) -> dict[str, Any]:
        names = self.hparams.get("targets")
        for batch in loaders.first_batches(loader, 1) if names is None and loader is not None else ():
            count = loaders.required(unpack(batch)[1])[0].numel()
            names = ["target"] if count == 1 else [f"target_{place}" for place in range(count)]
        if names is None:
            raise UserError("Without datamodules.ImageTableDataModule, give ImageRegressor its `targets`.")
        return {"names": names, "log": self.hparams["log_targets"], "centre": None, "scale": None}

    def _checked(self, targets: Tensor) -> Tensor:
        if targets.shape[1:] != (count := len(self.fact("names")),):
            # [N] against [N, 1] would broadcast, and compare every prediction with every target.
            raise UserError(
                f"Targets must have the shape [batch, {count}], not {list(targets.shape)}. Give each a column."
            )
        if not targets.is_cpu:
            return targets
        known = targets[~targets.isnan()] if self._takes_missing_targets else targets
        if not (known.log() if self.hparams["log_targets"] else known).isfinite().all():
            raise UserError("A target is not finite, or with `log_targets` not positive. Fix it, or leave it out.")
        return targets

    @property
    def _takes_missing_targets(self) -> bool:
        """In a plain loader's batch, a NaN is likelier a mistake."""
        return bool(getattr(getattr(self._attached, "datamodule", None), "hparams", {}).get("missing_targets"))

    def _labels_of(self, targets: Tensor) -> Targets:
        return Targets(self.names, targets)

    def _describe(self, labels: Labels) -> dict[str, Any]:
        if not isinstance(labels, Targets):
            raise UserError("ImageRegressor needs datamodules.ImageTableDataModule, whose targets it standardises.")
        expected = self.names if self.blueprint else self.hparams.get("targets")
        if expected not in (None, labels.names):
            raise UserError(
                f"The model predicts {listed(expected)}, but the data's targets are {listed(labels.names)}. "
                "Choose the columns with --data.target."
            )
        values = labels.values.double()
        learnt = values.log() if self.hparams["log_targets"] else values
        columns = [column[~column.isnan()] for column in values.T]
        centre = learnt.nanmean(0)
        scale = (learnt - centre).square().nanmean(0).sqrt()
        for name, column in zip(labels.names, columns, strict=True):
            if not len(column):
                raise UserError(f"No training image has a value for '{name}'. Leave it out of --data.target.")
            if column.std(correction=0) <= _SMALLEST_RELATIVE_SPREAD * column.mean().abs():
                raise UserError(
                    f"The target '{name}' is {float(column.mean()):.6g} for every training image, or so nearly that "
                    "there is nothing to learn. Choose another --data.target, or subtract the constant part."
                )
        return {
            "names": labels.names,
            "log": self.hparams["log_targets"],
            "centre": centre.tolist(),
            "scale": scale.tolist(),
            "training_mean": values.nanmean(0).tolist(),
            "never_negative": [bool(column.min() >= 0) for column in columns],
            "log_floors": [log_floor(column) for column in values.T],
        }

    def _scaling(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the centre and scale, copied to a device once rather than in every step."""
        facts = (self.fact("centre") or [0], self.fact("scale") or [1])
        if self._scaling_on.get(device, (None,))[0] != facts:
            # In float32 the targets' unit would change their last bits, and training magnifies that to several percent.
            dtype = torch.float32 if device.type == "mps" else torch.float64
            with torch.inference_mode(False):
                centre, scale = (torch.tensor(fact, dtype=dtype, device=device) for fact in facts)
            self._scaling_on[device] = (facts, centre, scale)
        return self._scaling_on[device][1:]

    def _encode(self, targets: Tensor) -> Tensor:
        centre, scale = self._scaling(targets.device)
        values = targets.to(centre.dtype)
        return (((values.log() if self.hparams["log_targets"] else values) - centre) / scale).float()

    def answers(self, outputs: Tensor) -> Tensor:
        centre, scale = self._scaling(outputs.device)
        values = outputs * scale.float() + centre.float()
        if self.hparams["log_targets"]:
            return values.exp()
        # The patch head's sum is never negative, and the linear head beside it is not to make it so.
        return values.clamp(min=0) if self._counts else values

    @property
    def _counts(self) -> bool:
        return self.network.uses_patches and all(self.fact("never_negative"))

    def lowest(self, encoded: Tensor) -> Tensor:
        if self.hparams["log_targets"]:
            return super().lowest(encoded)
        usual, zero = super().lowest(encoded), self._encode(encoded.new_zeros(1, encoded.shape[1]))[0]
        return usual.where(~torch.tensor(self.fact("never_negative"), device=usual.device), usual.maximum(zero))

    def _loss(self, outputs: Tensor, encoded: Tensor) -> Tensor:
        return _over_known(_LOSSES[self.hparams["loss"]], outputs, encoded)

    def plain_loss(self, outputs: Tensor, encoded: Tensor) -> Tensor:
        # Huber's, since the wrong values that are looked for would pull a squared loss their way.
        return _over_known(functional.huber_loss, outputs, encoded) * encoded.shape[1]

    def doubt(self, outputs: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        return suspects.doubt_values(outputs, encoded)[0], self.answers(outputs)

    def spelt(self, answers: Tensor) -> list[str]:
        return [";".join("" if value != value else f"{value:.6g}" for value in row) for row in answers.tolist()]

    def _calibrated(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        errors = (self._encode(self.answers(outputs)) - self._encode(targets)).abs()
        return {"margins": [conformal_bound(column, _COVERAGE) for column in errors.T]}

    def intervals(self, answers: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield the name, and the low and high ends, of each target that validation has calibrated."""
        for place, margin in enumerate(self.calibration.get("margins", [])):
            if margin is not None:
                values, width = answers[:, place].double(), margin * self.fact("scale")[place]
                if self.hparams["log_targets"]:
                    low, high = (values.log() - width).exp(), (values.log() + width).exp()
                else:
                    low, high = values - width, values + width
                never_negative = (self.blueprint or {}).get("never_negative", [False] * answers.shape[1])[place]
                yield self.names[place], low.maximum(values.clamp(max=0)) if never_negative else low, high

    def _ratios(self, outputs: Tensor, targets: Tensor) -> dict[str, Ratio]:
        ratios = regression_ratios(self.answers(outputs), targets, self.fact("log_floors"))
        return {name: ratio for name, ratio in ratios.items() if name in self.headline_metrics}

    def warnings_about(self, scores: Metrics, review: dict[str, Any], stage: str) -> list[str]:
        found = super().warnings_about(scores, review, stage)
        for name in self.names if not found else ():
            found += verdicts.against_baseline(self, scores, stage, f"rmse/{name}")
        margins = zip(self.names, self.calibration.get("margins", []), strict=False)
        if stage == "val" and (lacking := [name for name, margin in margins if margin is None]):
            found.append(f"predictions have no interval for {listed(lacking)}: that takes 9 validation photos.")
        return found

    def probe_loss(self, outputs: Tensor, encoded: Tensor) -> Tensor:
        if self.hparams["loss"] == "l1":
            # At L1's corners the solver stalls, wherever rounding leaves it.
            return _over_known(functools.partial(functional.smooth_l1_loss, beta=0.05), outputs, encoded)
        return self._loss(outputs, encoded)

    def _batch_metrics(self, outputs: Tensor, encoded: Tensor) -> dict[str, Tensor]:
        return {"mse": _over_known(functional.mse_loss, self.answers(outputs), self.answers(encoded))}

    def _evaluate(self, outputs: Tensor, targets: Tensor, stage: str) -> tuple[Metrics, Metrics, dict[str, Any]]:
        predicted, floors = self.answers(outputs), self.fact("log_floors")
        encoded = self._encode(targets)
        result = {"loss": float(self._loss(outputs, encoded))} | regression_metrics(predicted, targets, floors)
        mean = torch.tensor(self.fact("training_mean"), dtype=torch.float64).expand_as(targets)
        details = {f"baseline/{name}": value for name, value in regression_metrics(mean, targets, floors).items()}
        for place, target in enumerate(self.names if len(self.names) > 1 else ()):
            one = slice(place, place + 1)
            for prefix, values in ((stage, predicted), ("baseline", mean)):
                own = regression_metrics(values[:, one], targets[:, one], floors[one])
                details |= {f"{prefix}/{name}/{target}": value for name, value in own.items()}
        for name, low, high in self.intervals(predicted):
            true = targets[:, self.names.index(name)]
            if (known := ~true.isnan()).any():
                details[f"{stage}/coverage/{name}"] = float(((low <= true) & (true <= high))[known].double().mean())
        worst = (outputs - encoded).abs().nan_to_num().amax(1).argsort(descending=True, stable=True)[:WORST_SHOWN]
        return result, details, {"predicted": predicted, "true": targets.float(), "worst": worst.tolist()}

    def forward(self, images: Tensor) -> Tensor:
        return self.answers(self._from_pixels(images))


def _over_known(loss: Any, outputs: Tensor, wanted: Tensor) -> Tensor:
    """Take the mean over the targets that are not missing, without waiting to learn which those are."""
    known = ~wanted.isnan()
    return loss(outputs, wanted.where(known, outputs.detach())) * (known.numel() / known.sum().clamp(min=1))
