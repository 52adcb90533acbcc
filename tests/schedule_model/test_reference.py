"""Parity with MindSpeed's simulator, PyTorch's orders, and recorded runs. `reference/README.md` describes the files."""

import json
from pathlib import Path

import numpy as np
import pytest

from schedule_model import DeadlockError, Schedule, UserError, make_schedule, simulate

TORCH_NAMES = {
    "GPipe": "gpipe",
    "1F1B": "1f1b",
    "Interleaved1F1B": "interleaved-1f1b",
    "LoopedBFS": "looped-bfs",
    "InterleavedZeroBubble": "interleaved-zb",
    "ZBVZeroBubble": "zb-v",
    "DualPipeV": "dualpipe-v",
}


def reference(name):
    return json.loads(
        (Path(__file__).parents[1] / "reference" / "schedule" / f"{name}.json").read_text(encoding="utf-8")
    )


def shape(case):
    return {key: case[key] for key in ("ranks", "chunks_per_rank", "microbatches")}


@pytest.mark.parametrize("case", reference("original_cases")["cases"], ids=lambda case: case["id"])
def test_orders_and_corrected_times_of_the_original(case):
    times = {key: case[key] for key in ("forward", "backward", "comm")}
    if case["deadlock"]:
        with pytest.raises(DeadlockError, match=r"rank 0 cannot run \d+[FB]\d+ before"):
            simulate(Schedule.parse(case["orders"]), **times)
        with pytest.raises(DeadlockError):
            make_schedule("interleaved-1f1b", **shape(case), groups="fixed")
        assert simulate(make_schedule("interleaved-1f1b", **shape(case)), **times).makespan > 0
        return
    schedule = make_schedule("interleaved-1f1b", **shape(case), groups="fixed")
    assert schedule.rows() == case["orders"]
    if case["chunks_per_rank"] == 1:
        assert schedule == make_schedule("1f1b", **shape(case))
    if case["microbatches"] % case["ranks"] == 0:
        assert schedule == make_schedule("interleaved-1f1b", **shape(case))
    for send in ("blocking", "overlapped"):
        result = simulate(schedule, **times, send=send)
        assert result.makespan == pytest.approx(case[send]["makespan"], rel=1e-9)
        np.testing.assert_allclose(result.starts, case[send]["starts"], rtol=1e-9)
        assert result.peak_in_flight == case["peak_in_flight"]


@pytest.mark.parametrize("case", reference("torch_orders")["cases"], ids=lambda case: str([*case.values()][:4]))
def test_pytorchs_orders(case):
    name = TORCH_NAMES[case["schedule"]]
    if case.get("rejected") and case["chunks_per_rank"] == 3:
        with pytest.raises(UserError, match=f"chunks_per_rank is 3, but {name} has 2"):
            make_schedule(name, **shape(case))
        return
    schedule = make_schedule(name, **shape(case))
    if case.get("rejected"):
        assert simulate(Schedule.parse(schedule.rows()), 1, backward_input=1, backward_weight=1).makespan > 0
        return
    assert schedule.rows() == case["orders"]
    assert schedule == Schedule.parse(case["orders"])
    for timing in case["timings"]:
        result = simulate(schedule, timing["F"], backward_input=timing["I"], backward_weight=timing["W"])
        assert (result.makespan, result.longest_span) == (timing["makespan"], timing["longest_rank_span"])
        assert result.peak_in_flight == case["peak_in_flight"]


def test_recorded_gloo_runs_are_predicted():
    errors = []
    for run in reference("gloo_runs")["runs"]:
        schedule = Schedule.parse(run["orders"])
        kinds = {"forward": "F", "backward": "B", "backward_input": "I", "backward_weight": "W"}
        times = {
            name: [run["profile_ms"][f"{chunk}{kind}"] for chunk in range(schedule.chunks)]
            for name, kind in kinds.items()
            if f"0{kind}" in run["profile_ms"]
        }
        predicted = simulate(schedule, **times, comm=run["latency_ms"], gap=run["gap_ms"]).makespan
        assert predicted == pytest.approx(run["predicted_ms"], abs=0.05)
        errors.append(abs(predicted / np.median(run["measured_steps_ms"]) - 1))
    assert len(errors) == 13 and np.mean(errors) < 0.05 and max(errors) < 0.10
