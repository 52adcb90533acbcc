"""The parsers of the verbs that need no Trainer. Each imports what it needs late, so that help answers at once."""

import argparse
import contextlib
import functools
import itertools
from pathlib import Path
from typing import Any

from lit_tasks import recipes
from lit_tasks.errors import UserError
from lit_tasks.files import as_path, check_outputs, output_path, spare_inputs

TRUST_HELP = "import the classes that the checkpoint or its run names, though no `fit` of yours has used them"
_FORMATS = "{onnx,onnx-int8,safetensors,state-dict,jetson,academicodec,gpt-sovits,merged}"


def describe(verb: str) -> str:
    """Open the help of a verb that runs a Trainer."""
    return (
        f"{verb.capitalize()}. --config takes a recipe's name or a file, and may be repeated. For the model's and the "
        "data's options, try --model.help lit_tasks.ImageClassifier or --data.help datamodules.ImageFolderDataModule."
    )


def _checkpoint_parser(verb: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"lightning {verb}", description=description)
    parser.add_argument("--ckpt_path", type=as_path, required=True)
    parser.add_argument("--trust_code", action="store_true", help=TRUST_HELP)
    return parser


def export(verb: str, options: list[str]) -> None:
    parser = _checkpoint_parser(verb, "Write a checkpoint in another program's format.")
    parser.add_argument("--format", required=True, metavar=_FORMATS, help="or one that your own task adds")
    parser.add_argument("--output", type=as_path, required=True, help="a file, or a folder for a format of several")
    parser.add_argument("--opset", type=int, help="the ONNX opset; by default 18, and for jetson the oldest that works")
    parser.add_argument("--input", help="for onnx-int8: a folder tree of photos; by default the validation data")
    parser.add_argument(
        "--plain_keys", action="store_true", default=None, help="for academicodec: leave out the 'module.' prefix"
    )
    parser.add_argument("--base", type=as_path, help="a LoRA voice's base, if that has moved")
    args, rest = parser.parse_known_args(options)

    import inspect

    import jsonargparse

    from lit_tasks.cli import own_module, saved
    from lit_tasks.errors import check_choice

    with contextlib.ExitStack() as cleanup:
        module = saved.open_module(args.ckpt_path, args.trust_code, cleanup, args.base)
        if formats := getattr(module, "export_formats", ()):
            check_choice("format", args.format, formats)
        write = module.export if formats else functools.partial(own_module.export, module)
        extras = _given(args, "opset", "input", "plain_keys")
        further = list(inspect.signature(write).parameters.values())[3:]
        for name in extras.keys() - {each.name for each in further}:
            parser.error(f"--{name} does not apply to a {type(module).__name__}")
        if rest:
            own = jsonargparse.ArgumentParser(prog=parser.prog, allow_abbrev=False)
            for each in further:
                own.add_argument(f"--{each.name}", type=Any if each.annotation is each.empty else each.annotation)
            extras |= _given(own.parse_args(rest), *(each.name for each in further))
        output = args.output if getattr(module, "exports_ckpt", False) else output_path(args.output)
        spare_inputs(output, [args.ckpt_path])
        if args.format == "onnx-int8" and args.input is None:
            _import_data_class(args.ckpt_path, args.trust_code, cleanup)
        print(*write(args.format, args.output, args.ckpt_path, **extras), sep="\n")


def _import_data_class(path: Path, trusts_code: bool, cleanup: contextlib.ExitStack) -> None:
    """A task reads a checkpoint's data only through a class that is ours, or that has been imported."""
    from lit_tasks import trust
    from lit_tasks.checkpoint import ENTRY, declared
    from lit_tasks.cli.arguments import find_users_modules
    from lit_tasks.weights import read_tensors

    name = read_tensors(path).get(ENTRY, {}).get("data_class_path")
    if name is not None and not trust.is_harmless(name):
        if not trusts_code:
            trust.require([name], path)
        find_users_modules([name], cleanup)
        with contextlib.suppress(ImportError, AttributeError, ValueError):  # the task then asks for --input
            declared(name)


def import_(verb: str, options: list[str]) -> None:
    parser = argparse.ArgumentParser("lightning import", description="Convert another program's weights or checkpoint.")
    parser.add_argument("file", help="a file of jetson-inference, AcademiCodec or GPT-SoVITS; Mimi, DAC or EnCodec")
    parser.add_argument("--sample_rate", type=int, help="the rate that an AcademiCodec file was trained at")
    parser.add_argument("--causal", choices=("true", "false"), help="whether a file with AcademiCodec's keys is causal")
    parser.add_argument("--output", type=as_path, required=True, help="the checkpoint to write")
    parser.add_argument("--labels", type=as_path, help="a labels.txt, for a file that stores no class names")
    parser.add_argument("--base", type=as_path, help="for a GPT-SoVITS LoRA file, s2Gv3.pth or s2Gv4.pth")
    args = parser.parse_args(options)
    try:
        check_outputs(args.output, [args.output], [args.file], lambda _: False)
    except UserError:
        if args.output.is_file():
            parser.error(f"--output {args.output} exists already; choose another name")
        raise

    from lit_tasks.checkpoint import ENTRY, read_any
    from lit_tasks.cli import saved
    from lit_tasks.weights import weights_file, write_tensors

    file = weights_file(args.file, ("config.json",))
    args.causal = args.causal and args.causal == "true"
    content, converted = read_any(file, saved.importers(), **_given(args, "labels", "sample_rate", "causal", "base"))
    if not converted:
        kind = "lit-tasks" if ENTRY in content else "Lightning"
        raise UserError(f"{file} is a {kind} checkpoint already. Give it to any verb as --ckpt_path.")
    write_tensors(args.output, content)
    print(args.output)


def code(verb: str, options: list[str]) -> None:
    encodes = verb == "encode"
    purpose = "Compress audio with a codec." if encodes else "Turn a codec's bitstreams or arrays into WAV files."
    parser = _checkpoint_parser(verb, purpose)
    parser.add_argument("--input", type=as_path, required=True, help="a file, a folder tree" + ", or a list" * encodes)
    parser.add_argument("--output", type=as_path, required=True, help="a file, or a folder that mirrors the input")
    parser.add_argument("--bandwidth", type=float, help="in kbit/s; by default all codebooks")
    if encodes:
        parser.add_argument("--format", choices=("ltc", "npy"), help="a bitstream (the default), or an array of codes")
        parser.add_argument("--channels", choices=("mix", "keep"), help="average them (the default), or code each one")
        parser.add_argument("--level", type=float, help="code at this RMS in dB, such as -25; decoding undoes it")
    else:
        parser.add_argument("--sample_rate", type=int, help="by default the source's own")
    several = ", or several as cuda:0,cuda:1" * encodes
    parser.add_argument("--device", help=f"such as cpu or cuda:1{several}; by default CUDA if there is any")
    args = parser.parse_args(options)
    extras = _given(args, "channels", "level") if encodes else {}
    if encodes and "," in (args.device or ""):
        extras["devices"] = args.device.split(",")

    from lit_tasks.cli import saved
    from lit_tasks.device import trying_device

    with contextlib.ExitStack() as cleanup:
        module = saved.open_module(args.ckpt_path, args.trust_code, cleanup)
        if not hasattr(module, f"{verb}_files"):
            kind = "LightningModule" if module is None else type(module).__name__
            raise UserError(f"{args.ckpt_path} holds a {kind}, not a Codec or another module with `{verb}_files`.")
        if "devices" not in extras:
            with trying_device(args.device) as device:
                module.to(device)
        convert, last = getattr(module, f"{verb}_files"), args.format if encodes else args.sample_rate
        print(*convert(args.input, args.output, args.bandwidth, last, **extras), sep="\n")


def speak(verb: str, options: list[str]) -> None:
    parser = _checkpoint_parser(verb, "Say a text in a tuned voice. What is not given is looked for beside its base.")
    add, source = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--text", help="what to say")
    source.add_argument("--input", type=as_path, help="a text file of any length")
    add("--output", type=as_path, required=True, help="the WAV file to write")
    add("--gpt", type=as_path, help="the first stage: a checkpoint or a GPT file; by default s1v3.ckpt")
    add("--language", help="en, zh, yue, ja or ko, each with English mixed in; by default auto, which goes by script")
    add("--encoding", help="of an --input that is not Unicode, such as gbk; by default it is detected")
    add("--split", help="sentences (the default), or GPT-SoVITS's cut0 to cut5")
    add("--pronunciations", type=as_path, help="a file of words and how they are said, as for `prepare`")
    add("--reference", type=as_path, help="3 to 10 s of the voice; by default a training clip")
    add("--reference_text", help="what is said in it; by default the .txt file beside it")
    add("--reference_language", help="by default that of --language")
    add("--top_k", type=int, help="draw among so many tokens; by default 15, and 1 is greedy")
    add("--top_p", type=float, help="draw among the tokens that have this probability together; by default 1")
    add("--temperature", type=float, help="by default 1")
    add("--repetition_penalty", type=float, help="by default 1.35")
    add("--sample_steps", type=int, help="of the second stage; by default the checkpoint's")
    add("--guidance", type=float, help="likewise")
    add("--speed", type=float, help="the pace, from 0.5 to 2")
    add("--pause", type=float, help="the seconds between pieces; by default 0.3")
    add("--batch_size", type=int, help="how many pieces are decoded together; by default 4")
    add("--seed", type=int, help="by default 0")
    add("--base", type=as_path, help="the voice's base, if that has moved")
    add("--encoder", help="the speech encoder's folder or hub name")
    add("--vocoder", help="the vocoder's file")
    add("--bert", help="for Mandarin, BERT's folder or hub name")
    add("--device", help="such as cpu or cuda:1; by default CUDA if there is any")
    args = parser.parse_args(options)

    from lit_tasks.voice.command import speak_to_file

    print(speak_to_file(**_given(args, *vars(args))))


def names_onnx(options: list[str]) -> bool:
    pairs = itertools.pairwise(word for option in options for word in option.split("=", option.startswith("--")))
    return any(flag == "--ckpt_path" and value.lower().endswith(".onnx") for flag, value in pairs)


def onnx_options(options: list[str]) -> argparse.Namespace:
    description = "Predict with an image model's ONNX export, on the CPU. Other options need the checkpoint."
    parser = argparse.ArgumentParser("lightning predict", description=description, allow_abbrev=False)
    add = parser.add_argument
    add("--ckpt_path", type=as_path, required=True, help="from `lightning export --format onnx`, or onnx-int8")
    add("--input", type=as_path, required=True, help="a photo, a folder tree, or a table or list of photos")
    add("--output", default="predictions.csv", help="a CSV or JSON file, or a folder")
    add("--data.root", dest="root", type=as_path, help="the folder that a table's paths start from")
    for name, meaning in (("image_column", "column of paths"), ("sheet", "sheet"), ("encoding", "encoding")):
        add(f"--data.{name}", dest=name, help=f"the table's {meaning}")
    return parser.parse_args(options)


def prepare_options(options: list[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser("lightning prepare", description="Make the experiment folder of a voice run.")
    add = parser.add_argument
    add("sources", nargs="+", help="a .list file, a metadata.csv, a recording, or a folder of recordings")
    add("--output", required=True, help="the experiment folder; what it has already is not prepared again")
    add("--encoder", help="a speech encoder's hub name or folder; by default chinese-hubert-base")
    add(
        "--transcribe",
        metavar="MODEL",
        help="a Whisper model, such as openai/whisper-base, to cut and transcribe recordings and to check transcripts",
    )
    add("--language", help="of sources that name none: en, zh, yue, ja or ko; by default en, or what Whisper hears")
    add("--pronunciations", metavar="FILE", help="words and how they are said, one a line, such as: SQL = sequel")
    add("--encoding", help="of text files that are not Unicode, such as gbk; by default it is detected")
    add("--audio_folder", help="where the recordings of a list are, whatever its paths say")
    add("--device", help="where the models run; by default on CUDA if there is one")
    return vars(parser.parse_args(options))


def list_recipes(verb: str, options: list[str]) -> None:
    parser = argparse.ArgumentParser("lightning recipes", description="List the recipes, or print one.")
    parser.add_argument("name", nargs="?")
    if (name := parser.parse_args(options).name) is not None:
        print(recipes.text(name), end="")
        return
    width = max(map(len, recipes.names()))
    for name in recipes.names():
        print(f"{name:{width}}  {recipes.summary(name)}")


def _given(args: Any, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}
