"""What the verbs' parsers share."""

import argparse
import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NoReturn

from schedule_model.errors import UserError, suggestion
from schedule_model.outputs import check_outputs


class Parser(argparse.ArgumentParser):
    def __init__(self, verb: str, description: str) -> None:
        super().__init__(f"lightning schedule {verb}", "%(prog)s [options]", description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        unknown = re.match(r"unrecognized arguments: (--[\w.-]+)", message)
        hint = suggestion(unknown[1], re.findall(r"--\w+", self.format_help())) if unknown else ""
        raise UserError(f"{message[:300]}.{hint} `{self.prog} --help` lists the options.")


class Values(argparse.Action):
    """Takes `1 2`, `1,2` or `[1,2]`, and a matrix as `[[0,1],[1,0]]`. A lone value stays a lone value."""

    def __init__(self, option_strings: list[str], dest: str, metavar: str = "N", **options: Any) -> None:
        super().__init__(option_strings, dest, nargs="+", metavar=metavar, **options)

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, words: Any, flag: Any = None) -> None:
        text = " ".join(words).strip()
        try:
            values = json.loads(text) if text.count("[") > 1 else [_value(word) for word in _items(text)]
        except (ValueError, RecursionError):
            parser.error(f"{flag} is not a list of lists, such as [[0,1],[1,0]]")
        setattr(args, self.dest, values[0] if len(values) == 1 else values)


def _items(text: str) -> list[str]:
    return re.split(r"\s*,\s*|\s+", text.removeprefix("[").removesuffix("]").strip())


def _value(word: str) -> Any:
    """What is not a number stays text, for the check that knows what the option needs."""
    for kind in (int, float):
        try:
            return kind(word)
        except ValueError:
            continue
    return word


def path(text: str) -> Path:
    return Path(text).expanduser()


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def require(args: argparse.Namespace, *names: str, by: str) -> None:
    if lacking := [f"--{name}" for name in names if getattr(args, name) is None]:
        raise UserError(f"{by} needs {' and '.join(lacking)}.")


def forbid(args: argparse.Namespace, names: Iterable[str], beside: str) -> None:
    for name in given(args, *names):
        raise UserError(f"--{name} does not apply to {beside}.")


# How our JSON, trace, page, picture, order and Megatron flags begin.
_OUR_FILES = re.compile(
    rb'\A(\{(\s*"[^"]*": \{)?\s*"format": "schedule-|\{"displayTimeUnit": "ms", "traceEvents": \[\{"ph": "M"'
    rb'|<!doctype html>\s*.*<title>Pipeline timeline<|<svg [^>]*role="img" style="max-width:100%;height:auto"'
    rb"|\d+F\d+[\dFBIW,\n]*\Z|--(tensor-model-parallel-size|parallelism.tensor_parallel_degree) [^\n]*\n\Z)"
)


def checked_outputs(paths: list[Path], endings: Collection[str], inputs: Iterable[Any] = ()) -> dict[Path, str]:
    """Return each output's ending, and refuse before any work what could not be written after it."""
    found, inputs = {}, list(inputs)
    for output in paths:
        matches = [ending for ending in endings if output.name.lower().endswith(ending)]
        if not matches or output.is_dir():
            raise UserError(f"--output {output} must name a file that ends with one of {', '.join(endings)}.")
        check_outputs(output, [output], inputs, _OUR_FILES.search)
        found[output] = max(matches, key=len)
    return found
