"""The first stage's stored run and export still open, and mean the same."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import lit_tasks
from lit_tasks.voice.gpt.batches import Example, collate
from tests.helpers import checkpoint, differing, relative_error

FILES = Path(__file__).parent / "files"
LAST = "voice-gpt/checkpoints/last.ckpt"


@torch.no_grad()
def logits(task):
    return task.model(collate([Example(torch.arange(5), torch.arange(3), torch.ones(1024, 5))]))


@pytest.fixture
def stored(isolated):
    for name in ("voice-gpt", "experiment"):
        shutil.copytree(FILES / name, name)
    return safetensors.torch.load_file("voice-gpt/answers.safetensors")


def test_the_checkpoint_and_the_export_give_the_same_answers(run, stored):
    run("import", "voice-gpt/GPT_weights/experiment-e1.ckpt", "--output=again.ckpt")
    again, task = lit_tasks.load("again.ckpt"), lit_tasks.load(LAST)
    assert relative_error(logits(task), stored["checkpoint"]) < 1e-4
    assert relative_error(logits(again), stored["export"]) < 1e-4
    assert again.codebook == task.codebook is not None


def test_the_run_resumes_with_its_config(run, stored):
    before = checkpoint("voice-gpt")
    run("fit", "--config=voice-gpt/config.yaml", "--ckpt_path", LAST, "--trainer.max_epochs=2")
    after = checkpoint("voice-gpt")
    assert differing(before["state_dict"], after["state_dict"])
    assert {state["step"] for state in after["optimizer_states"][0]["state"].values()} == {2 * before["global_step"]}
