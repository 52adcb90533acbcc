"""The first stage on CUDA. Run with `pytest -m gpu`."""

import pytest
import torch

import lit_tasks
from datamodules import VoiceTokenDataModule
from tests.helpers import SyncIsAnError, fitted, relative_error

pytestmark = pytest.mark.gpu


def test_it_learns_without_waiting_for_the_device(experiment):
    torch.manual_seed(0)
    data = VoiceTokenDataModule(experiment, codebook="demo", repeat_small=False, batch_size=1, num_workers=0)
    options = {
        "accelerator": "cuda",
        "devices": 1,
        "precision": "bf16-mixed",
        "callbacks": [SyncIsAnError(*range(1, 7))],
    }
    task = fitted(lit_tasks.VoiceGPT(size="tiny", lr=0.1), data, 3, **options)
    assert task.history[-1]["train/loss"] < 0.8 * task.history[0]["train/loss"]


def test_speech_on_cuda_matches_the_cpus(tuned, first_stage):
    voice, gpt = lit_tasks.load(tuned / "checkpoints/last.ckpt"), first_stage / "checkpoints/last.ckpt"
    on_cpu, on_cuda = (voice.to(device).speak("Ah oh ee. Ooh eh ah!", gpt)[0] for device in ("cpu", "cuda"))
    assert relative_error(on_cuda.std(), on_cpu.std()) < 0.05 and len(on_cuda) == len(on_cpu)
