"""Lightning's checkpoint plugin, made atomic."""

from typing import Any

from lightning.pytorch.plugins.io import TorchCheckpointIO

from lit_tasks.weights import read_tensors, write_tensors


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning stages a save in the temp folder, so a kill can corrupt it, and it swallows permission errors."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            write_tensors(path, checkpoint)

    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> dict[str, Any]:
        if "://" in str(path) or weights_only is False:
            return super().load_checkpoint(path, map_location, weights_only=weights_only is not False)
        return read_tensors(path)
