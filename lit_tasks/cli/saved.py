"""Open a verb's checkpoint, and take from it and its run only the classes that the user trusts."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser

from lit_tasks import trust
from lit_tasks.checkpoint import ENTRY, constructor_options, declared, own_entry, read_any, task_from
from lit_tasks.cli import run_folder
from lit_tasks.cli.arguments import CommandLine, Layer, exported_tasks, find_users_modules, read_config
from lit_tasks.errors import UserError, first_line
from lit_tasks.files import CONFIG
from lit_tasks.weights import read_tensors, write_tensors

_SECTIONS = ("model", "data")


def importers() -> dict[str, Any]:
    return {kind: read for task in exported_tasks() for kind, read in task.importers.items()}


def open_checkpoint(path: Path | None, cleanup: contextlib.ExitStack) -> tuple[dict[str, Any], Path | None]:
    """Return a checkpoint, and the file to hand to the Trainer: a converted copy, for another program's."""
    if path is None:
        return {}, None
    content, converted = read_any(path, importers())
    if converted:
        path = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "converted.ckpt"
        write_tensors(path, content)
    return content, path


def arguments_for(command: CommandLine, saved: dict[str, Any], cleanup: contextlib.ExitStack) -> list[str]:
    """Lay the user's configs and flags over what the checkpoint and its run remember."""
    remembered = [_remembered(saved)]
    if run := run_folder.run_of(command.checkpoint):
        if command.verb == "fit" and command.name is None:
            remembered.append(read_config(str(run / CONFIG), command.verb))
        elif ENTRY not in saved:
            remembered.append(_classes_of(run))
    for layer in remembered:
        _yield_to_the_users_classes(layer, command)
    code = [name for name in trust.code_named(remembered) if name not in map(command.class_of, _SECTIONS)]
    if not command.trusts_code:
        trust.require(code, command.checkpoint)
    find_users_modules([*command.settings, *code], cleanup)
    for name in _classes(remembered):
        _import(name, command.checkpoint)
    if command.verb != "fit" and "data" in remembered[0]:
        _drop_outdated(remembered[0]["data"], command)
    layers: list[Layer] = [*filter(None, remembered), *command.layers]
    return [
        layer if isinstance(layer, str) else f"--config={json.dumps(layer, ensure_ascii=False, default=str)}"
        for layer in layers
    ]


def _remembered(saved: dict[str, Any]) -> dict[str, Any]:
    stored = {"model": "hyper_parameters", "data": "datamodule_hyper_parameters"}
    if ENTRY in saved:
        entry = own_entry(saved)
        names = {"model": entry["class_path"], "data": entry["data_class_path"]}
        layer = {} if entry["seed"] is None else {"seed_everything": entry["seed"]}
    else:  # a stock LightningCLI stores them so
        names, layer = {section: saved.get(key, {}).get("_class_path") for section, key in stored.items()}, {}
    return layer | {
        section: {"class_path": name, "init_args": constructor_options(saved, stored[section])}
        for section, name in names.items()
        if name is not None
    }


def _classes_of(run: Path) -> dict[str, Any]:
    return {key: value for key, value in read_config(str(run / CONFIG), "fit").items() if key in _SECTIONS}


def _yield_to_the_users_classes(layer: dict[str, Any], command: CommandLine) -> None:
    """A class that the user replaces is neither imported nor asked about."""
    for section in _SECTIONS:
        name, given = layer.get(section, {}), command.class_of(section)
        name = name.get("class_path") if isinstance(name, dict) else None
        if given and name not in (None, given) and not trust.is_harmless(name):
            if section == "model":
                layer[section]["class_path"] = given
            else:
                del layer[section]


def _classes(layers: list[dict[str, Any]]) -> Iterator[str]:
    for layer in layers:
        for section in map(layer.get, _SECTIONS):
            if isinstance(section, dict) and "." in str(section.get("class_path")):
                yield section["class_path"]


def _import(name: str, checkpoint: Path | None) -> None:
    try:
        declared(name)
    except (ImportError, AttributeError, ValueError) as error:
        if name.startswith("__main__."):
            remedy = "It was defined in a script or a notebook. Use it there, or move it to a module and name that."
        else:
            remedy = f"Run the command where it can be imported ({first_line(error)})."
        raise UserError(f"{checkpoint} needs the class {name}. {remedy}") from error


def _drop_outdated(data: dict[str, Any], command: CommandLine) -> None:
    outdated = getattr(declared(data["class_path"]), "outdated_by", lambda *_: ())
    given = command.options_of("data") | ({"input"} if command.verb == "predict" else set())
    for name in outdated(given, dict(data["init_args"])):
        data["init_args"].pop(name, None)


def open_module(path: Path, trusts_code: bool, cleanup: contextlib.ExitStack, base: Path | None = None) -> Any:
    """Return the task in a checkpoint, or the user's own LightningModule; None if nothing names that one's class."""
    saved = read_tensors(path)
    if ENTRY in saved or "pytorch-lightning_version" not in saved:
        model: Any = {"class_path": own_entry(saved, str(path))["class_path"]}
    else:
        run = run_folder.run_of(path)
        model = (_classes_of(run) if run else _remembered(saved)).get("model")
    if model is None:
        return None
    code = list(trust.code_named({"model": model}))
    if not trusts_code:
        trust.require(code, path)
    find_users_modules(code, cleanup)
    for name in _classes([{"model": model}]):
        _import(name, path)
    return task_from(saved, base) if ENTRY in saved else _own_module(model, saved, path)


def _own_module(model: Any, saved: dict[str, Any], path: Path) -> Any:
    import lightning

    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(lightning.LightningModule, "model")
    try:
        module = parser.instantiate(parser.parse_object({"model": model})).model
        module.configure_model()
        module.on_load_checkpoint(saved)
        module.load_state_dict(saved["state_dict"])
    except (ArgumentError, RuntimeError) as error:
        raise UserError(f"{path} does not fit the class that its run names: {str(error)[:400]}") from error
    return module.eval()
