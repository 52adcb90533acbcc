"""The image tasks in a pipeline, on real gloo ranks, beside one process."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import lightning
import pytest
import timm
import torch

import datamodules
import lit_tasks
from tests import ranks
from tests.helpers import classifier, differing, regressor, rows_of, tiny_dinov2, write
from tests.pipeline.parts import VIT, Watcher, largest_difference, plan_for, trainer_for

CLIPPED = {"max_epochs": 2, "gradient_clip_val": 0.5}


class SaveAtTheEnd(lightning.Callback):
    def on_train_end(self, trainer, task):
        trainer.save_checkpoint("end.ckpt")


def fit(make, source, plan, batch=8, options=CLIPPED, saves=(), resume=None):
    task, watcher = make(), Watcher(*saves)
    kind = datamodules.ImageFolderDataModule if source.is_dir() else datamodules.ImageTableDataModule
    trainer = trainer_for(plan, callbacks=[watcher, SaveAtTheEnd()], **options)
    trainer.fit(task, kind(source, batch_size=batch), ckpt_path=resume)
    # The task ends with its best weights, which may be the probe's. The checkpoint has the last ones too.
    saved = torch.load("end.ckpt", weights_only=True)
    versions = {"final": task.state_dict(), "saved": saved["state_dict"]} | saved["lit_tasks"]["shadows"]["weights"]
    weights = {f"{role}/{name}": value.clone() for role, own in versions.items() for name, value in own.items()}
    return SimpleNamespace(weights=weights, history=task.history, **vars(watcher))


def fit_each(runs):
    return {name: fit(*arguments) for name, arguments in runs.items()}


def assert_alike(run, alone):
    assert largest_difference(run.weights, alone.weights) < 1e-5
    assert len(run.history) == len(alone.history) > 0
    for ours, theirs in zip(run.history, alone.history, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5)


@pytest.mark.slow
def test_a_classifier_matches_one_process_under_three_schedules(colours):
    make = partial(classifier, **VIT | {"lr": 0.5}, mixup=0.4, label_smoothing=0.1, balance_classes=True)
    plans = {
        "1f1b": plan_for(make, "1f1b"),
        "interleaved": plan_for(make, "interleaved-1f1b", chunks_per_rank=2),
        "zero bubble": plan_for(make, "zb-h1"),
    }
    first, second = ranks.call(fit_each, {name: (make, colours, plan) for name, plan in plans.items()})
    alone = fit(make, colours, None)
    untrained = fit(partial(make, lr=0.0), colours, None, options={"max_steps": 1})
    assert largest_difference(alone.weights, untrained.weights) > 0.01
    for name in plans:
        assert_alike(first[name], alone)
        assert not differing(first[name].weights, second[name].weights)
        # The class token and the positions are read between the layers, so both ranks keep them.
        assert {key.rpartition(".")[2] for key in first[name].held & second[name].held} == {"cls_token", "pos_embed"}
        assert not first[name].optimized & second[name].optimized


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    path = tmp_path_factory.mktemp("pretrained") / "vit.pth"
    torch.manual_seed(1)
    torch.save(timm.create_model("test_vit", img_size=32).state_dict(), path)
    return VIT | {"backbone_weights": str(path)}


@pytest.mark.slow
def test_each_mode_matches_one_process(colours, levels, pretrained):
    three = {"max_epochs": 3}
    cases = {
        "auto": (partial(regressor, **pretrained | {"lr": 1e-3}, ema_decay=0.9), levels, "zb-v", three),
        "lora": (partial(regressor, **pretrained | {"lr": 1e-3}, mode="lora"), levels, "interleaved-zb", three),
        "probe": (partial(classifier, **pretrained | {"lr": None}, mode="probe"), colours, "1f1b", three),
        "accumulated": (partial(regressor, **VIT), levels, "1f1b", CLIPPED | {"accumulate_grad_batches": 2}),
    }
    runs = {name: (make, data, plan_for(make, kind), 8, options) for name, (make, data, kind, options) in cases.items()}
    # Of 21 photos in batches of 4, the one left over joins the batch before it, which then outgrows the plan's.
    runs["a long last batch"] = (make := partial(classifier, **VIT), colours, plan_for(make, batch=4), 4, CLIPPED)
    pipelined = ranks.call(fit_each, runs)
    for name, (make, data, _, batch, options) in runs.items():
        alone = fit(make, data, None, batch, options)
        for rank in pipelined:
            assert_alike(rank[name], alone)


@pytest.mark.slow
def test_replicas_share_out_the_photos(levels, pretrained):
    # 24 training photos, which the replicas share without repeating any.
    rows = (
        f"{levels.parent / r['image']},{r['level']},{'train' if n % 5 else 'val'}\n"
        for n, r in enumerate(rows_of(levels))
    )
    levels = write(Path("split.csv").absolute(), "image,level,split\n" + "".join(rows))
    make = partial(regressor, **pretrained | {"lr": 1e-3})
    alone = fit(make, levels, None)
    for rank in ranks.call(fit, make, levels, plan_for(make, "zb-h1", data_parallel=2), 4, ranks=4):
        assert_alike(rank, alone)


@pytest.mark.slow
def test_a_pipeline_leaves_out_the_default_extras(levels):
    make = partial(regressor, backbone=str(Path(tiny_dinov2("tiny")).absolute()), pretrained=True)
    plan = plan_for(make)
    runs = {"default": (make, levels, plan), "none": (partial(make, extra_features=[]), levels, plan)}
    for rank in ranks.call(fit_each, runs):
        assert not differing(rank["default"].weights, rank["none"].weights)


def resume_at_each(make, source, plan, options, steps, folder):
    saves = [(step, folder / f"{step}.ckpt") for step in steps]
    unbroken = fit(make, source, plan, 8, options, saves)
    return unbroken, [fit(make, source, plan, 8, options, resume=path) for _, path in saves]


def test_a_run_resumed_in_mid_epoch_is_the_unbroken_one(colours, tmp_path):
    """It has batch norm, Mixup, a running average and AdamW."""
    make = partial(classifier, mixup=0.4, ema_decay=0.9)
    plan = plan_for(make, "zb-v", micro=4)
    for unbroken, (resumed,) in ranks.call(resume_at_each, make, colours, plan, CLIPPED, [4], tmp_path):
        assert not differing(resumed.weights, unbroken.weights)
        assert resumed.history == unbroken.history


@pytest.mark.slow
def test_the_probe_and_the_refinement_resume_with_or_without_a_pipeline(levels, pretrained, tmp_path):
    make, options = partial(regressor, **pretrained | {"lr": 1e-3}, ema_decay=0.9), {"max_epochs": 3}
    unbroken, resumed = ranks.call(resume_at_each, make, levels, plan_for(make), options, [2, 5], tmp_path)[0]
    for run, step in zip(resumed, (2, 5), strict=True):
        assert not differing(run.weights, unbroken.weights)
        assert_alike(fit(make, levels, None, 8, options, resume=tmp_path / f"{step}.ckpt"), unbroken)
    assert lit_tasks.load(tmp_path / "5.ckpt")(torch.rand(1, 3, 32, 32)).isfinite().all()
