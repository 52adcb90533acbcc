"""Read and write the first stage's weight files: the original's exports and resume checkpoints, and ours."""

import hashlib
import re
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_tasks.checkpoint import ENTRY, Imported, own_entry
from lit_tasks.errors import UserError
from lit_tasks.files import replacing
from lit_tasks.voice.files import mark_of, require_tensors
from lit_tasks.voice.gpt.network import Shape, TokenNetwork
from lit_tasks.voice.versions import SYMBOL_COUNT
from lit_tasks.weights import read_tensors

BASE_FILE = "s1v3.ckpt"
MOST_SECONDS = 54
_EXPORT_VERSION = 1
_TEXT_KEY = "model.ar_text_embedding.word_embeddings.weight"
_ADVICE = f"The first stage's base is GPT-SoVITS's pretrained_models/{BASE_FILE}."
_PATH_CLASSES = [f"{home}.{name}" for home in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")]


class Weights(NamedTuple):
    """
    Attributes:
        codebook: The digest of the codebook whose tokens it learnt, if that is known.
    """

    shape: Shape
    tensors: dict[str, Tensor]
    codebook: str | None

    def network(self, dropout: float = 0.0) -> TokenNetwork:
        with torch.device("meta"):
            network = TokenNetwork(self.shape, dropout)
        network.load_state_dict(self.tensors, assign=True)
        return network

    def digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in self.tensors.values():
            digest.update(tensor.numpy().data)
        return digest.hexdigest()


class _Folder:
    """Stands in for the path that the original's resume checkpoints pickle."""

    def __init__(self, *parts: Any) -> None:
        pass


def _open(path: Path) -> dict[str, Any]:
    with torch.serialization.safe_globals([(_Folder, name) for name in _PATH_CLASSES]):
        return read_tensors(path)


def _tensors(content: Mapping[str, Any]) -> Mapping[str, Any]:
    return next((content[key] for key in ("weight", "state_dict") if isinstance(content.get(key), Mapping)), {})


def read_weights(path: Path) -> Weights:
    if not path.exists():
        raise UserError(f"{path} does not exist. {_ADVICE}")
    content = {} if mark_of(path) else _open(path)
    if not isinstance((found := _tensors(content)).get(_TEXT_KEY), Tensor):
        raise UserError(f"{path} does not hold a first stage (GPT). {_ADVICE}")
    if found[_TEXT_KEY].shape[:1] == (512,):
        raise UserError(f"{path} is from GPT-SoVITS v1, which has other phonemes. {_ADVICE}")
    shape, record = _described(content, path)
    if shape.layers > len(found):
        raise UserError(f"{path} is damaged: it has {len(found)} tensors for {shape.layers} layers.")
    with torch.device("meta"):
        expected = {f"model.{key}": value for key, value in TokenNetwork(shape).state_dict().items()}
    require_tensors(found, expected, str(path), "Its configuration describes another network.")
    if extra := [key for key in found if key.startswith("model.h.") and key not in expected]:
        raise UserError(f"{path} has {extra[0]}, and its configuration describes {shape.layers} layer(s).")
    tensors = {key.removeprefix("model."): found[key].detach().float().contiguous() for key in expected}
    return Weights(shape, tensors, record.get("codebook"))


def _described(content: Mapping[str, Any], path: Path) -> tuple[Shape, Mapping[str, Any]]:
    if ENTRY in content:
        entry = own_entry(content, str(path))
        return Shape(**entry["blueprint"]), entry
    try:
        config = content.get("config") or content["hyper_parameters"]["config"]
        model, record = config["model"], config.get(ENTRY, {})
        shape = Shape(*(int(model[key]) for key in ("hidden_dim", "head", "n_layer", "vocab_size")))
        sound = min(shape) > 0 and shape.width % 2 == shape.width % shape.heads == 0
        if not (sound and model["EOS"] == shape.vocabulary - 1 > 1):
            raise ValueError(shape)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} is damaged: its configuration does not describe a network.") from error
    if record.get("export_version", 0) > _EXPORT_VERSION:
        raise UserError(f"{path} was exported by a later lit-tasks. Upgrade to read it.")
    return shape, record


def imported(content: dict[str, Any], path: Path) -> Imported | None:
    """For `lightning import`. `content` is empty where a pickled path keeps a file from opening as usual."""
    try:
        content = content or _open(path)
    except UserError:
        return None
    if _TEXT_KEY not in _tensors(content):
        return None
    counted = re.fullmatch(r"GPT-e(\d+)", str(content.get("info")))
    epochs = int(counted[1]) if counted else content.get("epoch", -1) + 1
    entry = {"name": re.sub(r"-e\d+$", "", path.stem), "epochs": epochs}
    return Imported("lit_tasks.VoiceGPT", {"base": path}, entry=entry)


def write(path: Path, network: TokenNetwork, epochs: int, codebook: str | None) -> None:
    weights = OrderedDict((f"model.{key}", value.cpu().half()) for key, value in network.state_dict().items())
    for key, value in weights.items():
        if not value.isfinite().all():
            raise UserError(f"{key} does not fit float16, which this format holds. The run has probably diverged.")
    width, heads, layers, vocabulary = network.shape
    model = {"hidden_dim": width, "embedding_dim": width, "linear_units": 4 * width, "head": heads, "n_layer": layers}
    model |= {"vocab_size": vocabulary, "phoneme_vocab_size": SYMBOL_COUNT, "EOS": network.end, "dropout": 0}
    record = {"export_version": _EXPORT_VERSION, "codebook": codebook}
    config = {"data": {"max_sec": MOST_SECONDS, "pad_val": network.end}, "model": model, ENTRY: record}
    with replacing(path) as file:
        torch.save(OrderedDict(weight=weights, config=config, info=f"GPT-e{epochs}"), file)
