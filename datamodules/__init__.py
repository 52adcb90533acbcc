"""LightningDataModules that check their input first, shard themselves and resume where they stopped."""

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
