"""Score a yes-or-no decision at every threshold, and choose one."""

from typing import NamedTuple

import torch
from torch import Tensor

from lit_tasks.vision.uncertainty import Ratio

_CURVE_POINTS = 200


class Decision(NamedTuple):
    """Each photo's log-odds, which unlike probabilities do not round to ties, and whether the answer is yes."""

    logits: Tensor
    truth: Tensor

    @property
    def is_open(self) -> bool:
        return bool(self.truth.any() and not self.truth.all())

    def placements(self) -> Tensor:
        """Return the share of the photos with the other answer that each one is rightly ranked against."""

        def below(among: Tensor) -> Tensor:
            among, logits = among.sort().values, self.logits.contiguous()
            ranks = torch.searchsorted(among, logits) + torch.searchsorted(among, logits, right=True)
            return ranks.double() / (2 * len(among))

        return below(self.logits[~self.truth]).where(self.truth, 1 - below(self.logits[self.truth]))

    def auroc(self) -> float | None:
        return float(self.placements()[self.truth].mean()) if self.is_open else None

    def _steps(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return each distinct logit, falling, with the precision and the recall of saying yes from there up."""
        logits, order = self.logits.sort(descending=True)
        values, counts = logits.unique_consecutive(return_counts=True)
        said = counts.cumsum(0)
        hits = self.truth[order].double().cumsum(0)[said - 1]
        return values, hits / said, hits / hits[-1]

    def average_precision(self) -> float:
        _, precision, recall = self._steps()
        return float(precision @ recall.diff(prepend=recall.new_zeros(1)))

    def curve(self) -> Tensor:
        """Return rows of recall and precision."""
        _, precision, recall = self._steps()
        rows = torch.linspace(0, len(recall) - 1, min(len(recall), _CURVE_POINTS)).round().long()
        return torch.stack([recall[rows], precision[rows]], 1).float()

    def best_threshold(self) -> float | None:
        """Return the probability with the highest F1, halfway to the next photo's in log-odds."""
        if not self.is_open:
            return None
        values, precision, recall = self._steps()
        place = int((precision * recall / (precision + recall)).nan_to_num().argmax())
        return float(torch.cat([values, values[-1:] - 1])[place : place + 2].mean().sigmoid())

    def at(self, threshold: float) -> dict[str, float]:
        said = self.logits.sigmoid() >= threshold
        hits = int((said & self.truth).sum())
        precision = {"precision_at_threshold": hits / int(said.sum())} if said.any() else {}
        return precision | {"recall_at_threshold": hits / int(self.truth.sum())}


def auroc_ratio(decisions: list[Decision]) -> Ratio:
    """The AUROC is the mean placement of either side, and its error is the sum of the two sides' (DeLong)."""
    sides = torch.stack([side for each in decisions for side in (each.truth, ~each.truth)], 1)
    placed = torch.stack([each.placements() for each in decisions], 1).repeat_interleave(2, 1) * sides
    area = (placed.sum(0) / sides.sum(0)).mean()
    return Ratio(placed, sides, lambda mean: (2 * mean - area).clamp(0, 1))
