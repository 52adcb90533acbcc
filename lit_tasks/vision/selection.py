"""Solve the probe's heads, with those of the extra features that cross-validation shows to help."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_tasks.vision.extras import Patches
from lit_tasks.vision.linear_head import Loss, Scaling, Validated, cross_validate, make_folds, rows_to_choose_on, solve
from lit_tasks.vision.network import ImageNetwork
from lit_tasks.vision.patch_head import fit_patch_head

# An extra must lower the held-out loss by more than luck in the folds usually does.
_WORTHWHILE = 0.98


@dataclass(frozen=True)
class Problem:
    """
    Attributes:
        features: [N, D], as `ImageNetwork.candidates` gives them.
        targets: [N, K].
        strata, groups: [N], for `make_folds`.
        patches: The patch tokens of some of the photos, and which rows those are.
        lowest: Takes the targets, and returns the least that the patch head may answer.
    """

    features: Tensor
    targets: Tensor
    strata: Tensor
    groups: Tensor
    loss: Loss
    patches: tuple[Tensor, Tensor] | None
    lowest: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Solution:
    """
    Attributes:
        weights: By the network's names.
        used: The places of the extras that help.
        verdicts: A sentence on each extra.
        outputs: For the training photos.
    """

    weights: dict[str, Tensor]
    used: list[int]
    verdicts: list[str]
    outputs: Callable[[Tensor], Tensor]


def solve_heads(network: ImageNetwork, problem: Problem) -> Solution:
    features, targets, loss = problem.features, problem.targets, problem.loss
    rows = rows_to_choose_on(len(features))
    rows = rows if problem.patches is None else torch.cat([rows, problem.patches[1]]).unique()
    folds = make_folds(problem.strata[rows], problem.groups[rows])
    pooled, used, verdicts = network.pooled_extras, list[int](), list[str]()

    def validated(places: list[int]) -> tuple[Scaling, Tensor, Validated]:
        blocks = [
            network.blocks[0],
            *((w, s * (p in places)) for p, (w, s) in zip(pooled, network.blocks[1:], strict=True)),
        ]
        scaling = Scaling.of(features, blocks)
        columns = scaling.factor.nonzero()[:, 0]
        return scaling, columns, cross_validate(scaling(features[rows])[:, columns], targets[rows], folds, loss)

    def helps(place: int, before: float, after: float) -> bool:
        if better := after < before * _WORTHWHILE:
            used.append(place)
        verdict = "is used" if better else "is left out"
        verdicts.append(f"{network.extra(place).title} {verdict} ({before:.3g} without it, {after:.3g} with it)")
        return better

    best = validated([])
    for place in pooled if best[2].loss else ():
        if helps(place, best[2].loss, (trial := validated([*used, place]))[2].loss):
            best = trial
    scaling, columns, linear = best
    weight, bias = solve(features, targets, loss, linear.penalty * len(columns) / features.shape[1], scaling)
    weights: dict[str, Tensor] = {}
    from_patches = torch.zeros_like(targets)

    for place, extra in enumerate(network.extras):
        if isinstance(extra, Patches) and problem.patches is not None and linear.loss:
            patches, own = problem.patches
            at = torch.searchsorted(rows, own)
            state, outputs = fit_patch_head(patches, targets[own], folds[at], problem.lowest(targets), loss)
            scored = folds[at] >= 0
            plain, other, wanted = linear.outputs[at][scored], outputs[scored], targets[own][scored]
            share = _share(plain, other, wanted)
            if helps(place, float(loss(plain, wanted)), float(loss(plain.lerp(other, share), wanted))):
                state["total.weight"], state["total.bias"] = (
                    state["total.weight"] * share[:, None],
                    state["total.bias"] * share,
                )
                weights |= {f"extras.{place}.head.{name}": value for name, value in state.items()}
                from_patches = (features @ weight.T + bias) * share
                from_patches[own] = outputs * share
                weight, bias = weight * (1 - share[:, None]), bias * (1 - share)

    heads = ["head", *(f"extras.{place}.head" for place in pooled)]
    for head, part in zip(heads, weight.split([width for width, _ in network.blocks], 1), strict=True):
        weights |= {f"{head}.weight": part, f"{head}.bias": bias * (head == "head")}
    return Solution(weights, sorted(used), verdicts, lambda some: features[some] @ weight.T + bias + from_patches[some])


def _share(plain: Tensor, other: Tensor, wanted: Tensor) -> Tensor:
    """Return, for each target, the blend of two answers with the least squared error, from 0 to 1."""
    step = (other - plain).masked_fill(wanted.isnan(), 0)
    return ((step * (wanted - plain)).nansum(0) / step.square().sum(0).clamp(min=1e-12)).clamp(0, 1)
