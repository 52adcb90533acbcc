"""Measure how far a photo is from the training photos, by the cosine to the nearest of a sample of them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, Subset

from lit_tasks.training.base import TaskCallback, evaluating
from lit_tasks.vision.linear_head import Scaling

MOST_REFERENCE_PHOTOS = 5000
# Of the photos trained on since the last validation. It keeps the cost to about a tenth of training's.
_SHARE_RENEWED, _FEWEST_RENEWED = 0.2, 32
_QUERIES_AT_ONCE = 1000


class Novelty:
    """Gives 0 for a photo of the reference, and 1 for one that has nothing in common with any of them."""

    def __init__(self, reference: Tensor, blocks: list[tuple[int, float]]) -> None:
        self.reference, self._scaling = reference, Scaling.of(reference, blocks)
        self._directions = functional.normalize(self._scaling(reference)).T

    def __call__(self, embeddings: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            parts = (functional.normalize(self._scaling(part)) for part in embeddings.cpu().split(_QUERIES_AT_ONCE))
            return (1 - torch.cat([(part @ self._directions).amax(1) for part in parts])).clamp(min=0)


def first_reference(embeddings: Tensor, encoded: Tensor, with_targets: bool) -> dict[str, Any]:
    """Sample the probe's features, in the order in which `RenewReference` will replace them."""
    rows = _order(len(embeddings))[:MOST_REFERENCE_PHOTOS]
    return {"reference": embeddings[rows].cpu(), "targets": encoded[rows].cpu() if with_targets else None, "renewed": 0}


def _order(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


class RenewReference(TaskCallback):
    """Training moves the features, so some training photos go through the weights that are about to be validated."""

    def on_validation_batch_start(
        self, trainer: Any, task: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if task.fitting and task.scoring and batch_idx == dataloader_idx == 0:
            _renew(trainer, task)

    def on_train_epoch_end(self, trainer: Any, task: Any) -> None:
        if not (trainer.enable_validation and sum(trainer.num_val_batches)):
            with evaluating(task):
                _renew(trainer, task)


@torch.no_grad()
def _renew(trainer: Any, task: Any) -> None:
    loader: Any = trainer.train_dataloader
    by_number = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    if task.is_probe_epoch(trainer.current_epoch) or not (by_number and loader.batch_sampler is not None):
        return
    total, batches = len(loader.dataset), max(len(loader), 1)
    steps = trainer.global_step - (task.history[-1]["step"] if task.history else 0)
    seen = total * min(steps * trainer.accumulate_grad_batches / batches, 1) / trainer.world_size
    count = min(max(int(seen * _SHARE_RENEWED), _FEWEST_RENEWED), total, MOST_REFERENCE_PHOTOS)
    before = task.calibration
    # Refinement moves the features little, so the rest of the probe's sample is still of use.
    keeps = task.probes and "reference" in before
    start = before["renewed"] if keeps else 0
    photos = Subset(loader.dataset, _order(total).roll(-start)[:count].tolist())
    size = max(total // (batches * trainer.world_size), 1)
    fresh: dict[str, list[Tensor]] = {"reference": [], "targets": []}
    with torch.random.fork_rng([]):
        for batch in DataLoader(photos, size, collate_fn=loader.collate_fn):
            images, encoded, _ = task.labelled(trainer.strategy.batch_to_device(batch))
            fresh["reference"].append(task.network.with_embedding(images)[1].cpu())
            fresh["targets"].append(encoded.cpu())
    renewed = {
        name: torch.cat([*([before[name][count:]] if keeps and before[name] is not None else []), *parts])
        for name, parts in fresh.items()
    }
    task.calibration = before | renewed | {"renewed": start + count} | ({} if task.network.used else {"targets": None})
