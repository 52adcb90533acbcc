"""`lightning schedule plan`."""

import argparse
import shlex
from pathlib import Path

from schedule_model import pictures
from schedule_model.atomic import write_text
from schedule_model.checks import count
from schedule_model.command import Recipes, cost_options
from schedule_model.command.arguments import Parser, Values, checked_outputs, given, path
from schedule_model.command.printing import plan_text, show
from schedule_model.errors import UserError
from schedule_model.planning import advice, megatron, torchtitan
from schedule_model.planning.layout import GRADIENTS, PLANNED, PRECISIONS, RECOMPUTES
from schedule_model.planning.plans import Plan
from schedule_model.planning.search import plan
from schedule_model.wording import wrapped

_SIZES = (
    *("ranks", "data_parallel", "tensor_parallel", "context_parallel", "expert_parallel"),
    *("chunks_per_rank", "micro_batch_size", "recompute_layers"),
)
_NAMES = {
    "schedule": ", ".join(PLANNED),
    "recompute": ", ".join(RECOMPUTES),
    "precision": f"{', '.join(PRECISIONS)}; by default bf16",
    "gradients": f"{', '.join(GRADIENTS)}; by default all but bf16",
}
_SWITCHES = ("sequence_parallel", "shard_optimizer")
_EITHER = ("shard_weights", "overlap")
_TITAN = ".torchtitan.txt"


def _parser() -> Parser:
    parser = Parser("plan", "Find the fastest layout and schedule that fit, and say why the others lost.")
    add = parser.add_argument
    add("--devices", type=int, required=True, help="how many to use")
    add("--global_batch", type=int, required=True, help="the samples of a step")
    add("--memory_gib", type=float, help="a device's limit; by default 90%% of its memory, or 95%% with a profile")
    kinds = ".json for the plan, .csv for PyTorch's order, .txt for Megatron's flags, "
    kinds += f"{_TITAN} for torchtitan's options, .svg, .html or .trace.json"
    add("--output", type=path, nargs="+", action="extend", default=[], help=kinds)
    add("--pick", type=int, default=1, help="the row to describe and write; by default the first")
    add("--save_all", type=path, metavar="FOLDER", help="write every row's plan, for `lightning schedule verify`")
    cost_options.add(parser)
    add = parser.add_argument_group("limits on the search: one value, or several").add_argument
    for name, known in _NAMES.items():
        add(f"--{name}", action=Values, metavar="NAME", help=known)
    for name in _SIZES:
        add(f"--{name}", action=Values)
    for name in _EITHER:
        add(f"--{name}", action="store_true", default=None, help="only with it")
        add(f"--no_{name}", dest=name, action="store_false", default=None, help="only without it")
    for name in _SWITCHES:
        add(f"--no_{name}", dest=name, action="store_false")
    add(
        "--grids",
        type=int,
        help="how many combinations of pipeline, data, tensor and context size to rank; by default 5",
    )
    return parser


def run(options: list[str], recipes: Recipes) -> None:
    args = _parser().parse_args(options)
    outputs = checked_outputs(
        args.output, (*pictures.ENDINGS, ".csv", ".txt", _TITAN), given(args, *cost_options.FILES).values()
    )
    _check_folder(args)
    limits = given(args, "memory_gib", "grids", *_NAMES, *_SIZES, *_SWITCHES, *_EITHER)
    ranking = plan(cost_options.costs_from(args), args.devices, args.global_batch, **limits)
    chosen = ranking.plans[count("--pick", args.pick, len(ranking.plans)) - 1]
    notes = advice.speed(chosen) + advice.numerics_advice(chosen) * (args.precision is None)
    notes += advice.bubble_advice(chosen) * (chosen is not ranking.best)
    show(f"{ranking}\n\nRow {args.pick}: {plan_text(chosen)}\n{wrapped(notes)}".rstrip())
    # An order that PyTorch has no name for goes to torchtitan as a file.
    order = next((str(output) for output, ending in outputs.items() if ending == ".csv"), None)
    expressible = [each for each in [chosen, *ranking.plans] if not megatron.objection(each.costs, each.layout)]
    if expressible:
        row = ranking.plans.index(expressible[0]) + 1
        which = f"Row {row}" if row == args.pick else f"Row {row} is the fastest that Megatron-LM runs. It"
        show(f"\n{which} has these Megatron flags:\n{shlex.join(expressible[0].megatron_flags())}")
    if not torchtitan.objection(chosen.costs, chosen.layout):
        words = shlex.join(chosen.torchtitan_options(order or "order.csv"))
        show(f"\nRow {args.pick} has these torchtitan options:\n{words}")
        show(wrapped(torchtitan.remarks(chosen.layout, chosen.schedule, order)))
    if _TITAN in outputs.values():
        chosen.torchtitan_options(order)  # refuses before anything is written
    if ".txt" in outputs.values() and (reason := megatron.objection(chosen.costs, chosen.layout)):
        remedy = f"Add --pick {row}, or" if expressible else "Try"
        raise UserError(f"Row {args.pick} has no Megatron flags: {reason}. {remedy} --schedule 1f1b interleaved-1f1b.")
    for output, ending in outputs.items():
        _write(chosen, output, ending, order)
    for place, each in enumerate(ranking.plans if args.save_all else [], 1):
        each.save(args.save_all / f"{place:02}-{each.layout.schedule}.json")


def _check_folder(args: argparse.Namespace) -> None:
    # Plans of an earlier search would be verified along with this one's.
    folder = args.save_all
    if folder and folder.exists() and (not folder.is_dir() or any(folder.glob("*.json"))):
        raise UserError(f"--save_all {folder} must be a new folder, or one with no .json files.")


def _write(chosen: Plan, output: Path, ending: str, order: str | None) -> None:
    if ending == _TITAN:
        write_text(output, shlex.join(chosen.torchtitan_options(order)) + "\n")
    elif ending == ".txt":
        write_text(output, shlex.join(chosen.megatron_flags()) + "\n")
    elif ending == ".csv":
        chosen.schedule.save(output)
    elif ending == ".json":
        chosen.save(output)
    else:
        chosen.result.save(output)
