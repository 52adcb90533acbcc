"""Convert jetson-inference's checkpoints, in the fork's layout or upstream's, to ours."""

from pathlib import Path
from typing import Any

import lightning
import torch

from lit_tasks.checkpoint import ENTRY
from lit_tasks.console import say
from lit_tasks.errors import UserError, listed
from lit_tasks.loading import task_from
from lit_tasks.training import private
from lit_tasks.vision.backbones import from_torchvision
from lit_tasks.vision.classifier import ImageClassifier
from lit_tasks.vision.formats import jetson
from lit_tasks.vision.optimization import make_optimizer, rate_factor
from lit_tasks.vision.task import ImageTask
from lit_tasks.weights import bare_weights, for_module, read_tensors

_REQUIRED = ("arch", "num_classes", "resolution", "state_dict")


def open_any(path: Path) -> ImageTask:
    """Open one of our image checkpoints, or one of jetson-inference's."""
    content = read_tensors(path)
    task = task_from(content if ENTRY in content else convert(content, path))
    if not isinstance(task, ImageTask):
        raise UserError(f"{path} holds a {type(task).__name__}, not an image model.")
    return task


def convert(content: dict[str, Any], path: Path, labels: Path | None = None) -> dict[str, Any]:
    """Return a checkpoint that predicts as the file does, and resumes with its epoch and momentum."""
    if missing := [key for key in _REQUIRED if key not in content]:
        raise UserError(
            f"{path} is neither a lit-tasks checkpoint nor one of jetson-inference's: it has no {listed(missing)}. "
            "Nor is it a codec. Bare weights of an image backbone can start a run as --model.backbone_weights."
        )
    arch, weights = str(content["arch"]), bare_weights(content)
    # The fork stores the epochs completed, and upstream the index of the last one.
    upstream = "best_acc1" not in content and ("classes" in content or "accuracy" in content)
    epochs_done = int(content.get("epoch", -upstream)) + upstream
    names = _class_names(content, path, labels)
    settings: dict[str, Any] = jetson.TRAINER_SETTINGS | _optimizer_settings(content, epochs_done)
    task = ImageClassifier(f"torchvision/{arch}", classes=names, image_size=int(content["resolution"]), **settings)

    # Only a GoogLeNet trained from scratch has auxiliary heads. Inception's weights cannot tell.
    from_imagenet = content.get("transform_input", not any(key.startswith("aux1.") for key in weights))
    if arch == "inception_v3" and "transform_input" not in content:
        say(f"{path} is taken to come from pretrained weights, which rescale their input, as its exporter assumes.")
    backbone = from_torchvision.rebuild(from_torchvision.describe(arch, int(content["resolution"]), from_imagenet))
    task.assemble(backbone, {"names": names, "multi_label": bool(content.get("multi_label")), "frequencies": None})
    try:
        head = {key: weights.pop(f"{backbone.head_names[0]}.{key}") for key in ("weight", "bias")}
        task.network.head.load_state_dict(head | {"weight": head["weight"].flatten(1)})
        backbone.model.load_state_dict(for_module(backbone.model, weights))
    except (KeyError, RuntimeError) as error:
        raise UserError(f"{path} does not hold a {arch} for {len(names)} classes: {str(error)[:300]}") from error
    task.trained_on = torch.empty(0, dtype=torch.int64)

    return {
        "epoch": epochs_done,
        "global_step": 0,
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": task.state_dict(),
        "hyper_parameters": dict(task.hparams),
        "loops": private.loops_after(epochs_done),
        "optimizer_states": [_optimizer_state(task, content.get("optimizer") or {}, path)],
        "lr_schedulers": [],
        ENTRY: task.own_state(),
    }


def _class_names(content: dict[str, Any], path: Path, labels: Path | None) -> list[str]:
    count, beside = int(content["num_classes"]), path.with_name("labels.txt")
    if labels is None and content.get("classes"):
        return [str(name) for name in content["classes"]]
    if labels is None and not beside.is_file():
        say(f"{path} stores no class names and has no labels.txt beside it. `lightning import --labels` gives them.")
        return jetson.placeholder_names(count)
    say(f"Class names come from {labels or beside}.")
    return jetson.read_labels(labels or beside, count)


def _optimizer_settings(content: dict[str, Any], epochs_done: int) -> dict[str, float]:
    group: dict[str, Any] = next(iter((content.get("optimizer") or {}).get("param_groups", [])), {})
    if "momentum" not in group:
        return {}
    # The stored rate is the last epoch's; rounding undoes the error that the decay left in it.
    peak = float(f"{group['lr'] / rate_factor('step', max(epochs_done - 1, 0), 0, 1, 1):.12g}")
    return {"lr": peak, "momentum": float(group["momentum"]), "weight_decay": float(group["weight_decay"])}


def _optimizer_state(task: ImageClassifier, saved: dict[str, Any], path: Path) -> dict[str, Any]:
    options, parameters = task.options, list(task.parameters())
    state = make_optimizer("sgd", parameters, options.momentum, options.weight_decay).state_dict()
    keys = [key for group in saved.get("param_groups", []) for key in group["params"]]
    # The head comes last in every family, so both optimizers list the parameters in the same order.
    for place, key in enumerate(keys):
        momentum = saved["state"].get(key, {}).get("momentum_buffer")
        if momentum is not None:
            if len(keys) != len(parameters) or momentum.numel() != parameters[place].numel():
                raise UserError(f"The optimizer state in {path} does not fit its weights.")
            state["state"][place] = {"momentum_buffer": momentum.reshape(parameters[place].shape)}
    return state
