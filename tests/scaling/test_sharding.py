"""FSDP2 must train as data parallelism does, and leave the same files."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader

import lit_tasks
from datamodules import ImageFolderDataModule
from lit_tasks.distributed import is_sharded, own_part
from lit_tasks.voice.files import read_weights
from tests import ranks
from tests.codec.parts import tiny
from tests.helpers import checkpoint, classifier, differing, metrics, trainer
from tests.scaling.test_survival import stopped
from tests.scaling.workloads import final_weights, in_folder

SHARDED = "--trainer.strategy=fsdp"
VIT = ["--model.backbone=timm/test_vit", "--model.optimizer=sgd"]
CASES = {
    # At 32 pixels the last batch norm sees two values, which magnifies rounding.
    "batch norm": ("classify", ["--model.optimizer=sgd", "--trainer.gradient_clip_val=0.5", "--model.image_size=64"]),
    "refining": ("classify", [*VIT, "--model.mode=auto", "--trainer.accumulate_grad_batches=2"]),
    "adapters": ("regress", VIT),
    "voice": ("voice", ["--model.gradient_checkpointing=true", "--trainer.log_every_n_steps=1"]),
    "whole voice": ("voice", ["--model.mode=all", "--model.lr=1e-4", "--trainer.log_every_n_steps=1"]),
}
QUICK = {"voice"}


@pytest.mark.parametrize("case", [pytest.param(c, marks=() if c in QUICK else pytest.mark.slow) for c in CASES])
def test_a_sharded_run_stops_resumes_and_ends_as_a_data_parallel_one(run, commands, case):
    fit = [*commands(CASES[case][0]), *CASES[case][1], "--trainer.max_epochs=2"]
    ranks.command(*fit, *in_folder("plain"))
    said = stopped([*fit, SHARDED, *in_folder("run")], step=2)[0].err
    assert int(said.partition("% of the")[0].rpartition("\n")[2]) > 20
    ranks.command(*fit, SHARDED, *in_folder("run"))
    ours, plain = checkpoint("run"), checkpoint("plain")
    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(ours["state_dict"], plain["state_dict"], **close)
    torch.testing.assert_close(ours["optimizer_states"][0]["state"], plain["optimizer_states"][0]["state"], **close)
    torch.testing.assert_close(final_weights("run"), final_weights("plain"), **close)
    assert not differing(final_weights("run", 0), final_weights("run", 1))
    assert metrics("run") == pytest.approx(metrics("plain"), rel=1e-3)
    run("export", "--ckpt_path=run/checkpoints/best.ckpt", "--format=safetensors", "--output=exported")
    if case == "voice":
        ours, plain = (read_weights(max(Path(folder).glob("SoVITS*/*_e2_*"))) for folder in ("run", "plain"))
        torch.testing.assert_close(ours["weight"], plain["weight"], atol=1e-3, rtol=1e-3)


class Held(lit_tasks.ImageClassifier):
    def on_train_batch_end(self, *arguments):
        super().on_train_batch_end(*arguments)
        self.held = sum(own_part(each).numel() for each in self.parameters())


def fits_sharded(root):
    task = Held("timm/test_vit", pretrained=False, image_size=32)
    loop = trainer(devices=2, strategy=ModelParallelStrategy(), max_epochs=1, precision="bf16-mixed")
    loop.fit(task, ImageFolderDataModule(root))
    assert not any(map(is_sharded, task.parameters()))
    scores = loop.validate(task, ImageFolderDataModule(root), verbose=False)[0]
    assert scores["val/loss"] == pytest.approx(task.history[-1]["val/loss"], rel=1e-2)
    return task.held / sum(each.numel() for each in task.parameters())


def test_a_stock_strategy_halves_the_weights_and_gives_the_task_back_whole(colours):
    assert all(0.5 <= share < 0.55 for share in ranks.call(fits_sharded, colours))


def refusal(task, options):
    with pytest.raises(lit_tasks.UserError) as refused:
        trainer(devices=2, strategy=ModelParallelStrategy(**options)).fit(task(), DataLoader([0]))
    return str(refused.value)


@pytest.mark.parametrize(
    ("task", "options", "said"),
    [(tiny, {}, "A Codec cannot be sharded"), (classifier, {"tensor_parallel_size": 2}, "no tensor parallelism")],
)
def test_what_cannot_be_sharded_is_refused(task, options, said):
    assert all(said in message for message in ranks.call(refusal, task, options))
