"""Write converted recordings as WAV files."""

from pathlib import Path
from typing import Any

import lightning

from lit_tasks.media.files import mirrored
from lit_tasks.media.wav import check_wav_targets, write_wav
from lit_tasks.runtime.atomic import PathLike
from lit_tasks.runtime.console import say


class VoicePredictionWriter(lightning.Callback):
    """Writes what `Trainer.predict` makes of a `VoiceDataModule`'s recordings, in a tree like the input's."""

    def __init__(self, output: PathLike) -> None:
        """
        Args:
            output: A folder, or for one recording a .wav file.
        """
        self._output = Path(output).expanduser()
        self._targets: list[Path] = []

    def setup(self, trainer: Any, task: lightning.LightningModule, stage: str) -> None:
        if stage == "predict":
            data = trainer.datamodule
            self._targets = mirrored([source.path for source in data.sources], data.input, self._output, ".wav")
            check_wav_targets(self._targets)

    def on_predict_batch_end(
        self, trainer: lightning.Trainer, task: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        # A rank with no recording of its own repeats the first.
        if batch["index"] % trainer.world_size == trainer.global_rank:
            write_wav(self._targets[batch["index"]], [outputs["audio"].numpy()], outputs["rate"])

    def on_predict_end(self, trainer: Any, task: lightning.LightningModule) -> None:
        trainer.strategy.barrier()
        skipped = len(trainer.datamodule.findings.skipped)
        say(
            f"Wrote {len(self._targets)} recording(s) to {self._output}."
            + (f" {skipped} input(s), named above, have none." if skipped else "")
        )
