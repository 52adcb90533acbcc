"""A user's own LightningModule, on real gloo ranks, beside one process."""

import copy
import os
from functools import partial
from types import SimpleNamespace

import lightning
import pytest
import torch
from torch import nn

import lit_tasks
from schedule_model import LayeredModel, split_layers
from tests import ranks
from tests.helpers import differing
from tests.pipeline.parts import Plain, Tied, Watcher, largest_difference, loader, plan_for, trainer_for

CLIPPED = {"max_epochs": 2, "gradient_clip_val": 0.3}


def fit(make, plan, count=21, batch=8, options=CLIPPED, saves=(), resume=None):
    module, watcher = make(), Watcher(*saves)
    trainer = trainer_for(plan, callbacks=[watcher], **options)
    trainer.fit(module, loader(count, batch), loader(12, 5, seed=1), ckpt_path=resume)
    scores = {name: float(value) for name, value in trainer.callback_metrics.items()}
    weights = copy.deepcopy(module.state_dict())
    return SimpleNamespace(weights=weights, scores=scores, validations=module.validations, **vars(watcher))


def fit_each(runs):
    return {name: fit(*arguments) for name, arguments in runs.items()}


class Forked(Plain):
    """Its middle passes on a second tensor that owes nothing to the first, which PyTorch's split backward misses."""

    class Side(nn.Module):
        def __init__(self, block):
            super().__init__()
            self.block, self.offset = block, nn.Parameter(torch.ones(16))

        def forward(self, values):
            return self.block(values), self.offset.square().expand(len(values), -1)

    class Join(nn.Linear):
        def forward(self, values, offsets):
            return super().forward(values * offsets)

    def __init__(self):
        super().__init__()
        self.blocks[3], self.head = self.Side(self.blocks[3]), self.Join(16, 3)

    def forward(self, values):
        for layer in self.chain()[:-1]:
            values = layer(values)
        return self.head(*values)


class Fused(Plain):
    """A fused optimizer reads a gradient in its weight's order in memory, which the split backward does not keep."""

    class Head(nn.Linear):
        def forward(self, values):
            return torch.einsum("bi,oi->bo", values, self.weight) + self.bias

    def __init__(self):
        super().__init__()
        self.head = self.Head(16, 3)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.05, eps=1e-2, fused=True)


class Thawed(Plain):
    def __init__(self):
        super().__init__(frozen=4)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.requires_grad_(True)


class Split(Plain):
    def layered(self, micro_batch_size, length=None):
        model = super().layered(micro_batch_size)
        return LayeredModel(split_layers(self, model.inputs[0]), model.inputs, model.target, model.loss)


class InPlace(Plain):
    """Each block begins by changing its input, in a way that shows if it is done twice."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(16, 16)) for _ in range(4))


class Balanced(Plain):
    """Its blocks attach a loss of their own, as a mixture of experts attaches its router's."""

    class Attach(torch.autograd.Function):
        @staticmethod
        def forward(ctx, values, extra):
            return values.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient, torch.ones(())

    class Block(nn.Module):
        def __init__(self, body):
            super().__init__()
            self.body, self.router = body, nn.Linear(16, 4)

        def forward(self, values):
            return Balanced.Attach.apply(self.body(values), self.router(values).softmax(-1).square().mean())

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(map(self.Block, self.blocks))


# Each has a module, a schedule, more of the layout, and the Trainer's options.
CASES = {
    "1f1b": (Plain, "1f1b", {}, CLIPPED),
    "interleaved": (Plain, "interleaved-1f1b", {"chunks_per_rank": 2}, CLIPPED),
    "zero bubble": (Plain, "zb-h1", {}, CLIPPED),
    "zero bubble in a V": (Plain, "zb-v", {}, CLIPPED),
    "DualPipeV": (Plain, "dualpipe-v", {}, CLIPPED),
    "not clipped": (Plain, "1f1b", {}, {"max_epochs": 2}),
    "clipped by value": (Plain, "gpipe", {}, CLIPPED | {"gradient_clip_algorithm": "value", "gradient_clip_val": 0.02}),
    "accumulated": (Plain, "zb-h1", {}, {"max_epochs": 2, "accumulate_grad_batches": 2}),
    "recomputed": (Plain, "1f1b", {"recompute": "full"}, CLIPPED),
    "a frozen rank": (partial(Plain, frozen=4), "zb-h1", {"partition": (3, 3)}, CLIPPED),
    "thawed on the way": (Thawed, "zb-h1", {"partition": (3, 3)}, CLIPPED),
    "two tensors": (Forked, "zb-v", {"partition": (2, 2, 1, 1)}, CLIPPED),
    "a fused optimizer": (Fused, "zb-h1", {}, CLIPPED),
    "tied on one rank": (Tied, "zb-v", {}, CLIPPED),
    "in place": (InPlace, "zb-h1", {}, CLIPPED),
    "in place and recomputed": (InPlace, "1f1b", {"recompute": "full"}, CLIPPED),
    "a loss inside a layer": (Balanced, "1f1b", {}, {"max_epochs": 2, "accumulate_grad_batches": 2}),
    "a loss inside a layer, split": (Balanced, "zb-v", {}, CLIPPED),
    "split automatically": (Split, "zb-h1", {}, CLIPPED),
}


def samples_for(make):
    """A layer's own loss cannot tell padding from samples, so its short batch ends with a whole microbatch."""
    return 22 if make is Balanced else 21


@pytest.fixture(scope="module")
def pipelined():
    runs = {
        name: (make, plan_for(partial(make), schedule, **layout), samples_for(make), 8, options)
        for name, (make, schedule, layout, options) in CASES.items()
    }
    return ranks.call(fit_each, runs)


@pytest.mark.parametrize("name", CASES)
def test_weights_and_scores_match_one_process(pipelined, name):
    make, _, _, options = CASES[name]
    alone = fit(make, None, samples_for(make), options=options)
    assert largest_difference(alone.weights, make().state_dict()) > 0.01
    for rank in pipelined:
        assert largest_difference(rank[name].weights, alone.weights) < 1e-5
        assert rank[name].scores == pytest.approx(alone.scores, abs=1e-5)
        assert rank[name].validations == alone.validations


def test_the_clipping_that_is_compared_has_an_effect(pipelined):
    assert largest_difference(pipelined[0]["1f1b"].weights, pipelined[0]["not clipped"].weights) > 0.01


def test_a_rank_holds_only_its_own_weights_and_their_optimizer_state(pipelined):
    first, second = (rank["interleaved"] for rank in pipelined)
    assert first.held == first.optimized and second.held == second.optimized
    assert "embed.weight" in first.held and "head.weight" in second.held
    assert sorted([*first.held, *second.held]) == sorted(first.weights)


def test_batch_norm_sees_each_microbatch_once_and_no_empty_one():
    make = partial(Plain, norm="batch")
    plans = {name: plan_for(make, batch=16, micro=4, recompute=name) for name in ("none", "full")}
    whole = {name: (make, plan, 32, 16) for name, plan in plans.items()}
    runs = ranks.call(fit_each, whole | {"short": (make, plans["none"], 21, 16)})[0]
    accumulated = fit(make, None, 32, 4, CLIPPED | {"accumulate_grad_batches": 4})
    for name in whole:
        assert largest_difference(runs[name].weights, accumulated.weights) < 1e-5
    assert runs["short"].weights["blocks.3.1.num_batches_tracked"] == 2 * (4 + 2)


def test_checkpoints_pass_between_pipelines_and_one_process(tmp_path):
    make, one, two = partial(Plain), tmp_path / "one.ckpt", tmp_path / "two.ckpt"
    unbroken = fit(make, None, saves=[(3, one)])
    other_start = partial(Plain, seed=1)
    runs = {
        "saves": (make, plan_for(make, "zb-v"), 21, 8, CLIPPED, [(3, two)]),
        "resumes": (other_start, plan_for(make, "1f1b"), 21, 8, CLIPPED, [], one),
    }
    resumed = [rank["resumes"] for rank in ranks.call(fit_each, runs)]
    ours, theirs = (torch.load(path, weights_only=True) for path in (two, one))
    assert ours.keys() == theirs.keys()
    torch.testing.assert_close(ours["optimizer_states"][0]["state"], theirs["optimizer_states"][0]["state"])
    for run in (*resumed, fit(other_start, None, resume=two)):
        assert largest_difference(run.weights, unbroken.weights) < 1e-5
    assert not resumed[0].optimized & resumed[1].optimized


def fit_a_replica(plan):
    """Each replica starts from other weights, and takes every second sample."""
    rank = int(os.environ["RANK"])
    module, trainer = Plain(seed=rank // 2), trainer_for(plan, accumulate_grad_batches=2, **CLIPPED)
    loaders = [loader(22, 4), loader(12, 6, seed=1)]
    for each in loaders:
        each.dataset.tensors = tuple(tensor[rank // 2 :: 2] for tensor in each.dataset.tensors)
    trainer.fit(module, *loaders)
    return module.state_dict(), module.validations, float(trainer.callback_metrics["seen"])


def test_replicas_match_one_process_on_the_global_batch():
    alone = fit(Plain, None, 22, options=CLIPPED | {"accumulate_grad_batches": 2})
    for weights, validations, seen in ranks.call(fit_a_replica, plan_for(partial(Plain), data_parallel=2), ranks=4):
        assert largest_difference(weights, alone.weights) < 1e-5
        assert (validations, seen) == (alone.validations, 12)


class Summarised(Plain):
    def __init__(self):
        super().__init__(dropout=0.2)
        self.example_input_array = torch.zeros(1, 6)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)


def use_a_stock_trainer(plan):
    module, held_out = Summarised(), loader(12, 5, seed=1)
    strategy = lit_tasks.PipelineStrategy(plan)
    trainer = lightning.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=2, logger=False)
    trainer.fit(module, loader(21, 8), held_out)
    trainer.save_checkpoint("after.ckpt")
    (scores,) = trainer.test(module, held_out)
    return module.state_dict(), scores["test_loss"], trainer.checkpoint_callback.best_model_path


def test_a_stock_trainers_summary_checkpoints_and_test_work():
    weights, loss, saved = ranks.call(use_a_stock_trainer, plan_for(partial(Summarised), "zb-h1"))[0]
    for path in (saved, "after.ckpt"):
        module = Summarised.load_from_checkpoint(path).eval()
        assert not differing(module.state_dict(), weights)
        assert len(torch.load(path, weights_only=True)["optimizer_states"][0]["state"]) == len(weights)
    inputs, target = loader(12, 5, seed=1).dataset.tensors
    assert loss == pytest.approx(nn.functional.cross_entropy(module(inputs), target).item(), abs=1e-6)


def fit_in_forked_ranks(plan):
    module, strategy = Plain(), lit_tasks.PipelineStrategy(plan, start_method="fork")
    trainer_for(plan, strategy=strategy, **CLIPPED).fit(module, loader(21, 8))
    return module.state_dict()


@pytest.mark.slow
def test_a_notebook_gets_the_whole_model_back():
    (weights,) = ranks.call(fit_in_forked_ranks, plan_for(partial(Plain)), ranks=1)
    assert largest_difference(weights, fit(Plain, None).weights) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_bf16_rounds_as_in_one_process(precision):
    """With one microbatch a step, nothing is summed in another order."""
    options = {"max_epochs": 2, "precision": precision}
    run = ranks.call(fit, Plain, plan_for(partial(Plain), "zb-h1", micro=8), 16, 8, options)[0]
    assert largest_difference(run.weights, fit(Plain, None, 16, 8, options).weights) < 1e-5
    assert largest_difference(run.weights, fit(Plain, None, 16, 8, {"max_epochs": 2}).weights) > 1e-4
