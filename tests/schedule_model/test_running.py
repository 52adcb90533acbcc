"""Profile and verify, in real processes."""

import json
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from schedule_model import (
    SCHEDULES,
    Layout,
    Plan,
    Profile,
    Schedule,
    UserError,
    estimate,
    plan,
    profile,
    split_layers,
    verify,
)
from schedule_model.running.layered import build_model
from schedule_model.running.sources import from_transformers
from tests.helpers import write
from tests.schedule_model import models

FUNCTION = ("--function", f"{models.__file__}:fine_tuned")
QUICK = ("--device", "cpu", "--threads", 1, "--rounds", 1, "--output", "profile.json")
SIZES = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32, "vocab_size": 50}
RECIPES = {
    "classify-demo": ["--model.backbone", "timm/test_resnet", "--model.image_size=32"],
    "regress-demo": ["--model.backbone", "timm/test_resnet", "--model.image_size=32", "--model.mode", "lora"],
    "codec-demo": ["--sequence_length", 800],
    "voice-demo": ["--sequence_length", 20],
}


@pytest.mark.slow
def test_two_ranks_train_as_one_process_does_under_every_schedule(run):
    assert "A transfer takes" in run("schedule", "profile", *FUNCTION, *QUICK, "--micro_batch_size", 2).out
    run("schedule", "plan", "--profile", "profile.json", "--devices", 2, "--global_batch", 20, "--save_all", "plans")
    costs = Profile.load("profile.json")
    estimate(costs, Layout("1f1b", 2, 20, 2, recompute="full")).save("plans/recomputing.json")
    estimate(costs, Layout("1f1b", 2, 2, 2)).save("plans/one-microbatch.json")
    estimate(costs, Layout("1f1b", 1, 20, 2, data_parallel=2)).save("plans/replicas.json")
    estimate(costs, Layout("zb-v", 2, 20, 2, partition=(1, 1, 1, 2))).save("plans/above-frozen-layers.json")
    assert "Add --function" in run("schedule", "verify", "plans", status=1).err

    printed = run("schedule", "verify", "plans", *FUNCTION, "--steps", 2, "--output", "runs.json", "runs.html").out
    runs = json.loads(Path("runs.json").read_text(encoding="utf-8"))["plans"]
    assert {each["layout"]["schedule"] for each in runs} == {*SCHEDULES, "zb-search", "zb-v-search"}
    expected = models.in_one_process(build_model(models.fine_tuned, 2))
    for each in runs:
        assert (each["loss"], each["gradient_norm"]) == pytest.approx(expected, rel=1e-5), each["layout"]
        assert len(each["steps_ms"]) == 2 and f"{each['error']:+.1%}" in printed
    assert Path("runs.html").read_text(encoding="utf-8").count(", measured: step") == len(runs)


@pytest.mark.slow
def test_a_failing_rank_ends_the_others_with_its_reason():
    with pytest.raises(UserError, match=r"Rank 1 failed: KeyError: 'no such block' \(.*models.py, line \d+\)"):
        profile(models.fails_on_the_last_rank, device="cpu", ranks=2, threads=1)


def test_sizes_are_exact_and_the_profile_reopens():
    costs = profile(models.perceptron, [2, 8], device="cpu", ranks=1, threads=1, rounds=1)
    for size, layers in costs.by_size.items():
        # A middle layer saves its input for the product, and its output for the tanh.
        assert (layers[2].output_bytes, layers[2].activation_bytes) == (size * 64, 2 * size * 64)
        assert (layers[2].gradient_bytes, layers[2].resident_bytes) == (17 * 64, 4 * 17 * 64)
    costs.save("profile.json")
    assert Profile.load("profile.json") == costs
    with pytest.raises(UserError, match="no link; give bandwidth"):
        plan(costs, 2, 8)
    assert plan(costs.with_link(10), 2, 8).best.layout.devices == 2

    shuffled = Schedule.parse("0F1,0F0,0B0,0B1")
    with pytest.raises(UserError, match="ascending order"):
        verify(estimate(costs, Layout("1f1b", 1, 4, 2), schedule=shuffled), models.perceptron)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_is_profiled_planned_and_verified(run, recipe):
    run("schedule", "profile", "--config", recipe, *RECIPES[recipe], *QUICK, "--ranks", 1, "--micro_batch_size", 2)
    run("schedule", "plan", "--profile", "profile.json", "--devices", 1, "--global_batch", 4, "--output", "plan.json")
    assert len(Plan.load("plan.json").costs.layer_names) > (3 if recipe == "voice-demo" else 4)  # it has one block
    assert "1f1b" in run("schedule", "verify", "plan.json", "--steps", 1).out

    stored = json.loads(Path("plan.json").read_text(encoding="utf-8"))
    stored["costs"]["model"]["task"]["class_path"] = "planted.Task"
    write(Path("planted.py"), "raise SystemExit('imported')")
    write(Path("plan.json"), json.dumps(stored))
    assert "Give its --config again" in run("schedule", "verify", "plan.json", status=1).err


@pytest.mark.parametrize(
    ("family", "block"),
    [("gpt2", "transformer.h.{}"), ("llama", "model.layers.{}"), ("bert", "bert.encoder.layer.{}.attention")],
)
def test_a_transformers_model_is_cut_between_its_blocks(run, family, block):
    write(Path("config.json"), json.dumps(SIZES | {"model_type": family}))
    run("schedule", "profile", "--transformers", "config.json", "--sequence_length", 8, *QUICK, "--ranks", 1)
    costs = Profile.load("profile.json")
    blocks = [costs.by_size[1][costs.layer_names.index(block.format(number))] for number in range(2)]
    assert all(block.output_bytes == 8 * 16 * 4 for block in blocks)
    assert all(min(block.backward_input_ms, block.backward_weight_ms) > 0 for block in blocks)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no sysconf to tell its memory")
def test_a_model_beyond_the_machines_memory_is_refused_before_it_is_built(run):
    write(Path("config.json"), json.dumps(SIZES | {"model_type": "llama", "hidden_size": 2**20}))
    options = ["--transformers", "config.json", "--sequence_length", 8, *QUICK, "--ranks", 1]
    assert "plan from the model's --shape" in run("schedule", "profile", *options, status=1).err


def test_split_layers_have_the_models_gradients_and_each_weight_once():
    import torchvision

    torch.manual_seed(0)
    model, images = torchvision.models.resnet18(num_classes=3), torch.randn(4, 3, 32, 32)
    layers = split_layers(model, images)
    assert "layer3.1" in layers
    assert sorted(id(w) for layer in layers.values() for w in layer.parameters()) == sorted(map(id, model.parameters()))
    whole, cut = (
        torch.autograd.grad(network(images).square().sum(), list(model.parameters()))
        for network in (model, nn.Sequential(*layers.values()))
    )
    torch.testing.assert_close(cut, whole)


@pytest.mark.real
@pytest.mark.parametrize("model", [["--config", "classify", "--model.image_size", 56], ["--config", "codec-demo"]])
def test_real_networks_run_on_two_ranks(run, model):
    run("schedule", "profile", *model, *QUICK, "--ranks", 1)
    costs = Profile.load("profile.json").with_link(1)
    for name in ("1f1b", "zb-v"):
        estimate(costs, Layout(name, 2, 2)).save(f"plans/{name}.json")
    run("schedule", "verify", "plans", "--steps", 1, "--output", "runs.json")
    plain, split = json.loads(Path("runs.json").read_text(encoding="utf-8"))["plans"]
    assert plain["gradient_norm"] == pytest.approx(split["gradient_norm"], rel=1e-4) and plain["gradient_norm"] > 0


@pytest.mark.gpu
@pytest.mark.real_gpu
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_one_gpu_profiles_and_runs_chunks(precision):
    costs = profile(models.wide, [2048], device="cuda", ranks=1, precision=precision, rounds=3)
    assert costs.memory_bytes and all(layer.forward_ms > 0 for layer in costs.by_size[2048])
    layouts = [Layout("1f1b", 1, 8192, 2048), Layout("interleaved-zb", 1, 8192, 2048, 2), Layout("zb-v", 1, 8192, 2048)]
    expected = models.in_one_process(build_model(models.wide, 2048))
    for check in verify([estimate(costs, layout) for layout in layouts], models.wide, steps=2):
        assert (check.loss, check.gradient_norm) == pytest.approx(
            expected, rel=1e-3 if precision == "32-true" else 0.05
        )
        assert 0.5 < check.plan.peak_bytes / check.peak_bytes[0] < 2


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_one_gpu_runs_a_transformers_model():
    build = partial(from_transformers, SIZES | {"model_type": "llama"}, 8)
    costs = profile(build, [2], device="cuda", ranks=1, rounds=1)
    (check,) = verify(estimate(costs, Layout("interleaved-zb", 1, 4, 2, 2)), build, steps=1)
    assert (check.loss, check.gradient_norm) == pytest.approx(models.in_one_process(build_model(build, 2)), rel=1e-3)


@pytest.mark.gpu
@pytest.mark.real_gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_one_gpu_runs_a_recipe(run, recipe):
    options = ["--device", "cuda", "--ranks", 1, "--precision", "bf16-mixed", "--rounds", 1, "--micro_batch_size", 2]
    run("schedule", "profile", "--config", recipe, *RECIPES[recipe], *options, "--output", "profile.json")
    run("schedule", "plan", "--profile", "profile.json", "--devices", 1, "--global_batch", 4, "--output", "plan.json")
    assert "measured peak" in run("schedule", "verify", "plan.json", "--steps", 1).out
