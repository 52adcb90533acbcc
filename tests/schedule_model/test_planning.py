"""Costs, the search, and what a plan writes."""

import contextlib
import itertools
import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from schedule_model import SCHEDULES, Device, Layout, Plan, Profile, ShapeCosts, Transformer, UserError, estimate, plan
from schedule_model.costs.base import GIB, LayerCost, columns
from schedule_model.costs.measured import Link
from schedule_model.planning import bounds, megatron
from schedule_model.planning.space import Space
from tests.reference.modern.runs import shape_of

SMALL = ShapeCosts(Transformer(12, 2048, 16, 2048), Device.load("a100-40gb"))


def made_up_profile(seed, layers=9):
    draw = random.Random(seed)

    def layer():
        times = [draw.uniform(1, 9) for _ in range(4)]
        sizes = {name: draw.uniform(0.1, 1) * GIB for name in ("activation_bytes", "kept_bytes", "resident_bytes")}
        return LayerCost(
            *times, optimizer_ms=draw.random(), output_bytes=1e6, gradient_bytes=draw.random() * 1e8, **sizes
        )

    names = [f"layer {number}" for number in range(layers)]
    return Profile("made up", names, {1: [layer() for _ in names]}, Link(0.3, 2.0, 1.0), gap_ms=0.2)


def every_layout(costs, devices, batch, **wanted):
    return [
        replace(division.layout, schedule=name, chunks_per_rank=local)
        for division in Space(costs, devices, batch, {"schedule": SCHEDULES} | wanted, True, True).divisions()
        for name, local in division.orders
    ]


@pytest.mark.parametrize("seed", range(5))
def test_no_bound_is_above_the_simulation(seed):
    costs = [SMALL, *map(made_up_profile, (1, 2, 3)), made_up_shape(random.Random(1))][seed]
    layouts = every_layout(costs, 4, 4 * (seed + 1), micro_batch_size=1)
    assert len(layouts) > 20
    for layout in random.Random(seed).sample(layouts, min(len(layouts), 150)):
        found, uncut = estimate(costs, layout), bounds.Uncut(costs, layout, columns(costs.layers(layout)))
        least = max(
            uncut.times(layout.schedule, layout.chunks_per_rank, GIB)[0], bounds.least_time(layout, found.cut())
        )
        assert least <= found.step_ms * (1 + 1e-9), layout
        assert uncut.least_bytes(layout.schedule) <= found.peak_bytes * (1 + 1e-9), layout


def made_up_shape(draw):
    experts = {"experts": 4, "experts_per_token": 2, "expert_size": 4096, "dense_layers": [0]}
    window = {"window": 512, "full_attention_layers": [1, 3]}
    more = draw.choice([experts, window, experts | {"multi_token_layers": 1}])
    shape = Transformer(draw.choice([6, 7, 8]), 4096, 32, 4096, 32_000, kv_heads=4, attention="flash", **more)
    return ShapeCosts(shape, replace(Device.load("h100-80gb"), devices_per_node=draw.choice([2, 8])))


def by_brute_force(costs, batch):
    """Yield the layouts of four devices without the search's own list of them."""
    for ranks, tensor, context, group, local in itertools.product((1, 2, 4), (1, 2), (1, 2), (1, 2), (1, 2)):
        data, rest = divmod(4, ranks * tensor * context)
        savings = [{}] + [{"gradients": "sharded"}, {"shard_weights": True}] * (ranks == 1)
        amounts = [("none", 0), ("selective", 0), ("full", 0), ("full", 1), ("full", 2)]
        for name, saving, (recompute, layers) in itertools.product(
            SCHEDULES if ranks > 1 else ["1f1b"], savings, amounts
        ):
            if not rest and (local > 1 or not name.startswith(("interleaved", "looped"))):
                sizes = {"context_parallel": context, "expert_parallel": group, "recompute_layers": layers}
                with contextlib.suppress(UserError):
                    layout = Layout(name, ranks, batch, 1, local, data, tensor, recompute, tensor > 1, True, **sizes)
                    yield estimate(costs, replace(layout, overlap=True, **saving))


@pytest.mark.parametrize("seed", range(4))
def test_each_schedules_row_is_its_best_layout(seed):
    draw = random.Random(seed)
    costs, batch = made_up_shape(draw), draw.choice([4, 8, 12])
    everything = list(by_brute_force(costs, batch))
    limit = np.quantile([each.peak_bytes for each in everything], draw.uniform(0.2, 0.7))
    wanted = {"tensor_parallel": [1, 2], "expert_parallel": [1, 2], "chunks_per_rank": [1, 2], "micro_batch_size": 1}
    ranking = plan(costs, 4, batch, memory_gib=limit / GIB, schedule=SCHEDULES, **wanted)
    fitting = [each for each in everything if each.peak_bytes <= limit]
    assert len(fitting) > 50
    for other in fitting:
        rows = [each for each in ranking.plans if each.layout.schedule == other.layout.schedule]
        assert rows[0].step_ms <= other.step_ms * (1 + 1e-9), other
        if not megatron.objection(costs, other.layout):
            runs = next(each for each in ranking.plans if not megatron.objection(costs, each.layout))
            assert runs.step_ms <= other.step_ms * (1 + 1e-9), other
    for row in ranking.plans:
        again = estimate(costs, row.layout)
        assert again.step_ms == pytest.approx(row.step_ms) and again.peak_bytes <= limit * (1 + 1e-9)


def test_a_large_search_finds_the_row_that_a_search_of_that_schedule_finds():
    costs = ShapeCosts(shape_of("llama3-405b", sequence_length=8192), Device.load("h100-80gb"))
    alone = plan(costs, 4096, 1024, schedule="interleaved-1f1b").best
    rows = plan(costs, 4096, 1024, schedule=["1f1b", "interleaved-1f1b", "zb-h1"]).plans
    row = next(each for each in rows if each.layout.schedule == "interleaved-1f1b")
    assert row.step_ms == pytest.approx(alone.step_ms) and row.result.bubble_rate < 0.1


@pytest.mark.parametrize(
    ("costs", "memory_gib"), [(SMALL, 38), (SMALL, 6), (made_up_profile(1), 9), (made_up_profile(2), 14)]
)
def test_the_search_is_no_worse_than_trying_every_layout(costs, memory_gib):
    ranking = plan(costs, 4, 8, memory_gib=memory_gib)
    assert all(each.peak_bytes <= memory_gib * GIB and each.layout.devices == 4 for each in ranking.plans)
    assert [each.step_ms for each in ranking.plans] == pytest.approx(sorted(each.step_ms for each in ranking.plans))
    fitting = [
        each for layout in every_layout(costs, 4, 8) if (each := estimate(costs, layout)).peak_bytes <= memory_gib * GIB
    ]
    assert len(fitting) > 3
    for other in fitting:
        best = min(each.step_ms for each in ranking.plans if each.layout.schedule == other.layout.schedule)
        assert best <= other.step_ms * (1 + 1e-9), other


@pytest.mark.parametrize("seed", range(5))
def test_the_partition_is_close_to_the_best_of_all(seed):
    costs, layout = made_up_profile(seed), Layout("1f1b", 3, 8)
    partitions = [tuple(np.diff([0, *cuts, 9])) for cuts in itertools.combinations(range(1, 9), 2)]
    best = min(estimate(costs, replace(layout, partition=partition)).step_ms for partition in partitions)
    assert plan(costs, 3, 8, ranks=3, schedule="1f1b", recompute="none").best.step_ms <= 1.01 * best


def test_layers_move_off_the_rank_that_holds_most_microbatches():
    layer = LayerCost(1, 2, activation_bytes=GIB)
    costs = Profile("equal", [str(number) for number in range(8)], {1: [layer] * 8}, Link(0, 1, 1))
    options = {"ranks": 2, "schedule": "1f1b", "recompute": "none"}
    assert plan(costs, 2, 8, **options).best.layout.partition == (4, 4)
    assert plan(costs, 2, 8, memory_gib=6, **options).best.layout.partition == (3, 5)
    with pytest.raises(UserError, match=r"fits in 5.0 GiB. The smallest needs at least [68].0 GiB"):
        plan(costs, 2, 8, memory_gib=5, **options)


def test_the_table_says_why_the_others_lost_or_did_not_fit():
    ranking = plan(SMALL, 4, 64, ranks=4, micro_batch_size=1, recompute="none", memory_gib=16)
    rows = {line.split()[1]: line for line in str(ranking).split("\n\n")[0].splitlines()[1:]}
    assert rows[ranking.best.layout.schedule].endswith("fastest")
    assert rows["gpipe"].endswith("does not fit") and rows["1f1b"].endswith("more waiting")
    recomputing = plan(SMALL, 4, 64, ranks=4, micro_batch_size=1, recompute=["none", "full"], memory_gib=38)
    assert any(recomputing.verdict(each).endswith("more recomputation") for each in recomputing.plans)


@pytest.mark.parametrize("costs", [SMALL, made_up_profile(0)])
def test_a_plan_reopens_as_it_was(costs):
    for each in plan(costs, 2, 4, ranks=2).plans:
        each.save("plan.json")
        again = Plan.load("plan.json")
        assert (again.layout, again.schedule, again.step_ms) == (each.layout, each.schedule, each.step_ms)
        assert again.result.peak_memory == each.result.peak_memory


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda stored: stored.update(version=3), "has version 3"),
        (lambda stored: stored["layout"].pop("ranks"), "'layout.ranks' is missing"),
        (lambda stored: stored["chunks"][0]["layers"].pop(), "each of the model's layers once"),
        (lambda stored: stored["orders"].reverse(), "does not place its chunks"),
        (
            lambda stored: stored["costs"]["sizes"][0]["layers"][3].update(forward_ms=-1),
            r"layers\[3\].forward_ms' is -1",
        ),
        (lambda stored: stored["costs"].update(gap_ms=float("nan")), "'costs.gap_ms' is nan"),
    ],
)
def test_a_damaged_plan_is_named(edit, message):
    stored = estimate(made_up_profile(0), Layout("1f1b", 2, 4)).to_dict()
    edit(stored)
    Path("plan.json").write_text(json.dumps(stored), encoding="utf-8")
    with pytest.raises(UserError, match=f"plan.json.*{message}"):
        Plan.load("plan.json")


def test_megatron_flags():
    layout = Layout("interleaved-1f1b", 2, 16, 2, 3, tensor_parallel=2, recompute="selective", sequence_parallel=True)
    assert " ".join(estimate(SMALL, layout).megatron_flags()) == (
        "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --micro-batch-size 2 --global-batch-size 16 "
        "--num-layers-per-virtual-pipeline-stage 2 --recompute-granularity selective --sequence-parallel --bf16 "
        "--attention-backend unfused --num-layers 12 --hidden-size 2048 --ffn-hidden-size 8192 "
        "--num-attention-heads 16 --seq-length 2048 --max-position-embeddings 2048 --vocab-size 51200 --kv-channels 128"
    )
    flags = " ".join(estimate(SMALL, Layout("1f1b", 4, 8, partition=(3, 4, 4, 3))).megatron_flags())
    assert "--pipeline-model-parallel-layout Ett|(t*4|)*2ttL " in flags
    with pytest.raises(UserError, match="does not run zb-v"):
        estimate(SMALL, Layout("zb-v", 2, 8)).megatron_flags()
