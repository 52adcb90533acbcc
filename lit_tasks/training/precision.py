"""Lightning leaves a fused optimizer to unscale its own gradients, which is too late to clip or to log them."""

from typing import Any

from lightning.pytorch.plugins import MixedPrecision

from lit_tasks.training.base import TaskCallback, in_trial


def is_fused_and_mixed(trainer: Any, optimizer: Any) -> bool:
    return isinstance(trainer.precision_plugin, MixedPrecision) and bool(optimizer.defaults.get("fused"))


def _unscale(trainer: Any, optimizer: Any) -> None:
    gradients = (parameter.grad for group in optimizer.param_groups for parameter in group["params"])
    scaled = is_fused_and_mixed(trainer, optimizer) and trainer.precision_plugin.scaler is not None
    if scaled and any(gradient is not None for gradient in gradients):
        trainer.precision_plugin.scaler.unscale_(optimizer)


class Unscaling(TaskCallback):
    def on_before_optimizer_step(self, trainer: Any, task: Any, optimizer: Any) -> None:
        _unscale(trainer, optimizer)


def clip(trainer: Any, optimizer: Any, limit: float | None = None, algorithm: str | None = None) -> None:
    """Clip by these settings, or else by the Trainer's."""
    if not (limit := trainer.gradient_clip_val if limit is None else limit):
        return
    if in_trial(trainer):
        _unscale(trainer, optimizer)
    plugin, by_value = trainer.precision_plugin, (algorithm or trainer.gradient_clip_algorithm) == "value"
    (plugin.clip_grad_by_value if by_value else plugin.clip_grad_by_norm)(optimizer, limit)
