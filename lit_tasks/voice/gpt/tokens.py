"""Tokens from speech features, through the two parts of a second stage that no tuning changes."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_tasks.checkpoint import ENTRY, task_from
from lit_tasks.errors import UserError
from lit_tasks.voice import files
from lit_tasks.voice.base import BUILT_IN, load_base
from lit_tasks.voice.encoder import DEFAULT_ENCODER
from lit_tasks.voice.networks.content import Codebook
from lit_tasks.voice.versions import VERSIONS

_KEYS = ("ssl_proj.weight", "ssl_proj.bias", "quantizer.vq.layers.0._codebook.embed")


class Tokenizer:
    """
    Attributes:
        digest: Identifies what the tokens mean, whether the weights were stored in half precision or not.
        encoder: The identity of the speech encoder whose features it is for, if that is known.
    """

    def __init__(self, weights: Mapping[str, Tensor], encoder: dict[str, Any] | None = None) -> None:
        self.encoder = encoder
        self._weight, self._bias, rows = parts = [weights[key].detach().cpu().float() for key in _KEYS]
        self.width, self._codebook = self._weight.shape[1], Codebook(*rows.shape)
        self._codebook.embed.copy_(rows)
        self.digest = hashlib.sha256(b"".join(part.half().numpy().tobytes() for part in parts)).hexdigest()

    def __call__(self, speech: Tensor) -> Tensor:
        """Turn [width, frames] into half as many tokens."""
        with torch.autocast("cpu", enabled=False):
            return self._codebook(F.conv1d(speech.float(), self._weight, self._bias, stride=2).T)


def load_tokenizer(source: str) -> Tokenizer:
    """Take a second stage's base, a merged export, or a voice's checkpoint."""
    if source in BUILT_IN:
        return Tokenizer(load_base(source, VERSIONS["v4"], "tiny").network.state_dict())
    content = files.read_weights(path := Path(source))
    weights, record = files.tensors_of(content), files.record_of(path, content)
    if _KEYS[0] not in weights and ENTRY in content and record["base"]:
        weights = task_from(content).network.state_dict()
    if not all(key in weights and weights[key].isfinite().all() for key in _KEYS):
        raise UserError(f"{path} has no codebook. Give a voice's checkpoint, or its base, such as s2Gv4.pth.")
    published = any(path.name == Path(each.base_file).name for each in VERSIONS.values())
    return Tokenizer(weights, record.get("encoder", {"name": DEFAULT_ENCODER, "digest": None} if published else None))
