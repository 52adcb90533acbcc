"""Fit a device's efficiencies to measured steps."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from schedule_model.checks import Floats, amount, count
from schedule_model.costs.analytic import ShapeCosts
from schedule_model.costs.devices import EFFICIENCIES, OVERHEADS, Device
from schedule_model.errors import UserError
from schedule_model.planning.plans import Plan, estimate

MOST_RUNS = 200
# How far, as a logarithm, a constant is expected to be from where it starts.
_SPREAD = 0.3
_NUDGE = -0.02


def calibrate(runs: Iterable[tuple[Plan, float]]) -> Device:
    """Return the plans' device, with the efficiencies that best explain their measured steps.

    Constants that the runs say little about stay near their values, so even one run will do.

    Args:
        runs: Plans from `estimate` with `ShapeCosts` on one device, each with its measured step in milliseconds.
    """
    runs = list(runs)
    count("The number of runs", len(runs), MOST_RUNS)
    measured = np.array([amount("A measured step", step, least=1e-3) for _, step in runs])
    devices = {getattr(getattr(plan, "costs", None), "device", None) for plan, _ in runs}
    if (device := devices.pop()) is None or devices:
        raise UserError("Every run must be a plan from a shape, and all on the same device.")
    names = [name for name in (*EFFICIENCIES, *OVERHEADS) if getattr(device, name)]

    def errors(values: Floats) -> Floats:
        trial = replace(device, **dict(zip(names, values.tolist(), strict=True)))
        return np.log([step_ms_on(trial, plan) for plan, _ in runs] / measured)

    start = np.array([getattr(device, name) for name in names])
    fitted = fit(errors, start, np.array([1.0 if name in EFFICIENCIES else 1e3 for name in names]), noise=0.01)
    return replace(device, **{name: float(f"{value:.4g}") for name, value in zip(names, fitted, strict=True)})


def step_ms_on(device: Device, plan: Plan) -> float:
    assert isinstance(plan.costs, ShapeCosts)
    return estimate(ShapeCosts(plan.costs.shape, device), plan.layout, schedule=plan.schedule).step_ms


def fit(errors: Callable[[Floats], Floats], start: Floats, most: Floats, noise: float) -> Floats:
    """Gauss-Newton on the constants' logarithms. An error beyond `noise` counts by its size, not by its square."""
    moved, lowest, highest = np.zeros(len(start)), np.log(2e-3 / start), np.log(most / start)
    for _ in range(12):
        now = errors(np.minimum(start * np.exp(moved), most))
        nudged = [errors(np.minimum(start * np.exp(moved + _NUDGE * one), most)) for one in np.eye(len(start))]
        slopes, step = (np.array(nudged) - now).T / _NUDGE, np.zeros(len(start))
        for _ in range(20):
            weighted = slopes.T / (noise * np.maximum(abs(now + slopes @ step), noise))
            curvature = weighted @ slopes + np.eye(len(start)) / _SPREAD**2
            pull = -weighted @ now - moved / _SPREAD**2
            # Hold at its bound each constant that would pass it, and solve again for the others.
            free, step = np.ones(len(start), bool), np.zeros(len(start))
            while free.any():
                step[free] = np.linalg.solve(curvature[free][:, free], (pull - curvature[:, ~free] @ step[~free])[free])
                bounded = np.clip(step, np.maximum(lowest - moved, -0.5), np.minimum(highest - moved, 0.5))
                free, step, within = free & (bounded == step), bounded, (bounded == step).all()
                if within:
                    break
        moved += step
        if abs(step).max() < 5e-3:
            break
    return np.asarray(np.minimum(start * np.exp(moved), most))
