"""The interface of a backbone."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from lit_tasks.errors import UserError, hub_failure
from lit_tasks.weights import for_module

Weights = dict[str, Tensor]
# Sizes above this (DINOv2's 518) cost several times as much as 224 and gain little on small data sets.
_LARGEST_DEFAULT_SIZE = 384
_FETCHES = re.compile(
    r"_implementation|^(use_)?pretrained(_cfg.*|_backbone)?$|^weights(_backbone)?$|use_kernels|kernel_config|auto_map|remote_code|checkpoint_path|quantization_config"
)


class Backbone(nn.Module):
    """A library's model without its last layer: normalised images in, features [B, D] out.

    Attributes:
        model: The library's own module, under its own parameter names.
        spec: What rebuilds it: `library`, `name`, `size`, `mean`, `std`, and whatever that library needs.
        head_names: Where the library's classifier sits.
    """

    def __init__(self, model: nn.Module, spec: dict[str, Any], head_names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.spec = spec
        self.head_names = head_names
        heads = {name: layer for name, layer in model.named_modules() if name in head_names}
        self._convolutional_head = any(isinstance(layer, nn.Conv2d) for layer in heads.values())
        for name in heads:
            model.set_submodule(name, nn.Identity())

    def forward(self, images: Tensor) -> tuple[Tensor, list[tuple[float, Tensor]]]:
        """Return the features, and in training each auxiliary output with the weight of its loss."""
        return self.model(images), []

    def with_patches(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the features, and those of each position as [B, positions, width] if the library gives them."""
        return self(images)[0], None

    def prepare_auxiliary_heads(self, outputs: int, trained: bool) -> None:
        """Resize the auxiliary classifiers, if there are any."""

    def native_state(self, head: nn.Linear) -> Weights:
        """Return the weights that the library's own classifier loads."""
        weights = head.state_dict()
        if self._convolutional_head:
            weights["weight"] = weights["weight"][:, :, None, None]
        last = {f"{name}.{key}": value for name in self.head_names for key, value in weights.items()}
        return for_module(self.model, self.model.state_dict() | last)

    def current_names(self, weights: Weights) -> Weights:
        """Rename `model`'s weights from another version of its library."""
        return weights


def architecture_only(settings: Any) -> Any:
    """Drop each setting, at any depth, with which a library would fetch or run something: weights, kernels, code."""
    if isinstance(settings, list):
        return [architecture_only(item) for item in settings]
    if not isinstance(settings, dict):
        return settings
    return {key: architecture_only(value) for key, value in settings.items() if not _FETCHES.search(str(key))}


def default_size(native: int | None) -> int:
    return native if native is not None and native <= _LARGEST_DEFAULT_SIZE else 224


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """Turn each library's way of failing to find or download a model into one message."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"Could not load the backbone '{name}': {hub_failure(error)}.\n"
            "A local folder works as --model.backbone too, and a local file as --model.backbone_weights."
        ) from error
