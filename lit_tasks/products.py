"""Matrix products: through oneDNN on AMD's processors, where MKL takes up to three times as long, and with weights
that are held in half precision.
"""

import contextlib
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# With less, a call to oneDNN costs more than it saves.
_LARGE_WEIGHT, _MANY_MULTIPLICATIONS, _FEW_ROWS = 1 << 17, 1 << 24, 16


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, but for rounding. Outside autocast too, the weight may be of a smaller type than `x`."""
    if torch.is_autocast_enabled(x.device.type) or (weight.dtype == x.dtype and not _suits_onednn(x, weight)):
        return F.linear(x, weight, bias)
    return _Product.apply(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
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


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    if not (x.device.type == "cpu" and x.dtype == torch.float32 and _is_amd()):
        return False
    rows, size = x.shape[:-1].numel(), weight.numel()
    return rows * size >= _MANY_MULTIPLICATIONS or (rows > 0 and size >= _LARGE_WEIGHT)


class _Product(torch.autograd.Function):
    """Keeps the weight in its own type, and the input only if the weight trains."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x if weight.requires_grad else None, weight)
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
        if not _suits_onednn(x, weight):
            output = F.linear(x, weight, bias)
        elif x.shape[:-1].numel() <= _FEW_ROWS:
            output = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        else:  # torch gives oneDNN its convolutions
            output = _as_rows(F.conv2d(_as_image(x), weight[..., None, None], bias), x)
        return output.detach()  # autograd lets no one add in place to a view that was made here

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        of_x, of_weight, of_bias = context.needs_input_grad
        rows, weight = gradient.reshape(-1, len(weight)), weight.to(gradient.dtype)
        if _suits_onednn(rows, weight):
            inputs = rows.new_empty(len(rows), weight.shape[1]) if x is None else x
            geometry = None, (1, 1), (0, 0), (1, 1), False, (0, 0), 1, (of_x, of_weight, False)
            images = _as_image(rows), _as_image(inputs), weight[..., None, None]
            to_x, to_weight, _ = torch.ops.aten.convolution_backward(*images, *geometry)
            to_x, to_weight = _as_rows(to_x, gradient) if of_x else None, to_weight[..., 0, 0] if of_weight else None
        else:
            to_x = gradient @ weight if of_x else None
            to_weight = rows.T @ x.reshape(-1, x.shape[-1]) if of_weight else None
        return to_x, to_weight, rows.sum(0) if of_bias else None


def _as_image(x: Tensor) -> Tensor:
    return x.contiguous().view(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)


def _as_rows(image: Tensor, like: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).reshape(*like.shape[:-1], -1)
