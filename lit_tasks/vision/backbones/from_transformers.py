"""Hugging Face vision models as backbones. transformers is slow to import, so each function does it when called."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lit_tasks import products
from lit_tasks.console import say
from lit_tasks.errors import UserError, listed
from lit_tasks.files import read_text
from lit_tasks.vision.backbones.base import Backbone, Weights, architecture_only, default_size, fetching
from lit_tasks.vision.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from lit_tasks.weights import NO_REMOTE_CODE

_UNUSED = ("pooler.", "mask_token", "num_batches_tracked")


class TransformersBackbone(Backbone):
    """Features are the class token beside the mean patch, or the pooled output where there is no class token."""

    def __init__(self, model: Any, spec: dict[str, Any]) -> None:
        super().__init__(model, spec, ["classifier"])
        names = [name for name, _ in model.named_parameters()]
        self._leading_tokens = sum(
            parameter.numel() // parameter.shape[-1]
            for name, parameter in model.named_parameters()
            if name.endswith(("cls_token", "class_embedding", "distillation_token", "register_tokens"))
        )
        if any(name.startswith("pooler.dense") for name in names):
            model.pooler = None  # a classifier's file has no weights for it
        resizable = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        resized = getattr(model.config, "image_size", None) != spec["size"]
        self._options = {"interpolate_pos_encoding": True} if resizable and resized else {}

    def forward(self, images: Tensor) -> tuple[Tensor, list[tuple[float, Tensor]]]:
        return self._pooled(self._run(images)), []

    def with_patches(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        output = self._run(images)
        hidden = output.last_hidden_state
        patches = hidden[:, self._leading_tokens :] if hidden.ndim == 3 else hidden.flatten(2).transpose(1, 2)
        return self._pooled(output), patches

    def _run(self, images: Tensor) -> Any:
        with products.in_other_models(images):
            return self.model(pixel_values=images, **self._options)

    def _pooled(self, output: Any) -> Tensor:
        hidden, pooled = output.last_hidden_state, getattr(output, "pooler_output", None)
        if hidden.ndim == 3 and self._leading_tokens:
            return torch.cat([hidden[:, 0], hidden[:, self._leading_tokens :].mean(1)], 1)
        if pooled is not None:
            return pooled.flatten(1)
        return hidden.mean((2, 3) if hidden.ndim == 4 else 1)

    def native_state(self, head: nn.Linear) -> Weights:
        state = super().native_state(head)
        prefix = getattr(self.model, "base_model_prefix", "model")
        return {key if key.startswith("classifier.") else f"{prefix}.{key}": value for key, value in state.items()}

    def current_names(self, weights: Weights) -> Weights:
        """transformers renames layers between releases, and translates only in `from_pretrained`.

        So hand that one marked tensor for each weight, and see where each mark lands.
        """
        model: Any = self.model
        if weights.keys() <= model.state_dict().keys():
            return weights
        # LoRA's tensors follow the layer that they adapt.
        layers = {k.replace(".base_layer.", "."): v for k, v in weights.items() if ".lora_" not in k}
        old_names = list(layers)
        marked = {name: torch.full(layers[name].shape, -1000.0 - place) for place, name in enumerate(old_names)}
        with _quiet(), fetching(self.spec["name"]):
            landed = type(model).from_pretrained(
                None, config=model.config, state_dict=marked, dtype=torch.float32, **NO_REMOTE_CODE
            )
        renamed = {}
        for name, tensor in landed.state_dict().items():
            place = int(-1000 - tensor.flatten()[0].nan_to_num()) if tensor.numel() else -1
            if 0 <= place < len(old_names) and layers[old_names[place]].shape == tensor.shape:
                renamed[old_names[place]] = name

        def current(key: str) -> str:
            for adapted in (".base_layer.", ".lora_"):
                layer, found, rest = key.partition(adapted)
                if found:
                    return renamed.get(f"{layer}.weight", f"{layer}.weight").removesuffix(".weight") + found + rest
            return renamed.get(key, key)

        return {current(key): value for key, value in weights.items()}


def create(name: str, pretrained: bool, image_size: int | None) -> Backbone:
    from transformers import AutoConfig, AutoModel

    with _quiet(downloading=True), fetching(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        config = getattr(config, "vision_config", config)  # the image tower of CLIP and its kin
        if pretrained:
            model, report = AutoModel.from_pretrained(
                name, config=config, dtype=torch.float32, output_loading_info=True, **NO_REMOTE_CODE
            )
            if lacking := sorted(key for key in report["missing_keys"] if not any(part in key for part in _UNUSED)):
                raise UserError(f"The backbone '{name}' has no weights for {listed(lacking, 3)}.")
        else:
            model = AutoModel.from_config(config, dtype=torch.float32)
        if model.main_input_name != "pixel_values":
            raise UserError(f"--model.backbone '{name}' is a {config.model_type} model, which does not take images.")
        processor = _processor_settings(name)
    settings = json.loads(config.to_json_string(use_diff=False))
    for key in ("_name_or_path", "id2label", "label2id"):
        settings.pop(key, None)
    normalises = processor.get("do_normalize", True)
    spec = {
        "library": "transformers",
        "name": name,
        "size": image_size or default_size(_native_size(processor) or _side(settings.get("image_size"))),
        "mean": list(processor.get("image_mean", IMAGENET_MEAN)) if normalises else [0.0] * 3,
        "std": list(processor.get("image_std", IMAGENET_STD)) if normalises else [1.0] * 3,
        "config": settings,
    }
    return TransformersBackbone(model, spec)


def rebuild(spec: dict[str, Any]) -> Backbone:
    from transformers import AutoConfig, AutoModel

    with _quiet():
        config = AutoConfig.for_model(**architecture_only(spec["config"]))
        return TransformersBackbone(AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False), spec)


def _processor_settings(name: str) -> dict[str, Any]:
    if (settings := _optional_json(name, "preprocessor_config.json")) is None:
        # Where transformers 5 saves the image settings of a model that also takes text.
        settings = (_optional_json(name, "processor_config.json") or {}).get("image_processor")
    if settings is None:
        say(f"'{name}' has no preprocessor_config.json, so its input is normalised as for ImageNet.")
    return settings or {}


def _optional_json(name: str, file: str) -> dict[str, Any] | None:
    """Return None only if the model is known to lack the file. Any other failure would change its preprocessing."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    path = Path(name) / file
    if not Path(name).is_dir():
        try:
            path = Path(hf_hub_download(name, file))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError:
            if try_to_load_from_cache(name, file) is None:  # otherwise the cache remembers that the hub has none
                raise
            return None
    elif not (path.exists() or path.is_symlink()):
        return None
    return dict(json.loads(read_text(path, "preprocessor config")))


def _native_size(processor: dict[str, Any]) -> int | None:
    return _side(processor.get("crop_size") if processor.get("do_center_crop") else None) or _side(
        processor.get("size")
    )


def _side(size: Any) -> int | None:
    if isinstance(size, dict):
        return size.get("height") or size.get("shortest_edge")
    return size[0] if isinstance(size, list) else size


@contextmanager
def _quiet(downloading: bool = False) -> Iterator[None]:
    """Hide the table of unused classifier weights; missing ones are reported by the caller."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not downloading:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars and not downloading:
            logging.enable_progress_bar()
