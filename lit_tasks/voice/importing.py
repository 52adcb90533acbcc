"""Read a LoRA file or a G_*.pth of GPT-SoVITS, for `lightning import`."""

import re
from pathlib import Path
from typing import Any

from lit_tasks.checkpoint import Imported
from lit_tasks.errors import UserError
from lit_tasks.voice import files
from lit_tasks.voice.adapters import Start
from lit_tasks.voice.strangers import refuse_strangers
from lit_tasks.voice.versions import VERSIONS


def read(content: dict[str, Any], path: Path, base: Path | None = None) -> Imported | None:
    """`content` is empty where the original's mark or its pickled settings keep a file from opening as usual."""
    weights = files.tensors_of(content or files.read_weights(path))
    if not any(key.startswith("wns1.") for key in weights):
        refuse_strangers(path, weights)
        return None
    start = Start(path)
    if start.rank is None:
        raise UserError(f"{path} is a whole GPT-SoVITS v3 or v4 model. Give it to `lightning fit` as --model.base.")
    if base is None:
        raise UserError(f"{path} needs its base. Run: lightning import FILE --base s2Gv4.pth --output voice.ckpt")
    named = next((name for name, each in VERSIONS.items() if Path(each.base_file).name == base.name), None)
    if (version := start.version or named) is None:
        raise UserError(f"{path} does not say whether it is v3 or v4. Name the base s2Gv3.pth or s2Gv4.pth.")
    options = {"version": version, "base": base, "size": start.record.get("size", "full"), "init_from": path}
    return Imported("lit_tasks.VoiceLoRA", options, entry={"name": re.sub(r"_e\d+_s\d+_l\d+$", "", path.stem)})
