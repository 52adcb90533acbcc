"""The sample data of the demo recipes, for notebooks and for seeing how input is laid out."""

from pathlib import Path

from datamodules.audio.demo import vowels_folder
from datamodules.vision.demo import counts_table, shapes_folder
from datamodules.voice.demo import demo_experiment
from lit_tasks.errors import UserError

_MAKERS = {"classify": shapes_folder, "regress": counts_table, "codec": vowels_folder, "voice": demo_experiment}


def demo_data(workload: str) -> Path:
    """Generate a demo's data in the cache, and return what its data module takes as the first argument.

    Args:
        workload: "classify" for class folders, "regress" for a table, "codec" for a folder of recordings, or
            "voice" for an experiment folder.
    """
    if workload not in _MAKERS:
        raise UserError(f"There is no demo data for {workload!r}. Choose one of: {', '.join(_MAKERS)}.")
    return _MAKERS[workload]()
