"""From a recipe to its network's layers, for `lightning schedule`. torch is imported only when they are asked for."""

import contextlib
import functools
import json
from typing import TYPE_CHECKING, Any

import lit_tasks
from lit_tasks.errors import UserError
from schedule_model import command

if TYPE_CHECKING:
    from schedule_model import LayeredModel


def main(options: list[str]) -> None:
    with contextlib.ExitStack() as cleanup:
        recipes = command.Recipes(functools.partial(_settings_from, cleanup), functools.partial(_layered, cleanup))
        command.main(options, recipes)


def _settings_from(cleanup: contextlib.ExitStack, arguments: list[str]) -> dict[str, Any]:
    """Return the `class_path` and `init_args` that configs and `--model.NAME` flags come to."""
    from lit_tasks.cli.arguments import CommandLine, find_users_modules

    layers = [
        layer if isinstance(layer, str) else f"--model={json.dumps(layer['model'], default=str)}"
        for layer in CommandLine("fit", arguments).layers
        if isinstance(layer, str) or "model" in layer
    ]

    import lightning
    from jsonargparse import ArgumentError, ArgumentParser

    from lit_tasks.cli.errors import reword

    find_users_modules(layers, cleanup)
    parser = ArgumentParser(exit_on_error=False, allow_abbrev=False)
    parser.add_subclass_arguments(lightning.LightningModule, "model", required=True)
    try:
        model = json.loads(json.dumps(parser.parse_args(layers).as_dict(), default=str))["model"]
    except ArgumentError as error:
        raise UserError(reword(str(error), "fit")) from error
    return {"class_path": model["class_path"], "init_args": model.get("init_args", {})}


def _layered(
    cleanup: contextlib.ExitStack, settings: dict[str, Any], from_user: bool, length: int | None, micro_batch_size: int
) -> "LayeredModel":
    import pydoc

    from lit_tasks.cli.arguments import find_users_modules

    name = settings["class_path"]
    if from_user:
        find_users_modules(settings, cleanup)
    elif not name.startswith(f"{lit_tasks.__name__}."):
        raise UserError(f"The plan is for your own {name}. Give its --config again.")
    kind: Any = pydoc.locate(name) if from_user else getattr(lit_tasks, name.rpartition(".")[2], None)
    if not hasattr(kind, "layered"):
        raise UserError(f"{name} has no `layered` method. Add one, or profile a function of yours with --function.")
    return kind(**settings["init_args"]).layered(micro_batch_size, length)
