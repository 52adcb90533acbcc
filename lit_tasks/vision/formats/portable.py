"""The single-file exports: ONNX, safetensors and a bare state dictionary."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from lit_tasks.console import say
from lit_tasks.errors import UserError
from lit_tasks.files import write_bytes
from lit_tasks.vision.formats.model import ImageModel
from lit_tasks.vision.formats.onnx_file import FIRST_MODERN_OPSET, write_onnx
from lit_tasks.vision.formats.onnx_model import METADATA_VERSION
from lit_tasks.vision.linear_head import fit_probe
from lit_tasks.vision.network import ImageNetwork
from lit_tasks.weights import write_export


class Deployed(nn.Module):
    """A task's network with its softmax, sigmoid or units inside."""

    def __init__(self, task: ImageModel) -> None:
        super().__init__()
        self.network = task.network.merged()
        self._answers = task.answers
        self._answers(torch.zeros(1, len(task.names)))  # whatever it caches must not be made while tracing
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self._answers(self.network(images))

    def example(self, count: int) -> Tensor:
        """Return smooth random pictures from 0 to 1, which excite a network more as photos do than noise would."""
        coarse = torch.rand(count, 3, 7, 7, generator=torch.Generator().manual_seed(0))
        return nn.functional.interpolate(coarse, size=self.network.blank_images().shape[2:], mode="bilinear")


def metadata(task: ImageModel, normalised_inside: bool) -> dict[str, str]:
    """Describe how to use an export: its outputs, and how to prepare its input."""
    spec = task.fact("backbone")
    described = {
        "format_version": METADATA_VERSION,
        task.names_option: task.names,
        "backbone": {key: spec[key] for key in ("library", "name", "options", "config") if key in spec},
        "preprocessing": task.fact("preprocessing"),
    }
    if not normalised_inside:
        described["normalisation"] = {"mean": spec["mean"], "std": spec["std"]}
    if task.names_option == "classes":
        described["multi_label"] = task.fact("multi_label")
    return {"lit_tasks": json.dumps(described)}


def write_onnx_model(task: ImageModel, path: Path, opset: int | None) -> None:
    deployed = Deployed(task)
    write_onnx(
        deployed,
        deployed.example(2),
        path,
        tensor_names=("image", "probabilities" if task.names_option == "classes" else "predictions"),
        opsets=(opset,) if opset else (FIRST_MODERN_OPSET, FIRST_MODERN_OPSET - 1),
        metadata=metadata(task, normalised_inside=True),
    )


def native_weights(task: ImageModel) -> dict[str, Tensor]:
    """Return the weights under the backbone library's names, with a regressor's units folded into the head."""
    network = task.network.merged()
    if network.used:
        _solve_plain_head(task, network)
    if task.names_option == "targets":
        if task.fact("log"):
            raise UserError("Bare weights cannot undo the logarithm of --model.log_targets. Use --format onnx.")
        scale = torch.tensor(task.fact("scale"))
        network.head.weight.data *= scale[:, None]
        network.head.bias.data = network.head.bias.data * scale + torch.tensor(task.fact("centre"))
    return network.backbone.native_state(network.head)


def _solve_plain_head(task: Any, network: ImageNetwork) -> None:
    """Bare weights are a backbone and a linear head, and one that was solved beside extras is wrong without them."""
    if (targets := task.calibration.get("targets")) is None:
        raise UserError("This model has extra features, which bare weights cannot hold. Use --format onnx.")
    features = task.calibration["reference"][:, : network.head.in_features]
    with torch.enable_grad():
        weight, bias = fit_probe(features, targets, task.strata(targets), task.plain_loss)
    network.head.load_state_dict({"weight": weight, "bias": bias})
    say(
        f"Warning: bare weights cannot hold {' or '.join(network.extra(place).title for place in network.used)}, so "
        f"they have a head that was solved again without, on {len(targets):,} training photos. The run's scores do "
        "not apply to it. --format onnx holds the whole model, and --model.extra_features [] trains a plain one."
    )


def write_state_dict(task: ImageModel, path: Path) -> None:
    write_export(path, native_weights(task))


def write_safetensors(task: ImageModel, path: Path) -> None:
    weights = {name: tensor.clone().contiguous() for name, tensor in native_weights(task).items()}
    write_bytes(path, safetensors.torch.save(weights, {"format": "pt"} | metadata(task, normalised_inside=False)))
