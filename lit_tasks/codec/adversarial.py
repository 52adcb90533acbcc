"""The losses that come from the discriminators' verdicts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_tasks.codec.discriminators import Verdict

# Far below any real feature map's mean size, so that it changes nothing but a division by zero.
_FLOOR = 1e-8


class _RelativeDistance(torch.autograd.Function):
    """mean|made - true| / mean|true|, in fewer passes over these large maps than autograd would take."""

    @staticmethod
    def forward(context: Any, made: Tensor, true: Tensor) -> Tensor:
        difference = made - true
        direction = difference.sign()
        distance = difference.abs_().sum(dtype=torch.float32)
        size = torch.abs(true, out=difference).sum(dtype=torch.float32).clamp(min=_FLOOR * true.numel())
        context.save_for_backward(direction, size)
        return distance / size

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        direction, size = context.saved_tensors
        return direction * (gradient / size), None


def member_terms(true: Verdict, made: Verdict) -> dict[str, Tensor]:
    """Return one member's losses. Only "hinge" is for its own weights."""
    real, fake = true.logits.float(), made.logits.float()
    distances = [_RelativeDistance.apply(a, b.detach()) for a, b in zip(made.features, true.features, strict=True)]
    return {
        "adversarial": F.relu(1 - fake).mean(),
        "feature": torch.stack(distances).mean(),
        "logit_mse": F.mse_loss(fake, real.detach()),
        "hinge": F.relu(1 - real).mean() + F.relu(1 + fake).mean(),
    }


def adversarial_terms(families: Any, audio: Tensor, reconstruction: Tensor, learning: bool) -> dict[str, Tensor]:
    """Average `member_terms` over each family, then over the families. Each member runs once on each signal."""

    def terms_of(member: nn.Module) -> dict[str, Tensor]:
        with torch.set_grad_enabled(learning):
            true = member(audio)
        return member_terms(true, member(reconstruction))

    return _mean([_mean([terms_of(member) for member in members]) for members in families.values()])


def _mean(terms: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([each[name] for each in terms]).mean() for name in terms[0]}
