"""`lightning schedule verify`."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from schedule_model import pictures
from schedule_model.atomic import write_text
from schedule_model.checks import Fields, count
from schedule_model.command import Recipes, model_options
from schedule_model.command.arguments import Parser, checked_outputs, given, path
from schedule_model.command.printing import show
from schedule_model.errors import UserError
from schedule_model.planning.plans import MOST_VERIFIED, Plan, runnable_profile
from schedule_model.result import Result
from schedule_model.wording import size_text, table, time_text

if TYPE_CHECKING:
    from schedule_model.running.verification import Verification

_WORTH_A_NOTE = 0.1


def run(options: list[str], recipes: Recipes) -> None:
    parser = Parser("verify", "Run plans through torch.distributed.pipelining, and show measured beside predicted.")
    add = parser.add_argument
    add("plans", type=path, nargs="+", metavar="PLAN", help="a plan's file, or a folder of them")
    add("--steps", type=int, help="how many to measure; by default 10")
    add("--device", choices=("cpu", "cuda"), help="by default the profile's")
    add("--output", type=path, nargs="+", action="extend", default=[], help=", ".join(pictures.ENDINGS))
    args = model_options.parse(parser, options, "the model, if it is not the one that the plan records")
    files = [file for place in args.plans for file in (sorted(place.glob("*.json")) if place.is_dir() else [place])]
    count("The number of plans", len(files), MOST_VERIFIED)
    outputs = checked_outputs(args.output, pictures.ENDINGS, files)
    plans = [Plan.load(file) for file in files]
    recorded = [runnable_profile(plan).model for plan in plans]
    record = model_options.record_from(args, recipes)
    if record is None and any(model != recorded[0] for model in recorded):
        raise UserError("These plans are for different models. Verify them apart.")
    source = Fields(record or recorded[0], str(files[0]), "costs.model.")
    build = model_options.builder_for(source, recipes, from_user=record is not None)

    from schedule_model.running.verification import verify

    checks = verify(plans, build, **given(args, "steps", "device"))
    if model_options.speaks():
        show(_text(checks))
        for output, ending in outputs.items():
            _write(checks, output, ending)


def _row(check: "Verification") -> dict[str, object]:
    layout, measured = check.plan.layout, check.measured_ms
    row: dict[str, object] = {
        "schedule": layout.schedule,
        "ranks": layout.ranks,
        "data": layout.data_parallel,
        "chunks": layout.chunks_per_rank,
        "micro": layout.micro_batch_size,
        "predicted": time_text(check.plan.step_ms),
        "measured": time_text(measured),
        "spread": f"{(max(check.steps_ms) - min(check.steps_ms)) / (measured or 1):.0%}",
        "error": f"{check.error:+.1%}",
    }
    for name, again in (("reprofiled", check.reprofiled_ms), ("replayed", check.replayed_ms)):
        if again is not None:
            row[name] = f"{again / measured - 1:+.1%}"
    if check.peak_bytes:
        row |= {"predicted peak": size_text(check.plan.peak_bytes), "measured peak": size_text(max(check.peak_bytes))}
    return row


def _text(checks: list["Verification"]) -> str:
    rows = [{"#": place} | _row(check) for place, check in enumerate(checks, 1)]
    lines = [table(list(rows[0]), [list(row.values()) for row in rows], left=(1,)), ""]
    lines.append(f"measured: the median of {len(checks[0].steps_ms)} steps; spread: from the fastest to the slowest")
    if "reprofiled" in rows[0]:
        lines.append("reprofiled: the error with the layers timed again between these steps")
    lines += ["replayed: the error with the action times of these very steps", ""]
    if len(checks) > 1:
        errors = [abs(check.error) for check in checks]
        chosen = min(checks, key=lambda check: check.plan.step_ms)
        behind = chosen.measured_ms / min(check.measured_ms for check in checks) - 1
        lines.append(
            f"The error is {sum(errors) / len(errors):.1%} on average and {max(errors):.1%} at worst. Row "
            f"{checks.index(chosen) + 1} was predicted fastest, and ran "
            + (f"{behind:.1%} behind the fastest." if behind else "fastest.")
        )
    worst = max(checks, key=lambda check: abs(check.error))
    if note := _crowding(worst.plan):
        lines.append(note)
    elif abs(worst.error) > _WORTH_A_NOTE:
        drifted = abs(worst.replayed_ms / worst.measured_ms - 1) < abs(worst.error) / 2
        lines.append(
            "The layers ran at another pace than in the profile. Profile again, and verify, on an idle machine."
            if drifted
            else "Much of the error lies between the actions, as it does when they take only a few milliseconds."
        )
    return "\n".join(lines).strip()


def _crowding(plan: Plan) -> str | None:
    from schedule_model.running.layered import cores

    run, ranks = runnable_profile(plan).run, plan.layout.devices
    threads, local = run.get("threads") or 1, int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    if run.get("device") != "cpu" or local * threads <= cores():
        return None
    return f"{local} ranks of {threads} thread(s) shared {cores()} core(s). Profile with --ranks {local} to match."


def _write(checks: list["Verification"], output: Path, ending: str) -> None:
    if ending == ".json":
        figures = {"format": "schedule-verification", "version": 1, "plans": [check.to_dict() for check in checks]}
        write_text(output, json.dumps(figures) + "\n")
        return
    timelines: dict[str, Result] = {}
    for place, check in enumerate(checks, 1):
        timelines |= check.timelines(f"{place}. " if len(checks) > 1 else "")
    pictures.save(output, timelines)
