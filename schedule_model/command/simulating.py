"""`lightning schedule simulate`."""

import argparse
import json
from dataclasses import fields, replace
from typing import Any

from schedule_model import pictures
from schedule_model.checks import choice, count
from schedule_model.command import Recipes, cost_options
from schedule_model.command.arguments import Parser, Values, checked_outputs, forbid, given, path, require
from schedule_model.command.printing import plan_text, result_text, show
from schedule_model.errors import UserError
from schedule_model.noise import Noise
from schedule_model.orders import make_schedule
from schedule_model.planning import advice
from schedule_model.planning.layout import GRADIENTS, PLANNED, PRECISIONS, RECOMPUTES, Layout
from schedule_model.planning.plans import Plan, estimate
from schedule_model.result import Result
from schedule_model.schedule import Schedule
from schedule_model.simulation import PAIRS, simulate
from schedule_model.times import SENDS
from schedule_model.wording import wrapped
from schedule_model.zero_bubble import SEARCHED, search_schedule

_ORDER = ("ranks", "chunks_per_rank", "microbatches")
_BY_CHUNK = {
    "forward": "the time of F",
    "backward": "of the whole backward B",
    "backward_input": "of I, for a split schedule",
    "backward_weight": "of W, likewise",
    "recompute_time": "added to each B and I",
    "activation": "the memory that a forward leaves; by default 1",
    "activation_kept": "the memory held between I and W",
    "workspace": "further memory during a B or I",
    "resident": "for each rank, the memory that it always holds",
}
_TIMES_ONLY = (*_BY_CHUNK, "comm", "groups", "memory", "objective")
_SIZES = ("micro_batch_size", "data_parallel", "tensor_parallel", "context_parallel", "expert_parallel")
_SWITCHES = {
    "sequence_parallel": "tensor ranks divide the sequence between their products",
    "shard_optimizer": "replicas divide the optimizer's state",
    "shard_weights": "FSDP: they divide the weights and gradients too",
    "overlap": "traffic runs beside the arithmetic",
}
_LAYOUT = (*_SIZES, *_SWITCHES, "recompute", "recompute_layers", "precision", "gradients")
_COSTS_ONLY = (*_LAYOUT, "global_batch", "partition", "memory_gib")
_RUNTIME = ("send", "gap", "slowdown")
_STEP = ("pairs", "pair_cost", "grad_reduce", "optimizer")


def _parser() -> Parser:
    parser = Parser("simulate", "Time one step from times that you give, from a source of costs, or from a plan.")
    add = parser.add_argument
    add("--schedule", help=f"{', '.join(PLANNED)}, or a file in PyTorch's schedule CSV")
    for name in _ORDER:
        add(f"--{name}", type=int, metavar="N")
    add("--plan", type=path, help="what `lightning schedule plan` wrote, in the place of all of those")
    add("--output", type=path, nargs="+", action="extend", default=[], help=f"{', '.join(pictures.ENDINGS)}, .csv")
    add("--json", action="store_true", help="print the figures and every start time as JSON")

    add = parser.add_argument_group("times and sizes in any unit: one number, or one for each chunk").add_argument
    for name, meaning in _BY_CHUNK.items():
        add(f"--{name}", action=Values, help=meaning)
    add("--comm", action=Values, help="a transfer: one time, or a matrix [[from rank 0...],[from rank 1...]]")
    add("--groups", choices=("balanced", "fixed"), help="fixed gives MindSpeed's interleaved order")
    add("--memory", action=Values, help="the limit for a searched schedule, in the unit of --activation")
    add("--objective", choices=("makespan", "longest_span"), help="what a searched schedule shortens")

    _add_layout(parser)

    add = parser.add_argument_group("the runtime").add_argument
    add("--send", choices=SENDS, help="whether a sender is busy during its transfer; by default not")
    add("--gap", type=float, help="between two actions of a rank")
    add("--pairs", choices=PAIRS, help="how an OVERLAP_F_B runs")
    add("--pair_cost", type=float, help="its time, as a share of its halves' sum")
    add("--grad_reduce", action=Values, help="for each rank, after its last action")
    add("--optimizer", action=Values, help="for each rank, once all have reduced")
    add("--slowdown", action=Values, help="for each rank, a factor on its times")

    add = parser.add_argument_group("noise, for quantiles of the step").add_argument
    add("--jitter", type=float, help="each action's standard deviation, as a share of its time")
    add("--straggler_chance", type=float, help="that a rank is slow throughout a step")
    add("--straggler_slowdown", type=float, help="by default 2")
    add("--samples", type=int, help="by default 100")
    add("--seed", type=int, help="by default 0")
    return parser


def _add_layout(parser: Parser) -> None:
    cost_options.add(parser)
    add = parser.add_argument_group("the layout, with a source of costs").add_argument
    for name in ("global_batch", *_SIZES):
        add(f"--{name}", type=int, metavar="N")
    add("--recompute", choices=RECOMPUTES)
    add("--recompute_layers", type=int, metavar="N", help="recompute only the first N layers of each chunk")
    add("--precision", choices=PRECISIONS, help="of the layers' matrix products; by default bf16")
    add("--gradients", choices=GRADIENTS, help="by default fp32; sharded ones are divided among the replicas")
    for name, meaning in _SWITCHES.items():
        add(f"--{name}", action="store_true", default=None, help=meaning)
    add("--partition", action=Values, help="each chunk's layers, counting an embedding and a head as layers")
    add("--memory_gib", type=float, help="a device's limit; by default 90%% of its memory, or 95%% with a profile")


def plan_from(options: list[str]) -> Plan:
    """Cost the layout that these options of `simulate` describe."""
    args = _parser().parse_args(options)
    forbid(args, (*_RUNTIME, *_STEP, *(part.name for part in fields(Noise)), "plan"), "a measured run")
    return _plan(args)


def run(options: list[str], recipes: Recipes) -> None:
    args = _parser().parse_args(options)
    inputs = given(args, "schedule", "plan", *cost_options.FILES).values()
    outputs = checked_outputs(args.output, (*pictures.ENDINGS, ".csv"), inputs)
    noise = given(args, *(part.name for part in fields(Noise)))
    if noise and not given(args, "jitter", "straggler_chance"):
        raise UserError(f"--{next(iter(noise))} needs --jitter or --straggler_chance.")
    runtime = given(args, *_RUNTIME, *_STEP) | {"noise": Noise(**noise) if noise else None}
    if args.plan or given(args, *cost_options.NAMES):
        plan = _plan(args)
        plan = replace(plan, result=(result := plan.simulate(**runtime)))
        notes = advice.speed(plan) + advice.bubble_advice(plan) + advice.memory_advice(plan, args.memory_gib)
        text = f"{plan_text(plan)}\n\n{result_text(result, plan.costs.knows_memory)}\n\n{wrapped(notes)}".rstrip()
        figures = plan.figures()
    else:
        result, figures = _from_times(args, runtime), {}
        text = result_text(
            result, shows_memory=bool(given(args, "activation", "activation_kept", "resident", "workspace"))
        )
    show(json.dumps(result.to_dict() | figures) if args.json else text)
    for output, ending in outputs.items():
        (result.schedule if ending == ".csv" else result).save(output)


def _own_order(args: argparse.Namespace) -> Schedule | None:
    require(args, "schedule", by="`lightning schedule simulate`")
    if args.schedule in PLANNED or not (path(args.schedule).suffix or path(args.schedule).exists()):
        choice("--schedule", args.schedule, PLANNED)
        require(args, "ranks", by=args.schedule)
        return None
    forbid(args, (*_ORDER, "groups", "memory", "objective"), "a schedule file, whose rows settle it")
    return Schedule.load(path(args.schedule))


def _from_times(args: argparse.Namespace, runtime: dict[str, Any]) -> Result:
    schedule = _own_order(args)
    if args.forward is None:
        raise UserError("Give --forward and --backward, or costs: --profile, --mindspeed, or --shape with --hardware.")
    forbid(args, _COSTS_ONLY, "times that you give (for recomputation, there is --recompute_time)")
    times = {name.removesuffix("_time"): value for name, value in given(args, *_BY_CHUNK, "comm").items()}
    if schedule is None:
        require(args, "microbatches", by=args.schedule)
        forbid(args, ["groups"] if args.schedule in SEARCHED else ["memory", "objective"], args.schedule)
        make = search_schedule if args.schedule in SEARCHED else make_schedule
        extras = times | given(args, *_RUNTIME) if args.schedule in SEARCHED else {}
        schedule = make(args.schedule, **given(args, *_ORDER, "groups", "memory", "objective"), **extras)
    return simulate(schedule, **times, **runtime)


def _plan(args: argparse.Namespace) -> Plan:
    if args.plan:
        fixed = ("schedule", *_ORDER, *_TIMES_ONLY, *_COSTS_ONLY, *cost_options.NAMES)
        forbid(args, (name for name in fixed if name != "memory_gib"), "--plan, which settles it")
        return Plan.load(args.plan)
    forbid(args, _TIMES_ONLY, "a source of costs")
    order, costs = _own_order(args), cost_options.costs_from(args)
    least = {name: costs.options()[name][0] for name in _SIZES if name != "data_parallel"}
    values: dict[str, Any] = {"data_parallel": 1} | least | given(args, *_LAYOUT, "schedule", *_ORDER)
    if args.recompute_layers:
        values.setdefault("recompute", "full")
    if order is not None:
        v_shaped = order.chunks == 2 * order.ranks > 2 and order.placement[-1] == 0
        family = "zb-v" if v_shaped else "interleaved-zb" if order.splits_backward else "interleaved-1f1b"
        sizes = (order.ranks, order.chunks // order.ranks, order.microbatches)
        values |= {"schedule": family, **dict(zip(_ORDER, sizes, strict=True))}
    if (microbatches := values.pop("microbatches", None)) is None:
        require(args, "global_batch", by="A source of costs")
        batch = args.global_batch
    else:
        batch = count("microbatches", microbatches, 10**9) * values["micro_batch_size"] * values["data_parallel"]
        if args.global_batch not in (None, batch):
            raise UserError(f"--global_batch is {args.global_batch}, but {microbatches} microbatches make {batch}.")
    partition = [] if args.partition is None else args.partition
    layout = Layout(
        **values, global_batch=batch, partition=tuple(partition if isinstance(partition, list) else [partition])
    )
    return estimate(costs, layout, args.memory_gib, order)
