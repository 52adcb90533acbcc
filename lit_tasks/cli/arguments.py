"""Sort a Trainer verb's arguments into configs and flags, without importing torch."""

import os
import re
from pathlib import Path
from typing import Any

from lit_tasks.cli.configs import read_config
from lit_tasks.errors import UserError

Layer = dict[str, Any] | str
CONFIG = "config.yaml"
CHECKPOINTS = "checkpoints"


class CommandLine:
    """
    Attributes:
        layers: The configs' contents and the other arguments, in the order given; later ones win.
        name: The first config's name, for naming the run.
        checkpoint: The `--ckpt_path`, from a flag or a config.
        continues: Whether that is "last": the run folder's last.ckpt if there is one, or else a first start.
    """

    def __init__(self, verb: str, arguments: list[str]) -> None:
        self.verb = verb
        self.layers: list[Layer] = []
        self.name: str | None = None
        self.checkpoint: Path | None = None
        self.continues = False
        rest = iter(arguments)
        for argument in rest:
            flag, equals, value = argument.partition("=")
            if flag not in ("--config", "-c", "--ckpt_path"):
                self.layers.append(argument)
                continue
            if not (value := value if equals else next(rest, "")):
                raise UserError(f"{flag} needs a value.")
            if flag != "--ckpt_path":
                self.name = self.name or Path(value).stem
                self.layers.append(config := read_config(value, verb))
                value = config.pop("ckpt_path", None)
            if value:
                self.checkpoint, self.continues = Path(str(value)).expanduser(), value == "last" and verb == "fit"
        if self.continues:
            last = self._run_folder() / CHECKPOINTS / "last.ckpt"
            self.checkpoint = last if os.path.lexists(last) else None
        self._check()

    def _run_folder(self) -> Path:
        folder = None
        for layer, following in zip(self.layers, [*self.layers[1:], None], strict=False):
            if isinstance(layer, dict):
                trainer = layer.get("trainer")
                folder = trainer.get("default_root_dir", folder) if isinstance(trainer, dict) else folder
            elif (flag := layer.partition("="))[0] == "--trainer.default_root_dir":
                folder = flag[2] if flag[1] else following
        if not folder:
            raise UserError("--ckpt_path last needs --trainer.default_root_dir, the run to start or to continue.")
        return Path(str(folder)).expanduser()

    def _check(self) -> None:
        flags = [layer for layer in self.layers if isinstance(layer, str)]
        if any(re.fullmatch(r"-h|--([\w.]+\.)?help(=.*)?", flag) for flag in flags):
            return
        if self.checkpoint is not None and not self.checkpoint.is_file():
            fault = "is a folder" if self.checkpoint.is_dir() else "does not exist"
            raise UserError(f"The checkpoint {self.checkpoint} {fault}. A run keeps its own in checkpoints/.")
        if self.checkpoint is None and self.verb != "fit":
            raise UserError(f"`lightning {self.verb}` needs --ckpt_path, such as RUN/checkpoints/best.ckpt.")
        if self.checkpoint is None and self.name is None and not any(re.match("--model(=|$)", flag) for flag in flags):
            raise UserError("`lightning fit` needs --config, with a recipe or a file. `lightning recipes` lists them.")

    def data_options(self) -> set[str]:
        """Name the data module's options that the user has set."""
        names: set[str] = set()
        for layer in self.layers:
            if isinstance(layer, str):
                names.update(re.findall(r"^--data\.(?:init_args\.)?(\w+)", layer))
            elif isinstance(data := layer.get("data"), dict) and isinstance(given := data.get("init_args", data), dict):
                names.update(name for name, value in given.items() if value is not None)
        return names
