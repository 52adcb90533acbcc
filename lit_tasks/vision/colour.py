"""An HSV histogram, which tells apart the shades that backbones are trained to ignore."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_HUES, _LEVELS = 18, 4
BINS = _HUES * _LEVELS**2
_SIDE = 28
# The bins' edges are steep rather than sharp, so that no runtime's rounding moves a pixel across one.
_STEEPNESS = 200
# Below this chroma a pixel is grey, and is shared among all hues.
_GREY = 0.02


def centre_histogram(images: Tensor) -> Tensor:
    """Take images as the network does, and describe the middle half of each side, where the subject usually is."""
    height, width = int(images.shape[2]), int(images.shape[3])
    centre = images[:, :, height // 4 : height - height // 4, width // 4 : width - width // 4]
    centre = centre.float() if centre.is_floating_point() else centre / 255
    return histogram(functional.avg_pool2d(centre, max(min(height, width) // (2 * _SIDE), 1)))


def histogram(images: Tensor) -> Tensor:
    """Return the square roots of the bins' shares, [B, BINS], of RGB images from 0 to 1."""
    with torch.autocast(images.device.type, enabled=False):
        pixels = images.flatten(2)[..., None]
        red, green, blue = pixels.unbind(1)
        value, least = red.maximum(green).maximum(blue), red.minimum(green).minimum(blue)
        across, up = red - (green + blue) / 2, (green - blue) * math.sqrt(0.75)
        angles = _centres(_HUES, images) * (2 * math.pi)
        alignment = (across * angles.cos() + up * angles.sin()) / (across**2 + up**2 + _GREY**2).sqrt()
        hues = (alignment * _STEEPNESS).softmax(2)
        saturations, values = (
            ((level - _centres(_LEVELS, images)) ** 2 * -_STEEPNESS).softmax(2)
            for level in ((value - least) / value.clamp(min=_GREY), value)
        )
        counts = hues.transpose(1, 2) @ (saturations[..., None] * values[:, :, None]).flatten(2)
        return (counts.flatten(1) / pixels.shape[2] + 1e-5).sqrt()


def _centres(count: int, like: Tensor) -> Tensor:
    return (torch.arange(count, dtype=like.dtype, device=like.device) + 0.5) / count
