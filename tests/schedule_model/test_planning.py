"""Costs, the search, and what a plan writes."""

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
from schedule_model.planning import bounds
from schedule_model.planning.chunking import Chunks
from schedule_model.planning.space import Space

SMALL = ShapeCosts(Transformer(12, 2048, 16, 2048), Device.load("a100-40gb"))
LLAMA_3_8B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "hidden_act": "silu",
}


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
    return Space(costs, devices, batch, {"schedule": SCHEDULES} | wanted, True, True).layouts()


@pytest.mark.parametrize("seed", range(4))
def test_no_bound_is_above_the_simulation(seed):
    costs = made_up_profile(seed) if seed else SMALL
    layouts = every_layout(costs, 4, 4 * (seed + 1), micro_batch_size=1)
    assert len(layouts) > 20
    for layout in layouts:
        found, layers = estimate(costs, layout), columns(costs.layers(layout))
        chunks = Chunks.of(costs, layout, layers, np.cumsum([0, *found.layout.partition]))
        least = max(bounds.least_time_uncut(costs, layout, layers), bounds.least_time(layout, chunks))
        assert least <= found.step_ms * (1 + 1e-9), layout
        assert bounds.least_memory_uncut(layout, layers) <= found.peak_bytes * (1 + 1e-9), layout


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
        (lambda stored: stored.update(version=2), "has version 2"),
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
        "--num-layers-per-virtual-pipeline-stage 2 --recompute-granularity selective --sequence-parallel"
    )
    flags = estimate(SMALL, Layout("1f1b", 4, 8, partition=(3, 4, 4, 3))).megatron_flags()
    assert flags[-2:] == ["--pipeline-model-parallel-layout", "Ett|(t*4|)*2ttL"]
    with pytest.raises(UserError, match="does not run zb-v"):
        estimate(SMALL, Layout("zb-v", 2, 8)).megatron_flags()


def test_a_hugging_face_config_gives_the_shape():
    def read(**changes):
        Path("config.json").write_text(json.dumps(LLAMA_3_8B | changes), encoding="utf-8")
        return Transformer.from_config(".")

    assert read().parameters == pytest.approx(8.03e9, rel=1e-3)
    with pytest.raises(UserError, match="'num_hidden_layers' is missing"):
        read(num_hidden_layers=None)
    with pytest.raises(UserError, match="num_local_experts"):
        read(num_local_experts=8)
