"""The public names, as the code has them and as docs/interface.md lists them.

`python -m tests.interface` adds new names to that page. It never removes one.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import re
import sys

import cli
from lit_tasks import recipes
from tests.helpers import REPOSITORY

PAGE = REPOSITORY / "docs/interface.md"
PACKAGES = ("lit_tasks", "datamodules", "callbacks", "schedule_model")
_ROW = re.compile(r"^\| `([^`]+)` \|(.*)\|$", re.MULTILINE)
_SCORING = ("lightning validate", "lightning test", "lightning predict")
# Users are handed these, and do not construct them.
_RETURNED = {f"schedule_model.{name}" for name in ("DeadlockError", "Plan", "Profile", "Ranking", "Result", "Schedule")}
_BY_HAND = "## Methods and attributes"


def listed():
    rows = _ROW.findall(PAGE.read_text(encoding="utf-8"))
    return {name: re.findall(r"`([^`]+)`", parts) for name, parts in rows}


def present():
    """Return the rows of each of the page's sections."""
    exported = [f"{package}.{name}" for package in PACKAGES for name in importlib.import_module(package).__all__]
    members = [name for name, _ in _ROW.findall(PAGE.read_text(encoding="utf-8").partition(_BY_HAND)[2])]
    commands = _commands()
    for name in _SCORING:
        commands[name] = [flag for flag in commands[name] if flag not in commands["lightning fit"]]
    return {
        "## Commands": commands | {"--config": recipes.names()},
        "## Classes and functions": {name: [] if name in _RETURNED else _arguments(_find(name)) for name in exported},
        _BY_HAND: {name: _arguments(found) for name in members if (found := _find(name)) is not None},
    }


def flat(sections):
    return {name: parts for rows in sections.values() for name, parts in rows.items()}


def broken(promised, now):
    """Name what has disappeared, and the arguments that have left their position."""
    lost = [name for name in promised if name not in now]
    for name in promised.keys() & now.keys():
        lost += [f"{name}: {part}" for part in promised[name] if part not in now[name] and part != "*"]
        by_place = _positional(promised[name])
        if "." in name and _positional(now[name])[: len(by_place)] != by_place:
            lost.append(f"{name}: the order of {by_place}")
    return lost


def _positional(parts):
    return parts[: parts.index("*")] if "*" in parts else parts


def _help(*words):
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.suppress(SystemExit):
        cli.main([*words, "--help"])
    return text.getvalue()


def _commands(*words):
    text, rows = _help(*words), {}
    if "VERB" in text.splitlines()[0]:
        for verb in re.findall(r"^  (\w+) ", text, re.MULTILINE):
            rows |= _commands(*words, verb)
        return rows
    parts = []
    for flag, choices in re.findall(r"^  (?:-\w[^,\n]*, )?(--[\w.]+)(?: \{(.*?)\})?", text, re.MULTILINE):
        if not re.match(r"--(trainer\.|(\w+\.)?help)", flag):
            parts += [f"{flag} {choice}" for choice in choices.split(",")] if choices else [flag]
    return {" ".join(("lightning", *words)): parts}


def _find(name):
    package, *attributes = name.split(".")
    found = importlib.import_module(package)
    for attribute in attributes:
        if dataclasses.is_dataclass(found) and attribute in found.__dataclass_fields__:
            return found.__dataclass_fields__[attribute]
        found = getattr(found, attribute, None)
    return found


def _arguments(thing):
    """List the arguments, with those that `**options` passes to a base class. After "*" they are keywords."""
    if inspect.isclass(thing):
        ours = [kind for kind in thing.__mro__ if kind.__module__.startswith(PACKAGES)]
        functions = [vars(kind)["__init__"] for kind in ours if "__init__" in vars(kind)]
        functions = functions or [thing] * hasattr(thing, "_fields")
    else:
        functions = [thing] * callable(thing)
    by_place, by_name = [], []
    for depth, function in enumerate(functions):
        parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
        for each in parameters:
            if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL) and each.name not in by_place + by_name:
                (by_name if depth or each.kind is each.KEYWORD_ONLY else by_place).append(each.name)
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            break
    return by_place + ["*"] * bool(by_name) + by_name


def refresh():
    sections = present()
    if lost := broken(listed(), flat(sections)):
        sys.exit("Users rely on these, and they are gone:\n" + "\n".join(lost))
    text = PAGE.read_text(encoding="utf-8")
    for title, rows in sections.items():
        table = "".join(f"| `{name}` | {' '.join(f'`{part}`' for part in parts)} |\n" for name, parts in rows.items())
        start = text.index("|---|---|\n", text.index(title)) + len("|---|---|\n")
        text = text[:start] + table + re.sub(r"\A(\|.*\n)*", "", text[start:])
    PAGE.write_text(text, encoding="utf-8", newline="\n")


if __name__ == "__main__":
    refresh()
