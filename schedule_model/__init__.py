"""A cost model of pipeline-parallel training: simulate a schedule, profile a model, plan a layout, and verify it.

The core needs NumPy alone. Only `profile`, `verify` and the models that they take import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from schedule_model.errors import UserError

if TYPE_CHECKING:
    from schedule_model.costs.analytic import ShapeCosts
    from schedule_model.costs.devices import Device
    from schedule_model.costs.measured import Profile
    from schedule_model.costs.mindspeed import read_mindspeed
    from schedule_model.costs.transformer import Transformer
    from schedule_model.graph import DeadlockError
    from schedule_model.noise import Noise
    from schedule_model.orders import SCHEDULES, make_schedule
    from schedule_model.planning.calibration import calibrate
    from schedule_model.planning.layout import Layout
    from schedule_model.planning.plans import Plan, estimate
    from schedule_model.planning.ranking import Ranking
    from schedule_model.planning.search import plan
    from schedule_model.result import Result
    from schedule_model.running.layered import LayeredModel
    from schedule_model.running.profiler import profile
    from schedule_model.running.splitting import split_layers
    from schedule_model.running.verification import verify
    from schedule_model.schedule import Schedule
    from schedule_model.simulation import simulate
    from schedule_model.zero_bubble import search_schedule

__all__ = [
    "SCHEDULES",
    "DeadlockError",
    "Device",
    "LayeredModel",
    "Layout",
    "Noise",
    "Plan",
    "Profile",
    "Ranking",
    "Result",
    "Schedule",
    "ShapeCosts",
    "Transformer",
    "UserError",
    "calibrate",
    "estimate",
    "make_schedule",
    "plan",
    "profile",
    "read_mindspeed",
    "search_schedule",
    "simulate",
    "split_layers",
    "verify",
]

# Imported on first use: lit_tasks takes its error type from this package, and must not wait for NumPy.
_HOMES = {
    "SCHEDULES": "orders",
    "DeadlockError": "graph",
    "Device": "costs.devices",
    "LayeredModel": "running.layered",
    "Layout": "planning.layout",
    "Noise": "noise",
    "Plan": "planning.plans",
    "Profile": "costs.measured",
    "Ranking": "planning.ranking",
    "Result": "result",
    "Schedule": "schedule",
    "ShapeCosts": "costs.analytic",
    "Transformer": "costs.transformer",
    "calibrate": "planning.calibration",
    "estimate": "planning.plans",
    "make_schedule": "orders",
    "plan": "planning.search",
    "profile": "running.profiler",
    "read_mindspeed": "costs.mindspeed",
    "search_schedule": "zero_bubble",
    "simulate": "simulation",
    "split_layers": "running.splitting",
    "verify": "running.verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'schedule_model' has no attribute {name!r}")
    return getattr(import_module(f"schedule_model.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
