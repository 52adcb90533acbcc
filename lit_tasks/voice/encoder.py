"""Speech features from a transformers encoder, fed as GPT-SoVITS feeds its HuBERT."""

import contextlib
import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soxr
import torch
from torch import Tensor

from lit_tasks.errors import UserError, hub_failure
from lit_tasks.media.audio import fitted
from lit_tasks.voice.versions import STORED_RATE
from lit_tasks.weights import NO_REMOTE_CODE

DEFAULT_ENCODER = "TencentGameMate/chinese-hubert-base"
ENCODER_RATE = 16_000
_ENCODER_HOP = 320
_INPUT_GAIN = 1145.14


def levelled(wave: np.ndarray) -> np.ndarray:
    """Go half-way from a clip's own level to a peak of 0.95."""
    peak = np.abs(wave).max()
    return 0.475 * wave / peak + 0.5 * wave if peak else wave


def stored_pcm(wave: np.ndarray) -> np.ndarray:
    return (32768 * levelled(wave)).clip(-32768, 32767).astype(np.int16)


def at_encoder_rate(wave: np.ndarray) -> np.ndarray:
    return fitted(soxr.resample(wave, STORED_RATE, ENCODER_RATE, "HQ"), -(-len(wave) // 2))


def encoder_input(wave: np.ndarray) -> np.ndarray:
    """The published weights were trained on features of audio at this scale, with no normalisation."""
    return at_encoder_rate(_INPUT_GAIN * levelled(wave))


class SpeechEncoder:
    """
    Attributes:
        identity: Its `name`, and a `digest` of its weights.
    """

    def __init__(self, name: str, device: torch.device, download: bool = True) -> None:
        folder = Path(name).expanduser()
        name = str(folder.absolute()) if folder.is_dir() else DEFAULT_ENCODER if name == "chinese-hubert-base" else name
        self._model = _load(name, download)
        digest = hashlib.sha256()
        for key, tensor in sorted(self._model.state_dict().items()):
            if not _is_unused(key):
                digest.update(tensor.contiguous().numpy().data)
        self.identity = {"name": name, "digest": digest.hexdigest()}
        self.width: int = self._model.config.hidden_size
        self._model.to(device)

    @torch.no_grad()
    def __call__(self, samples: np.ndarray) -> Tensor:
        """Turn 16 kHz samples into [width, frames], in float32: at this scale half precision can overflow."""
        device = self._model.device
        with torch.autocast(device.type, enabled=False):
            return self._model(torch.from_numpy(samples)[None].to(device)).last_hidden_state[0].T


def is_same_encoder(first: dict[str, Any], second: dict[str, Any]) -> bool:
    if first["digest"] and second["digest"]:
        return first["digest"] == second["digest"]
    return Path(first["name"]).name == Path(second["name"]).name


def _is_unused(key: str) -> bool:
    return key == "masked_spec_embed"  # for pretraining; transformers fills it at random where a file lacks it


@contextlib.contextmanager
def quiet_transformers(name: str) -> Iterator[None]:
    """Show no more than errors, and the progress of a download."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()  # it lists a speech recogniser's head as unexpected
    if Path(name).is_dir():
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _load(name: str, download: bool) -> Any:
    from transformers import AutoModel

    try:
        with quiet_transformers(name):
            model, report = AutoModel.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True, local_files_only=not download, **NO_REMOTE_CODE
            )
    except Exception as error:  # the hub and a damaged folder can fail in any way
        fetch = "" if download else f" A checkpoint downloads nothing: `hf download {name}` does."
        raise UserError(
            f"The speech encoder {name} could not be loaded ({hub_failure(error)}). GPT-SoVITS keeps its own in "
            "pretrained_models/chinese-hubert-base: give that folder as --encoder, or to predict as --model.encoder."
            + fetch
        ) from error
    if math.prod(getattr(model.config, "conv_stride", ())) != _ENCODER_HOP:
        raise UserError(f"{name} is no speech encoder with 50 frames a second, as HuBERT, wav2vec 2.0 and WavLM are.")
    if missing := [key for key in report["missing_keys"] if not _is_unused(key)]:
        raise UserError(f"The speech encoder {name} lacks {len(missing)} tensors, such as {min(missing)}.")
    return model.eval()
