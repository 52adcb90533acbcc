"""Closed forms, an independent simulator, and refusals."""

import functools
import json
import pickle
import random
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from schedule_model import (
    SCHEDULES,
    DeadlockError,
    Noise,
    Schedule,
    UserError,
    make_schedule,
    search_schedule,
    simulate,
)
from schedule_model.times import checked_times

LOOPED = ("interleaved-1f1b", "looped-bfs", "interleaved-zb")
EQUAL = {"forward": 1, "backward_input": 1, "backward_weight": 1}


def drawn(name, draw, ranks=None):
    local = draw.randint(1, 4) if name in LOOPED else None
    return make_schedule(name, ranks or draw.randint(1, 6), local, microbatches=draw.randint(1, 14))


def uneven(schedule, draw):
    names = ("forward", "backward", "backward_input", "backward_weight")
    times = {name: [draw.uniform(0, 3) for _ in range(schedule.chunks)] for name in names}
    comm = [[draw.uniform(0, 1) for _ in range(schedule.ranks)] for _ in range(schedule.ranks)]
    return times | {"comm": comm, "gap": draw.uniform(0, 0.3), "send": draw.choice(["blocking", "overlapped"])}


def plain_starts(rows, forward, backward, backward_input, backward_weight, comm, gap, send):
    """The recurrence, written from the text of the rows alone."""
    orders = [[(int(s), k, int(j)) for s, k, j in re.findall(r"(\d+)([FBIW])(\d+)", row)] for row in rows]
    home = {chunk: rank for rank, order in enumerate(orders) for chunk, _, _ in order}
    before = {action: order[at - 1] if at else None for order in orders for at, action in enumerate(order)}
    lengths = {"F": forward, "B": backward, "I": backward_input, "W": backward_weight}

    def out(chunk, kind, _):
        onward = {"F": chunk + 1, "W": chunk}.get(kind, chunk - 1)
        return 0 if home.get(onward, home[chunk]) == home[chunk] else comm[home[chunk]][home[onward]]

    def end(action):
        return start(action) + lengths[action[1]][action[0]]

    @functools.cache
    def start(action):
        chunk, kind, number = action
        if kind == "F":
            needed = (chunk - 1, "F", number) if chunk else None
        elif kind == "W" or chunk + 1 not in home:
            needed = (chunk, "I" if kind == "W" else "F", number)
        else:
            needed = (chunk + 1, "B" if (chunk + 1, "B", number) in before else "I", number)
        previous = before[action]
        free = end(previous) + gap + out(*previous) * (send == "blocking") if previous else 0
        return max(free, end(needed) + out(*needed) * (kind != "W") if needed else 0)

    for step in zip(*orders, strict=False):  # in roughly the order of time, to keep the recursion shallow
        list(map(start, step))
    return [start(action) for order in orders for action in order]


@pytest.mark.parametrize("name", SCHEDULES)
def test_any_shape_agrees_with_the_recurrence_and_survives_its_csv(name):
    draw = random.Random(name)
    for _ in range(25):
        schedule = drawn(name, draw)
        times, read = uneven(schedule, draw), Schedule.parse(schedule.rows())
        expected = plain_starts(schedule.rows(), **times)
        assert read == schedule
        for order in (schedule, read):
            np.testing.assert_allclose(simulate(order, **times).start, expected, rtol=1e-9)


@pytest.mark.parametrize("name", ["1f1b", "zb-h1", "interleaved-1f1b"])
def test_a_wide_pipeline_has_the_same_times_on_the_vectorised_path(name):
    schedule = make_schedule(name, 48, 2 if name in LOOPED else 1, microbatches=192)
    times = uneven(schedule, random.Random(0))
    np.testing.assert_allclose(
        simulate(schedule, **times).start, simulate(Schedule.parse(schedule.rows()), **times).start
    )


@pytest.mark.parametrize("seed", range(40))
def test_closed_forms(seed):
    draw = random.Random(seed)
    p, v = draw.randint(2, 8), draw.randint(2, 4)
    f, i = draw.uniform(1, 2), draw.uniform(1, 2)
    w, few, many = draw.uniform(0.1, 1), draw.randint(p, 4 * p), draw.randint(2 * p, 5 * p)
    b, rank = i + w, np.arange(p)

    def check(name, local, m, bubble, in_flight, length="makespan"):
        result = simulate(make_schedule(name, p, local, microbatches=m), f, backward_input=i, backward_weight=w)
        assert getattr(result, length) - m * local * (f + b) == pytest.approx(bubble), name
        assert (result.peak_in_flight if np.ndim(in_flight) else max(result.peak_in_flight)) == pytest.approx(in_flight)

    whole, group = many // p * p, -(-few // (few // p))
    check("gpipe", 1, few, (p - 1) * (f + b), [few] * p)
    check("1f1b", 1, few, (p - 1) * (f + b), np.minimum(few, p - rank))
    check("interleaved-1f1b", v, few, (p - 1) * (f + b), np.minimum(few * v, 2 * (p - 1 - rank) + (v - 1) * group + 1))
    check("looped-bfs", v, few, (p - 1) * (f + b), [few * v] * p)
    check("zb-h1", 1, few, (p - 1) * (f + i - w), p)
    check("interleaved-zb", v, whole, (p - 1) * (f + i - w), p * v)
    check("zb-h2", 1, many, (p - 1) * (f + i - 2 * w), 2 * p - 1, "longest_span")

    folded = simulate(make_schedule("zb-v", p, microbatches=many), **EQUAL)
    assert (folded.longest_span, folded.bubble, max(folded.peak_in_flight)) == (6 * many, p - 1, 2 * p)
    dual = make_schedule("dualpipe-v", p, microbatches=many)
    paired = simulate(dual, **EQUAL, pairs="atomic")
    assert (paired.bubble, max(paired.peak_in_flight)) == ((p - 1) * (3 + 2 - 3), 2 * p + 1)
    assert simulate(dual, **EQUAL).bubble == paired.bubble / 2


def test_results_scale_with_the_unit_and_inputs_stay_as_they_are():
    schedule, forward = make_schedule("1f1b", 2, microbatches=2), np.array([1000.0, 1000.0])
    assert simulate(schedule, forward, [9000, 1000], slowdown=1, recompute=0).makespan == 21000
    assert simulate(schedule, forward / 1e6, [0.009, 0.001]).makespan == pytest.approx(0.021)
    assert forward.tolist() == [1000, 1000]


def test_recomputation_reduction_the_optimizer_and_memory():
    schedule = make_schedule("1f1b", 2, microbatches=4)
    result = simulate(
        schedule,
        1,
        2,
        recompute=1,
        grad_reduce=[1, 10],
        optimizer=[2, 1],
        activation=[3, 5],
        workspace=7,
        resident=[100, 0],
    )
    # Rank 1 ends one backward before rank 0.
    assert (result.makespan, result.step_time) == (5 * 4, 20 - 3 + 10 + 2)
    assert result.peak_memory == [100 + 2 * 3 + 7, 5 + 7]
    split = Schedule.parse("0F0,0I0,0F1,0W0,0I1,0W1")
    assert simulate(split, **EQUAL, activation=10, activation_kept=4).peak_memory == [14]


@pytest.mark.parametrize("name", SCHEDULES)
def test_noise_of_no_size_repeats_the_step_and_stragglers_scale_it(name):
    draw = random.Random(name)
    for _ in range(5):
        schedule = drawn(name, draw)
        times = uneven(schedule, draw) | {
            "grad_reduce": 1,
            "optimizer": 2,
            "pairs": draw.choice(["separate", "atomic"]),
        }
        still = simulate(schedule, **times, noise=Noise(samples=3))
        assert still.samples == pytest.approx([still.step_time] * 3)
        slow = simulate(schedule, **times, noise=Noise(straggler_chance=1, straggler_slowdown=3, samples=2))
        assert slow.samples == pytest.approx([simulate(schedule, **times, slowdown=3).step_time] * 2)


def test_noise_is_seeded_and_has_the_spread_that_was_asked_for():
    chain = make_schedule("gpipe", 1, microbatches=50)
    first, again, other = (simulate(chain, 1, 1, noise=Noise(0.2, samples=2000, seed=seed)) for seed in (1, 1, 2))
    assert first.samples.tolist() == again.samples.tolist() != other.samples.tolist()
    assert (first.samples.mean(), first.samples.std()) == (pytest.approx(100, abs=0.3), pytest.approx(2, rel=0.1))
    stragglers = simulate(chain, 1, 1, noise=Noise(straggler_chance=0.2, samples=1000))
    assert (stragglers.quantile(0.7), stragglers.quantile(0.9)) == (100, 200)


@pytest.mark.parametrize("name", ["zb-search", "zb-v-search"])
def test_a_searched_order_runs_within_its_memory(name):
    draw = random.Random(name)
    for _ in range(12):
        ranks, chunks = (p := draw.randint(2, 4)), p * (2 if name == "zb-v-search" else 1)
        times = {key: [draw.uniform(0.5, 2) for _ in range(chunks)] for key in EQUAL} | {"comm": draw.uniform(0, 0.5)}
        microbatches, limit = draw.randint(1, 10), draw.randint(chunks, 3 * chunks)
        result = simulate(search_schedule(name, ranks, microbatches=microbatches, memory=limit, **times), **times)
        assert max(result.peak_in_flight) <= limit
        named = make_schedule("zb-v" if name == "zb-v-search" else "1f1b", ranks, microbatches=microbatches)
        assert result.makespan <= simulate(named, **times).makespan * (1 + 1e-9)


def test_a_deadlock_names_the_blocked_actions():
    with pytest.raises(
        DeadlockError, match="rank 0 cannot run 0B0 before 1B0; rank 1 cannot run 1F1 before 0F1"
    ) as caught:
        simulate(Schedule.parse(["0F0,0B0,0F1,0B1", "1F1,1F0,1B0,1B1"]), 1, 2)
    assert pickle.loads(pickle.dumps(caught.value)).blocked == {0: ("0B0", "1B0"), 1: ("1F1", "0F1")}


def test_pytorchs_lowered_csv_reads_as_its_compute_actions():
    Path("order.csv").write_bytes(
        "0UNSHARD,0F0,0SEND_F0,,0RECV_B0,0B0,0REDUCE_GRAD\r\n,1RECV_F0,1F0,1B0,1SEND_B0,1RESHARD\r\n".encode(
            "utf-8-sig"
        )
    )
    assert Schedule.load("order.csv") == make_schedule("1f1b", 2, microbatches=1)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("", "no actions"),
        ("0F0,0X0", "Line 1, cell 2: '0X0'"),
        ("0F0,0B0,0F0", "0F0 appears more than once"),
        ("0F0,0F1,0B0", "0B1 is missing"),
        ("0F0,0I0", "0W0 is missing"),
        ("0F0,0B0,0W0", "must not appear"),
        ("0F0\n0B0", "Chunk 0 is on ranks 0 and 1"),
        ("0F999999999", "the limit is 5,000,000"),
    ],
)
def test_a_faulty_order_is_named(rows, message):
    with pytest.raises(UserError, match=message):
        Schedule.parse(rows)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"forward": -1}, "forward is -1"),
        ({"backward": [1, float("nan")]}, r"backward\[1\] is nan"),
        ({"forward": [1, 2, 3]}, "forward has 3 values"),
        ({"comm": [[0, float("inf")], [0, 0]]}, r"comm\[0\]\[1\] is inf"),
        ({"comm": [1, 2]}, "2 by 2"),
        ({"backward": None}, "backward is missing"),
        ({"backward_input": 1}, "backward_weight must be given"),
        ({"send": "blockng"}, "Did you mean 'blocking'"),
    ],
)
def test_a_faulty_time_is_named(changes, message):
    with pytest.raises(UserError, match=message):
        simulate(make_schedule("1f1b", 2, microbatches=2), **{"forward": 1, "backward": 2} | changes)


def test_pictures_hold_every_action_and_keep_a_name_as_text():
    name = "<script>alert(1)</script>&"
    result = simulate(Schedule.parse(make_schedule("zb-v", 2, microbatches=4).rows(), name), **EQUAL, optimizer=1)
    for file in ("a.svg", "a.html", "a.trace.json"):
        result.save(file)
    picture = ElementTree.parse("a.svg")
    titles = [title.text.partition(":")[0] for title in picture.findall(".//{*}title")]
    assert sorted(titles) == sorted([*result.schedule.labels(), "optimizer", "optimizer"])
    assert any(text.text.startswith(name) for text in picture.findall(".//{*}text"))
    page = Path("a.html").read_text(encoding="utf-8")
    assert "<script" not in page and result._repr_html_() in page
    events = json.loads(Path("a.trace.json").read_text(encoding="utf-8"))["traceEvents"]
    spans = {event["name"]: event["ts"] / 1000 for event in events if event["ph"] == "X"}
    assert [spans[label] for label in result.schedule.labels()] == result.start.tolist()


def test_the_search_and_the_planner_take_the_defaults_that_simulate_shows():
    assert checked_times.__kwdefaults__.items() <= (simulate.__kwdefaults__ | {"backward": None}).items()
