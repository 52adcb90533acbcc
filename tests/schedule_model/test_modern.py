"""Experts, long contexts, 8 bits and sharding: against published runs, by hand, and through the command."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from schedule_model import (
    Device,
    Layout,
    Plan,
    Profile,
    ShapeCosts,
    UserError,
    calibrate,
    estimate,
    plan,
    read_mindspeed,
)
from schedule_model.costs.base import GIB
from tests.helpers import write
from tests.reference.modern.runs import FOLDER, RUNS, TIMED, shape_of
from tests.schedule_model.test_command import MODULES

H100 = Device.load("h100-80gb")
B200 = {"tflops": 2250, "memory_gib": 180, "memory_bandwidth": 7700, "link_bandwidth": 900, "network_bandwidth": 50}


def costs_of(model, length=4096, device=H100, **changes):
    return ShapeCosts(shape_of(model, sequence_length=length, **changes), device)


def named(model):
    return f"--shape {shlex.quote(str(FOLDER / 'shapes' / f'{model}.json'))}"


@pytest.fixture
def schedule(run):
    return lambda line, status=0: run("schedule", *shlex.split(line), status=status)


def test_published_steps_are_predicted():
    plans, steps = [run.plan() for run in TIMED], np.array([1000 * run.row["step_s"] for run in TIMED])
    errors = np.abs([each.step_ms for each in plans] / steps - 1)
    fine = np.array([run.row["group"] == "fine-moe" for run in TIMED])
    assert len(errors) == 63 and errors.mean() < 0.075 and errors[fine].mean() < 0.11
    low, high = np.array([each.step_range_ms for each in plans]).T
    assert np.mean((low <= steps) & (steps <= high)) > 0.85


def test_published_memory_is_predicted():
    measured = [run for run in RUNS if "peak_allocated_gib" in run.row]
    errors = np.abs([run.plan().peak_bytes / GIB / run.row["peak_allocated_gib"] - 1 for run in measured])
    assert len(errors) == 16 and errors.max() < 0.05
    too_large = {run.row["id"]: run for run in TIMED if (found := run.plan()).peak_bytes > found.costs.memory_bytes}
    # Their sources do not say what they recomputed.
    assert list(too_large) == ["r30", "r51"]
    for run in too_large.values():
        found = run.plan(recompute="full")
        assert "recompute" in run.row["assumed"] and found.peak_bytes < found.costs.memory_bytes


def test_what_each_way_of_sharding_holds():
    costs, weights = costs_of("llama3-8b"), shape_of("llama3-8b").parameters

    def each_weight(**options):
        layout = Layout("1f1b", 1, 8, data_parallel=4, context_parallel=2, **options)
        return estimate(costs, layout).result.memory.resident[0] / weights

    assert each_weight() == pytest.approx(18)
    assert each_weight(shard_optimizer=True) == pytest.approx(6 + 12 / 8)
    assert each_weight(shard_optimizer=True, gradients="bf16") == pytest.approx(4 + 12 / 8)
    assert each_weight(gradients="sharded") == pytest.approx(2 + 16 / 8)
    assert each_weight(shard_weights=True) == pytest.approx(18 / 8)


def test_expert_ranks_divide_only_the_routed_experts():
    costs, routed = costs_of("qwen3-30b-a3b"), 48 * 128 * 3 * 2048 * 768
    held = estimate(costs, Layout("1f1b", 1, 8, data_parallel=8, expert_parallel=8)).result.memory.resident[0]
    assert held == pytest.approx(18 * (costs.shape.parameters - routed * 7 / 8))


def test_a_window_saves_the_scores_that_it_masks():
    windowed, layout = costs_of("gemma3-27b", 131_072), Layout("1f1b", 1, 1, tensor_parallel=8)
    whole = ShapeCosts(replace(windowed.shape, window=0), H100)
    saved = 52 * 3.5 * 2 * 131_072 * (65_536 - 1020) * 32 * 256 / 8 / (989e9 * H100.attention_efficiency)
    assert estimate(whole, layout).step_ms - estimate(windowed, layout).step_ms == pytest.approx(saved, rel=0.01)


def test_only_paired_microbatches_hide_the_all_to_all():
    costs = costs_of("deepseek-v3", device=Device.load("h800-80gb"))

    def busy(schedule, **options):
        layout = Layout(schedule, 8, 4096, 1, 2, 64, expert_parallel=64, **options)
        return sum(estimate(costs, layout).result.busy)

    assert busy("zb-v", overlap=True) == busy("zb-v") == pytest.approx(busy("dualpipe-v"))
    assert busy("dualpipe-v", overlap=True) == pytest.approx(busy("interleaved-1f1b", overlap=True))
    assert busy("dualpipe-v", overlap=True) < 0.8 * busy("dualpipe-v")


def test_the_search_recomputes_the_fewest_layers_that_fit():
    costs, layout = costs_of("llama3-8b", 8192), Layout("1f1b", 1, 1, recompute="full")
    none, some, whole = (
        estimate(costs, replace(layout, **more)) for more in ({"recompute": "none"}, {"recompute_layers": 8}, {})
    )
    assert some.step_ms == pytest.approx(0.75 * none.step_ms + 0.25 * whole.step_ms)
    best = plan(costs, 1, 1, memory_gib=some.peak_bytes / GIB + 0.1).best
    assert best.layout.recompute_layers == 8
    assert "--recompute-method block --recompute-num-layers 8" in " ".join(best.megatron_flags())


def test_a_long_context_is_divided_or_its_bubble_explained():
    costs, options = costs_of("llama3-405b", 131_072), {"schedule": "interleaved-1f1b", "tensor_parallel": 8}
    ranking = plan(costs, 16_384, 128, **options)
    assert ranking.best.layout.context_parallel >= 16 and 11e3 < ranking.best.step_ms < 15e3
    assert "would help" not in str(ranking)
    assert "more context_parallel" in " ".join(str(plan(costs, 16_384, 128, context_parallel=1, **options)).split())


def test_a_plan_for_experts_gives_figures_flags_and_a_named_page(schedule):
    line = f"plan {named('qwen3-30b-a3b')} --sequence_length 4096 --hardware h100-80gb --devices 16 --global_batch 64"
    line += " --precision fp8 --schedule interleaved-1f1b --ranks 2 --expert_parallel 8 --chunks_per_rank 2"
    printed = schedule(f"{line} --output plan.json a.txt a.torchtitan.txt a.html").out
    chosen, (megatron, titan, page) = (
        Plan.load("plan.json"),
        (Path(name).read_text(encoding="utf-8") for name in ("a.txt", "a.torchtitan.txt", "a.html")),
    )
    assert chosen.tokens_per_second == pytest.approx(64 * 4096 / 16 / chosen.step_ms * 1000)
    # 3.04B weights work on a token, and the causal half of attention in 48 layers.
    assert chosen.mfu == pytest.approx(chosen.tokens_per_second * 6 * (3.042e9 + 48 * 4096**2) / 989e12, rel=1e-3)
    assert f"{chosen.tokens_per_second:,.0f} tokens a second" in printed and "runs of mixtures of experts" in printed
    for flag in ("--bf16", "--fp8-format hybrid", "--expert-model-parallel-size 8", "--expert-tensor-parallel-size 1"):
        assert flag in megatron
    assert "--overlap-moe-expert-parallel-comm" in megatron and "--attention-backend flash" in megatron
    assert "expert_parallel_degree 8" in titan and "schedule Interleaved1F1B" in titan and titan in printed
    assert "qwen3-30b-a3b: 30.5B parameters" in page and "expert_parallel 8" in page


def test_simulate_says_what_would_fit(schedule):
    line = f"simulate {named('llama3-8b')} --sequence_length 8192 --hardware h100-80gb --schedule 1f1b --ranks 1"
    line += " --global_batch 8 --data_parallel 8 --shard_optimizer"
    assert "It would with --gradients bf16" in schedule(line).out
    assert "This is tight" in schedule(f"{line} --gradients bf16").out
    assert "This " not in schedule(f"{line} --shard_weights").out
    figures = json.loads(schedule(f"{line} --json").out)
    assert figures["tokens_per_second"] == pytest.approx(8192e3 / figures["step_time"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--expert_parallel 3 --data_parallel 3", "does not divide the 128 experts"),
        ("--expert_parallel 2", "does not divide the 1 devices"),
        ("--context_parallel 3", "needs a sequence_length that 6 divides"),
        ("--precision fp8 --hardware a100-80gb", "no 8-bit products"),
        ("--recompute none --recompute_layers 2", "recompute_layers needs recompute to be 'full'"),
    ],
)
def test_an_impossible_layout_is_named(schedule, options, message):
    line = f"simulate {named('qwen3-30b-a3b')} --hardware h100-80gb --schedule 1f1b --ranks 1 --global_batch 3"
    assert message in schedule(f"{line} {options}", status=1).err


def test_a_device_with_another_generations_efficiencies_gets_a_warning(caplog):
    def step(**more):
        caplog.clear()
        write(Path("b200.json"), json.dumps(B200 | more))
        return estimate(costs_of("llama3-8b", device=Device.load("b200.json")), Layout("1f1b", 1, 1))

    assert step().step_range_ms is None and "the A100" in caplog.text
    assert step(generation="hopper") and "the H100" in caplog.text
    own = step(generation="blackwell")
    assert not caplog.text
    assert own.step_ms == estimate(costs_of("llama3-8b", device=Device.load("b200-180gb")), own.layout).step_ms


def test_calibrating_on_a_few_runs_predicts_the_others(schedule):
    write(Path("b200.json"), json.dumps(B200))
    dense = [run for run in TIMED[:16] if run.row["model"] == "llama3-70b"]
    given = [run for run in dense if run.row["id"] in ("r01", "r04", "r16")]
    keys = ["schedule", "ranks", "global_batch", "sequence_length", "sequence_parallel", "shard_optimizer", "step_s"]
    keys += ["tensor_parallel", "context_parallel", "data_parallel"]
    shape = {"shape": str(FOLDER / "shapes" / "llama3-70b.json"), "layers": 12}
    runs = [shape | {key: run.row[key] for key in keys} for run in given]
    write(Path("runs.json"), json.dumps({"runs": runs}))
    assert "error after" in schedule("calibrate runs.json --hardware b200.json --output ours.json").out
    others = [run for run in dense if run not in given]

    def worst(device):
        steps = [estimate(ShapeCosts((old := run.plan()).costs.shape, device), old.layout).step_ms for run in others]
        return max(abs(step / 1000 / run.row["step_s"] - 1) for step, run in zip(steps, others, strict=True))

    assert worst(Device.load("ours.json")) < 0.1 < 0.3 < worst(Device.load("b200.json"))
    write(Path("runs.json"), json.dumps({"runs": [runs[0], runs[1] | {"tensor_paralel": 2}]}))
    assert "runs.json, run 2" in schedule("calibrate runs.json --hardware b200.json --output ours.json", 1).err
    with pytest.raises(UserError, match="all on the same device"):
        calibrate([(TIMED[0].plan(), 1.0), (TIMED[20].plan(), 1.0)])


@pytest.mark.parametrize(
    ("sizes", "replicas", "flags"),
    [
        ("CP4_UP1_MBS1_VPNone_EPNone", 8, "--context-parallel-size 4"),
        ("CP1_UP4_MBS1_VPNone_EP8", 8, "--expert-model-parallel-size 8 --cp-comm-type a2a"),
        ("CP4_UP2_MBS1_VPNone_EPNone", 4, "a2a+p2p --hierarchical-context-parallel-sizes 2 4"),
    ],
)
def test_every_size_in_a_mindspeed_name_counts(sizes, replicas, flags):
    write(path := Path(f"PP1_TP2_DP1_{sizes}_node0_MODULE.json"), json.dumps(MODULES))
    read_mindspeed(path, 32, 4096, 32_768).save("profile.json")
    best = plan(Profile.load("profile.json"), 64, 256, ranks=1).best
    assert best.layout.data_parallel == replicas and flags in " ".join(best.megatron_flags())
    with pytest.raises(UserError, match="has PP2"):
        read_mindspeed(path.rename(path.name.replace("PP1", "PP2")), 32, 4096, 32_768)
