"""LightningDataModules that check their input first, shard themselves and resume where they stopped."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datamodules.audio_folder import AudioFolderDataModule
    from datamodules.base import DataModule
    from datamodules.demos import demo_data
    from datamodules.image_folder import ImageFolderDataModule
    from datamodules.image_table import ImageTableDataModule
    from datamodules.voice.module import VoiceDataModule
    from datamodules.voice.prepare import prepare_voice
    from datamodules.voice.token_module import VoiceTokenDataModule

__all__ = [
    "AudioFolderDataModule",
    "DataModule",
    "ImageFolderDataModule",
    "ImageTableDataModule",
    "VoiceDataModule",
    "VoiceTokenDataModule",
    "demo_data",
    "prepare_voice",
]

_HOMES = {
    "AudioFolderDataModule": "datamodules.audio_folder",
    "DataModule": "datamodules.base",
    "demo_data": "datamodules.demos",
    "ImageFolderDataModule": "datamodules.image_folder",
    "ImageTableDataModule": "datamodules.image_table",
    "VoiceDataModule": "datamodules.voice.module",
    "prepare_voice": "datamodules.voice.prepare",
    "VoiceTokenDataModule": "datamodules.voice.token_module",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'datamodules' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES[name]), name)
    return globals()[name]


def _import_all() -> None:
    """A LightningCLI finds a class by its short name only once it has been imported."""
    for name in __all__:
        __getattr__(name)


# Our own command asks for what it needs, since predicting with an ONNX file must not wait for torch.
if "lit_tasks.cli.verbs" not in sys.modules:
    _import_all()
