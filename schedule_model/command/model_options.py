"""The options that name a model to run, and the record of it that a profile keeps."""

import argparse
import os
import re
from functools import partial
from typing import TYPE_CHECKING, Any

from schedule_model.checks import MOST_TOKENS, Fields, count
from schedule_model.command import Recipes
from schedule_model.command.arguments import Parser, forbid, given, path, require
from schedule_model.errors import UserError

if TYPE_CHECKING:
    from schedule_model.running.layered import Builder

_SOURCES = ("config", "transformers", "function")


def parse(parser: Parser, options: list[str], title: str) -> argparse.Namespace:
    add = parser.add_argument_group(title).add_argument
    add("--config", action="append", help="a recipe or a config file, which --model.NAME VALUE options may change")
    add("--transformers", metavar="NAME", help="a language model's hub name, folder or config.json")
    add("--function", metavar="FILE.py:NAME", help="takes a micro-batch size and returns a LayeredModel")
    add("--sequence_length", type=int, help="a language model's tokens, a codec's samples or a voice's frames")
    for name in {match[0] for option in options if (match := re.match(r"--model\.[\w.]+", option))}:
        add(name, dest="changes", action="append", type=partial("{}={}".format, name), help=argparse.SUPPRESS)
    parser.set_defaults(changes=None)
    return parser.parse_args(options)


def record_from(args: argparse.Namespace, recipes: Recipes) -> dict[str, Any] | None:
    """Describe the model that the options name, if they name one."""
    if len(sources := given(args, *_SOURCES)) > 1:
        raise UserError(f"Give one model, not --{' and --'.join(sources)}.")
    if args.changes and not args.config:
        raise UserError(f"{args.changes[0].partition('=')[0]} needs --config.")
    if args.sequence_length is not None:
        count("--sequence_length", args.sequence_length, MOST_TOKENS)
    if args.config:
        settings = recipes.settings([*(f"--config={name}" for name in args.config), *(args.changes or [])])
        return {"task": settings, "sequence_length": args.sequence_length}
    if args.transformers:
        require(args, "sequence_length", by="--transformers")
        from schedule_model.running.sources import transformers_config

        return {"transformers": transformers_config(args.transformers), "sequence_length": args.sequence_length}
    forbid(args, ["sequence_length"], "--function" if args.function else "the model that a plan records")
    if args.function is None:
        return None
    source, _, name = args.function.rpartition(":")
    if not source or not name.isidentifier():
        raise UserError(f"--function is '{args.function}'; write it as FILE.py:NAME or MODULE:NAME.")
    if source.endswith(".py") and not path(source).is_file():
        raise UserError(f"--function names {source}, which does not exist.")
    return {"function": args.function}


def builder_for(record: Fields, recipes: Recipes, from_user: bool) -> "Builder":
    """A record that came in a file may choose among known networks, but never what gets imported."""
    if "function" in record and not from_user:
        raise UserError(f"{record.source} was profiled from your own code. Add --function {record.text('function')}")
    if not record.values:
        raise UserError(f"{record.source} does not say what was profiled. Add --function, --config or --transformers.")
    from schedule_model.running import sources

    length = record.count("sequence_length", MOST_TOKENS) if "sequence_length" in record else None
    if "function" in record:
        return partial(sources.from_function, record.text("function"))
    if "transformers" in record:
        tokens = record.count("sequence_length", MOST_TOKENS)
        return partial(sources.from_transformers, dict(record.object("transformers").values), tokens)
    task = record.object("task")
    settings = {"class_path": task.text("class_path"), "init_args": dict(task.object("init_args").values)}
    return partial(recipes.build, settings, from_user, length)


def speaks() -> bool:
    """Under torchrun every rank runs the command, and the first alone prints and writes."""
    return "MASTER_ADDR" not in os.environ or os.environ.get("RANK", "0") == "0"
