"""A backbone with a linear head and any extras, from RGB pixels to outputs."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lit_tasks.errors import UserError, first_line
from lit_tasks.vision.backbones.base import Backbone
from lit_tasks.vision.extras import HISTOGRAM, PATCHES, Extra, FrozenBackbone, Histogram, Patches


class ImageNetwork(nn.Module):
    """Takes RGB images [B, 3, H, W], as uint8 or as floats from 0 to 1, and normalises them itself.

    Attributes:
        extras: What the probe may choose from.
        used: The places of those that it chose. No other is computed.
        blocks: The width and the spread of the backbone's features, and of those of each of the `pooled_extras`.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, backbone: Backbone, outputs: int, rectified: bool = False, extras: Sequence[str | Backbone] = ()
    ) -> None:
        """
        Args:
            backbone: The feature extractor.
            outputs: The number of classes or targets.
            rectified: Keep SqueezeNet's ReLU after the head. It forbids negative outputs, so it suits only softmax.
            extras: Kinds of features, and further backbones.
        """
        super().__init__()
        self.backbone = backbone
        self.rectified = rectified
        self._own_momentum: dict[nn.Module, float] = {}
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(backbone.spec[name]).view(1, 3, 1, 1), persistent=False)
        self.head = nn.Linear(self._feature_width(), outputs)
        # The histogram comes first, so that an embedding is the start of the probe's features.
        self.extras = nn.ModuleList(self._make(each) for each in sorted(extras, key=lambda each: each != HISTOGRAM))
        self.used: list[int] = []
        self.blocks = [(self.head.in_features, 1.0)]
        self.blocks += [(extra.head.in_features, extra.spread) for extra in map(self.extra, self.pooled_extras)]
        self.train()

    @torch.no_grad()
    def _make(self, kind: str | Backbone) -> Extra:
        outputs = self.head.out_features
        if isinstance(kind, Backbone):
            return FrozenBackbone(kind, outputs)
        if kind != PATCHES:
            return Histogram(outputs)
        if (patches := self.backbone.with_patches(self.blank_images())[1]) is None:
            raise UserError("--model.extra_features: 'patches' needs a Hugging Face --model.backbone.")
        return Patches(patches.shape[2], outputs)

    def extra(self, place: int) -> Extra:
        extra: Any = self.extras[place]
        return extra

    @property
    def pooled_extras(self) -> list[int]:
        """The places of the extras that give one vector a photo."""
        return [place for place, extra in enumerate(self.extras) if not isinstance(extra, Patches)]

    @property
    def uses_patches(self) -> bool:
        return any(isinstance(self.extras[place], Patches) for place in self.used)

    @property
    def embedding_blocks(self) -> list[tuple[int, float]]:
        """Photos are compared by the backbone's features, and by their colours where the probe has those."""
        return self.blocks[: 1 + any(isinstance(extra, Histogram) for extra in self.extras)]

    def drop_extras(self) -> None:
        self.extras, self.used, self.blocks = nn.ModuleList(), [], self.blocks[:1]

    def blank_images(self, count: int = 1) -> Tensor:
        size = self.backbone.spec["size"]
        return self.mean.new_zeros(count, 3, size, size)

    @torch.no_grad()
    def _feature_width(self) -> int:
        try:
            return int(self.backbone.eval()(self.blank_images())[0].shape[1])
        except (RuntimeError, ValueError, AssertionError) as error:
            spec = self.backbone.spec
            raise UserError(
                f"'{spec['name']}' cannot take images of {spec['size']} pixels ({first_line(error)[:200]}). "
                "Choose another --model.image_size."
            ) from error

    def _extract(self, images: Tensor, places: Sequence[int]) -> tuple[Tensor, list[Tensor], list[Any]]:
        """Return the backbone's features, those of the extras at `places`, and the auxiliary outputs."""
        images = images if images.is_floating_point() else images / 255
        normalised, patches, auxiliary = (images - self.mean) / self.std, None, []
        if any(isinstance(self.extras[place], Patches) for place in places):
            features, patches = self.backbone.with_patches(normalised)
        else:
            features, auxiliary = self.backbone(normalised)
        return features, [self.extra(place).features(images, patches) for place in places], auxiliary

    def candidates(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return all that the probe chooses among: the `blocks` side by side, and any patch tokens."""
        features, extra, _ = self._extract(images, range(len(self.extras)))
        patches = next((each for each in extra if each.ndim == 3), None)
        return torch.cat([_pooled(features), *(each.float() for each in extra if each.ndim == 2)], 1), patches

    def _outputs(self, features: Tensor, extra: list[Tensor]) -> Tensor:
        # A probed head has large weights that cancel, which half precision cannot follow.
        with torch.autocast(features.device.type, enabled=False):
            if features.ndim == 2:
                outputs = self.head(features.to(self.head.weight.dtype))
            else:
                per_position = self.head(features.to(self.head.weight.dtype).flatten(2).transpose(1, 2))
                outputs = (per_position.relu() if self.rectified else per_position).mean(1)
            for place, own in zip(self.used, extra, strict=True):
                outputs = outputs + self.extra(place).head(own.to(outputs.dtype))
            return outputs

    def with_auxiliary(self, images: Tensor) -> tuple[Tensor, list[tuple[float, Tensor]]]:
        features, extra, auxiliary = self._extract(images, self.used)
        return self._outputs(features, extra), auxiliary

    def with_embedding(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs, and the `embedding_blocks` side by side."""
        features, extra, _ = self._extract(images, self.used)
        colours = [self.extra(0).features(images, None)] if len(self.embedding_blocks) > 1 else []
        return self._outputs(features, extra), torch.cat([_pooled(features), *colours], 1)

    def forward(self, images: Tensor) -> Tensor:
        return self.with_auxiliary(images)[0]

    def train_only_top(self, share: float) -> None:
        """Freeze the backbone but for the layers nearest the head, which hold about `share` of its weights."""
        layers: list[list[nn.Parameter]] = [
            list(layer.parameters(recurse=False))
            for name, layer in self.backbone.model.named_modules()
            if not name.startswith(("AuxLogits", "aux1", "aux2"))
        ]
        budget = share * sum(parameter.numel() for layer in layers for parameter in layer)
        self.backbone.requires_grad_(False)
        for layer in reversed(layers):
            if budget <= 0:
                break
            for parameter in layer:
                parameter.requires_grad_(True)
                budget -= parameter.numel()

    def hasten_statistics(self, step: int) -> None:
        """Let batch norm forget quickly at first. MobileNet's own pace validates at chance for hundreds of steps."""
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d) and layer.momentum is not None:
                layer.momentum = max(self._own_momentum.setdefault(layer, layer.momentum), 10 / (10 + step))

    def merged(self) -> "ImageNetwork":
        """Return a copy for export: on the CPU, in eval mode, and with any LoRA folded into the weights."""
        network = copy.deepcopy(self).cpu().eval()
        layer: Any
        for name, layer in list(network.named_modules()):
            if hasattr(layer, "lora_A"):
                layer.merge()
                network.set_submodule(name, layer.get_base_layer())
        return network


def _pooled(features: Tensor) -> Tensor:
    return features.float().mean((2, 3)) if features.ndim == 4 else features.float()
