"""Lay the user's configs and flags over what a checkpoint remembers, as arguments for the parser."""

import contextlib
import json
import pydoc
import tempfile
from pathlib import Path
from typing import Any

from lit_tasks.checkpoint import ENTRY, own_entry
from lit_tasks.cli import run_folder
from lit_tasks.cli.arguments import CONFIG, CommandLine, Layer
from lit_tasks.cli.configs import read_config
from lit_tasks.cli.importing import convert
from lit_tasks.voice.files import read_weights
from lit_tasks.weights import write_tensors


def open_checkpoint(path: Path | None, cleanup: contextlib.ExitStack) -> tuple[dict[str, Any], Path | None]:
    """Return a checkpoint, and the file to hand to the Trainer: a converted copy, for another program's."""
    if path is None:
        return {}, None
    content = read_weights(path)
    if ENTRY in content:
        own_entry(content, str(path))
    elif "pytorch-lightning_version" not in content:  # the user's own LightningModule is left to Lightning
        content = convert(content, path)
        path = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "converted.ckpt"
        write_tensors(path, content)
    return content, path


def arguments_for(command: CommandLine, saved: dict[str, Any]) -> list[str]:
    layers: list[Layer] = [_remembered(command, saved)] if ENTRY in saved else []
    if command.verb == "fit" and command.name is None and (run := run_folder.run_of(command.checkpoint)):
        layers.append(read_config(str(run / CONFIG), command.verb))
    layers += command.layers
    return [
        layer if isinstance(layer, str) else f"--config={json.dumps(layer, ensure_ascii=False, default=str)}"
        for layer in layers
    ]


def _remembered(command: CommandLine, saved: dict[str, Any]) -> dict[str, Any]:
    entry, data = own_entry(saved), dict(saved.get("datamodule_hyper_parameters", {}))
    if command.verb != "fit":
        # Checked by the parser later; here it is only asked which of its old options still apply.
        outdated = getattr(pydoc.locate(entry["data_class_path"]), "outdated_by", lambda *_: ())
        given = command.data_options() | ({"input"} if command.verb == "predict" else set())
        data = {name: value for name, value in data.items() if name not in outdated(given, data)}
    return ({} if entry["seed"] is None else {"seed_everything": entry["seed"]}) | {
        "model": {"class_path": entry["class_path"], "init_args": saved["hyper_parameters"]},
        "data": {"class_path": entry["data_class_path"], "init_args": data},
    }
