"""Every use of a name or layout that Lightning does not promise to keep. A test fails when one moves."""

import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.utilities.seed import isolate_rng
from torch.optim.swa_utils import AveragedModel


def allow_unused_parameters(strategy: DDPStrategy, undo: ExitStack) -> None:
    """Let a step skip some trainable parameters under DDP, with no strategy flag for the user to know."""
    if "find_unused_parameters" not in strategy._ddp_kwargs:
        strategy._ddp_kwargs["find_unused_parameters"] = True
        undo.callback(strategy._ddp_kwargs.pop, "find_unused_parameters")


def use_gloo_without_nccl(trainer: lightning.Trainer, undo: ExitStack) -> None:
    """Lightning takes NCCL for any GPU, and Windows has none."""
    strategy: Any = trainer.strategy
    unchosen = getattr(strategy, "_process_group_backend", "") is None
    if unchosen and strategy.root_device.type == "cuda" and not torch.distributed.is_nccl_available():
        strategy._process_group_backend = "gloo"
        undo.callback(setattr, strategy, "_process_group_backend", None)


def given_training_loader(trainer: lightning.Trainer) -> Any:
    """Return the loader that `fit` was given, or None where a hook will make it."""
    source = trainer.fit_loop._data_source
    return None if source.is_module() else source.instance


def averaged_copy(callback: Any) -> torch.nn.Module:
    """Return the module in which `WeightAveraging` or `StochasticWeightAveraging` keeps its average."""
    copy = callback._average_model
    return copy.module if isinstance(copy, AveragedModel) else copy


def save_timed_checkpoints(trainer: lightning.Trainer) -> None:
    """`ModelCheckpoint` passes over its `train_time_interval` under manual optimization."""
    for saver in trainer.checkpoint_callbacks:
        if not isinstance(saver, ModelCheckpoint) or saver._train_time_interval is None:
            continue
        if saver._should_skip_saving_checkpoint(trainer) or trainer.fit_loop._should_accumulate():
            continue
        waited = time.monotonic() - (saver._last_time_checked or 0)
        if trainer.strategy.broadcast(waited >= saver._train_time_interval.total_seconds()):
            saver._last_time_checked, candidates = time.monotonic(), saver._monitor_candidates(trainer)
            saver._defer_save_until_validation = saver.monitor is not None and saver.monitor not in candidates
            if not saver._defer_save_until_validation:
                saver._save_topk_checkpoint(trainer, candidates)
                saver._save_last_checkpoint(trainer, candidates)


class _NoHandlers(_SignalConnector):
    def register_signal_handlers(self) -> None:
        pass


def disable_signal_handlers(trainer: lightning.Trainer, undo: ExitStack) -> None:
    """Lightning's start a collective on whichever rank is signalled, and outside `fit` they swallow SIGTERM."""
    undo.callback(setattr, trainer, "_signal_connector", trainer._signal_connector)
    trainer._signal_connector = _NoHandlers(trainer)


def cluster_environment(trainer: lightning.Trainer) -> Any:
    return trainer._accelerator_connector.cluster_environment


def forks_ranks(trainer: lightning.Trainer) -> bool:
    """Whether the ranks are copies of this process, which waits for them: `ddp_notebook` and `ddp_spawn`."""
    return isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)


def is_forked_rank(trainer: lightning.Trainer) -> bool:
    return forks_ranks(trainer) and torch.distributed.is_initialized()


def after_connecting(trainer: lightning.Trainer, function: Callable[[], None]) -> None:
    """Call a function on every rank as soon as the process group exists, which is before any hook."""
    connect = trainer.strategy.setup_environment

    def connect_and_call() -> None:
        connect()
        function()

    trainer.strategy.setup_environment = connect_and_call  # type: ignore[method-assign]


def take_child_processes(trainer: lightning.Trainer) -> list[subprocess.Popen[bytes]]:
    """Take the ranks that Lightning started from its observer, which kills them all when one exits with an error."""
    launcher = trainer.strategy.launcher
    if not isinstance(launcher, _SubprocessScriptLauncher):
        return []
    children = list(launcher.procs)
    launcher.procs.clear()
    return children


def asked_tensor_parallel_size(strategy: Any) -> int | str:
    return strategy._tensor_parallel_size


def move_within_epoch(trainer: lightning.Trainer, done: int) -> None:
    """Tell a restored Trainer that so many batches of its open epoch are done. Between epochs, nothing changes."""
    loop = trainer.fit_loop.epoch_loop
    if loop.batch_progress.current.ready:
        loop.batch_progress.current.load_state_dict(_counters(done))
        if done == 0:
            loop.val_loop.batch_progress.reset()  # or it would take batch -1 for one after which to validate


def synchronises_batch_norm(trainer: lightning.Trainer) -> bool:
    return isinstance(trainer.strategy, ParallelStrategy) and trainer.strategy._layer_sync is not None


def settle_loop_state(checkpoint: dict[str, Any], trainer: lightning.Trainer, validated: bool) -> None:
    """Rewrite the saved loop counters so that a resumed run does exactly what was still to do.

    Left alone, Lightning counts an epoch that a limit cut short as finished, skips a validation that was due or
    under way, and under `max_steps` follows a finished epoch with an empty one.

    Args:
        checkpoint: The checkpoint being saved.
        trainer: The Trainer that saves it.
        validated: Whether a validation has finished since the last training batch.
    """
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    done = batches["current"]["processed"]
    if done == 0 or done != batches["current"]["ready"]:
        return
    ended = epochs["total"]["processed"] == epochs["total"]["started"]
    whole = done >= trainer.num_training_batches or batches["is_last_batch"]
    closed = whole and (ended or not _validation_is_due(trainer))
    for span in ("total", "current"):
        epochs[span]["processed"] = epochs[span]["completed"] = epochs[span]["started"] - (not closed)
        batches[span]["completed"] = batches[span]["processed"]
    if closed:
        batches.update(current=_counters(0), is_last_batch=False)
        return
    checkpoint["epoch"] = epochs["total"]["processed"]
    if not validated:
        # One batch started and none processed reads as "stopped in validation", which Lightning runs again if due.
        total = _counters(0) | {"ready": 1, "started": 1}
        loop["epoch_loop.val_loop.batch_progress"] = {"total": total, "current": _counters(0), "is_last_batch": False}


def _validation_is_due(trainer: lightning.Trainer) -> bool:
    """Ask as the resumed run will, which has not been told to stop."""
    stopping, trainer.should_stop = trainer.should_stop, False
    try:
        return trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher)  # type: ignore[arg-type]
    finally:
        trainer.should_stop = stopping


def _counters(value: int) -> dict[str, int]:
    return dict.fromkeys(("ready", "started", "processed", "completed"), value)


def loops_after(epochs: int, manual_steps: int = 0) -> dict[str, Any]:
    """Return the loop state of a run that has finished so many epochs elsewhere, and steps of manual optimization."""
    steps = {span: {"ready": manual_steps, "completed": manual_steps} for span in ("total", "current")}
    fit_loop = {
        "epoch_progress": {"total": _counters(epochs), "current": _counters(epochs)},
        "epoch_loop.state_dict": {"_batches_that_stepped": manual_steps},
        "epoch_loop.manual_optimization.optim_step_progress": steps,
    }
    loops: dict[str, Any] = {name: {} for name in ("validate_loop", "test_loop", "predict_loop")}
    return loops | {"fit_loop": fit_loop}


def epochs_finished(checkpoint: dict[str, Any]) -> int:
    return checkpoint["loops"]["fit_loop"]["epoch_progress"]["total"]["completed"]


def align_logged_step(trainer: lightning.Trainer, after_batch: bool) -> None:
    """Set the step that loggers are given. Lightning counts it apart from `global_step`, and a resume can add one."""
    loop = trainer.fit_loop.epoch_loop
    loop._batches_that_stepped = trainer.global_step - (after_batch and not loop._should_accumulate())


def validate_as_sanity_check(trainer: lightning.Trainer) -> None:
    """Run the whole validation before the first step. As a sanity check, it is logged nowhere and stops nothing."""
    steps, trainer.num_sanity_val_steps = trainer.num_sanity_val_steps, float("inf")
    trainer.fit_loop.epoch_loop.val_loop.restarting = False
    try:
        with isolate_rng():
            trainer._run_sanity_check()
    finally:
        trainer.num_sanity_val_steps = steps


def validation_timing(trainer: lightning.Trainer) -> dict[str, Any]:
    return {
        name: getattr(trainer, name)
        for name in ("check_val_every_n_epoch", "val_check_batch", "_val_check_time_interval")
    }


def set_validation_timing(trainer: lightning.Trainer, timing: dict[str, Any], only_at_the_end: bool = False) -> None:
    """Put back what `validation_timing` returned, or validate once, at the end of the current epoch."""
    once = dict(zip(timing, (1, trainer.num_training_batches, None), strict=True))
    for name, value in (once if only_at_the_end else timing).items():
        setattr(trainer, name, value)
