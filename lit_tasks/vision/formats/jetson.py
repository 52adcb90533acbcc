"""jetson-inference's text files, and the settings that stand for its trainer."""

import json
import re
from pathlib import Path
from typing import Any

from lit_tasks.errors import UserError, listed, suggestion
from lit_tasks.files import read_text

# The families whose head its exporter knows how to swap.
FAMILIES = ("resnet", "alexnet", "vgg", "squeezenet", "densenet", "efficientnet", "mobilenet", "inception", "googlenet")
# Its optimizer and schedule, and its runtime's way of fitting a frame to the input.
TRAINER_SETTINGS = {
    "mode": "finetune",
    "optimizer": "sgd",
    "schedule": "step",
    "resize": "stretch",
    "interpolation": "nearest",
}

_DEFAULTS: dict[str, Any] = {
    "data": "",
    "model_dir": "models",
    "arch": "resnet18",
    "pretrained": True,
    "resolution": 224,
    "epochs": 35,
    "start_epoch": 0,
    "batch_size": 8,
    "workers": 2,
    "lr": 0.1,
    "momentum": 0.9,
    "weight_decay": 1e-4,
    "print_freq": 10,
    "resume": "",
    "evaluate": False,
    "seed": 0,
    "gpu": 0,
    "world_size": -1,
    "rank": -1,
    "dist_url": "",
    "dist_backend": "nccl",
    "multiprocessing_distributed": False,
}
_MAY_BE_NULL = ("seed", "gpu", "resume", "model_dir", "dist_url")


def placeholder_names(count: int) -> list[str]:
    """Name the classes of a checkpoint that stored only their number."""
    return [f"class_{place:0{len(str(count - 1))}}" for place in range(count)]


def config_from_args(given: dict[str, Any], file: str, verb: str) -> dict[str, Any] | None:
    """Translate an args.txt, if that is what these settings are. What we cannot honour is refused."""
    if not _DEFAULTS.keys() & given.keys():
        return None
    args = _DEFAULTS | {key: _checked(key, value, file) for key, value in given.items()}
    if not args["data"]:
        raise UserError(f"{file} has no 'data', the folder that holds train/ and val/.")
    if args["multiprocessing_distributed"] or args["world_size"] > 1:
        raise UserError(f"{file} asks for a distributed launch. Remove that; use --trainer.devices and num_nodes.")
    if args["evaluate"] and verb == "fit":
        raise UserError(f"{file} has 'evaluate' on. Run `lightning validate --config {file}`, or turn it off.")
    if args["start_epoch"] and not args["resume"]:
        raise UserError(f"{file} has a 'start_epoch' but nothing to 'resume'. Give a checkpoint, or set it to 0.")
    model = TRAINER_SETTINGS | {"pretrained": args["pretrained"]}
    options = {"arch": "backbone", "resolution": "image_size", "momentum": "momentum", "weight_decay": "weight_decay"}
    # What the file leaves out comes from the checkpoint that it resumes. Its default rate ruins pretrained weights.
    model |= {option: args[key] for key, option in options.items() if key in given or not args["resume"]}
    model |= {"lr": args["lr"]} if "lr" in given else {}
    if "backbone" in model:
        model["backbone"] = f"torchvision/{model['backbone']}"
    data = {
        "root": args["data"],
        "batch_size": args["batch_size"],
        "num_workers": args["workers"],
        "min_crop_area": 0.08,
    }
    trainer = {
        "max_epochs": args["epochs"],
        "default_root_dir": args["model_dir"] or ".",
        "log_every_n_steps": args["print_freq"],
        "devices": _devices(args["gpu"]),
    }
    if given.get("seed") is not None:
        trainer |= {"benchmark": False, "deterministic": "warn"}
    return {
        "seed_everything": args["seed"] or 0,
        "ckpt_path": args["resume"] or None,
        "model": {"class_path": "lit_tasks.ImageClassifier", "init_args": model},
        "data": {"class_path": "datamodules.ImageFolderDataModule", "init_args": data},
        "trainer": trainer,
    }


def _devices(gpu: int | None) -> list[int] | str:
    import torch

    return [gpu] if gpu is not None and torch.cuda.is_available() else "auto"


def _checked(key: str, value: Any, file: str) -> Any:
    if key not in _DEFAULTS:
        raise UserError(f"{file} has the key '{key}', which args.txt does not take.{suggestion(key, _DEFAULTS)}")
    kind = type(_DEFAULTS[key])
    if type(value) is kind or (value is None and key in _MAY_BE_NULL):
        return value
    try:
        if kind in (int, float) and not isinstance(value, bool) and kind(float(value)) == float(value):
            return kind(float(value))
    except (TypeError, ValueError, OverflowError):
        pass
    wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}[kind]
    raise UserError(f"{file}: '{key}' is {json.dumps(value, default=str)}, and must be {wanted}.")


def read_labels(path: Path, count: int) -> list[str]:
    names = [line.strip() for line in read_text(path, "labels file").rstrip().split("\n")]
    if "" in names:
        raise UserError(f"{path}, line {names.index('') + 1} is blank, which shifts every later class. Remove it.")
    if len(names) != count or len(set(names)) != count:
        raise UserError(f"{path} has {len(set(names))} different names on {len(names)} lines, for {count} classes.")
    return names


def labels_text(names: list[str]) -> str:
    if broken := [name for name in names if re.search("[\r\n]", name)]:
        raise UserError(f"labels.txt has one class a line, so it cannot hold {listed(broken)}.")
    return "".join(f"{name}\n" for name in names)


def names_read_as_imagenet_ids(names: list[str]) -> list[str]:
    """Return the names of which the runtime would show only what follows the tenth byte."""
    return [name for name in names if name.startswith("n") and name.encode(errors="replace")[9:10] == b" "]


def record_text(epochs: list[dict[str, float]]) -> str:
    """Format one row of scores an epoch as record.txt. Multi-label runs have no top-5, and repeat Acc1."""
    record = {
        stage: {
            "loss": [row[f"{stage}/loss"] for row in epochs],
            "Acc1": [100 * row[f"{stage}/accuracy"] for row in epochs],
            "Acc5": [100 * row.get(f"{stage}/top5_accuracy", row[f"{stage}/accuracy"]) for row in epochs],
        }
        for stage in ("train", "val")
    }
    return json.dumps(record) + "\n"
