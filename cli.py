"""The `lightning` and `lit-tasks` commands. Each verb imports what it needs, so that help answers at once."""

import argparse
import io
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

_USAGE = """\
usage: lightning VERB [options]

  fit       train:    lightning fit --config classify --data.root PHOTOS
            resume:   lightning fit --config RUN/config.yaml --ckpt_path RUN/checkpoints/last.ckpt
  validate  score a checkpoint on the validation data:  lightning validate --ckpt_path CKPT
  test      score it on the test data:                  lightning test --ckpt_path CKPT
  predict   lightning predict --ckpt_path CKPT --input FILE_OR_FOLDER --output CSV
  export    lightning export --ckpt_path CKPT --format FORMAT --output PATH
  import    convert another program's checkpoint:       lightning import FILE --output CKPT
  recipes   list the recipes, or print one:             lightning recipes [NAME]

`lightning VERB --help` lists a verb's options. `lit-tasks` is the same command.
"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    from lit_tasks.errors import UserError, suggestion

    arguments = list(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a file's name must not crash a narrow terminal
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(_USAGE, end="", file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else 2
    verb, *options = arguments
    if verb == "--version":
        from importlib.metadata import version

        print(f"lit-tasks {version('lit-tasks')}")
        return 0
    if verb not in _VERBS:
        print(
            f"error: '{verb}' is not a verb.{suggestion(verb, _VERBS)} They are: {', '.join(_VERBS)}.", file=sys.stderr
        )
        return 2
    try:
        _VERBS[verb](verb, options)
    except (UserError, OSError) as error:
        if os.environ.get("LIT_TASKS_TRACEBACK"):
            raise
        # An error from a loader's worker arrives wrapped in that worker's traceback.
        print(f"error: {re.split('Unreadable[A-Z][a-z]+: ', str(error))[-1].strip()}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


def _run_trainer(verb: str, options: list[str]) -> None:
    from lit_tasks.runtime.command_line import CommandLine

    # Before the slow imports, so that a mistyped recipe or a broken config is named at once.
    command = CommandLine(verb, options)

    import callbacks
    import datamodules  # noqa: F401
    from callbacks.predictions import writer_for
    from lit_tasks.runtime.cli import TaskCLI

    _find_users_modules()
    TaskCLI(
        command,
        checkpoints=callbacks.RunCheckpoints,
        fit_callbacks=(callbacks.Preemption, callbacks.RunReport, callbacks.AudioLogger),
        prediction_writer=writer_for,
    ).run()


def _find_users_modules() -> None:
    """Let class paths name the user's own files. Ours are imported by now, so their callbacks.py hides nothing."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def _export(verb: str, options: list[str]) -> None:
    parser = argparse.ArgumentParser("lightning export", description="Write a checkpoint in another program's format.")
    parser.add_argument("--ckpt_path", type=_path, required=True)
    parser.add_argument("--format", required=True, choices=("onnx", "safetensors", "state-dict", "jetson"))
    parser.add_argument("--output", type=_path, required=True, help="a file, or a folder for a format of several")
    parser.add_argument("--opset", type=int, help="the ONNX opset; by default 18, and for jetson the oldest that works")
    args = parser.parse_args(options)

    import inspect
    import pydoc

    from lit_tasks.runtime.checkpoint import own_entry, read_checkpoint
    from lit_tasks.runtime.loading import task_from

    checkpoint = read_checkpoint(args.ckpt_path)
    _find_users_modules()
    pydoc.locate(own_entry(checkpoint)["class_path"])  # imports the user's own task, as the other verbs do
    task, extras = task_from(checkpoint), _given(args, "opset")
    for name in extras.keys() - inspect.signature(task.export).parameters.keys():
        parser.error(f"--{name} does not apply to a {type(task).__name__}")
    for path in task.export(args.format, args.output, args.ckpt_path, **extras):
        print(path)


def _import(verb: str, options: list[str]) -> None:
    parser = argparse.ArgumentParser("lightning import", description="Convert a jetson-inference checkpoint.")
    parser.add_argument("file", type=_path, help="checkpoint.pth.tar or model_best.pth.tar")
    parser.add_argument("--output", type=_path, required=True, help="the checkpoint to write")
    parser.add_argument("--labels", type=_path, help="a labels.txt, for a file that stores no class names")
    args = parser.parse_args(options)
    if args.output.exists():
        parser.error(f"--output {args.output} exists already; choose another name")

    from lit_tasks.runtime.importing import convert
    from lit_tasks.runtime.weights import read_tensors, write_tensors

    write_tensors(args.output, convert(read_tensors(args.file), args.file, **_given(args, "labels")))
    print(args.output)


def _recipes(verb: str, options: list[str]) -> None:
    parser = argparse.ArgumentParser("lightning recipes", description="List the recipes, or print one.")
    parser.add_argument("name", nargs="?")
    name = parser.parse_args(options).name

    from lit_tasks import recipes

    if name is not None:
        print(recipes.text(name), end="")
        return
    width = max(map(len, recipes.names()))
    for name in recipes.names():
        print(f"{name:{width}}  {recipes.summary(name)}")


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _path(text: str) -> Path:
    return Path(text).expanduser()


_VERBS: dict[str, Callable[[str, list[str]], None]] = {
    **dict.fromkeys(("fit", "validate", "test", "predict"), _run_trainer),
    "export": _export,
    "import": _import,
    "recipes": _recipes,
}

if __name__ == "__main__":
    sys.exit(main())
