"""The `lightning` and `lit-tasks` commands. Each verb imports what it needs, so that help answers at once."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

_USAGE = """\
usage: lightning VERB [options]

  prepare   make clips ready for a voice run:           lightning prepare clips.list --output EXPERIMENT
  fit       train:    lightning fit --config classify --data.root PHOTOS
            resume:   lightning fit --config RUN/config.yaml --ckpt_path RUN/checkpoints/last.ckpt
  validate  score a checkpoint on the validation data:  lightning validate --ckpt_path CKPT
  test      score it on the test data:                  lightning test --ckpt_path CKPT
  predict   lightning predict --ckpt_path CKPT --input FILE_OR_FOLDER --output CSV_OR_FOLDER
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
    from lit_tasks.errors import UserError, plain_message, suggestion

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
        print(f"error: {plain_message(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


def _run_trainer(verb: str, options: list[str]) -> None:
    from lit_tasks.cli.arguments import CommandLine
    from lit_tasks.cli.user_modules import find_users_modules

    # Before the slow imports, so that a mistyped recipe or a broken config is named at once.
    command = CommandLine(verb, options)
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # DDP advises each rank against a setting that we need

    import callbacks
    import datamodules  # noqa: F401
    from callbacks.predictions import writer_for
    from lit_tasks.cli.trainer import TaskCLI

    find_users_modules()
    TaskCLI(
        command,
        checkpoints=callbacks.RunCheckpoints,
        lora=callbacks.LoRACheckpoint,
        preemption=callbacks.Preemption,
        fit_callbacks=(callbacks.RunReport, callbacks.AudioLogger),
        prediction_writer=writer_for,
    ).run()


def _open_task(path: Path, base: Path | None = None) -> Any:
    import pydoc

    from lit_tasks.checkpoint import own_entry, read_checkpoint
    from lit_tasks.cli.user_modules import find_users_modules
    from lit_tasks.loading import task_from

    checkpoint = read_checkpoint(path)
    find_users_modules()
    pydoc.locate(own_entry(checkpoint)["class_path"])  # imports the user's own task, as the Trainer's verbs do
    return task_from(checkpoint, base)


def _export(verb: str, options: list[str]) -> None:
    parser = argparse.ArgumentParser("lightning export", description="Write a checkpoint in another program's format.")
    parser.add_argument("--ckpt_path", type=_path, required=True)
    formats = ("onnx", "safetensors", "state-dict", "jetson", "academicodec", "gpt-sovits", "merged")
    parser.add_argument("--format", required=True, choices=formats)
    parser.add_argument("--output", type=_path, required=True, help="a file, or a folder for a format of several")
    parser.add_argument("--opset", type=int, help="the ONNX opset; by default 18, and for jetson the oldest that works")
    parser.add_argument(
        "--plain_keys", action="store_true", default=None, help="for academicodec: leave out the 'module.' prefix"
    )
    parser.add_argument("--base", type=_path, help="a LoRA voice's base, if that has moved")
    args = parser.parse_args(options)

    import inspect

    task, extras = _open_task(args.ckpt_path, args.base), _given(args, "opset", "plain_keys")
    for name in extras.keys() - inspect.signature(task.export).parameters.keys():
        parser.error(f"--{name} does not apply to a {type(task).__name__}")
    for path in task.export(args.format, args.output, args.ckpt_path, **extras):
        print(path)


def _import(verb: str, options: list[str]) -> None:
    parser = argparse.ArgumentParser("lightning import", description="Convert another program's weights or checkpoint.")
    parser.add_argument("file", help="a file of jetson-inference, AcademiCodec or GPT-SoVITS, or an EnCodec model")
    parser.add_argument("--sample_rate", type=int, help="the rate that an AcademiCodec file was trained at")
    parser.add_argument("--output", type=_path, required=True, help="the checkpoint to write")
    parser.add_argument("--labels", type=_path, help="a labels.txt, for a file that stores no class names")
    parser.add_argument("--base", type=_path, help="for a GPT-SoVITS LoRA file, s2Gv3.pth or s2Gv4.pth")
    args = parser.parse_args(options)
    if args.output.exists():
        parser.error(f"--output {args.output} exists already; choose another name")

    from lit_tasks.cli.importing import convert
    from lit_tasks.voice.files import read_weights
    from lit_tasks.weights import weights_file, write_tensors

    file = weights_file(args.file, ("config.json",))
    write_tensors(args.output, convert(read_weights(file), file, **_given(args, "labels", "sample_rate", "base")))
    print(args.output)


def _code(verb: str, options: list[str]) -> None:
    encodes = verb == "encode"
    purpose = "Compress audio with a codec." if encodes else "Turn a codec's bitstreams or arrays into WAV files."
    parser = argparse.ArgumentParser(f"lightning {verb}", description=purpose)
    parser.add_argument("--ckpt_path", type=_path, required=True)
    parser.add_argument("--input", type=_path, required=True, help="a file, or a folder tree")
    parser.add_argument("--output", type=_path, required=True, help="a file, or a folder that mirrors the input")
    parser.add_argument("--bandwidth", type=float, help="in kbit/s; by default all codebooks")
    if encodes:
        parser.add_argument("--format", choices=("ltc", "npy"), help="a bitstream (the default), or an array of codes")
    else:
        parser.add_argument("--sample_rate", type=int, help="by default the source's own")
    parser.add_argument("--device", help="such as cpu or cuda:1; by default CUDA if there is any")
    args = parser.parse_args(options)

    from lit_tasks.codec.files import codec_on

    codec = codec_on(_open_task(args.ckpt_path), args.device, args.ckpt_path)
    if encodes:
        written = codec.encode_files(args.input, args.output, args.bandwidth, args.format)
    else:
        written = codec.decode_files(args.input, args.output, args.bandwidth, args.sample_rate)
    print(*written, sep="\n")


def _schedule(verb: str, options: list[str]) -> None:
    from lit_tasks.cli import schedule
    from schedule_model import command

    command.main(options, command.Recipes(schedule.settings_from, schedule.layered))


def _prepare(verb: str, options: list[str]) -> None:
    parser = argparse.ArgumentParser("lightning prepare", description="Make the experiment folder of a voice run.")
    add = parser.add_argument
    add(
        "sources", nargs="+", help="a .list file, a metadata.csv, or a folder of recordings with .txt files beside them"
    )
    add("--output", required=True, help="the experiment folder; what it has already is not prepared again")
    add("--encoder", help="a speech encoder's hub name or folder; by default chinese-hubert-base")
    add("--language", default="en", help="of transcripts that do not name their own: en, zh, yue, ja or ko")
    add("--encoding", help="of text files that are not Unicode, such as gbk")
    add("--audio_folder", help="where the recordings of a list are, whatever its paths say")
    add("--device", help="where the encoder runs; by default on CUDA if there is one")
    args = parser.parse_args(options)

    from datamodules import prepare_voice

    print(prepare_voice(**vars(args)))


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
    "prepare": _prepare,
    "export": _export,
    "import": _import,
    **dict.fromkeys(("encode", "decode"), _code),
    "schedule": _schedule,
    "recipes": _recipes,
}

if __name__ == "__main__":
    sys.exit(main())
