"""Write the GPT files that GPT-SoVITS loads, as training goes."""

from pathlib import Path
from typing import Any

import lightning

from lit_tasks.console import say
from lit_tasks.files import as_path


class GPTExport(lightning.Callback):
    """Keeps an export of a `VoiceGPT`'s best epoch, and always writes one at the end."""

    def __init__(self) -> None:
        self._best: Path | None = None
        # Only this is deleted once it is beaten: an earlier fit has told the user of its files.
        self._provisional: Path | None = None

    def _path(self, trainer: lightning.Trainer, task: Any, epochs: int | None = None) -> Path:
        return as_path(trainer.default_root_dir) / "GPT_weights" / task.export_name(epochs)

    def on_train_start(self, trainer: lightning.Trainer, task: Any) -> None:
        self._best = task.best and self._path(trainer, task, task.best["scores"]["epoch"] + 1)
        self._provisional = None

    def on_validation_end(self, trainer: lightning.Trainer, task: Any) -> None:
        if trainer.is_global_zero and task.fitting and task.improved and not trainer.sanity_checking:
            (self._best,) = task.export("gpt-sovits", self._path(trainer, task))
            if self._provisional is not None and self._provisional != self._best:
                self._provisional.unlink(missing_ok=True)
            self._provisional = self._best

    def on_fit_end(self, trainer: lightning.Trainer, task: Any) -> None:
        if not (trainer.is_global_zero and trainer.global_step):
            return
        (last,) = task.export("gpt-sovits", self._path(trainer, task))
        say(f"GPT file: {last}")
        if self._best is not None and self._best != last and self._best.exists():
            say(f"An earlier epoch validated better: {self._best}")
