"""LightningModules that train with a stock `lightning.Trainer`, and `load` to open their checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lit_tasks.errors import UserError

if TYPE_CHECKING:
    from lit_tasks.codec.training import Codec
    from lit_tasks.loading import load
    from lit_tasks.strategies.pipeline.strategy import PipelineStrategy
    from lit_tasks.vision.classifier import ImageClassifier
    from lit_tasks.vision.regressor import ImageRegressor
    from lit_tasks.voice.training import VoiceLoRA

__all__ = ["Codec", "ImageClassifier", "ImageRegressor", "PipelineStrategy", "UserError", "VoiceLoRA", "load"]

# Imported on first use, so that `lightning recipes` does not wait for torch.
_HOMES = {
    "Codec": "lit_tasks.codec.training",
    "ImageClassifier": "lit_tasks.vision.classifier",
    "ImageRegressor": "lit_tasks.vision.regressor",
    "PipelineStrategy": "lit_tasks.strategies.pipeline.strategy",
    "VoiceLoRA": "lit_tasks.voice.training",
    "load": "lit_tasks.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lit_tasks' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
