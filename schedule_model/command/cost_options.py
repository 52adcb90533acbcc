"""The options that say where costs come from."""

import argparse

from schedule_model.command.arguments import Parser, forbid, given, path, require
from schedule_model.costs.analytic import ShapeCosts
from schedule_model.costs.base import Costs
from schedule_model.costs.devices import DEVICES, Device
from schedule_model.costs.measured import Profile
from schedule_model.costs.mindspeed import read_mindspeed
from schedule_model.costs.transformer import ATTENTIONS, Transformer
from schedule_model.errors import UserError

_SIZES = ("layers", "hidden_size", "sequence_length")
_SHAPE = ("heads", "kv_heads", "ffn_size", "vocab_size", "attention")
_MINDSPEED = ("input_share", "element_bytes", "activation_shards")
_LINK = ("bandwidth", "latency_ms")
FILES = ("profile", "mindspeed", "shape", "hardware")
NAMES = (*FILES, *_SIZES, *_SHAPE, *_MINDSPEED, *_LINK)


def add(parser: Parser) -> None:
    group = parser.add_argument_group("costs from a profile")
    group.add_argument("--profile", type=path, help="what `lightning schedule profile` wrote")
    group.add_argument("--bandwidth", type=float, help="GB/s between ranks, in the place of the profile's")
    group.add_argument("--latency_ms", type=float, help="of a transfer, likewise")
    group = parser.add_argument_group("costs from a transformer's shape")
    group.add_argument("--hardware", help=f"{', '.join(DEVICES)}, or a JSON file that describes a device")
    group.add_argument(
        "--shape", type=path, help="a Hugging Face config.json or hub name; the options below replace its values"
    )
    for name in (*_SIZES, *_SHAPE[:-1]):
        group.add_argument(f"--{name}", type=int, metavar="N")
    group.add_argument("--attention", choices=ATTENTIONS, help="by default flash with --shape, and else unfused")
    group = parser.add_argument_group("costs from MindSpeed, with --layers, --hidden_size and --sequence_length")
    group.add_argument("--mindspeed", type=path, help="a ..._MODULE.json; --bandwidth and --latency_ms apply too")
    group.add_argument("--input_share", type=float, help="the input gradient's share of the backward, to split it")
    group.add_argument("--element_bytes", type=float, help="of a number in a transfer; by default 2")
    group.add_argument("--activation_shards", type=int, help="the ranks that divide a transfer; by default CP times UP")


def costs_from(args: argparse.Namespace) -> Costs:
    if args.profile:
        forbid(args, (name for name in NAMES if name not in ("profile", *_LINK)), "--profile")
        return Profile.load(args.profile).with_link(**given(args, *_LINK))
    if args.mindspeed:
        forbid(args, ("shape", "hardware", *_SHAPE), "--mindspeed")
        require(args, *_SIZES, by="--mindspeed")
        if isinstance(args.micro_batch_size, list):
            raise UserError("A MindSpeed profile has one --micro_batch_size.")
        profile = read_mindspeed(args.mindspeed, **given(args, *_SIZES, "micro_batch_size", *_MINDSPEED))
        return profile.with_link(**given(args, *_LINK))
    if not given(args, "shape", *_SIZES):
        raise UserError("Say where the costs come from: --profile, --mindspeed, or --shape with --hardware.")
    forbid(args, (*_MINDSPEED, *_LINK), "a shape, whose links are those of --hardware")
    require(args, "hardware", *([] if args.shape else [*_SIZES, "heads"]), by="A shape")
    sizes = given(args, *_SIZES, *_SHAPE)
    shape = Transformer.from_config(args.shape, **sizes) if args.shape else Transformer(**sizes)
    return ShapeCosts(shape, Device.load(args.hardware))
