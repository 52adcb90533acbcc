"""Make a checkpoint of a LoRA file or a G_*.pth from GPT-SoVITS."""

import re
from pathlib import Path
from typing import Any

import lightning

from lit_tasks.checkpoint import ENTRY
from lit_tasks.errors import UserError
from lit_tasks.training import private
from lit_tasks.voice import files
from lit_tasks.voice.adapters import Start
from lit_tasks.voice.training import VoiceLoRA
from lit_tasks.voice.versions import VERSIONS


def is_voice(content: dict[str, Any]) -> bool:
    return any(key.startswith("wns1.") for key in files.tensors_of(content))


def convert(path: Path, base: Path | None = None) -> dict[str, Any]:
    start = Start(path)
    if start.rank is None:
        raise UserError(f"{path} is a whole model. Give it to `lightning fit` as --model.base.")
    if base is None:
        raise UserError(f"{path} needs its base. Run: lightning import FILE --base s2Gv4.pth --output voice.ckpt")
    named = next((name for name, each in VERSIONS.items() if Path(each.base_file).name == base.name), None)
    if (version := start.version or named) is None:
        raise UserError(f"{path} does not say whether it is v3 or v4. Name the base s2Gv3.pth or s2Gv4.pth.")
    task = VoiceLoRA(version, base, size=start.record.get("size", "full"), init_from=path)
    task.build()
    task.name = re.sub(r"_e\d+_s\d+_l\d+$", "", path.stem)
    return {
        "epoch": 0,
        "global_step": 0,
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": task.saved_weights(),
        "hyper_parameters": dict(task.hparams),
        "loops": private.loops_after(0),
        ENTRY: task.own_state() | {"imported": True},
    }
