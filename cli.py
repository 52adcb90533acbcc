"""The `lightning` and `lit-tasks` commands. Each verb imports what it needs, so that help answers at once."""

import contextlib
import io
import os
import sys
from collections.abc import Callable, Sequence

from lit_tasks.cli import verbs
from lit_tasks.errors import UserError, plain_message, suggestion
from lit_tasks.installation import mismatched_packages

_USAGE = """\
usage: lightning VERB [options]

  prepare   make clips ready for a voice run:           lightning prepare clips.list --output EXPERIMENT
  fit       train:    lightning fit --config classify --data.root PHOTOS
            resume:   lightning fit --config RUN/config.yaml --ckpt_path RUN/checkpoints/last.ckpt
  validate  score a checkpoint on the validation data:  lightning validate --ckpt_path CKPT
  test      score it on the test data:                  lightning test --ckpt_path CKPT
  predict   lightning predict --ckpt_path CKPT_OR_ONNX --input FILE_OR_FOLDER --output CSV_OR_FOLDER
  speak     say a text in a tuned voice:  lightning speak --ckpt_path CKPT --text TEXT --output OUT.wav
  export    lightning export --ckpt_path CKPT --format FORMAT --output PATH
  import    convert another program's checkpoint:       lightning import FILE --output CKPT
  encode    compress audio with a codec:  lightning encode --ckpt_path CKPT --input PATH --output PATH
  decode    turn that back into audio:    lightning decode --ckpt_path CKPT --input PATH --output PATH
  schedule  plan pipeline parallelism:    lightning schedule simulate | profile | plan | verify
  recipes   list the recipes, or print one:             lightning recipes [NAME]

`lightning VERB --help` lists a verb's options. `lit-tasks` is the same command.
"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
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
        # Printed text would spoil a file that is written to the same stream.
        with contextlib.redirect_stdout(sys.stderr if any(map(_names_stdout, options)) else sys.stdout):
            _VERBS[verb](verb, options)
    except Exception as error:
        mismatch = mismatched_packages(error)
        if os.environ.get("LIT_TASKS_TRACEBACK") or not (mismatch or isinstance(error, UserError | OSError)):
            raise
        print(f"error: {mismatch or plain_message(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


def _names_stdout(option: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return os.path.samestat(os.stat(option.removeprefix("--output=")), os.fstat(1))  # noqa: PTH116
    return False


def _run_trainer(verb: str, options: list[str]) -> None:
    from lit_tasks.cli.arguments import CommandLine

    # Before the slow imports, so that a mistyped recipe or a broken config is named at once.
    command = CommandLine(verb, options)
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # DDP advises each rank against a setting that we need

    import callbacks
    import datamodules
    from lit_tasks.cli.trainer import TaskCLI

    datamodules._import_all()
    TaskCLI(command, callbacks).run()


def _predict(verb: str, options: list[str]) -> None:
    if not verbs.names_onnx(options):
        _run_trainer(verb, options)
        return
    given = verbs.onnx_options(options)

    from datamodules.findings import Findings
    from datamodules.tables.table import TableFormat
    from datamodules.vision.inputs import photos_to_predict
    from lit_tasks.vision.formats.onnx_model import OnnxModel
    from lit_tasks.vision.predictions import PredictionFile, after_paths

    file, model, findings = PredictionFile(given.output), OnnxModel(given.ckpt_path), Findings()
    file.check(model.targets, [given.ckpt_path, given.input])
    format = TableFormat(given.encoding, given.sheet, given.image_column)
    photos = photos_to_predict(given.input, given.root, format, model.preprocessing.white_level, findings)
    columns = model.predict([photo.file for photo in photos])
    file.write(after_paths([photo.name for photo in photos], columns), len(findings.skipped))


def _prepare(verb: str, options: list[str]) -> None:
    given = verbs.prepare_options(options)

    from datamodules import prepare_voice

    print(prepare_voice(**given))


def _schedule(verb: str, options: list[str]) -> None:
    from lit_tasks.cli import schedule

    schedule.main(options)


_VERBS: dict[str, Callable[[str, list[str]], None]] = {
    **dict.fromkeys(("fit", "validate", "test"), _run_trainer),
    "predict": _predict,
    "prepare": _prepare,
    "speak": verbs.speak,
    "export": verbs.export,
    "import": verbs.import_,
    **dict.fromkeys(("encode", "decode"), verbs.code),
    "schedule": _schedule,
    "recipes": verbs.list_recipes,
}

if __name__ == "__main__":
    sys.exit(main())
