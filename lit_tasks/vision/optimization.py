"""The optimizers and learning-rate schedules of the image tasks."""

import math
from collections.abc import Iterable

import torch
from torch import nn

OPTIMIZERS = ("adamw", "sgd")
SCHEDULES = ("cosine", "constant", "step")
_EPOCHS_PER_STEP = 30


def make_optimizer(
    name: str, parameters: Iterable[nn.Parameter], rate: float, momentum: float, weight_decay: float | None
) -> torch.optim.Optimizer:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if name == "sgd":
        # One group with decay on everything, as in jetson-inference, so that its saved momentum fits.
        decay = 1e-4 if weight_decay is None else weight_decay
        return torch.optim.SGD(trained, lr=rate, momentum=momentum, weight_decay=decay)
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": 0.01 if weight_decay is None else weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=rate, betas=(momentum, 0.999), fused=True)


def rate_factor(schedule: str, epoch: int, batch: int, batches: float, epochs: float) -> float:
    """Return the share of the peak rate for a batch. Nothing is stored, so there is nothing to resume.

    Args:
        schedule: One of `SCHEDULES`.
        epoch: Epochs of gradient training already done.
        batch: The batch's place in its epoch.
        batches: The length of an epoch.
        epochs: How many epochs are planned.
    """
    if schedule == "step":
        return 0.1 ** (epoch // _EPOCHS_PER_STEP)
    if math.isinf(batches):
        return 1.0
    done = epoch * batches + batch
    warm_up = min(1.0, (done + 1) / min(batches / 4, 500))
    if schedule == "constant":
        return warm_up
    return warm_up * (0.505 + 0.495 * math.cos(math.pi * min(done / (epochs * batches), 1.0)))
