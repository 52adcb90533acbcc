"""Read a Trainer verb's arguments, its flags and its configs, without importing torch."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

import lit_tasks
from lit_tasks import recipes
from lit_tasks.errors import UserError, suggestion
from lit_tasks.files import CHECKPOINTS, as_path, read_text
from schedule_model.text import unique_keys

Layer = dict[str, Any] | str


class CommandLine:
    """
    Attributes:
        layers: The configs' contents and the other arguments, in the order given; later ones win.
        name: The first config's name, for naming the run.
        checkpoint: The `--ckpt_path`, from a flag or a config.
        continues: Whether that is "last": the run folder's last.ckpt if there is one, or else a first start.
        trusts_code: Whether `--trust_code` was given. A config cannot give it.
    """

    def __init__(self, verb: str, arguments: list[str]) -> None:
        self.verb = verb
        self.layers: list[Layer] = []
        self.name: str | None = None
        self.checkpoint: Path | None = None
        self.continues = self.trusts_code = False
        rest = iter(arguments)
        for argument in rest:
            flag, equals, value = argument.partition("=")
            if argument == "--trust_code":
                self.trusts_code = True
                continue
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
                self.checkpoint, self.continues = as_path(str(value)), value == "last" and verb == "fit"
        if self.continues:
            last = self._run_folder() / CHECKPOINTS / "last.ckpt"
            self.checkpoint = last if last.exists() or last.is_symlink() else None
        self._check()

    def _values(self, option: str) -> Iterator[Any]:
        """Yield what each config or flag gives for an option, such as "trainer.devices"."""
        for layer, following in zip(self.layers, [*self.layers[1:], None], strict=False):
            if isinstance(layer, dict):
                value: Any = layer
                for key in option.split("."):
                    value = value.get(key) if isinstance(value, dict) else None
                yield value
            elif (flag := layer.partition("="))[0] == f"--{option}":
                yield flag[2] if flag[1] else following

    def _run_folder(self) -> Path:
        if not (folders := list(filter(None, self._values("trainer.default_root_dir")))):
            raise UserError("--ckpt_path last needs --trainer.default_root_dir, the run to start or to continue.")
        return as_path(str(folders[-1]))

    @property
    def settings(self) -> list[Layer]:
        """The layers without `--input` and `--output`, which name no code."""
        files = [*self._values("input"), *self._values("output")]
        return [layer for layer in self.layers if layer not in files and not re.match("--(in|out)put=", str(layer))]

    def class_of(self, section: str) -> str | None:
        """Return the class that the user has named as the model or the data."""
        named = [*self._values(f"{section}.class_path"), *self._values(section)]
        return next((name for name in reversed(named) if isinstance(name, str) and _is_class_path(name)), None)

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

    def options_of(self, section: str) -> set[str]:
        """Name the options that the user has set, of the model or the data."""
        names: set[str] = set()
        for layer in self.layers:
            if isinstance(layer, str):
                names.update(re.findall(rf"^--{section}\.(?:init_args\.)?(\w+)", layer))
            elif isinstance(own := layer.get(section), dict) and isinstance(given := own.get("init_args", own), dict):
                names.update(name for name, value in given.items() if value is not None)
        return names


def _is_class_path(text: str) -> bool:
    return bool(re.fullmatch(r"\w+(\.\w+)*", text)) and not Path(text).is_file()


def find_users_modules(settings: Any, cleanup: contextlib.ExitStack) -> None:
    """Let class paths name files in the current folder, if these settings may do so.

    The folder comes last, so that it hides nothing. It is left out otherwise, since it may be a stranger's, whose
    files would stand in for optional packages.
    """
    here = Path.cwd()
    # A further file of settings matches with no name, and so stands for the folder itself.
    tops = re.findall(
        r"(?<![\w./-])(\w{1,200})\.(?!ya?ml\b|json\b)\w|\.(?:ya?ml|json)\b", json.dumps(settings, default=str)
    )
    if str(here) not in sys.path and any((here / f"{top}.py").exists() or (here / top).is_dir() for top in tops):
        sys.path.append(str(here))
        cleanup.callback(sys.path.remove, str(here))


_SECTIONS = {"model", "trainer", "seed_everything", "ckpt_path", "checkpoints"}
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
    path = as_path(name)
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
    if is_json and not _SECTIONS & settings.keys() and not isinstance(settings.get("data"), dict):
        settings = _imported(settings, name, verb)
    if "trust_code" in settings:
        raise UserError(f"{name} sets trust_code, which only the flag --trust_code can.")
    return {key: value for key, value in settings.items() if value is not None}  # a section may have been emptied


def exported_tasks() -> list[Any]:
    """This imports torch."""
    exported = [getattr(lit_tasks, name) for name in lit_tasks.__all__]
    return [kind for kind in exported if isinstance(kind, type) and issubclass(kind, lit_tasks.Task)]


def _imported(settings: dict[str, Any], name: str, verb: str) -> dict[str, Any]:
    from lit_tasks.checkpoint import declared

    readers = (declared(read) for task in exported_tasks() for read in task.config_importers)
    return next(filter(None, (read(settings, name, verb) for read in readers)), settings)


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
        raise UserError(f"{name} holds no settings. `lightning recipes NAME` prints a config to start from.")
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
