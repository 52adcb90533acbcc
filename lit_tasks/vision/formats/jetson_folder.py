"""Write the model folder that jetson-inference runs from."""

from pathlib import Path
from typing import Any

import torch
from torchvision import models

from lit_tasks.checkpoint import own_entry, read_checkpoint
from lit_tasks.console import say
from lit_tasks.errors import listed
from lit_tasks.files import MARK, check_outputs, is_export, sample_of, write_text
from lit_tasks.vision.formats import jetson
from lit_tasks.vision.formats.model import ImageModel
from lit_tasks.vision.formats.onnx_file import TOLERANCE, write_onnx
from lit_tasks.vision.formats.portable import Deployed, native_weights
from lit_tasks.vision.formats.run_files import by_epoch, last_of_run
from lit_tasks.vision.optimization import make_optimizer, rate_factor
from lit_tasks.vision.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from lit_tasks.weights import write_export

# The oldest that works is the one that most TensorRT versions take. Attention needs 14.
_OPSETS = (11, 14, 17, 18)
_MEAN, _STD = (torch.tensor(values).view(1, 3, 1, 1) for values in (IMAGENET_MEAN, IMAGENET_STD))


def write_jetson_folder(task: ImageModel, folder: Path, checkpoint: Path | None, opset: int | None) -> list[Path]:
    labels = jetson.labels_text(task.names)
    arch = Path(task.fact("backbone")["name"]).name
    deployed = Deployed(task)
    # The runtime has already applied ImageNet's statistics, so only the difference from them stays in the graph.
    network = deployed.network
    example = (deployed.example(1) - _MEAN) / _STD
    if network.used:  # extras take the pixels themselves
        deployed.register_forward_pre_hook(lambda _, inputs: inputs[0] * _STD + _MEAN)
    else:
        network.mean, network.std = (network.mean - _MEAN) / _STD, network.std / _STD
    written = [folder / f"{arch}.onnx", folder / "labels.txt", folder / "record.txt"]
    check_outputs(folder, [written[0], folder / "model_best.pth.tar"], [checkpoint])
    # The text files cannot say whose they are, so they go with the model beside them.
    ours = any(is_export(sample_of(model)) for model in folder.glob("*.onnx"))
    check_outputs(folder, written[1:], is_ours=lambda text: ours or text == labels.encode(errors="replace"))
    opsets = (opset,) if opset else _OPSETS
    write_onnx(
        deployed, example, written[0], tensor_names=("input_0", "output_0"), opsets=opsets, metadata={MARK: "{}"}
    )
    write_text(written[1], labels)
    history = own_entry(last_of_run(checkpoint))["history"] if checkpoint else task.history
    write_text(written[2], jetson.record_text(by_epoch(history)))

    rebuilt = None if network.used else _as_its_exporter_builds(task, arch)
    if rebuilt is not None and torch.allclose(task.answers(rebuilt(example)), deployed(example), atol=TOLERANCE):
        written.append(folder / "model_best.pth.tar")
        write_export(written[-1], _both_layouts(task, arch, rebuilt, checkpoint))
    else:
        say(
            f"model_best.pth.tar is left out: jetson-inference's scripts cannot rebuild this '{arch}'. The runtime "
            "needs only the ONNX file and labels.txt. The recipe classify-jetson trains a model that they can."
        )
    if task.preprocessing.resize != "stretch":
        say(
            f"Warning: the runtime stretches each frame, and this model was trained with '{task.preprocessing.resize}'."
        )
    if mangled := jetson.names_read_as_imagenet_ids(task.names):
        say(f"Warning: the runtime takes the first word of {listed(mangled)} for an ImageNet id. Rename in labels.txt.")
    return written


def _as_its_exporter_builds(task: ImageModel, arch: str) -> Any:
    """Return the plain torchvision model with our weights, or None if they do not load strictly."""
    if not arch.startswith(jetson.FAMILIES) or arch not in models.list_models(models):
        return None
    options = task.fact("backbone").get("options", {}) if task.fact("backbone")["library"] == "torchvision" else {}
    model = models.get_model(
        arch, num_classes=len(task.names), **options, **({"init_weights": False} if options else {})
    )
    try:
        model.load_state_dict(native_weights(task))
    except RuntimeError:
        return None
    return model.eval()


def _both_layouts(task: ImageModel, arch: str, model: Any, checkpoint: Path | None) -> dict[str, Any]:
    """Return a checkpoint with the keys of the fork and of upstream. `epoch` counts as the fork's does."""
    row = task.history[-1] if task.history else {}
    if checkpoint is None and task.best is not None and task.fact("mode") != "finetune":
        row = task.best["scores"]  # those are the weights that a fit leaves in the task
    saved = read_checkpoint(checkpoint) if checkpoint else {}
    options = task.options
    optimizer = make_optimizer("sgd", model.parameters(), 3e-3, options.momentum, options.weight_decay).state_dict()
    if options.optimizer == "sgd" and task.fact("mode") == "finetune" and saved.get("optimizer_states"):
        optimizer = saved["optimizer_states"][0]
        for group in (group for group in optimizer["param_groups"] if "initial_lr" in group):
            # Ours is the next step's rate, and its trainer stores the last epoch's.
            group["lr"] = group.pop("initial_lr") * rate_factor("step", int(row.get("epoch", 0)), 0, 1, 1)
        for place, parameter in enumerate(model.parameters()):
            if "momentum_buffer" in (state := optimizer["state"].get(place, {})):
                state["momentum_buffer"] = state["momentum_buffer"].reshape(parameter.shape)
    accuracy = {stage: 100 * row.get(f"{stage}/accuracy", 0.0) for stage in ("train", "val")}
    return {
        "epoch": int(row["epoch"]) + 1 if row else saved.get("epoch", 0),
        "arch": arch,
        "resolution": task.preprocessing.size,
        "num_classes": len(task.names),
        "classes": task.names,
        "multi_label": task.fact("multi_label"),
        "state_dict": model.state_dict(),
        "optimizer": optimizer,
        "best_acc1": torch.tensor(accuracy["val"]),
        "accuracy": accuracy,
        "loss": {stage: row.get(f"{stage}/loss", 0.0) for stage in ("train", "val")},
        "transform_input": bool(getattr(model, "transform_input", False)),
    }
