"""Write a codec's reconstructions and a voice's conversions as WAV files."""

from pathlib import Path
from typing import Any

import lightning

from lit_tasks.media.audio import exactly, resampled
from lit_tasks.media.files import mirrored
from lit_tasks.media.wav import check_wav_targets, write_wav
from lit_tasks.runtime.atomic import PathLike
from lit_tasks.runtime.console import say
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

    def on_predict_start(self, trainer: Any, task: lightning.LightningModule) -> None:
        data = trainer.datamodule
        clips = data.sources if isinstance(task, VoiceTask) else data.clips["predict"]
        self._targets = mirrored([clip.path for clip in clips], data.predicted, self._output, ".wav")
        check_wav_targets(self._targets)

    def on_predict_batch_end(
        self, trainer: Any, task: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        index = int(batch["index"])
        if index % trainer.world_size != trainer.global_rank:
            return  # a rank with no file of its own repeats the first
        if isinstance(task, VoiceTask):
            write_wav(self._targets[index], [outputs["audio"].numpy()], outputs["rate"])
        else:
            info = trainer.datamodule.clips["predict"][index].info
            blocks = resampled([outputs[0, 0].cpu().numpy()], task.sample_rate, info.rate)
            write_wav(self._targets[index], exactly(blocks, info.frames), info.rate)

    def on_predict_end(self, trainer: Any, task: lightning.LightningModule) -> None:
        skipped = len(trainer.datamodule.findings.skipped)
        say(
            f"Wrote {len(self._targets)} file(s) to {self._output}."
            + f" {skipped}, named above, have none." * bool(skipped)
        )
