"""Image backbones from torchvision, timm and Hugging Face, behind one interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torchvision

from lit_tasks.errors import UserError, first_line, suggestion
from lit_tasks.vision.backbones import from_timm, from_torchvision, from_transformers
from lit_tasks.vision.backbones.base import Backbone
from lit_tasks.vision.backbones.files import load_weights

_LIBRARIES: dict[str, Any] = {"torchvision": from_torchvision, "timm": from_timm, "transformers": from_transformers}


def create(name: str, pretrained: bool, weights: str | None, image_size: int | None) -> Backbone:
    """Make a backbone by the name that the user gave, downloading its weights if need be."""
    library, model = _locate(name)
    backbone = _LIBRARIES[library].create(model, pretrained and weights is None, image_size)
    if weights is not None:
        load_weights(backbone, weights)
    return backbone


def rebuild(spec: dict[str, Any]) -> Backbone:
    """Make a backbone from its `spec`, offline and with any weights."""
    try:
        with _offline():
            return _LIBRARIES[spec["library"]].rebuild(spec)
    except UserError:
        raise
    except Exception as error:  # a checkpoint's description can be wrong in any way
        raise UserError(f"The checkpoint's backbone cannot be rebuilt: {first_line(error)[:300]}") from error


@contextmanager
def _offline() -> Iterator[None]:
    """A description can name another model, whose config a library would fetch."""
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def _locate(name: str) -> tuple[str, str]:
    owner, _, model = name.partition("/")
    path = Path(name).expanduser()
    if (path / "config.json").is_file():
        return ("timm", f"local-dir:{path}") if from_timm.saved_in(path) else ("transformers", str(path))
    if owner in ("torchvision", "timm") and model:
        return owner, model
    if path.is_file():
        raise UserError(
            f"--model.backbone {name} is a file. Name the architecture with --model.backbone, and give the file "
            "with --model.backbone_weights."
        )
    if path.is_absolute() or name.startswith(".") or "/" in model:
        raise UserError(f"--model.backbone {name} is not a folder with a config.json in it.")
    if model:
        return "transformers", name
    torchvision_names = torchvision.models.list_models(torchvision.models)
    if name.partition(".")[0] in torchvision_names and "." not in name:
        return "torchvision", name
    if from_timm.knows(name):
        return "timm", name
    raise UserError(
        f"--model.backbone '{name}' is not a torchvision or timm model.{suggestion(name, torchvision_names)} "
        "A Hugging Face model is named OWNER/NAME."
    )
