"""The probe: an epoch whose steps only keep features, after the last of which the head is solved."""

from typing import Any

import torch
from lightning.pytorch.callbacks import LearningRateFinder, StochasticWeightAveraging

from lit_tasks.console import say
from lit_tasks.distributed import counts_samples
from lit_tasks.errors import UserError
from lit_tasks.training import private
from lit_tasks.training.base import TaskCallback, averagers, of_kind, replace, spare_training_loader
from lit_tasks.training.stopping import diverged
from lit_tasks.vision.linear_head import BLOCK_ROWS, fit_probe
from lit_tasks.vision.loaders import first_batches

_IMAGES_FOR_A_TRIAL = 1000


class Probe(TaskCallback):
    """It runs beside the training step, so that a subclass's own step starts from a solved head too."""

    def begin(self, trainer: Any, task: Any, stage: str) -> None:
        if stage != "fit":
            return
        task.features.clear()
        self.undo.callback(_set_probing, task, False)
        self._has_explained = False
        if task.options.mode == "probe" and (unfit := [*averagers(trainer), *of_kind(trainer, LearningRateFinder)]):
            raise UserError(
                f"--model.mode probe takes no gradient steps, so {type(unfit[0]).__name__} has nothing to work on, "
                "any more than --model.ema_decay. Use --model.mode auto."
            )
        for callback in of_kind(trainer, StochasticWeightAveraging):
            if task.options.effective_mode != "finetune":
                # It would reset the backbone's batch-norm statistics, which are frozen and never measured again.
                replace(self.undo, callback, "pl_module_contains_batch_norm", lambda _: False)

    def on_train_batch_start(self, trainer: Any, task: Any, batch: Any, batch_idx: int) -> None:
        _set_probing(task, task.is_probe_epoch(trainer.current_epoch))
        if task.probing:
            _collect(trainer, task, batch)
            if trainer.is_last_batch:
                _solve(trainer, task, logs=True)
                task.features.clear()
        self._calls = task.means.calls

    def on_before_backward(self, trainer: Any, task: Any, loss: torch.Tensor) -> None:
        if task.probing and task.means.calls == self._calls:  # the step is a subclass's own
            task.track({}, 0)
            self._explain(task)

    def _explain(self, task: Any) -> None:
        step = f"{type(task).__name__}.training_step"
        if task.fact("mode") == "probe":
            raise UserError(f"--model.mode probe solves the head, and never trains on {step}. Use --model.mode auto.")
        if not self._has_explained:
            self._has_explained = True
            say(f"Epoch 0 solves the head, so {step} trains from epoch 1. With --model.mode finetune it does at once.")

    def on_before_optimizer_step(self, trainer: Any, task: Any, optimizer: torch.optim.Optimizer) -> None:
        if task.probing:
            optimizer.zero_grad(set_to_none=True)

    def on_validation_start(self, trainer: Any, task: Any) -> None:
        if task.fitting and not trainer.sanity_checking and task.features.in_use():
            _solve(trainer, task)  # a limit has cut into the probe's epoch

    def on_train_end(self, trainer: Any, task: Any) -> None:
        if not task.validated and task.features.in_use():
            _solve(trainer, task)


def probe_for_trial(trainer: Any, task: Any) -> None:
    """A `Tuner` is to try the steps that refine a solved head, not the probe's own."""
    seen = 0
    for batch in first_batches(spare_training_loader(trainer), _IMAGES_FOR_A_TRIAL):
        if (seen := seen + _collect(trainer, task, trainer.strategy.batch_to_device(batch))) >= _IMAGES_FOR_A_TRIAL:
            break
    _solve(trainer, task)
    task.features.clear()


def _set_probing(task: Any, probing: bool) -> None:
    task.probing = task.ema.paused = probing


@torch.no_grad()
def _collect(trainer: Any, task: Any, batch: Any) -> int:
    with trainer.precision_plugin.train_step_context():
        images, encoded, index = task.labelled(batch)
        features = task.network.features(images)
    if counts_samples(trainer):
        task.features.add(features, encoded, index)
    return len(images)


@torch.no_grad()
def _solve(trainer: Any, task: Any, logs: bool = False) -> None:
    features, encoded, _ = (part.to(task.device) for part in task.features.gathered())
    if not all(rows.isfinite().all() for rows in features.split(BLOCK_ROWS)):
        raise diverged("The backbone's features are not finite")
    head = task.network.head
    # Separate outputs share a mean, which must not weaken each of them against the penalty.
    separate = 1 if task.uses_softmax else head.out_features
    with torch.enable_grad():
        solution = fit_probe(features, encoded, task.strata(encoded), lambda *pair: task.probe_loss(*pair) * separate)
    # An average that took in the unsolved head would undo the probe.
    heads = [head, *(private.averaged_copy(callback).get_submodule("network.head") for callback in averagers(trainer))]
    for name, value in zip(("weight", "bias"), solution, strict=True):
        agreed = trainer.strategy.broadcast(value.cpu())
        for parameter in (getattr(each, name) for each in heads):
            if parameter.numel():  # in a pipeline, only the last rank has the head
                parameter.copy_(agreed)
    task.means.reset()
    for rows, wanted in zip(features.split(BLOCK_ROWS), encoded.split(BLOCK_ROWS), strict=True):
        metrics = task.step_metrics(head(rows), wanted, wanted)
        if logs:
            task.track(metrics, len(rows))
        else:
            task.means.add(metrics, len(rows), trainer.global_step + 1)
