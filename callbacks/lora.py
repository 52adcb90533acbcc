"""Write the LoRA files that GPT-SoVITS loads, as training goes."""

from pathlib import Path, PureWindowsPath

import lightning

from lit_tasks.console import say
from lit_tasks.errors import UserError, check_range
from lit_tasks.files import as_path
from lit_tasks.voice.module import VoiceLoRA


class LoRACheckpoint(lightning.Callback):
    """Exports a `VoiceLoRA` under the original's file name, every so many epochs and always at the end."""

    option_group = "lora"

    def __init__(self, every_n_epochs: int = 1, name: str | None = None, folder: str | Path | None = None) -> None:
        """
        Args:
            every_n_epochs: How often a LoRA file is written.
            name: What its name starts with; by default the experiment folder's name.
            folder: Where it goes; by default SoVITS_weights_v3 or SoVITS_weights_v4 in the run folder.
        """
        check_range("lora.every_n_epochs", every_n_epochs, 1)
        if name is not None and (not name or PureWindowsPath(name).name != name):
            raise UserError(f"--lora.name {name!r} must be a plain name. --lora.folder says where the files go.")
        self._epochs, self._name, self._folder = every_n_epochs, name, folder
        self._written: Path | None = None

    def _folder_for(self, trainer: lightning.Trainer, task: VoiceLoRA) -> Path:
        default = as_path(trainer.default_root_dir) / f"SoVITS_weights_{task.version.name}"
        return default if self._folder is None else as_path(self._folder)

    def on_fit_start(self, trainer: lightning.Trainer, task: lightning.LightningModule) -> None:
        self._written = None
        if not (isinstance(task, VoiceLoRA) and task.adapts) or trainer.ckpt_path is not None:
            return
        folder, start = self._folder_for(trainer, task), f"{self._name or task.name}_e"
        if folder.is_file():
            raise UserError(f"--lora.folder {folder} is a file.")
        if taken := [path for path in folder.glob("*_e*_s*_l*.pth") if path.name.startswith(start)]:
            raise UserError(f"{taken[0]} is from another run, and could be replaced. Choose another --lora.name.")

    def on_train_epoch_end(self, trainer: lightning.Trainer, task: lightning.LightningModule) -> None:
        if (trainer.current_epoch + 1) % self._epochs == 0:
            self._export(trainer, task)

    def on_fit_end(self, trainer: lightning.Trainer, task: lightning.LightningModule) -> None:
        # Again, since an averaging callback may have changed the weights, or a resumed run's export have failed.
        self._export(trainer, task)
        if self._written is None or not isinstance(task, VoiceLoRA):
            return
        say(f"LoRA file: {self._written}")
        if (best := self._written.with_name(task.export_name(name=self._name, best=True))) != self._written:
            remedy = "`lightning export --format gpt-sovits` makes one of checkpoints/best.ckpt"
            say(f"An earlier epoch validated better: {best if best.exists() else f'it has no file, and {remedy}'}")

    def _export(self, trainer: lightning.Trainer, task: lightning.LightningModule) -> None:
        if isinstance(task, VoiceLoRA) and task.adapts and trainer.is_global_zero and trainer.global_step:
            path = self._folder_for(trainer, task) / task.export_name(name=self._name)
            task.export("gpt-sovits", path)
            self._written = path
