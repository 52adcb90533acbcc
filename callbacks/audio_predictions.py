"""Write an audio task's predictions as WAV files."""

from pathlib import Path
from typing import Any

import lightning
import numpy as np

from lit_tasks.console import say
from lit_tasks.distributed import gather, gather_on_first_rank
from lit_tasks.errors import UserError
from lit_tasks.files import PathLike, output_path
from lit_tasks.media.files import mirrored
from lit_tasks.media.wav import check_wav_targets, write_wav


class AudioPredictionWriter(lightning.Callback):
    """Writes each file that `Trainer.predict` reads, from the task's `predicted_audio`."""

    def __init__(self, output: PathLike = "predictions") -> None:
        """
        Args:
            output: A folder, which will mirror the input's tree; or a WAV file, for a single input.
        """
        self._output = output_path(output)
        self._targets: list[Path] = []
        self._written: set[int] = set()
        self._rounds_left = 0

    def on_predict_start(self, trainer: Any, task: lightning.LightningModule) -> None:
        data = trainer.datamodule
        if not hasattr(data, "predicted_files"):
            raise UserError(
                "AudioPredictionWriter names each file by its source, so it needs one of our audio data modules."
            )
        self._targets = mirrored(data.predicted_files, data.predicted, self._output, ".wav")
        self._written, self._rounds_left = set(), max(gather(sum(trainer.num_predict_batches)))
        if trainer.is_global_zero:
            options = map(data.hparams.get, data.source_options)
            check_wav_targets(self._output, self._targets, [*data.predicted_files, data.predicted, *options])

    def on_predict_batch_end(
        self, trainer: Any, task: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        audio, rate = task.predicted_audio(outputs)
        self._hand_in(trainer, (int(batch["index"]), audio.cpu().numpy(), rate))

    def _hand_in(self, trainer: Any, result: tuple[int, np.ndarray, int] | None) -> None:
        """The first rank writes every file, since nodes need not share a disk."""
        self._rounds_left -= 1
        for index, audio, rate in filter(None, gather_on_first_rank(result)):
            if index in self._written:
                continue  # a rank with no file of its own repeats the first
            self._written.add(index)
            restored = getattr(trainer.datamodule, "as_recorded", None)
            write_wav(self._targets[index], *(restored(index, audio, rate) if restored else ([audio], rate)))

    def on_predict_end(self, trainer: Any, task: lightning.LightningModule) -> None:
        while self._rounds_left > 0:
            self._hand_in(trainer, None)
        skipped = len(trainer.datamodule.findings.skipped)
        say(
            f"Wrote {len(self._written)} file(s) to {self._output}."
            + f" {skipped}, named above, have none." * bool(skipped)
        )
