"""A head that gives each patch of the photo a positive amount and adds them up, as counts and areas are made."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from lit_tasks.console import progress
from lit_tasks.vision.linear_head import FOLDS, Loss

_HIDDEN = 32
_BATCH = 16
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 25, 200, 1000
_RATE = 4e-3
# Every patch starts far down the softplus, where a few of them can come to outweigh all the others.
_START = -3.0


class PatchHead(nn.Module):
    """An ensemble of one small MLP for each fold of the cross-validation, side by side in the same layers."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(width, FOLDS * _HIDDEN)
        self.amounts = nn.Linear(FOLDS * _HIDDEN, FOLDS * outputs)
        self.total = nn.Linear(FOLDS * outputs, outputs)

    def forward(self, patches: Tensor) -> Tensor:
        return self.total(functional.softplus(self.amounts(functional.gelu(self.hidden(patches)))).mean(1))


def fit_patch_head(
    patches: Tensor, targets: Tensor, folds: Tensor, lowest: Tensor, loss: Loss
) -> tuple[dict[str, Tensor], Tensor]:
    """Return a `PatchHead`'s weights, and each photo's output from the member that never saw it.

    Args:
        patches: [N, patches, width], on any device.
        targets: [N, K], standardised, and NaN where they are missing.
        folds: [N].
        lowest: [K], the output for a photo with nothing in it.
        loss: The loss of outputs against targets.
    """
    device, generator = targets.device, torch.Generator().manual_seed(0)
    width, count = patches.shape[2], targets.shape[1]
    some = patches[:: -(-len(patches) // 100)].to(device).float()
    centre = some.mean((0, 1))
    scale = (some - centre).square().mean().sqrt().clamp(min=1e-6)
    gain = (targets.nanmean(0).nan_to_num() - lowest).clamp(min=0.1) / math.log1p(math.exp(_START))
    starts = (
        torch.randn(FOLDS * _HIDDEN, width, generator=generator) / (2 * width**0.5),
        torch.zeros(FOLDS * _HIDDEN),
        torch.randn(FOLDS, count, _HIDDEN, generator=generator) / 10,
        torch.full((FOLDS * count,), _START),
    )
    first, first_bias, second, second_bias = weights = [start.to(device).requires_grad_() for start in starts]

    def members(rows: Tensor) -> Tensor:
        hidden = functional.linear((patches[rows].to(device) - centre) / scale, first, first_bias)
        amounts = functional.linear(functional.gelu(hidden), torch.block_diag(*second), second_bias)
        return functional.softplus(amounts).mean(1).unflatten(1, (FOLDS, count)) * gain + lowest

    steps = min(max(_EPOCHS * len(patches) // _BATCH, _FEWEST_STEPS), _MOST_STEPS)
    optimizer = torch.optim.AdamW(weights, _RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _RATE, steps, pct_start=0.1)
    held_out = folds[:, None] == torch.arange(FOLDS, device=device)
    for _ in progress(range(steps), "Fitting the patch head", steps, "step"):
        rows = torch.randint(len(patches), (_BATCH,), generator=generator)
        wanted = targets[rows, None].expand(-1, FOLDS, -1).masked_fill(held_out[rows, :, None], math.nan)
        optimizer.zero_grad()
        loss(members(rows).flatten(0, 1), wanted.flatten(0, 1)).backward()
        optimizer.step()
        schedule.step()

    with torch.no_grad():
        outputs = torch.cat([members(rows) for rows in torch.arange(len(patches)).split(_BATCH)])
        state = {
            "hidden.weight": first / scale,
            "hidden.bias": first_bias - first @ centre / scale,
            "amounts.weight": torch.block_diag(*second),
            "amounts.bias": second_bias.detach(),
            "total.weight": torch.diag(gain / FOLDS).repeat(1, FOLDS),
            "total.bias": lowest,
        }
    return state, outputs[torch.arange(len(folds), device=device), folds.clamp(min=0)]
