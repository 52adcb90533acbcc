"""Manual optimization of several networks that honours the Trainer's accumulation, clipping and precision."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import lightning
import torch
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor


class ManualSteps:
    """One backward pass serves every optimizer, and their updates together count as one step."""

    def __init__(self, module: lightning.LightningModule) -> None:
        self._module = module

    @property
    def _scaler(self) -> Any:
        return getattr(self._module.trainer.precision_plugin, "scaler", None)

    def loss_scale(self) -> Tensor:
        one = torch.ones((), device=self._module.device)
        return one if self._scaler is None else self._scaler.scale(one)

    def backward(self, loss: Tensor, batch_idx: int) -> bool:
        """Add a batch's share of the gradients, and say whether the step is complete."""
        trainer = self._module.trainer
        usual = trainer.accumulate_grad_batches
        # An epoch's last step may have fewer batches, and still takes their mean.
        batches = min(usual, trainer.num_training_batches - batch_idx // usual * usual)
        complete = batch_idx % usual + 1 == batches or trainer.is_last_batch
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.autocast(loss.device.type, enabled=False))
            if not complete and isinstance(trainer.strategy, ParallelStrategy):
                stack.enter_context(trainer.strategy.block_backward_sync())
            self._module.manual_backward(
                loss / batches, inputs=[p for p in self._module.parameters() if p.requires_grad]
            )
        return complete

    def step(self, first: Any, others: Sequence[Any]) -> None:
        """Update with these of `LightningModule.optimizers()`, move all schedulers on, and clear the gradients."""
        scale = self.loss_scale()
        first.step()
        for optimizer in others:
            if self._scaler is not None:
                # The scaler may have changed its scale after the last update, and would divide by the new one.
                torch._foreach_mul_(_gradients(optimizer), self.loss_scale() / scale)
            self._module.trainer.strategy.optimizer_step(optimizer.optimizer, lambda: None)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")  # its optimizer may be waiting
            for config in self._module.trainer.lr_scheduler_configs:
                config.scheduler.step()  # type: ignore[call-arg]
        self._module.zero_grad()

    def clip(self, optimizer: torch.optim.Optimizer) -> None:
        """Call this from `on_before_optimizer_step`."""
        trainer = self._module.trainer
        if not trainer.gradient_clip_val:
            return
        if self._scaler is not None and optimizer.defaults.get("fused"):
            self._scaler.unscale_(optimizer)  # Lightning leaves that to a fused optimizer, which is too late
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        by_value = trainer.gradient_clip_algorithm == "value"
        clip = torch.nn.utils.clip_grad_value_ if by_value else torch.nn.utils.clip_grad_norm_
        clip(parameters, trainer.gradient_clip_val)


def _gradients(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
