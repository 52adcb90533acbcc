"""Write a codec's reconstructions and a voice's conversions as WAV files."""

from pathlib import Path
from typing import Any

import lightning
import numpy as np

from lit_tasks.console import say
from lit_tasks.distributed import gather, gather_on_first_rank
from lit_tasks.files import PathLike
from lit_tasks.media.audio import exactly, resampled
from lit_tasks.media.files import mirrored
from lit_tasks.media.wav import check_wav_targets, write_wav
from lit_tasks.voice.task import VoiceTask


class AudioPredictionWriter(lightning.Callback):
    """Writes each file that `Trainer.predict` reads: a codec's at its own rate, and a voice's at the vocoder's."""

    def __init__(self, output: PathLike) -> None:
        """
        Args:
            output: A folder, which will mirror the input's tree; or a WAV file, for a single input.
        """
        self._output = Path(output)
        self._targets: list[Path] = []
        self._written: set[int] = set()
        self._rounds_left = 0

    def on_predict_start(self, trainer: Any, task: lightning.LightningModule) -> None:
        data = trainer.datamodule
        clips = data.sources if isinstance(task, VoiceTask) else data.clips["predict"]
        self._targets = mirrored([clip.path for clip in clips], data.predicted, self._output, ".wav")
        self._written, self._rounds_left = set(), max(gather(sum(trainer.num_predict_batches)))
        if trainer.is_global_zero:
            check_wav_targets(self._targets)

    def on_predict_batch_end(
        self, trainer: Any, task: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        voice = isinstance(task, VoiceTask)
        audio, rate = (outputs["audio"], outputs["rate"]) if voice else (outputs[0, 0], task.sample_rate)
        self._hand_in(trainer, task, (int(batch["index"]), audio.cpu().numpy(), rate))

    def _hand_in(self, trainer: Any, task: Any, result: tuple[int, np.ndarray, int] | None) -> None:
        """The first rank writes every file, since nodes need not share a disk."""
        self._rounds_left -= 1
        for index, audio, rate in filter(None, gather_on_first_rank(result)):
            if index in self._written:
                continue  # a rank with no file of its own repeats the first
            self._written.add(index)
            if isinstance(task, VoiceTask):
                write_wav(self._targets[index], [audio], rate)
            else:
                info = trainer.datamodule.clips["predict"][index].info
                write_wav(self._targets[index], exactly(resampled([audio], rate, info.rate), info.frames), info.rate)

    def on_predict_end(self, trainer: Any, task: lightning.LightningModule) -> None:
        while self._rounds_left > 0:
            self._hand_in(trainer, task, None)
        skipped = len(trainer.datamodule.findings.skipped)
        say(
            f"Wrote {len(self._written)} file(s) to {self._output}."
            + f" {skipped}, named above, have none." * bool(skipped)
        )
