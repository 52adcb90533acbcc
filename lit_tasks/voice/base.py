"""Load the base model, and make sure that it is the right one."""

import hashlib
import math
import zlib
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from lit_tasks.console import say
from lit_tasks.errors import UserError, listed
from lit_tasks.voice import files
from lit_tasks.voice.encoder import DEFAULT_ENCODER
from lit_tasks.voice.networks.synthesizer import Synthesizer
from lit_tasks.voice.versions import SIZES, VERSIONS, Version

# In the place of a path: tiny weights that are generated and untrained, or were trained on generated vowels.
DEMO, DEMO_SINGER = "demo", "demo-singer"
BUILT_IN = (DEMO, DEMO_SINGER)


class Base(NamedTuple):
    """
    Attributes:
        digest: Identifies the weights, whatever file holds them.
        encoder: The speech encoder that it was trained with, if that is known.
    """

    network: Synthesizer
    digest: str
    encoder: dict[str, Any] | None = None


def load_base(source: str, version: Version, size: str) -> Base:
    with torch.device("meta"):
        network = Synthesizer(version, SIZES[size])
    expected, encoder = network.state_dict(), None
    if source in BUILT_IN and size != "tiny":
        raise UserError(f"--model.base {source} is a network for voice-demo, and needs --model.size tiny.")
    if source == DEMO:
        found = {key: _generated(key, tensor.shape) for key, tensor in expected.items()}
    elif source == DEMO_SINGER:
        found = safetensors.torch.load((resources.files("lit_tasks.voice") / f"{source}.safetensors").read_bytes())
    else:
        found, encoder = _read(Path(source), version, size)
        advice = f"The base must be a whole {version.name} model, such as {version.base_file}."
        files.require_tensors(found, expected, f"The base {source}", advice)
    weights = {key: found.pop(key).detach().float().contiguous() for key in expected}
    if found:
        say(f"{source} also has {listed(found, 3)}, which this network does not use.")
    network.load_state_dict(weights, assign=True)
    digest = hashlib.sha256()
    for tensor in weights.values():
        digest.update(tensor.numpy().data)
    return Base(network, digest.hexdigest(), encoder)


def _read(path: Path, version: Version, size: str) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    if not path.exists():
        raise UserError(
            f"The base {path} does not exist. GPT-SoVITS keeps it as pretrained_models/{version.base_file}."
        )
    content = files.read_weights(path)
    record, weights = files.record_of(path, content), files.tensors_of(content)
    if any(".lora_" in key for key in weights):
        raise UserError(f"{path} holds LoRA weights, so it is no base. To train on from it, use --model.init_from.")
    with path.open("rb") as file:
        start = hashlib.md5(file.read(8192), usedforsecurity=False).hexdigest()
    published = next((each.name for each in VERSIONS.values() if each.base_md5 == start), None)
    named = next((each.name for each in VERSIONS.values() if Path(each.base_file).name == path.name), None)
    # The two versions have the same shapes, so nothing later would notice the wrong one.
    known = published or files.mark_of(path) or record.get("version") or named
    if known not in (None, version.name):
        remedy = f"Use --config voice-{known}, or give" if known in VERSIONS else "Give"
        raise UserError(f"{path} is a {known} model, and this is a {version.name} run. {remedy} {version.base_file}.")
    if record.get("size", size) != size:
        raise UserError(f"{path} has the size '{record['size']}', and --model.size is '{size}'.")
    if not (published or record):
        say(f"{path} is not the published {version.base_file}. It is taken as {version.name}, which cannot be checked.")
    return weights, {"name": DEFAULT_ENCODER, "digest": None} if published else record.get("encoder")


def _generated(key: str, shape: torch.Size) -> Tensor:
    """NumPy keeps this generator's numbers the same for good, so a demo's checkpoint always finds its base."""
    values = torch.from_numpy(np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, shape))
    if key.endswith(("weight_g", "gamma", "norm.weight", "inited", "cluster_size")):
        return torch.ones(shape)
    return values / (math.sqrt(math.prod(shape[1:])) if len(shape) > 1 else 10)
