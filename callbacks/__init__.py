"""The callbacks that make a run folder. The command line adds them; in a notebook, pass them to the Trainer."""

from callbacks.audio_logger import AudioLogger
from callbacks.audio_predictions import AudioPredictionWriter
from callbacks.checkpoints import RunCheckpoints
from callbacks.image_predictions import ImagePredictionWriter
from callbacks.lora import LoRACheckpoint
from callbacks.preemption import Preemption
from callbacks.report import RunReport

__all__ = [
    "AudioLogger",
    "AudioPredictionWriter",
    "ImagePredictionWriter",
    "LoRACheckpoint",
    "Preemption",
    "RunCheckpoints",
    "RunReport",
]
