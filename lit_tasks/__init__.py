"""LightningModules that train with a stock `lightning.Trainer`, and `load` to open their checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lit_tasks.errors import UserError

if TYPE_CHECKING:
    from lit_tasks.checkpoint import load
    from lit_tasks.codec.module import Codec
    from lit_tasks.strategies.fsdp import FSDP2Strategy
    from lit_tasks.strategies.pipeline.strategy import PipelineStrategy
    from lit_tasks.task import Task
    from lit_tasks.vision.classifier import ImageClassifier
    from lit_tasks.vision.regressor import ImageRegressor
    from lit_tasks.voice.gpt.module import VoiceGPT
    from lit_tasks.voice.module import VoiceLoRA

__all__ = [
    "Codec",
    "FSDP2Strategy",
    "ImageClassifier",
    "ImageRegressor",
    "PipelineStrategy",
    "Task",
    "UserError",
    "VoiceGPT",
    "VoiceLoRA",
    "load",
]

# Imported on first use, so that `lightning recipes` does not wait for torch.
_HOMES = {
    "Codec": "lit_tasks.codec.module",
    "FSDP2Strategy": "lit_tasks.strategies.fsdp",
    "ImageClassifier": "lit_tasks.vision.classifier",
    "ImageRegressor": "lit_tasks.vision.regressor",
    "PipelineStrategy": "lit_tasks.strategies.pipeline.strategy",
    "Task": "lit_tasks.task",
    "VoiceGPT": "lit_tasks.voice.gpt.module",
    "VoiceLoRA": "lit_tasks.voice.module",
    "load": "lit_tasks.checkpoint",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lit_tasks' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
