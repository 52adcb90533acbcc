"""timm's models as backbones. timm is slow to import, so each function does it when called."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from lit_tasks.errors import UserError, suggestion
from lit_tasks.files import read_text
from lit_tasks.vision.backbones.base import Backbone, architecture_only, default_size, fetching


def knows(name: str) -> bool:
    import timm

    return bool(timm.is_model(name))


def saved_in(folder: Path) -> bool:
    return "architecture" in _config(folder)


def _config(folder: Path) -> dict[str, Any]:
    with fetching(str(folder)):
        return dict(json.loads(read_text(folder / "config.json", "model config")))


def create(name: str, pretrained: bool, image_size: int | None) -> Backbone:
    import timm

    saved = _config(Path(name.removeprefix("local-dir:"))) if name.startswith("local-dir:") else {}
    architecture = saved.get("architecture", name)
    if not knows(architecture):
        raise UserError(f"timm has no model '{architecture}'.{suggestion(architecture, timm.list_models())}")
    with fetching(f"timm/{name}"):
        config = timm.get_pretrained_cfg(architecture).to_dict() | saved.get("pretrained_cfg", {})
        size = image_size or default_size(config["input_size"][-1])
        options = saved.get("model_args", {}) | ({"img_size": size} if config.get("fixed_input_size") else {})
        model = timm.create_model(name, pretrained=pretrained, **options)
    spec = {"library": "timm", "name": architecture.partition(".")[0], "size": size, "options": options}
    return _without_head(model, spec | {"mean": list(config["mean"]), "std": list(config["std"])})


def rebuild(spec: dict[str, Any]) -> Backbone:
    import timm

    if ":" in spec["name"]:  # a hub repository or a folder
        raise UserError(f"The checkpoint's backbone '{spec['name']}' is no architecture of timm's.")
    return _without_head(timm.create_model(spec["name"], **architecture_only(spec["options"])), spec)


def _without_head(model: Any, spec: dict[str, Any]) -> Backbone:
    named = model.pretrained_cfg.get("classifier") or "head"
    names = [named] if isinstance(named, str) else list(named)
    layers = dict(model.named_modules())
    # Removing only the last layer keeps what a head has before it, such as LeViT's batch norm.
    if not spec.setdefault("keeps_head", all(isinstance(layers.get(name), nn.Linear | nn.Conv2d) for name in names)):
        model.reset_classifier(0)
    return Backbone(model, spec, names)
