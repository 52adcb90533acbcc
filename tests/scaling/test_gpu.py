"""Run with `pytest -m gpu`. NCCL runs on two GPUs if there are two, and otherwise as a single rank."""

import os

import pytest
import torch

import lit_tasks
from tests.helpers import checkpoint, differing, spawn
from tests.scaling.workloads import NAMES, final_weights, in_folder, signalling

pytestmark = [pytest.mark.gpu, pytest.mark.real_gpu]
RUNS = [(name, "ddp", precision) for name in NAMES for precision in ("16-mixed", "bf16-mixed")]
RUNS += [(name, "fsdp", precision) for name in ("classify", "voice") for precision in ("32-true", "bf16-mixed")]


@pytest.mark.parametrize(("name", "strategy", "precision"), RUNS)
def test_a_run_stops_resumes_and_opens_on_the_cpu(commands, name, strategy, precision):
    last = min(torch.cuda.device_count(), 2) - 1
    flags = {"accelerator": "cuda", "devices": last + 1, "strategy": strategy, "precision": precision}
    fit = [*commands(name), *in_folder("run"), *(f"--trainer.{flag}={value}" for flag, value in flags.items())]
    stopped = spawn(*fit, env=os.environ | signalling(last, 5))
    assert stopped.returncode == 143 and checkpoint("run")["global_step"] == 6, stopped.stderr
    resumed = spawn(*fit)
    assert resumed.returncode == 0, resumed.stderr
    assert not differing(final_weights("run"), final_weights("run", last))
    assert [row["epoch"] for row in lit_tasks.load("run/checkpoints/last.ckpt").history] == [0, 1, 2]
