"""LightningDataModules that check their input first, shard themselves and resume where they stopped."""

from datamodules.audio_folder import AudioFolderDataModule
from datamodules.image_folder import ImageFolderDataModule
from datamodules.image_table import ImageTableDataModule

__all__ = ["AudioFolderDataModule", "ImageFolderDataModule", "ImageTableDataModule"]
