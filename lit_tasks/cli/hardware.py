"""The command line's choice of accelerator, precision and kernels."""

from typing import Any

import lightning
import torch
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from lightning.pytorch.strategies import ModelParallelStrategy

from lit_tasks.console import say
from lit_tasks.device import cuda_precision, hardware_of
from lit_tasks.errors import UserError
from lit_tasks.installation import unusable_card


def choose(settings: dict[str, Any], module: lightning.LightningModule, fitting: bool) -> list[lightning.Callback]:
    """Fill in the Trainer's flags that the user left open, and return the callbacks that go with them."""
    asked, remark = settings["accelerator"], None
    # CUDA cannot be used after a fork, once anything has asked about it.
    forks = str(settings["strategy"]).startswith(("ddp_fork", "ddp_notebook"))
    if asked in ("auto", "gpu", "cuda") and not forks and (problem := unusable_card()):
        if asked != "auto":
            raise UserError(problem)
        settings["accelerator"], remark = "cpu", f"Warning: {problem}"
    elif asked == "auto" and MPSAccelerator.is_available():
        settings["accelerator"] = "cpu"
        remark = "lit-tasks has not been tested on Apple's GPU, so it uses that only with --trainer.accelerator mps."
    callbacks: list[lightning.Callback] = [_Announcement(remark)]
    if not (fitting and settings["accelerator"] in ("auto", "gpu", "cuda") and CUDAAccelerator.is_available()):
        return callbacks
    if settings["precision"] is None:
        settings["precision"] = cuda_precision(module, forks)
        if settings["precision"] == "16-mixed" and isinstance(settings["strategy"], ModelParallelStrategy):
            settings["precision"] = "bf16-mixed"  # that strategy has no gradient scaler
    if getattr(module, "cuda_tuning", False):
        callbacks.append(CudaTuning(benchmark=settings["benchmark"] is None and not settings["deterministic"]))
    return callbacks


class _Announcement(lightning.Callback):
    def __init__(self, remark: str | None) -> None:
        self._remark = remark

    def setup(self, trainer: lightning.Trainer, module: lightning.LightningModule, stage: str) -> None:
        if self._remark:
            say(self._remark)
        say(f"Running on {hardware_of(trainer)}.")


class CudaTuning(lightning.Callback):
    """TF32 products and `cudnn.benchmark`, in training batches only.

    Validation should score what inference gives, and each new length of a clip would start another benchmark.
    """

    def __init__(self, benchmark: bool) -> None:
        self._benchmark = benchmark
        self._usual: tuple[str, bool] | None = None

    def on_train_batch_start(self, *args: Any) -> None:
        self._usual = self._usual or (torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark)
        torch.set_float32_matmul_precision("high" if self._usual[0] == "highest" else self._usual[0])
        torch.backends.cudnn.benchmark = self._benchmark or self._usual[1]

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._usual is not None:
            torch.set_float32_matmul_precision(self._usual[0])
            torch.backends.cudnn.benchmark, self._usual = self._usual[1], None

    teardown = on_exception = on_train_batch_end
