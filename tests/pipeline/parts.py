"""A user's own module and data, and plans for them. Other processes import this."""

import functools
import signal
import warnings

import lightning
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import lit_tasks
import schedule_model
from tests.helpers import trainer

# A transformer has no batch norm, so its gradients do not depend on how a batch is cut.
VIT = {"backbone": "timm/test_vit", "image_size": 32, "optimizer": "sgd", "lr": 0.05}


class Plain(lightning.LightningModule):
    """Knows nothing of pipelines but `layered`."""

    def __init__(self, norm="layer", dropout=0.0, frozen=0, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        kind = {"layer": nn.LayerNorm, "batch": nn.BatchNorm1d}[norm]
        self.embed = nn.Linear(6, 16)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 16, bias=False), kind(16), nn.Tanh(), nn.Dropout(dropout)) for _ in range(4)
        )
        self.head = nn.Linear(16, 3)
        self.confusion = torchmetrics.ConfusionMatrix("multiclass", num_classes=3)
        self.validations = []
        for layer in self.chain()[:frozen]:
            layer.requires_grad_(False)

    def chain(self):
        return [self.embed, *self.blocks, self.head]

    def layered(self, micro_batch_size, length=None):
        inputs, target = torch.randn(micro_batch_size, 6), torch.randint(3, (micro_batch_size,))
        return schedule_model.LayeredModel(self.chain(), inputs, target, functional.cross_entropy)

    def forward(self, values):
        for layer in self.chain():
            values = layer(values)
        return values

    def training_step(self, batch, batch_idx):
        loss = functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        outputs = self(batch[0])
        self.confusion.update(outputs, batch[1])
        self.log("val_loss", functional.cross_entropy(outputs, batch[1]), sync_dist=True)
        self.log("seen", float(len(outputs)), reduce_fx="sum", sync_dist=True)

    def on_validation_epoch_end(self):
        self.validations.append(self.confusion.compute().tolist())
        self.confusion.reset()

    def configure_optimizers(self):
        # With so large an epsilon, Adam's steps depend on the gradients' scale, so a wrong scale shows.
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05, eps=1e-2)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Tied(Plain):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(16, 6), nn.Linear(6, 16), nn.Linear(16, 3))
        self.head[1].weight = self.embed.weight


def loader(count, batch_size, seed=0):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(inputs, inputs[:, :3].argmax(1)), batch_size)


def plan_for(make, schedule="1f1b", batch=8, micro=2, ranks=2, **layout):
    """Profile in this process, where there is no link to measure."""
    costs = _profile(make.func, tuple(make.args), tuple(make.keywords.items()), micro)
    return schedule_model.estimate(costs, schedule_model.Layout(schedule, ranks, batch, micro, **layout))


@functools.cache
def _profile(function, arguments, options, micro):
    def build(size):
        return function(*arguments, **dict(options)).layered(size, None)

    return schedule_model.profile(build, [micro], device="cpu", ranks=1, threads=1, rounds=1).with_link(10)


def trainer_for(plan, **options):
    """Return a Trainer for this rank of the plan, or without a plan, for one process."""
    warnings.simplefilter("ignore")
    spread = {"strategy": lit_tasks.PipelineStrategy(plan), "devices": plan.layout.devices} if plan else {"devices": 1}
    # Lightning's sampler would shuffle, even for one replica.
    usual = {"use_distributed_sampler": False, "num_sanity_val_steps": 0, "enable_checkpointing": False}
    return trainer(**usual | spread | options)


class Watcher(lightning.Callback):
    """Notes what a rank holds after training, and saves a checkpoint after each of some steps."""

    def __init__(self, *saves):
        self.saves = dict(saves)

    def on_train_batch_end(self, trainer, *_):
        if path := self.saves.pop(trainer.global_step, None):
            trainer.save_checkpoint(path)

    def on_train_end(self, trainer, module):
        optimizer = trainer.optimizers[0]
        self.held = {name for name, weight in module.named_parameters() if weight.untyped_storage().nbytes()}
        self.optimized = {name for name, weight in module.named_parameters() if optimizer.state.get(weight)}


class SignalLastRank(lightning.Callback):
    def __init__(self, step: int):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step + 1 == self.step and trainer.global_rank == trainer.world_size - 1:
            signal.raise_signal(signal.SIGTERM)


def largest_difference(first, second):
    assert first.keys() == second.keys()
    assert all(first[name].shape == second[name].shape for name in first)
    return max(float((first[name].double() - second[name].double()).abs().max()) for name in first)
