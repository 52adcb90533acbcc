"""Every use of a name or layout that Lightning does not promise to keep. tests/runtime fails when one moves."""

from typing import Any

import lightning
from lightning.pytorch.strategies import DDPStrategy

# What Lightning puts in the place of max_epochs=None before any hook can see it.
FALLBACK_MAX_EPOCHS = 1000


def disable_sampler_injection(trainer: lightning.Trainer) -> None:
    """Our loaders shard themselves. Lightning's sampler would pad validation and reject a batch sampler."""
    trainer._accelerator_connector.use_distributed_sampler = False


def allow_unused_parameters(trainer: lightning.Trainer) -> None:
    """Let a step skip some trainable parameters under DDP, with no strategy flag for the user to know."""
    if isinstance(trainer.strategy, DDPStrategy):
        trainer.strategy._ddp_kwargs["find_unused_parameters"] = True


def settle_loop_state(checkpoint: dict[str, Any], batches_per_epoch: float, validated: bool) -> None:
    """Rewrite the saved loop counters so that a resumed run does exactly what was still to do.

    Lightning counts an epoch that a limit cut short as finished, and skips a validation that was due or under way.

    Args:
        checkpoint: The checkpoint being saved.
        batches_per_epoch: The length of a whole epoch.
        validated: Whether a validation has finished since the last training batch.
    """
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    done = batches["current"]["processed"]
    if done == 0 or done != batches["current"]["ready"]:
        return
    epoch_closed = epochs["total"]["processed"] == epochs["total"]["started"]
    if epoch_closed and (done >= batches_per_epoch or batches["is_last_batch"]):
        return
    for span in ("total", "current"):
        epochs[span]["processed"] = epochs[span]["completed"] = epochs[span]["started"] - 1
        batches[span]["completed"] = batches[span]["processed"]
    checkpoint["epoch"] = epochs["total"]["processed"]
    if not validated:
        # One batch started and none processed reads as "stopped in validation", which Lightning runs again if due.
        loop["epoch_loop.val_loop.batch_progress"] = {
            "total": {"ready": 1, "started": 1, "processed": 0, "completed": 0},
            "current": {"ready": 0, "started": 0, "processed": 0, "completed": 0},
            "is_last_batch": False,
        }


def loops_after(epochs: int) -> dict[str, Any]:
    """Return the loop state of a run that has finished so many epochs elsewhere."""
    counters = dict.fromkeys(("ready", "started", "processed", "completed"), epochs)
    loops: dict[str, Any] = {name: {} for name in ("validate_loop", "test_loop", "predict_loop")}
    return loops | {"fit_loop": {"epoch_progress": {"total": counters, "current": dict(counters)}}}


def attached_trainer(module: lightning.LightningModule) -> lightning.Trainer | None:
    """Return the module's Trainer; the public property raises when there is none."""
    return module._trainer


def logging_interval(trainer: lightning.Trainer) -> int:
    return max(trainer.log_every_n_steps, 1)  # type: ignore[attr-defined]
