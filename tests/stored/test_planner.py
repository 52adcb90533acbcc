"""The planner's later files: a plan with experts, a calibrated device, and a profile with context ranks."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from schedule_model import Device, Plan, Profile

FILES = Path(__file__).parent / "files" / "schedule"


def stored(name):
    return json.loads((FILES / name).read_text(encoding="utf-8"))


def test_a_plan_with_experts_keeps_its_model_layout_and_prediction():
    plan, values = Plan.load(FILES / "experts-plan.json"), stored("experts-plan.json")
    again = json.loads(json.dumps(plan.to_dict()))
    assert again["orders"] == values["orders"] and values["layout"].items() <= again["layout"].items()
    assert values["costs"]["shape"].items() <= again["costs"]["shape"].items()
    assert plan.step_ms == pytest.approx(values["predicted"]["step_ms"])


def test_a_calibrated_device_keeps_its_constants():
    loaded = asdict(Device.load(FILES / "device.json")) | {"format": "schedule-device", "version": 1}
    assert stored("device.json").items() <= loaded.items()


def test_a_profile_keeps_its_context_and_expert_sizes():
    profile = Profile.load(FILES / "context-profile.json")
    assert (profile.context_parallel, profile.ulysses_parallel, profile.expert_parallel) == (4, 2, 4)
