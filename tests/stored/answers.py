"""What each stored checkpoint is asked, in the folder of the stored files."""

import numpy as np
import torch

from datamodules import VoiceDataModule
from tests.helpers import trainer

PHOTOS = ("photos/blue/0.png", "photos/red/0.png")


@torch.no_grad()
def answers(name, task):
    if name == "voice":
        trainer().validate(task, VoiceDataModule("experiment"), verbose=False)
        return torch.tensor([task.last_scores["val/loss"], task.last_scores["baseline/loss"]])
    if name == "codec":
        return task.decode(torch.from_numpy(np.load("exports/0.npy")).long()[None])
    return task(torch.stack([task.preprocessing(photo) for photo in PHOTOS]))
