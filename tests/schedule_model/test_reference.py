"""Parity with MindSpeed's simulator, PyTorch's orders, and recorded runs. tests/reference/schedule has the files."""

import json
from pathlib import Path

import numpy as np
import pytest

from schedule_model import (
    SCHEDULES,
    DeadlockError,
    Layout,
    Profile,
    Schedule,
    UserError,
    estimate,
    make_schedule,
    read_mindspeed,
    simulate,
)
from schedule_model.checks import Fields
from tests.reference.schedule import papers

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


@pytest.mark.parametrize("case", reference("original_cases")["profile_cases"])
def test_mindspeeds_profile_gives_the_corrected_iteration(case):
    Path("profile.json").write_text(json.dumps(case["profile"]), encoding="utf-8")
    tokens, size, hidden = case["activation_shape"]
    costs = read_mindspeed("profile.json", case["num_layers"], hidden, tokens, size)
    batch = case["global_batch_size"] // case["data_parallel"]
    whole = estimate(costs, Layout("1f1b", 1, batch, size))
    assert whole.layout.microbatches == case["corrected"]["microbatches"]
    assert 1000 * whole.step_ms == pytest.approx(case["corrected"]["iteration_us"], rel=1e-9)
    original = case["original"]
    assert 1000 * whole.result.duration[:2] == pytest.approx([original["forward_us"], original["backward_us"]])

    cut = estimate(costs, Layout("interleaved-1f1b", 2, batch, size, chunks_per_rank=2)).result
    assert sum(cut.busy) == pytest.approx(whole.step_ms)
    assert 1000 * (cut.starts[1][0] - cut.duration[0]) == pytest.approx(original["send_recv_us"])


@pytest.mark.parametrize(("rows", "chunks"), [(papers.ZERO_BUBBLE, 1), (papers.ZERO_BUBBLE_V, 2)])
def test_the_zero_bubble_papers_rates_reproduce(rows, chunks):
    assert [row.named_rates(chunks) for row in rows] == [row.named for row in rows]


SEARCHES = [(row, "zb-search", at + 1, row.searched[at]) for row in papers.ZERO_BUBBLE for at in (0, 1)]
SEARCHES += [(row, "zb-v-search", 2, row.searched[0]) for row in papers.ZERO_BUBBLE_V]


@pytest.mark.parametrize(("row", "name", "in_flight", "published"), SEARCHES)
@pytest.mark.slow
def test_the_search_matches_or_beats_the_papers(row, name, in_flight, published):
    result, limit = row.search(name, in_flight)
    assert max(result.peak_memory) <= limit
    assert round(result.span_bubble_rate, 4) <= published


def test_published_iteration_times_are_predicted():
    errors = np.abs([run.error() for run in papers.FITTED + papers.HELD_OUT])
    assert len(errors) == 18 and errors.mean() < 0.036 and errors.max() < 0.088


@pytest.mark.parametrize(
    ("row", "plain", "selective"), [(1, 59.25, 9.5625), (3, 66.84375, 12.3515625), (4, 131.25, 26.5625)]
)
def test_published_activation_sizes_reproduce(row, plain, selective):
    run = papers.FITTED[row]
    for plan, gib in ((run._replace(recompute="none").plan(), plain), (run.plan(), selective)):
        layers = plan.result.peak_in_flight[0] * run.layers // plan.layout.chunks
        assert layers * plan.costs.layers(plan.layout)[1].activation_bytes == gib * 2**30


def test_our_profile_predicts_the_runs_recorded_after_it():
    recorded = reference("recorded_llama")
    costs, runs = Profile.from_fields(Fields(recorded["profile"], "recorded")), recorded["runs"]
    assert [run["layout"]["schedule"] for run in runs] == list(SCHEDULES)
    predicted = np.array([estimate(costs, Layout(**run["layout"])).step_ms for run in runs])
    measured = np.array([np.median(run["steps_ms"]) for run in runs])
    errors = np.abs(predicted / measured - 1)
    assert errors.mean() < 0.05 and errors.max() < 0.10
    assert measured[predicted.argmin()] < 1.05 * measured.min()
