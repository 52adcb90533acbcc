"""Compare with the published runs of today's models, fit the devices' constants again, and leave each family out.

python -m benchmarks.schedule_modern
"""

from dataclasses import replace

import numpy as np

from schedule_model import Device, Plan
from schedule_model.checks import Floats
from schedule_model.planning.accuracy import RANGES, kind_of
from schedule_model.planning.calibration import fit, step_ms_on
from tests.reference.modern.runs import RUNS, TIMED, shape_of

# Every fit starts from these, which owe nothing to the rows: the A100's matrix share, and round numbers.
START = {
    "hopper matmul": 0.77,
    "blackwell matmul": 0.77,
    "attention": 0.5,
    "blackwell attention, as a multiple": 1.0,
    "launch_ms": 3.0,
    "routing_ms": 1.0,
}
MOST = np.array([1, 1, 0.7, 1.4, 100, 100])


def device_with(device: Device, constants: Floats) -> Device:
    hopper, blackwell, attention, multiple, launch, routing = constants.tolist()
    return replace(
        device,
        matmul_efficiency={"hopper": hopper, "blackwell": blackwell}.get(device.generation, device.matmul_efficiency),
        attention_efficiency=attention * (multiple if device.generation == "blackwell" else 1),
        launch_ms=launch,
        routing_ms=routing,
    )


def ratios(runs: list[tuple[Plan, float]], constants: Floats) -> Floats:
    """Return each prediction over its measured step."""
    return np.array([step_ms_on(device_with(plan.costs.device, constants), plan) / step for plan, step in runs])  # type: ignore[attr-defined]


def fitted(runs: list[tuple[Plan, float]]) -> Floats:
    return fit(lambda constants: np.log(ratios(runs, constants)), np.array(list(START.values())), MOST, noise=0.05)


def report(title: str, predicted: Floats) -> None:
    errors, groups = abs(predicted - 1), np.array([run.row["group"] for run in TIMED])
    parts = ", ".join(f"{group} {errors[groups == group].mean():.1%}" for group in dict.fromkeys(groups))
    print(f"{title}: mean {errors.mean():.1%}, worst {errors.max():.0%}; {parts}")


def steps() -> None:
    runs = [(run.plan(), 1000 * run.row["step_s"]) for run in TIMED]
    report("as shipped", np.array([plan.step_ms / step for plan, step in runs]))
    report(
        "with 32-bit gradients",
        np.array([run.plan(gradients="fp32").step_ms / 1000 / run.row["step_s"] for run in TIMED]),
    )
    print("fitted on all:", dict(zip(START, fitted(runs).round(3).tolist(), strict=True)))
    families, unseen = np.array([run.family for run in TIMED]), np.zeros(len(runs))
    for family in dict.fromkeys(families):
        own = families == family
        unseen[own] = ratios(runs, fitted([run for run, left_out in zip(runs, own, strict=True) if not left_out]))[own]
        print(f"without {family}: its {own.sum()} runs are off by {abs(unseen[own] - 1).mean():.1%}")
    report("each family left out", unseen)
    kinds = np.array([kind_of(shape_of(run.row["model"])) for run in TIMED])
    for kind in RANGES:
        took = 1 / unseen[kinds == kind]
        least, low, high, most = np.quantile(took, [0, 0.05, 0.95, 1])
        print(
            f"{len(took)} {kind} took {least:.2f} to {most:.2f} of the prediction; nine in ten {low:.2f} to {high:.2f}"
        )


def memory() -> None:
    plans = [(run.row, run.plan()) for run in RUNS]
    errors = [
        plan.peak_bytes / 2**30 / row["peak_allocated_gib"] - 1 for row, plan in plans if "peak_allocated_gib" in row
    ]
    print(f"allocated memory of {len(errors)} runs: mean {np.abs(errors).mean():.1%}, worst {np.abs(errors).max():.1%}")
    for row, plan in plans:
        fate = "ran" if row["step_s"] else "failed"
        share = plan.peak_bytes / (plan.costs.memory_bytes or 1)
        if share > plan.costs.usable_share or not row["step_s"]:
            print(f"{row['id']} {row['model']} {fate} at {share:.0%}; assumed: {row['assumed']}")


if __name__ == "__main__":
    steps()
    memory()
