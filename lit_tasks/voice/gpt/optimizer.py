"""ScaledAdam, whose steps are relative to each tensor's size, and which learns that size too."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM, _DECAY, _EPSILON = 0.9, 0.95, 1e-8
# Sizes, and tensors of one element, learn at this share of the rate.
_SCALAR_SHARE = 0.1
_SIZE_PERIOD = 4
_SMALLEST_SIZE, _LARGEST_SIZE, _LARGEST_SCALAR = 1e-5, 3.0, 10.0


class ScaledAdam(torch.optim.Optimizer):
    """It updates one tensor at a time in place, while that is in the processor's cache, and never waits for a GPU."""

    def __init__(self, params: Iterable[Any], lr: float = 0.002) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    _update(parameter, parameter.grad, self.state[parameter], group["lr"])
        return loss


def _update(value: Tensor, gradient: Tensor, state: dict[str, Any], rate: float) -> None:
    if not state:
        state.update(step=0, velocity=torch.zeros_like(value), square=torch.zeros_like(value), size=_size(value))
        state.update(size_gradients=value.new_zeros(_SIZE_PERIOD), size_square=value.new_zeros(()))
    state["step"] = step = int(state["step"]) + 1
    velocity, correction, rate = state["velocity"].mul_(_MOMENTUM), 1 - _DECAY**step, rate * (1 - _MOMENTUM)
    if value.numel() == 1:
        value.clamp_(-_LARGEST_SCALAR, _LARGEST_SCALAR)
        size: Any = _SCALAR_SHARE
    else:
        state["size_gradients"][(step - 1) % _SIZE_PERIOD] = torch.dot(value.flatten(), gradient.flatten())
        if step % _SIZE_PERIOD == 0:
            velocity.addcmul_(value, _growth(value, state), value=rate)
        size, correction = state["size"].clamp(min=_SMALLEST_SIZE), correction if correction < 0.99 else 1
    root = math.sqrt(correction)
    spread = state["square"].mul_(_DECAY).addcmul_(gradient, gradient, value=1 - _DECAY).sqrt()
    value.add_(velocity.addcdiv_(gradient, spread.add_(_EPSILON * root).mul_(1 / size), value=-rate * root))


def _size(value: Tensor) -> Tensor:
    return torch.dot(value.flatten(), value.flatten()).div(value.numel()).sqrt()


def _growth(value: Tensor, state: dict[str, Any]) -> Tensor:
    """Return the share by which a tensor should grow, at a rate of 1."""
    recent, decay = state["size_gradients"], _DECAY**_SIZE_PERIOD
    size = state["size"] = _size(value)
    spread = state["size_square"].lerp_(recent.square().mean(), 1 - decay).sqrt() + _EPSILON
    growth = -_SCALAR_SHARE * math.sqrt(1 - _DECAY ** state["step"]) * recent.sum() / spread
    return growth.masked_fill(size < _SMALLEST_SIZE, 0).masked_fill(size > _LARGEST_SIZE, -_SCALAR_SHARE * _SIZE_PERIOD)
