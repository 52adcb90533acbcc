"""What the probe may add to the backbone's features. Each has a head of its own, and the heads' outputs are summed."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from lit_tasks.errors import UserError
from lit_tasks.vision import backbones, colour
from lit_tasks.vision.patch_head import PatchHead

HISTOGRAM, PATCHES, BACKBONE = "histogram", "patches", "backbone"


class Extra(nn.Module):
    """
    Attributes:
        spec: What rebuilds it.
        title: How messages name it.
        spread: Its features' spread in the probe, where the backbone's is 1. It sets how hard they are penalised.
    """

    head: Any
    spec: dict[str, Any]
    title: str
    spread: ClassVar[float] = 1.0

    def features(self, images: Tensor, patches: Tensor | None) -> Tensor:
        """Take images from 0 to 1, and the first backbone's patch tokens."""
        raise NotImplementedError


class Histogram(Extra):
    spread = 0.5

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.spec, self.title = {"kind": HISTOGRAM}, "the colour histogram"
        self.head = nn.Linear(colour.BINS, outputs)

    def features(self, images: Tensor, patches: Tensor | None) -> Tensor:
        return colour.centre_histogram(images)


class Patches(Extra):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.spec, self.title = {"kind": PATCHES}, "the patch head"
        self.head = PatchHead(width, outputs)

    def features(self, images: Tensor, patches: Tensor | None) -> Tensor:
        assert patches is not None
        return patches


class FrozenBackbone(Extra):
    """A further backbone. It sees the first one's input, at its own size and with its own normalisation."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: backbones.Backbone, outputs: int) -> None:
        super().__init__()
        self.spec, self.title = {"kind": BACKBONE, BACKBONE: backbone.spec}, f"'{backbone.spec['name']}'"
        self.backbone = backbone.requires_grad_(False).eval()
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(backbone.spec[name]).view(1, 3, 1, 1), persistent=False)
        self.head = nn.Linear(self.features(self.mean.expand(1, 3, 2, 2), None).shape[1], outputs)

    def train(self, mode: bool = True) -> Self:
        super().train(mode).backbone.eval()
        return self

    def features(self, images: Tensor, patches: Tensor | None) -> Tensor:
        if images.shape[2:] != (size := (self.backbone.spec["size"],) * 2):
            images = functional.interpolate(images, size, mode="bilinear")
        features = self.backbone((images - self.mean) / self.std)[0]
        return features.mean((2, 3)) if features.ndim == 4 else features


def named(name: str, pretrained: bool) -> Any:
    """Return the kind or the backbone that an entry of --model.extra_features stands for."""
    if name in (HISTOGRAM, PATCHES):
        return name
    try:
        return backbones.create(name, pretrained, None, None)
    except UserError as error:
        raise UserError(f"--model.extra_features takes {HISTOGRAM}, {PATCHES} or a backbone. {error}") from error


def described(extra: nn.Module | dict[str, Any]) -> Any:
    """Return the kind of an extra, or the backbone that it holds, from the extra or from its `spec`."""
    if isinstance(extra, FrozenBackbone):
        return extra.backbone
    spec: Any = extra if isinstance(extra, dict) else extra.spec
    return backbones.rebuild(spec[BACKBONE]) if spec["kind"] == BACKBONE else spec["kind"]
