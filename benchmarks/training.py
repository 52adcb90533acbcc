"""Times a task's steps where users meet them: in a Trainer."""

from collections.abc import Sequence
from typing import Any

import lightning
from torch.utils.data import DataLoader

from benchmarks.harness import Clock


class _Turns(lightning.Callback):
    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def on_train_batch_start(self, *_: Any) -> None:
        self._clock.start()

    def on_train_batch_end(self, *_: Any) -> None:
        self._clock.stop()


def fit_in_turns(task: Any, batches: Any, clock: Clock, callbacks: Sequence[Any] = (), **options: Any) -> None:
    """Train on a list of batches, one in each turn."""
    options |= dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options |= {"max_epochs": 1, "limit_val_batches": 0, "default_root_dir": clock.folder}
    trainer = lightning.Trainer(accelerator=clock.device, devices=1, callbacks=[*callbacks, _Turns(clock)], **options)
    trainer.fit(task, DataLoader(batches, batch_size=None))
