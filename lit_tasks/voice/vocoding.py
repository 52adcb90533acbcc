"""From a mel to sound: through the user's vocoder file, or failing that by Griffin-Lim."""

from pathlib import Path

import torch
from torch import Tensor

from lit_tasks.console import say
from lit_tasks.errors import UserError
from lit_tasks.voice import files, spectra
from lit_tasks.voice.networks.vocoders import BigVGAN, HiFiGAN, Vocoder
from lit_tasks.voice.versions import Version

_PIECE = 1000
# More frames than either vocoder can see on one side, so that pieces join without a seam.
_MARGIN = 64


class Renderer:
    """
    Attributes:
        name: What makes the sound.
        rate: Its sample rate.
    """

    def __init__(self, version: Version, file: str | None, base: str | None, flag: str = "--model.vocoder") -> None:
        path = Path(file) if file else _beside(base, version)
        self._version, self._vocoder = version, None if path is None else load_vocoder(path, version)
        self.name, self.rate = ("vocoder", version.output_rate) if path else ("Griffin-Lim", version.mel_rate)
        if path is None:
            say(
                "There is no vocoder file, so sound is made by Griffin-Lim, which is metallic. "
                f"{flag} takes GPT-SoVITS's pretrained_models/{version.vocoder_file}."
            )
        elif not file:
            say(f"Using the vocoder {path}.")

    @torch.no_grad()
    def __call__(self, mel: Tensor) -> Tensor:
        """Turn a normalised mel [bands, frames] into samples on the CPU, within full scale."""
        bands = spectra.log_mel(mel.float())
        with torch.autocast(mel.device.type, enabled=False), torch.autocast("cpu", enabled=False):
            if self._vocoder is None:
                wave = spectra.griffin_lim(bands, self._version)
            else:
                wave = in_pieces(self._vocoder.to(mel.device), bands)
        return wave / wave.abs().max().clamp(min=1)


def in_pieces(vocoder: Vocoder, bands: Tensor, piece: int = _PIECE) -> Tensor:
    """Give what one pass would, in bounded memory."""
    parts = []
    for start in range(0, bands.shape[1], piece):
        lead = min(start, _MARGIN)
        seen = bands[:, start - lead : start + piece + _MARGIN]
        parts.append(vocoder(seen[None]).view(seen.shape[1], -1)[lead : lead + piece].flatten().cpu())
    return torch.cat(parts)


def _beside(base: str | None, version: Version) -> Path | None:
    """Look where GPT-SoVITS keeps the vocoder, if the base is in its place there."""
    if base is None:
        return None
    path = Path(base).parents[0] / version.vocoder_file.removeprefix(f"{Path(version.base_file).parent}/")
    return path if path.is_file() else None


def load_vocoder(path: Path, version: Version) -> Vocoder:
    weights = {key: tensor.float() for key, tensor in files.tensors_of(files.read_weights(path)).items()}
    for key in [key for key in weights if key.endswith(".weight_v") and f"{key[:-1]}g" in weights]:
        weights[key[:-2]] = torch._weight_norm(weights.pop(key), weights.pop(f"{key[:-1]}g"))
    advice = f"{version.name} needs GPT-SoVITS's pretrained_models/{version.vocoder_file}."
    if "conv_pre.bias" not in weights:
        raise UserError(f"{path} is not a vocoder. {advice}")
    with torch.device("meta"):
        vocoder = (BigVGAN if version.name == "v3" else HiFiGAN)(len(weights["conv_pre.bias"]))
    expected = vocoder.state_dict()
    files.require_tensors(weights, expected, f"The vocoder {path}", advice)
    vocoder.load_state_dict({key: weights[key] for key in expected}, assign=True)
    return vocoder.eval()
