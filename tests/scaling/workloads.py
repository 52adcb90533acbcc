"""A tiny `fit` command for each workload: three epochs, and a validation set that two ranks cannot share evenly."""

import json
import os
import signal
from pathlib import Path

import lightning
import soundfile
import torch

from datamodules import prepare_voice
from datamodules.voice.demo import write_clips, write_encoder
from tests.codec.parts import TINY
from tests.helpers import CLASSIFY, REGRESS, brightness_table, colour_folders
from tests.voice.helpers import FIT

NAMES = ["classify", "regress", "codec", "voice"]
# On two ranks, with two samples each.
STEPS_AN_EPOCH = 4


def command_for(name, folder):
    """Write the workload's data into a folder, and return its command line."""
    if name == "classify":
        for seed, (split, count) in enumerate({"train": 5, "val": 3}.items()):
            colour_folders(folder / split, count, seed)
        own = [*CLASSIFY, "--data.root", folder, "--data.jitter=0.2", "--model.ema_decay=0.9"]
    elif name == "regress":
        own = [*REGRESS, "--data.table", brightness_table(folder, 23), "--data.val_fraction=0.3", "--model.mode=lora"]
    elif name == "codec":
        model = TINY | {"discriminator_start": 8, "revive_below": 0.5}
        data = {"segment_seconds": 0.05, "epoch_size": 16, "val_segments": 3, "val_seconds": 0.1}
        own = ["fit", "--config", "codec-demo", *_flags("model", model), *_flags("data", data)]
    else:
        clips = write_clips(folder / "clips", 19)
        for path in clips.parent.rglob("*.wav"):  # equally long, since padding changes a clip's loss
            samples, rate = soundfile.read(path)
            soundfile.write(path, samples[: int(0.8 * rate)], rate)
        root = prepare_voice(clips, folder / "singer", write_encoder(folder / "encoder"), device="cpu")
        own = [*FIT, "--data.root", root, "--data.val_fraction=0.16"]
    return [*map(str, own), "--data.batch_size=2", "--trainer.max_epochs=3", "--trainer.accelerator=cpu"]


def _flags(group, options):
    return [f"--{group}.{name}={json.dumps(value)}" for name, value in options.items()]


class Witness(lightning.Callback):
    """Saves each rank's final weights. With SIGNAL="RANK STEP NUMBER", that rank signals itself in that step."""

    def on_train_batch_start(self, trainer, *_):
        rank, step, number = map(int, os.environ.get("SIGNAL", "-1 -1 -1").split())
        if (trainer.global_rank, trainer.global_step) == (rank, step):
            os.kill(os.getpid(), number)

    def teardown(self, trainer, task, stage):
        torch.save(task.state_dict(), Path(trainer.default_root_dir) / f"rank{trainer.global_rank}.pt")


WITNESS = f"--trainer.callbacks+={__name__}.Witness"


def signalling(rank, step, number=signal.SIGTERM):
    return {"SIGNAL": f"{rank} {step} {int(number)}"}


def in_folder(folder):
    """The flags of a job that can be requeued."""
    return [WITNESS, f"--trainer.default_root_dir={folder}", "--ckpt_path=last"]


def final_weights(folder, rank=0):
    return torch.load(Path(folder) / f"rank{rank}.pt", weights_only=True)
