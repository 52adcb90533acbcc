"""A backbone with a linear head, from RGB pixels to outputs."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from lit_tasks.errors import UserError, first_line
from lit_tasks.vision.backbones.base import Backbone


class ImageNetwork(nn.Module):
    """Takes RGB images [B, 3, H, W], as uint8 or as floats from 0 to 1, and normalises them itself."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone, outputs: int, rectified: bool = False) -> None:
        """
        Args:
            backbone: The feature extractor.
            outputs: The number of classes or targets.
            rectified: Keep SqueezeNet's ReLU after the head. It forbids negative outputs, so it suits only softmax.
        """
        super().__init__()
        self.backbone = backbone
        self.rectified = rectified
        self._own_momentum: dict[nn.Module, float] = {}
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(backbone.spec[name]).view(1, 3, 1, 1), persistent=False)
        self.head = nn.Linear(self._feature_width(), outputs)
        self.train()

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

    def _normalised(self, images: Tensor) -> Tensor:
        return ((images if images.is_floating_point() else images / 255) - self.mean) / self.std

    def features(self, images: Tensor) -> Tensor:
        features = self.backbone(self._normalised(images))[0].float()
        return features.mean((2, 3)) if features.ndim == 4 else features

    def with_auxiliary(self, images: Tensor) -> tuple[Tensor, list[tuple[float, Tensor]]]:
        features, auxiliary = self.backbone(self._normalised(images))
        # A probed head has large weights that cancel, which half precision cannot follow.
        with torch.autocast(images.device.type, enabled=False):
            if features.ndim == 2:
                return self.head(features.to(self.head.weight.dtype)), auxiliary
            per_position = self.head(features.to(self.head.weight.dtype).flatten(2).transpose(1, 2))
            return (per_position.relu() if self.rectified else per_position).mean(1), auxiliary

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
