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

# With every alias written out.
_MOST_VALUES = 200_000
_MOST_CHARACTERS = 8 * 2**20
_MOST_LEVELS = 32


class _TooLarge(Exception):
    """Names the limit that a config is past."""


class _Loader(yaml.SafeLoader):
    """Stops at the limit on values, and refuses a repeated key, where YAML readers silently keep the last."""

    _read = _merged = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._read += 1
        _limit(values=self._read)
        return super().compose_node(parent, index)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # Each `<<` calls this before it copies the keys.
        super().flatten_mapping(node)
        self._merged += len(node.value)
        _limit(values=self._merged)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen and key.value != "<<":
                    raise yaml.MarkedYAMLError(problem=f"'{key.value[:80]}' is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return node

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
    is_json = bool(re.match(r'(?:\s|//.*\n)*+\{(?:\s|//.*\n)*+"', text))
    settings = _parse(text, name, is_json)
    if is_json and jetson.is_args(settings):
        return jetson.config_from_args(settings, name, verb)
    return {key: value for key, value in settings.items() if value is not None}  # a section may have been emptied


def _parse(text: str, name: str, is_json: bool) -> dict[str, Any]:
    try:
        settings = _parse_json(text) if is_json else yaml.load(text, _Loader)
        _measure(settings)
    except (_TooLarge, RecursionError) as error:
        limit = error if isinstance(error, _TooLarge) else f"{_MOST_LEVELS} levels"
        raise UserError(f"{name} stands for more than {limit}, which is the limit.") from None
    except json.JSONDecodeError as error:
        hint = " Write a Windows path with / or \\\\." if "escape" in error.msg else ""
        raise UserError(f"{name}, line {error.lineno}, column {error.colno}: {error.msg}.{hint}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "a tab is used to indent; YAML needs spaces" if "'\\t'" in str(error.problem) else error.problem
        raise UserError(f"{name}{line}: {problem}.") from error
    except (yaml.YAMLError, ValueError, KeyError, OverflowError) as error:  # a value may not suit its type
        raise UserError(f"{name} is not valid {'JSON' if is_json else 'YAML'}: {str(error)[:200]}") from error
    if not isinstance(settings, dict) or not settings:
        raise UserError(f"{name} holds no settings. `lightning recipes classify` prints a config to start from.")
    return settings


def _parse_json(text: str) -> Any:
    # Whole-line comments and a comma after the last item are what hand-edited JSON has.
    text = re.sub(r",(\s*\}\s*)$", r"\1", re.sub(r"(?m)^[ \t]*//.*$", "", text))
    return json.loads(text, object_pairs_hook=unique_keys)


def _measure(settings: Any) -> None:
    """YAML's aliases can make a few lines stand for endless values."""
    pending, values, characters = [(settings, 0)], 1, 0
    while pending:
        value, level = pending.pop()
        if isinstance(value, dict | list | tuple | set):
            inner = [*value, *value.values()] if isinstance(value, dict) else value
            values += len(inner)
            _limit(values=values, levels=level + 1)
            pending += ((each, level + 1) for each in inner)
        else:
            characters += len(str(value))
            _limit(characters=characters)


def _limit(values: int = 0, characters: int = 0, levels: int = 0) -> None:
    if values > _MOST_VALUES:
        raise _TooLarge(f"{_MOST_VALUES:,} keys and values")
    if characters > _MOST_CHARACTERS:
        raise _TooLarge(f"{_MOST_CHARACTERS >> 20} MB of text")
    if levels > _MOST_LEVELS:
        raise _TooLarge(f"{_MOST_LEVELS} levels")
