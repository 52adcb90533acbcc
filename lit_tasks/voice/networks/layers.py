"""Small parts that several networks use."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def frame_mask(lengths: Tensor, frames: int) -> Tensor:
    """Return [batch, 1, frames], true on each item's own frames."""
    return (torch.arange(frames, device=lengths.device) < lengths[:, None])[:, None]


def conv(inputs: int, outputs: int, kernel: int = 1, dilation: int = 1, groups: int = 1) -> nn.Conv1d:
    """Make a convolution that keeps the length."""
    return nn.Conv1d(inputs, outputs, kernel, padding=dilation * (kernel // 2), dilation=dilation, groups=groups)


def nested(path: str, layer: nn.Module) -> nn.Sequential:
    """Wrap a layer so that its keys start with `path`, as the weight files have them."""
    name, _, rest = path.partition(".")
    wrapper = nn.Sequential()
    wrapper.add_module(name, nested(rest, layer) if rest else layer)
    return wrapper


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Turn [batch, frames, channels] into [batch, heads, frames, channels of a head]."""
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


class NormedConv(nn.Module):
    """A weight-normed convolution under the names that torch has deprecated and the weight files use."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 1) -> None:
        super().__init__()
        plain = conv(inputs, outputs, kernel)
        self.bias = plain.bias
        self.weight_g = nn.Parameter(plain.weight.detach().square().sum((1, 2), keepdim=True).sqrt())
        self.weight_v = plain.weight

    def forward(self, x: Tensor) -> Tensor:
        weight, kernel = torch._weight_norm(self.weight_v, self.weight_g), self.weight_v.shape[2]
        if x.device.type != "cpu":
            return F.conv1d(x, weight, self.bias, padding=kernel // 2)
        image = x.mT.contiguous()[:, None].permute(0, 3, 1, 2)  # only a 2-D convolution takes the channels last
        return F.conv2d(image, weight[:, :, None], self.bias, padding=(0, kernel // 2)).squeeze(2)


class Dropout(nn.Module):
    """Dropout at the rate used throughout. On a CPU it is faster than torch's, and keeps a byte for each value."""

    rate = 0.1

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and x.device.type == "cpu"):
            return F.dropout(x, self.rate, self.training)
        # Drawing is the slow part, so one 64-bit number decides four values.
        words = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        kept = words.view(torch.int16)[: x.numel()].view(x.shape).ge_(round((self.rate - 0.5) * 2**16))
        return _Masked.apply(x if self.inplace else x.clone(), kept.to(torch.uint8), 1 / (1 - self.rate))


class _Masked(torch.autograd.Function):
    """x * kept * scale, in place, where autograd would make three new tensors each way."""

    @staticmethod
    def forward(context: Any, x: Tensor, kept: Tensor, scale: float) -> Tensor:
        context.save_for_backward(kept)
        context.scale = scale
        context.mark_dirty(x)
        return x.mul_(kept).mul_(scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return torch.empty_like(gradient).copy_(context.saved_tensors[0]).mul_(gradient).mul_(context.scale), None, None
