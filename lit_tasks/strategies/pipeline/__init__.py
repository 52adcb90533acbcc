"""Training through `torch.distributed.pipelining`. This file imports none of it, so that tasks can ask cheaply."""

from typing import TYPE_CHECKING

import lightning

if TYPE_CHECKING:
    from lit_tasks.strategies.pipeline.stages import Stages


def is_pipeline(trainer: lightning.Trainer) -> bool:
    return hasattr(trainer.strategy, "stages")


def stages_of(trainer: lightning.Trainer) -> "Stages | None":
    """Return this rank's share of the pipeline, if the Trainer is running one."""
    return getattr(trainer.strategy, "stages", None)
