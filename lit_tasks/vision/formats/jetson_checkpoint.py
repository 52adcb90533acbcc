"""Read jetson-inference's checkpoints, in the fork's layout or upstream's."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from lit_tasks.checkpoint import Imported
from lit_tasks.console import say
from lit_tasks.errors import UserError
from lit_tasks.vision.backbones import from_torchvision
from lit_tasks.vision.formats import jetson
from lit_tasks.vision.network import ImageNetwork
from lit_tasks.vision.optimization import make_optimizer, rate_factor
from lit_tasks.weights import bare_weights, for_module

_REQUIRED = {"arch", "num_classes", "resolution", "state_dict"}


def read(content: dict[str, Any], path: Path, labels: Path | None = None) -> Imported | None:
    """Return a classifier that predicts as the file does, and resumes with its epoch and momentum."""
    if not content.keys() >= _REQUIRED:
        return None
    arch, weights = str(content["arch"]), bare_weights(content)
    # The fork stores the epochs completed, and upstream the index of the last one.
    upstream = "best_acc1" not in content and ("classes" in content or "accuracy" in content)
    epochs_done = int(content.get("epoch", -upstream)) + upstream
    names = _class_names(content, path, labels)
    settings: dict[str, Any] = jetson.TRAINER_SETTINGS | _optimizer_settings(content, epochs_done)
    settings |= {"backbone": f"torchvision/{arch}", "classes": names, "image_size": int(content["resolution"])}

    # Only a GoogLeNet trained from scratch has auxiliary heads. Inception's weights cannot tell.
    from_imagenet = content.get("transform_input", not any(key.startswith("aux1.") for key in weights))
    if arch == "inception_v3" and "transform_input" not in content:
        say(f"{path} is taken to come from pretrained weights, which rescale their input, as its exporter assumes.")
    backbone = from_torchvision.rebuild(from_torchvision.describe(arch, int(content["resolution"]), from_imagenet))
    backbone.prepare_auxiliary_heads(len(names), trained=True)
    network = ImageNetwork(backbone, len(names))
    try:
        head = {key: weights.pop(f"{backbone.head_names[0]}.{key}") for key in ("weight", "bias")}
        network.head.load_state_dict(head | {"weight": head["weight"].flatten(1)})
        backbone.model.load_state_dict(for_module(backbone.model, weights))
    except (KeyError, RuntimeError) as error:
        raise UserError(f"{path} does not hold a {arch} for {len(names)} classes: {str(error)[:300]}") from error
    return Imported(
        "lit_tasks.ImageClassifier",
        settings,
        network.state_dict(prefix="network."),
        {
            "backbone": backbone.spec,
            "names": names,
            "multi_label": bool(content.get("multi_label")),
            "frequencies": None,
        },
        epochs_done,
        optimizer_states=[_optimizer_state(network, settings, content.get("optimizer") or {}, path)],
        entry={"trained_on": torch.empty(0, dtype=torch.int64)},
    )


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


def _optimizer_state(network: nn.Module, settings: dict[str, Any], saved: dict[str, Any], path: Path) -> dict[str, Any]:
    parameters = list(network.parameters())
    state = make_optimizer(
        "sgd", parameters, 0, settings.get("momentum", 0.9), settings.get("weight_decay")
    ).state_dict()
    keys = [key for group in saved.get("param_groups", []) for key in group["params"]]
    # The head comes last in every family, so both optimizers list the parameters in the same order.
    for place, key in enumerate(keys):
        momentum = saved["state"].get(key, {}).get("momentum_buffer")
        if momentum is not None:
            if len(keys) != len(parameters) or momentum.numel() != parameters[place].numel():
                raise UserError(f"The optimizer state in {path} does not fit its weights.")
            state["state"][place] = {"momentum_buffer": momentum.reshape(parameters[place].shape)}
    return state
