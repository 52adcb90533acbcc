"""Products with large weights on AMD's processors, where oneDNN is up to three times as fast as torch's MKL."""

import contextlib
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_LARGE_WEIGHT, _FEW_ROWS = 1 << 17, 16


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, but for rounding."""
    plain_floats = x.device.type == "cpu" and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if plain_floats and weight.numel() >= _LARGE_WEIGHT and _is_amd():
        if (rows := x.shape[:-1].numel()) > _FEW_ROWS:
            return _Product.apply(x, weight, bias)
        if rows and not torch.is_grad_enabled():  # as in decoding, where the convolution gains nothing
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    """Its weights may be held in half precision, and it still works outside autocast."""

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.dtype != x.dtype and not torch.is_autocast_enabled(x.device.type):
            return linear(x, self.weight.to(x.dtype), self.bias.to(x.dtype))
        return linear(x, self.weight, self.bias)


def in_other_models(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Within this, another library's model that is given `x` uses `linear`."""
    exporting = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return _Products() if not exporting and x.is_cpu and _is_amd() else contextlib.nullcontext()


class _Products(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return linear(*args) if func is F.linear and len(args) == 3 else func(*args, **kwargs or {})


@functools.cache
def _is_amd() -> bool:
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()  # older releases of torch do not say
    return str(capabilities.get("cpu_name")).startswith("AMD") and torch.backends.mkldnn.is_available()


class _Product(torch.autograd.Function):
    """oneDNN is reached through a 1 x 1 convolution. Unlike that, this does not keep a frozen layer's input."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x if weight.requires_grad else None, weight)
        # Detached, since autograd lets no one add in place to a view that was made here.
        return _as_rows(F.conv2d(_as_image(x), weight[..., None, None], bias), x).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        of_x, of_weight, of_bias = context.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            _as_rows(F.conv_transpose2d(_as_image(rows), weight[..., None, None]), gradient) if of_x else None,
            rows.T @ x.flatten(0, -2) if of_weight else None,
            rows.sum(0) if of_bias else None,
        )


def _as_image(x: Tensor) -> Tensor:
    return x.contiguous().view(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)


def _as_rows(image: Tensor, like: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).reshape(*like.shape[:-1], -1)
