"""The probe: an epoch whose steps only keep features, after the last of which the head is solved."""

from typing import Any

import torch
from lightning.pytorch.callbacks import LearningRateFinder, StochasticWeightAveraging

from lit_tasks.console import say
from lit_tasks.distributed import counts_samples
from lit_tasks.errors import UserError
from lit_tasks.training import private
from lit_tasks.training.base import TaskCallback, averagers, in_trial, of_kind, replace, spare_training_loader
from lit_tasks.training.stopping import diverged
from lit_tasks.vision.batches import with_groups
from lit_tasks.vision.linear_head import BLOCK_ROWS
from lit_tasks.vision.loaders import first_batches
from lit_tasks.vision.novelty import first_reference
from lit_tasks.vision.selection import Problem, solve_heads
from lit_tasks.vision.suspects import find_suspects

_IMAGES_FOR_A_TRIAL = 1000
# The patch head learns from as many photos as have tokens of this size: about 2,000 with the default backbone.
_MOST_PATCH_BYTES = 400 * 2**20


class Probe(TaskCallback):
    """It runs beside the training step, so that a subclass's own step starts from a solved head too."""

    def begin(self, trainer: Any, task: Any, stage: str) -> None:
        if stage != "fit":
            return
        _forget(task)
        self._solved = False
        if trainer.global_step == 0:  # a resumed run gets its own back from the checkpoint
            task.calibration, task.suspects = {}, None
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
            _collect(trainer, task, batch, batch_idx)
            if solved := trainer.is_last_batch:
                _solve(trainer, task, logs=True)
            self._solved = solved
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
            self._solve_if_cut_short(trainer, task)

    def _solve_if_cut_short(self, trainer: Any, task: Any) -> None:
        """A limit has cut into the probe's epoch, or the run was resumed just before its validation."""
        if not self._solved:
            self._solved = True
            _solve(trainer, task)

    def on_validation_end(self, trainer: Any, task: Any) -> None:
        if task.fitting and not trainer.sanity_checking and task.features.in_use():
            _look_for_suspects(trainer, task)
        task.held_out = None

    def on_train_epoch_end(self, trainer: Any, task: Any) -> None:
        if not task.validated and task.features.in_use():
            self._solve_if_cut_short(trainer, task)
            _look_for_suspects(trainer, task)


def probe_for_trial(trainer: Any, task: Any) -> None:
    """A `Tuner` is to try the steps that refine a solved head, not the probe's own."""
    seen = 0
    for place, batch in enumerate(first_batches(spare_training_loader(trainer), _IMAGES_FOR_A_TRIAL)):
        seen += _collect(trainer, task, trainer.strategy.batch_to_device(batch), place)
        if seen >= _IMAGES_FOR_A_TRIAL:
            break
    _solve(trainer, task)
    _forget(task)


def _set_probing(task: Any, probing: bool) -> None:
    task.probing = task.ema.paused = probing


def _forget(task: Any) -> None:
    task.features.clear()
    task.patches.clear()


@torch.no_grad()
def _collect(trainer: Any, task: Any, batch: Any, batch_idx: int) -> int:
    with trainer.precision_plugin.train_step_context():
        images, encoded, index = task.labelled(batch)
        features, patches = task.network.candidates(images)
    if index is None:  # any number will do that no other sample has
        index = torch.arange(len(images)) + ((batch_idx * trainer.world_size + trainer.global_rank) << 24)
    if counts_samples(trainer):
        task.features.add(with_groups(features, batch), encoded, index)
        if patches is not None and batch_idx * trainer.world_size * patches.numel() * 2 < _MOST_PATCH_BYTES:
            task.patches.add(patches.half(), encoded, index)
    return len(images)


def _problem(task: Any) -> Problem:
    values, encoded, index = task.features.gathered()
    values, encoded, patches = values.to(task.device), encoded.to(task.device), None
    if not all(rows.isfinite().all() for rows in values.split(BLOCK_ROWS)):
        raise diverged("The backbone's features are not finite")
    if task.patches.in_use():
        tokens, _, own = task.patches.gathered()
        patches = tokens, torch.searchsorted(index, own)
    # Separate outputs share a mean, which must not weaken each of them against the penalty.
    separate = 1 if task.uses_softmax else encoded.shape[1]

    def loss(outputs: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        return task.probe_loss(outputs, wanted) * separate

    return Problem(values[:, :-1], encoded, task.strata(encoded), values[:, -1].long(), loss, patches, task.lowest)


@torch.no_grad()
def _solve(trainer: Any, task: Any, logs: bool = False) -> None:
    problem = _problem(task)
    with torch.enable_grad():
        solution = solve_heads(task.network, problem)
    on_cpu = {name: value.cpu() for name, value in solution.weights.items()}
    weights, used = trainer.strategy.broadcast((on_cpu, solution.used))
    # An average that took in the unsolved head would undo the probe.
    copies: list[Any] = [task, *map(private.averaged_copy, averagers(trainer))]
    for each in copies:
        each.use_extras(used, solution.verdicts)
        for name, value in weights.items():
            if (parameter := each.network.get_parameter(name)).numel():  # in a pipeline, one rank has the head
                parameter.copy_(value)
    if solution.verdicts and not in_trial(trainer):
        say(task.choice_of_features)
    task.means.reset()
    for rows in torch.arange(len(problem.targets)).split(BLOCK_ROWS):
        metrics = task.step_metrics(solution.outputs(rows), problem.targets[rows], problem.targets[rows])
        if logs:
            task.track(metrics, len(rows))
        else:
            task.means.add(metrics, len(rows), trainer.global_step + 1)
    task.calibration = first_reference(_embeddings(task, problem.features), problem.targets, bool(used))
    task.calibration["probe_metrics"] = task.means.means()


def _embeddings(task: Any, features: torch.Tensor) -> torch.Tensor:
    return features[:, : sum(width for width, _ in task.network.embedding_blocks)]


def _look_for_suspects(trainer: Any, task: Any) -> None:
    values, encoded, index = task.features.gathered()
    if hasattr(trainer.datamodule, "samples"):  # nothing else could say which files they are
        task.suspects = find_suspects(
            task, [(_embeddings(task, values), encoded, index), *filter(None, [task.held_out])]
        )
    if trainer.is_last_batch:
        _forget(task)
