"""The choice of device and precision, with stand-ins for the cards and for a Mac."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.accelerators import MPSAccelerator

import lit_tasks
from lit_tasks.codec.networks.layers import Recurrent, reflect
from lit_tasks.device import cuda_precision
from lit_tasks.installation import unusable_card
from tests.helpers import CLASSIFY, COMMAND, classifier, needs_posix, write

CUDA_13, CUDA_12 = ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"], ["sm_50", "sm_60", "sm_70", "sm_80", "sm_90"]


@pytest.fixture
def fit(run, colours):
    short = ["--data.root", colours, "--trainer.max_steps=1", "--trainer.default_root_dir=run"]
    return lambda *flags, **options: run(*CLASSIFY, *short, *flags, **options)


@pytest.fixture
def machine(monkeypatch):
    """`kernels` are those of the installed torch, or None if it cannot start CUDA."""

    def set_up(card, cuda, kernels=None):
        write("bin/nvidia-smi", f"#!/bin/sh\necho '{card}'\n").chmod(0o755)
        monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: kernels is not None)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: kernels or [])

    return set_up


def test_a_run_and_its_report_name_the_hardware(fit, run):
    hardware = "on cpu, 1 device, precision bf16-mixed."
    assert fit("--trainer.precision=bf16-mixed").err.count(hardware) == 1
    assert hardware in Path("run/report.html").read_text(encoding="utf-8")
    assert "Running on cpu, 1 device" in run("validate", "--ckpt_path=run/checkpoints/last.ckpt").err


@needs_posix
@pytest.mark.parametrize(
    ("card", "cuda", "kernels", "advice"),
    [
        ("NVIDIA GeForce RTX 4070, 581.29, 8.9", None, None, "whl/cu130"),
        ("NVIDIA GeForce RTX 4070, 560.35.03, 8.9", "13.0", None, "whl/cu126"),
        ("NVIDIA GeForce GTX 1080, 581.29, 6.1", "13.0", CUDA_13, "whl/cu126"),
        ("NVIDIA GeForce RTX 5090, 581.29, 12.0", "12.6", CUDA_12, "whl/cu130"),
        ("NVIDIA GeForce RTX 5090, 572.16, 12.0", None, None, "driver 572 is too old"),
        ("NVIDIA GeForce RTX 4070, 581.29, 8.9", "13.0", None, "torch.cuda.init()"),
        ("NVIDIA GeForce RTX 4070, 581.29, 8.9", "13.0", CUDA_13, None),
        ("NVIDIA Next, 600.10, 13.0", "13.0", [*CUDA_13, "compute_120"], None),
        ("NVIDIA-SMI has failed", "13.0", None, None),
    ],
)
def test_an_unusable_card_gets_its_remedy(machine, card, cuda, kernels, advice):
    machine(card, cuda, kernels)
    assert unusable_card() is None if advice is None else advice in unusable_card()


@needs_posix
def test_the_command_names_an_unusable_card_unless_the_cpu_was_chosen(machine, fit, run):
    machine("NVIDIA GeForce RTX 4070, 581.29, 8.9", None)
    assert "pip install" in fit("--trainer.accelerator=gpu", status=1).err
    assert "cannot use this machine's NVIDIA GeForce RTX 4070" in fit("--trainer.accelerator=auto").err
    validate = ["validate", "--ckpt_path=run/checkpoints/last.ckpt"]
    assert "NVIDIA" not in run(*validate, "--trainer.accelerator=cpu").err


def test_a_mac_trains_on_its_cpu_and_says_so(fit, monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    said = fit("--trainer.accelerator=auto").err
    assert "--trainer.accelerator mps" in said and "Running on cpu" in said


@pytest.mark.parametrize(
    ("name", "capability", "images", "codec", "voice"),
    [
        ("NVIDIA GeForce RTX 3060", (8, 6), "bf16-mixed", "bf16-mixed", "16-mixed"),
        ("Tesla T4", (7, 5), "16-mixed", None, "16-mixed"),
        ("NVIDIA GeForce GTX 1660 SUPER", (7, 5), None, None, None),
        ("NVIDIA T600", (7, 5), None, None, None),
        ("Tesla P40", (6, 1), None, None, None),
    ],
)
def test_the_precision_suits_the_card(monkeypatch, name, capability, images, codec, voice):
    for function, answer in {"device_count": 1, "get_device_name": name, "get_device_capability": capability}.items():
        monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)
    tasks = lit_tasks.ImageClassifier, lit_tasks.Codec, lit_tasks.VoiceGPT, lit_tasks.VoiceLoRA
    assert [cuda_precision(task) for task in tasks] == [images, codec, codec, voice]


def test_mps_gets_contiguous_tensors():
    # Like MPS, the meta device is neither a CPU nor CUDA.
    images = torch.zeros(2, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    assert classifier().to("meta").unpack((images, torch.zeros(2)))[0].is_contiguous()
    layer, contiguous = Recurrent(4, 1), []
    layer.lstm.register_forward_pre_hook(lambda _, inputs: contiguous.append(inputs[0].is_contiguous()))
    layer(torch.zeros(2, 4, 5))
    assert contiguous == [True]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(0, 5), st.integers(0, 5))
def test_deterministic_reflection_is_torchs(left, right):
    signal = torch.arange(12.0).view(2, 1, 6).requires_grad_()
    torch.use_deterministic_algorithms(True)
    padded = reflect(signal, left, right)
    assert torch.equal(padded, torch.nn.functional.pad(signal, (left, right), "reflect"))
    assert "Reflection" not in padded.grad_fn.name()


@pytest.mark.slow
def test_a_torchaudio_for_another_cuda_is_named():
    write("other/torchaudio/__init__.py", "raise RuntimeError('compiled with different CUDA major versions')")
    variables = os.environ | {"PYTHONPATH": str(Path("other").absolute())}
    result = subprocess.run([*COMMAND, "fit", "--config=codec-demo"], capture_output=True, text=True, env=variables)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "torchaudio does not load beside torch" in line and "--index-url" in line
