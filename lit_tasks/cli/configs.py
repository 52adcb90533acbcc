"""Read one `--config`: a recipe's name, a YAML or JSON file, or jetson-inference's args.txt."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from lit_tasks import recipes
from lit_tasks.errors import UserError, suggestion
from lit_tasks.files import read_text
from lit_tasks.vision.formats import jetson
from schedule_model.text import unique_keys

_MOST_VALUES = 200_000


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where YAML readers silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen and key.value != "<<":
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(deep=deep, node=node)

    def construct_int(self, node: Any) -> int | str:
        return node.value if ":" in node.value else self.construct_yaml_int(node)

    def construct_text(self, node: Any) -> str:
        return node.value


# A folder called 2024-05-01 is a name, not a date, and a time of 1:00:00:00 is no number in base 60.
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_int)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_text)


def read_config(name: str, verb: str) -> dict[str, Any]:
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        text = read_text(path, "config")
    elif name in recipes.names():
        text = recipes.text(name)
    else:
        hint = " A run's settings are in its config.yaml." if path.is_dir() else suggestion(name, recipes.names())
        raise UserError(f"--config {name} is neither a file nor a recipe.{hint} `lightning recipes` lists them.")
    # What comes along when a config is copied from a web page or a chat.
    text = re.sub(r"(?m)^```\w*[ \t]*$", "", text.replace("\u00a0", " "))
    is_json = bool(re.match(r'(\s|//.*\n)*\{(\s|//.*\n)*"', text))
    settings = _parse(text, name, is_json)
    if is_json and jetson.is_args(settings):
        return jetson.config_from_args(settings, name, verb)
    return {key: value for key, value in settings.items() if value is not None}  # a section may have been emptied


def _parse(text: str, name: str, is_json: bool) -> dict[str, Any]:
    try:
        settings = _parse_json(text, name) if is_json else yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "a tab is used to indent; YAML needs spaces" if "'\\t'" in str(error.problem) else error.problem
        raise UserError(f"{name}{line}: {problem}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{name} is not a YAML file: {str(error)[:200]}") from error
    if not isinstance(settings, dict) or not settings:
        raise UserError(f"{name} holds no settings. `lightning recipes classify` prints a config to start from.")
    _limit_size(settings, name)
    return settings


def _parse_json(text: str, name: str) -> Any:
    # Whole-line comments and a comma after the last item are what hand-edited JSON has.
    text = re.sub(r",(\s*\}\s*)$", r"\1", re.sub(r"(?m)^[ \t]*//.*$", "", text))
    try:
        return json.loads(text, object_pairs_hook=unique_keys)
    except json.JSONDecodeError as error:
        hint = " Write a Windows path with / or \\\\." if "escape" in error.msg else ""
        raise UserError(f"{name}, line {error.lineno}, column {error.colno}: {error.msg}.{hint}") from error
    except ValueError as error:
        raise UserError(f"{name}: {error}.") from error


def _limit_size(settings: dict[str, Any], name: str) -> None:
    """YAML's aliases can make a few lines stand for endless values."""
    pending: list[Any] = [settings]
    for _ in range(_MOST_VALUES):
        if not pending:
            return
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
    raise UserError(f"{name} stands for more than {_MOST_VALUES:,} values, which is the limit.")
