"""What a pipeline cannot do is named before any training. Most of it shows with a plan for one device."""

from dataclasses import replace
from functools import partial

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

import datamodules
import lit_tasks
import schedule_model as sm
from lit_tasks import UserError
from tests import ranks
from tests.helpers import classifier
from tests.pipeline.parts import VIT, Plain, Tied, loader, plan_for, trainer_for


@pytest.fixture(autouse=True)
def no_group_is_left():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def plan():
    return plan_for(partial(Plain), ranks=1)


def changed(**attributes):
    return type("Changed", (Plain,), attributes)()


def doubled(self, batch, batch_idx):
    return Plain.training_step(self, (batch[0] * 2, batch[1]), batch_idx)


def penalised(self, batch, batch_idx):
    return Plain.training_step(self, batch, batch_idx) + 1e-9 * self.head.weight.square().sum()


class OwnStep(lit_tasks.ImageClassifier):
    def training_step(self, batch, batch_idx):
        return 2 * super().training_step(batch, batch_idx)


def wider():
    module = Plain()
    module.blocks[1] = nn.Sequential(nn.Linear(16, 64), nn.Linear(64, 16))
    return module


def manual():
    module = Plain()
    module.automatic_optimization = False
    return module


def averaged_over_the_batch():
    module = Plain()
    module.head.forward = lambda values: values.mean(0)
    return module


MODULES = {
    "no method `layered": lambda: changed(layered=None),
    "manual optimization": manual,
    "runs the backward itself": lambda: changed(backward=lambda self, loss: loss.backward()),
    "another model. It has 6 layers .* this one has 5": lambda: changed(chain=lambda self: Plain.chain(self)[1:]),
    "another model: its layer '2:Sequential'": wider,
    "the module's own layers": lambda: changed(chain=lambda self: Plain().chain()),
    "must agree": lambda: changed(training_step=doubled),
    "uses 'head.weight' outside the layers": lambda: changed(training_step=penalised),
    "training_step failed .* batches of": lambda: changed(training_step=lambda self, batch: batch["image"]),
    "a row for every sample": averaged_over_the_batch,
    "replaces the task's training_step": OwnStep,
    "LBFGS": lambda: changed(configure_optimizers=lambda self: torch.optim.LBFGS(self.parameters())),
}


@pytest.mark.parametrize("message", MODULES)
def test_a_module_that_it_cannot_train(plan, message):
    trainer = trainer_for(plan)
    with pytest.raises(UserError, match=message):
        trainer.fit(MODULES[message](), loader(8, 8))
    assert trainer.global_step == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 2}, r"plan is for 1 device\(s\).* has 2"),
        ({"num_nodes": 3}, r"plan is for 1 device\(s\).* has 3"),
        ({"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))}, "not '16-mixed'"),
        ({"sync_batchnorm": True}, "sync_batchnorm"),
        ({"callbacks": lightning.pytorch.callbacks.EMAWeightAveraging()}, "EMAWeightAveraging, which copies"),
    ],
)
def test_trainer_options_that_it_cannot_honour(plan, options, message):
    with pytest.raises(UserError, match=message):
        trainer_for(plan, **options).fit(Plain(), loader(8, 8))


def test_batches_that_do_not_fit_the_plan(plan):
    with pytest.raises(UserError, match=r"batch size is 4, .* gives each of its 1 pipeline\(s\) 8"):
        trainer_for(plan).fit(Plain(), loader(8, 4))
    with pytest.raises(UserError, match=r"shapes \[\[2, 6\]\], .* has \[\[6\]\]"):
        trainer_for(plan).fit(Plain(), DataLoader([(torch.zeros(2, 6), 0)], 8))
    with pytest.raises(UserError, match="not a tuple or list of tensors"):
        trainer_for(plan).fit(Plain(), DataLoader([{"image": torch.zeros(6)}], 8))
    with pytest.raises(UserError, match="does not predict"):
        trainer_for(plan).predict(Plain(), loader(8, 8))


def test_plans_with_nothing_to_run(plan):
    costs = sm.ShapeCosts(sm.Transformer(4, 64, 4, 16), sm.Device.load("a100-80gb"))
    with pytest.raises(UserError, match="comes from a shape"):
        lit_tasks.PipelineStrategy(sm.estimate(costs, sm.Layout("1f1b", 2, 8)))
    with pytest.raises(UserError, match="no tensor parallelism"):
        lit_tasks.PipelineStrategy(replace(plan, layout=replace(plan.layout, tensor_parallel=2)))
    with pytest.raises(UserError, match=r"nowhere\.json"):
        lit_tasks.PipelineStrategy("nowhere.json")


def test_a_figure_that_is_not_logged_is_named(plan, capsys):
    def step(self, batch, batch_idx):
        self.log_dict({"size": 2.0})
        self.confusion.update(self(batch[0]), batch[1])
        return Plain.training_step(self, batch, batch_idx)

    trainer = trainer_for(plan, max_epochs=1)
    trainer.fit(module := changed(training_step=step), loader(8, 8))
    said = capsys.readouterr().err
    assert "'size' is not logged" in said and "'confusion' is not updated" in said
    assert not module.confusion.update_called
    assert list(trainer.callback_metrics) == ["loss"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--config", "codec-demo"], "cannot train a Codec"),
        (["--config", "voice-demo"], "cannot train a VoiceLoRA"),
        (["--config", "classify-demo", "--data.batch_size", 4], "Set --data.batch_size 8"),
        (["--config", "classify-demo", "--trainer.devices", 2], "Set --trainer.devices"),
    ],
)
def test_the_command_refuses_before_it_claims_a_folder(run, plan, tmp_path, options, message):
    plan.save("plan.json")
    strategy = ["--trainer.strategy", "lit_tasks.PipelineStrategy", "--trainer.strategy.plan", "plan.json"]
    place = ["--trainer.accelerator", "cpu", "--trainer.default_root_dir", "run"]
    assert message in run("fit", *options, *strategy, *place, status=1).err
    assert not (tmp_path / "run/config.yaml").exists()


def test_auxiliary_heads_and_a_plan_for_another_mode(colours):
    plan, data = plan_for(partial(classifier, **VIT), ranks=1), datamodules.ImageFolderDataModule(colours, batch_size=8)
    with pytest.raises(UserError, match="auxiliary heads"):
        trainer_for(plan).fit(classifier(backbone="torchvision/googlenet"), data)
    with pytest.raises(UserError, match="for another model"):
        trainer_for(plan).fit(classifier(**VIT, mode="lora"), data)


def refusal_of_tied_weights(plan):
    with pytest.raises(UserError) as refusal:
        trainer_for(plan).fit(Tied(), loader(8, 8))
    return str(refusal.value)


def test_weights_tied_across_ranks():
    for message in ranks.call(refusal_of_tied_weights, plan_for(partial(Tied))):
        assert "'embed.weight' is tied across layers" in message
