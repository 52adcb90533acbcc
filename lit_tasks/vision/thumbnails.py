"""Describe photos by tiny thumbnails, so that they can be compared before any network is built."""

import torch
from torch import Tensor
from torch.nn import functional

from lit_tasks.media.images import THUMBNAIL_SIDE as SIDE
from lit_tasks.vision.colour import histogram

_BLOCK = 4096


def stacked(data: bytearray) -> Tensor:
    """Turn thumbnails, one after another, into uint8 [N, 3, SIDE, SIDE]."""
    return torch.frombuffer(data, dtype=torch.uint8).view(-1, SIDE, SIDE, 3).permute(0, 3, 1, 2)


def layouts(thumbnails: Tensor) -> Tensor:
    """Say where each photo is light and dark, in a way that its exposure and mirroring do not change."""

    def of(images: Tensor) -> Tensor:
        images = images - images.mean((2, 3), keepdim=True)
        images = images / (images.std((1, 2, 3), keepdim=True) + 0.5)
        left, right = images[..., : SIDE // 2], images.flip(3)[..., : SIDE // 2]
        return torch.cat([left + right, (left - right).abs()], 3).flatten(1).half()

    return torch.cat([of(some.float()) for some in thumbnails.split(_BLOCK)])


def has_detail(thumbnails: Tensor) -> Tensor:
    """Plain colours all have the same layout, whichever they are."""
    return (thumbnails.amax((2, 3)) - thumbnails.amin((2, 3))).amax(1) > 2


def scenes(thumbnails: Tensor) -> Tensor:
    """Say which colours each photo has and roughly where, which stays alike when the camera moves a little."""
    parts = [(histogram(some / 255), functional.avg_pool2d(some / 255, 3)) for some in thumbnails.split(_BLOCK)]
    colours, places = (torch.cat(part).flatten(1) for part in zip(*parts, strict=True))
    spreads = [part.var(0, correction=0).sum().sqrt().clamp(min=1e-3) for part in (colours, places)]
    return torch.cat([colours / spreads[0], places / spreads[1] / 2], 1)
