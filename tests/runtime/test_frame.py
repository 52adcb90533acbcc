"""The bases must also carry a workload with two optimizers and batches of its own making."""

import numpy as np
import torch
from torch import nn

import lit_tasks
from callbacks import RunCheckpoints, RunReport
from datamodules import DataModule
from lit_tasks import Task
from tests.helpers import differing, metrics, trainer


class Noise:
    def __len__(self):
        return 12

    def __getitem__(self, draw):
        return torch.from_numpy(draw.random().normal(size=4).astype(np.float32))


class Buckets(DataModule):
    def scan(self, stage):
        self.findings.note("twelve clips")

    def dataset(self, split):
        return Noise()

    def fingerprint(self):
        return "noise"

    def plan_epoch(self, count, rank, ranks, random):
        return [part.tolist() for part in np.split(random.permutation(count), [2, 5, 9])]


class Adversaries(Task):
    default_datamodule = "tests.runtime.test_frame.Buckets"

    def __init__(self, width: int = 4):
        super().__init__()
        self.automatic_optimization = False
        self.rebuild({"width": width})

    @property
    def blueprint(self):
        return {"width": self.critic.in_features}

    def rebuild(self, blueprint):
        torch.manual_seed(0)
        self.maker, self.critic = nn.Linear(4, blueprint["width"]), nn.Linear(blueprint["width"], 1)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.1) for part in (self.maker, self.critic)]

    def training_step(self, batch, batch_idx):
        maker, critic = self.optimizers()
        self.zero_grad()
        loss = self.critic(self.maker(batch + torch.randn_like(batch))).square().mean()
        self.manual_backward(loss)
        maker.step()
        self.trainer.strategy.optimizer_step(critic.optimizer, lambda: None)
        self.track({"loss": loss}, len(batch))

    def validation_step(self, batch, batch_idx):
        self.score = float(self.critic(self.maker(batch)).square().mean())

    def on_validation_epoch_end(self):
        self.record({"loss": self.score}, {}, {})


def test_another_workload_saves_resumes_and_reports():
    def fit(folder, steps, ckpt_path=None):
        task = Adversaries()
        loop = trainer(max_steps=steps, default_root_dir=folder, callbacks=[RunCheckpoints(), RunReport()])
        loop.fit(task, Buckets(), ckpt_path=ckpt_path)
        return task

    fit("stopped", 6)
    resumed, unbroken = fit("stopped", 12, "stopped/checkpoints/last.ckpt"), fit("unbroken", 12)
    assert not differing(resumed.state_dict(), unbroken.state_dict())
    assert [row["step"] for row in unbroken.history] == [4, 8, 12]
    assert metrics("unbroken")["val/loss"] == min(row["val/loss"] for row in unbroken.history)
    assert type(lit_tasks.load("unbroken/checkpoints/best.ckpt")) is Adversaries
