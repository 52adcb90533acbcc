"""Each task with tiny data of four steps an epoch, for Python, for a stock LightningCLI and for our command."""

import json
from dataclasses import dataclass
from pathlib import Path

import lightning
import torch
import torch.nn.functional as F

import datamodules
import lit_tasks
from datamodules.voice.demo import write_clips, write_encoder
from lit_tasks.checkpoint import class_path
from tests import helpers
from tests.codec import parts
from tests.voice.helpers import QUICK

NAMES = ["classify", "regress", "codec", "voice", "voice-gpt"]
STEPS = 4
RATE = 0.002


@dataclass
class Workload:
    """`sample` is a file to predict on, and `probe_epochs` the number of epochs before the first gradient step."""

    name: str
    kind: type
    options: dict
    data_kind: type
    data_options: dict
    sample: Path | None
    probe_epochs: int = 0

    def task(self, kind=None, **options):
        lightning.seed_everything(0, verbose=False)
        return (kind or self.kind)(**self.options | options)

    def data(self, kind=None, **options):
        return (kind or self.data_kind)(**self.data_options | options)

    def subclass(self, **members):
        return type("Mine", (self.kind,), members | {"__module__": __name__})

    def config(self, model=None):
        settings = {
            "model": {"class_path": model or class_path(self.kind), "init_args": self.options},
            "data": {"class_path": class_path(self.data_kind), "init_args": self.data_options},
            "trainer": {"max_epochs": 2, "accelerator": "cpu"},
        }
        return str(helpers.write("settings.yaml", json.dumps(settings)))

    def own_loss(self, task, batch):
        """A loss that a user could write from the public parts of the task and its batch."""
        if self.name == "codec":
            audio = batch["audio"] if isinstance(batch, dict) else batch
            return F.l1_loss(task.generator(audio, 1, None)[0], audio)
        if self.name == "voice":
            return task.network(batch)[0].square().mean()
        if self.name == "voice-gpt":
            return task.model(batch).square().mean()
        outputs = task.network(batch["image"])
        return F.cross_entropy(outputs, batch["target"]) if self.name == "classify" else outputs.square().mean()


def make(name, folder):
    if name == "classify":
        for seed, (split, count) in enumerate({"train": 4, "val": 2, "test": 1}.items()):
            helpers.colour_folders(folder / split, count, seed)
        data = {"root": str(folder), "batch_size": 3}
        return Workload(
            name,
            lit_tasks.ImageClassifier,
            helpers.TINY | {"lr": RATE},
            datamodules.ImageFolderDataModule,
            data,
            folder / "test/red/0.png",
        )
    if name == "regress":
        data = {"table": str(helpers.brightness_table(folder, 20)), "batch_size": 4}
        options = helpers.TINY | {"lr": RATE, "mode": "lora"}
        return Workload(
            name,
            lit_tasks.ImageRegressor,
            options,
            datamodules.ImageTableDataModule,
            data,
            folder / "photos/0.png",
            probe_epochs=1,
        )
    if name == "codec":
        options, data = parts.TINY | {"lr": RATE, "discriminator_start": 2}, parts.SMALL_DATA | {"epoch_size": 8}
        return Workload(
            name, lit_tasks.Codec, options, datamodules.AudioFolderDataModule, data, helpers.AUDIO / "plain_16k.wav"
        )
    clips, encoder = write_clips(folder / "clips", 10), write_encoder(folder / "encoder")
    root = datamodules.prepare_voice(clips, folder / "singer", encoder, device="cpu")
    data = {"root": str(root), "repeat_small": False, "batch_size": 2, "val_fraction": 0.2}
    if name == "voice-gpt":
        options, data = {"size": "tiny", "lr": RATE}, data | {"codebook": "demo"}
        return Workload(name, lit_tasks.VoiceGPT, options, datamodules.VoiceTokenDataModule, data, None)
    options = {"base": "demo", "size": "tiny", "lr": RATE} | QUICK | {"val_samples": 0}
    return Workload(
        name, lit_tasks.VoiceLoRA, options, datamodules.VoiceDataModule, data, min(clips.parent.rglob("*.wav"))
    )


def trained_weights(module):
    return {name: each.detach().clone() for name, each in module.named_parameters() if each.requires_grad}


class Spy(lightning.Callback):
    """Keeps each batch, and what the first optimizer really did with it."""

    def __init__(self):
        self.batches, self.rates, self.kinds, self.weights = [], [], set(), []

    def on_train_start(self, trainer, task):
        self.start = trained_weights(task)
        self.hook = trainer.optimizers[0].register_step_pre_hook(self.note)

    def note(self, optimizer, *_):
        self.rates.append(optimizer.param_groups[0]["lr"])
        self.kinds.add(type(optimizer))

    def on_train_batch_end(self, trainer, task, outputs, batch, batch_idx):
        self.batches.append(
            torch.cat(
                [each.flatten().double() for each in torch.utils._pytree.tree_leaves(batch) if torch.is_tensor(each)]
            )
        )
        self.weights.append(trained_weights(task))

    def on_train_end(self, trainer, task):
        self.hook.remove()

    def moved(self, since=0):
        """The names of the weights that changed after so many batches."""
        return helpers.differing([self.start, *self.weights][since], self.weights[-1])
