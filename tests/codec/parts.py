"""Full-size codecs with the reference's stand-in weights, and tiny ones."""

import functools
import json

import lightning
import torch

import lit_tasks
from lit_tasks.checkpoint import imported_checkpoint
from lit_tasks.codec.formats import academicodec
from tests.helpers import REFERENCE
from tests.reference import weights

FOLDER = REFERENCE / "codec"
TINY = {
    "sample_rate": 8000,
    "ratios": [4, 2],
    "bandwidths": [3, 6, 9],
    "width": 4,
    "latent_size": 8,
    "codebook_size": 8,
    "discriminator_width": 2,
    "stft_sizes": [64],
    "periods": [3],
    "scales": 1,
    "discriminator_start": 4,
    "ramp_steps": 2,
}
SMALL_DATA = {"demo": True, "segment_seconds": 0.05, "epoch_size": 10, "batch_size": 2, "val_segments": 2}
SMALL_DATA |= {"val_seconds": 0.1}
FIT = ["fit", "--config", "codec-demo", "--model.discriminator_start", 3, "--data.epoch_size", 16]
FIT += ["--trainer.max_epochs", 1, "--data.val_segments", 2]


def stored(name):
    return json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))


@functools.cache
def stand_in(name):
    """Return one of AcademiCodec's state dictionaries, as the reference's README says to fill it."""
    state, scales = weights.state_dict(stored(f"{name}.keys")), stored("scales")
    for key in state:
        for ending, factor in scales.get(name, scales["generator"]).items():
            state[key] *= factor if key.endswith(ending) else 1
        if key.endswith(".window"):
            state[key] = torch.hann_window(len(state[key]))
    return state


def tiny(**options):
    lightning.seed_everything(0, verbose=False)
    return lit_tasks.Codec(**TINY | options)


def started(**options):
    """A codec that has entries in its codebooks, and biases, without having been trained."""
    codec = tiny(**options).eval()
    with torch.no_grad():
        for name, parameter in codec.named_parameters():
            parameter += 0.05 * torch.randn_like(parameter) if name.endswith("bias") else 0
        latents = codec.generator.encoder(torch.randn(8, 1, 40 * codec.generator.shape.hop) / 4)
    codec.generator.quantizer.start(latents, torch.Generator().manual_seed(0))
    return codec


def convert(content, path, sample_rate):
    return imported_checkpoint(academicodec.read(content, path, sample_rate))
