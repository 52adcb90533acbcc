"""`lightning schedule calibrate`."""

from pathlib import Path

from schedule_model.checks import Fields
from schedule_model.command import Recipes
from schedule_model.command.arguments import Parser, checked_outputs, path
from schedule_model.command.printing import show
from schedule_model.command.simulating import plan_from
from schedule_model.costs.devices import DEVICES, EFFICIENCIES, OVERHEADS, Device
from schedule_model.errors import UserError
from schedule_model.planning.calibration import MOST_RUNS, calibrate, step_ms_on
from schedule_model.planning.plans import Plan
from schedule_model.wording import table, time_text


def run(options: list[str], recipes: Recipes) -> None:
    parser = Parser("calibrate", "Fit a device's efficiencies to steps that you measured.")
    add = parser.add_argument
    add("runs", type=path, help='{"runs": [...]}, each with its step_s and with the options of `simulate` as keys')
    add("--hardware", required=True, help=f"where to start: {', '.join(DEVICES)}, or a device's JSON file")
    add("--output", type=path, required=True, help="the .json file to write, for --hardware")
    args = parser.parse_args(options)
    checked_outputs([args.output], [".json"], [args.runs, args.hardware])
    before, stored = Device.load(args.hardware), Fields.read(args.runs, "list of runs")
    stored.refuse_unknown(["runs"])
    runs = [
        (_plan(entry, number, args.hardware, args.runs.parent), 1000 * entry.amount("step_s", positive=True))
        for number, entry in enumerate(stored.objects("runs", MOST_RUNS), 1)
    ]
    after = calibrate(runs)
    rows = [
        [number, time_text(step), f"{plan.step_ms / step - 1:+.1%}", f"{step_ms_on(after, plan) / step - 1:+.1%}"]
        for number, (plan, step) in enumerate(runs, 1)
    ]
    changes = [[name, f"{getattr(before, name):g}", f"{getattr(after, name):g}"] for name in EFFICIENCIES + OVERHEADS]
    show(table(["run", "measured", "error before", "error after"], rows, left=()))
    show("\n" + table(["", "before", "after"], changes))
    after.save(args.output)


def _plan(entry: Fields, number: int, hardware: str, folder: Path) -> Plan:
    options = [f"--hardware={hardware}"]
    for key, value in entry.values.items():
        if key in ("hardware", "output", "json", "help"):
            raise UserError(f"{entry.label(key)} is not a part of a run. --hardware names the device of them all.")
        if key == "shape" and (folder / entry.text(key)).exists():
            value = folder / value
        if key != "step_s" and value is not False and value is not None:
            options.append(f"--{key}" if value is True else f"--{key}={value}")
    try:
        return plan_from(options)
    except UserError as error:
        raise UserError(f"{entry.source}, run {number}: {error}") from None
