"""Send each validation's audio to TensorBoard."""

import lightning
from lightning.pytorch.loggers import TensorBoardLogger

from lit_tasks.media.listening import LISTEN, spectrogram_picture
from lit_tasks.task import Task


class AudioLogger(lightning.Callback):
    """Logs the clips that an audio task's validation offers for listening, as sound and as spectrograms."""

    def on_validation_end(self, trainer: lightning.Trainer, task: lightning.LightningModule) -> None:
        if not (trainer.is_global_zero and isinstance(task, Task)) or trainer.sanity_checking:
            return
        for writer in (logger.experiment for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)):
            for number, clip in enumerate(task.last_review.get(LISTEN, ()), 1):
                for label, pcm in clip["versions"].items():
                    name, step = f"clip {number}/{label.replace('/', ' per ')}", trainer.global_step
                    writer.add_audio(name, pcm / 32768, step, clip["rate"])
                    picture = spectrogram_picture(pcm, clip["rate"])
                    writer.add_image(f"{name} (spectrogram)", picture, step, dataformats="HWC")
