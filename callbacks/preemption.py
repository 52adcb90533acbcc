"""Save and exit when the run is asked to stop."""

import signal
import threading
from typing import Any

import lightning

from callbacks.checkpoints import RunCheckpoints
from lit_tasks.runtime.console import say

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Preemption(lightning.Callback):
    """On SIGTERM or Ctrl-C, finishes the step, writes last.ckpt, and exits with 128 plus the signal's number.

    Lightning's own handling saves nothing, exits with 0, and can leave the other ranks waiting.
    """

    def __init__(self) -> None:
        self._received = 0
        self._step_seen = 0
        self._previous: dict[int, Any] = {}

    def on_train_start(self, trainer: lightning.Trainer, task: lightning.LightningModule) -> None:
        self._received, self._step_seen = 0, trainer.global_step
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in _SIGNALS}

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT == self._received:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._received = number

    def on_train_batch_end(self, trainer: lightning.Trainer, *args: Any) -> None:
        if trainer.global_step != self._step_seen:  # not between accumulated batches
            self._step_seen = trainer.global_step
            self._exit_if_asked(trainer)

    def on_validation_batch_end(self, trainer: lightning.Trainer, *args: Any, **kwargs: Any) -> None:
        # Ranks have different numbers of validation batches, so only a lone process can stop among them.
        if trainer.world_size == 1 and trainer.state.fn == "fit":
            self._exit_if_asked(trainer)

    def _exit_if_asked(self, trainer: lightning.Trainer) -> None:
        if not trainer.strategy.reduce_boolean_decision(bool(self._received), all=False):
            return
        for saver in trainer.checkpoint_callbacks:
            if isinstance(saver, RunCheckpoints):
                saver.save_last(trainer)
                say(f"Stopped on request. Resume with: lightning fit --ckpt_path {saver.last_model_path}")
        raise SystemExit(128 + (self._received or signal.SIGTERM))

    def _restore_handlers(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, handler or signal.SIG_DFL)

    def on_train_end(self, trainer: lightning.Trainer, task: lightning.LightningModule) -> None:
        self._restore_handlers()

    def on_exception(
        self, trainer: lightning.Trainer, task: lightning.LightningModule, exception: BaseException
    ) -> None:
        self._restore_handlers()
