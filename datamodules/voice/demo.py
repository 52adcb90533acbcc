"""Sample data for voice-demo: sung vowels and a tiny encoder, put through the real `prepare`."""

import shutil
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from datamodules.checking import ensure_generated
from datamodules.voice.layout import Layout
from datamodules.voice.prepare import prepare_voice
from lit_tasks.files import cache_folder, write_bytes, write_text
from lit_tasks.media.wav import write_wav
from lit_tasks.voice.encoder import ENCODER_RATE
from lit_tasks.voice.versions import SIZES

_RATE = 24_000
_CLIPS = 20
# The demo's singer has less breath than the one that its base learnt, which gives the tuning something to do.
_CLEAR = 0.0007
# Each word's first two formants, in Hz.
_VOWELS = {"ah": (730, 1090), "ee": (270, 2290), "oh": (570, 840), "ooh": (300, 870), "eh": (530, 1840)}


def demo_experiment(untrained: bool = False) -> Path:
    """With `untrained`, the encoder's weights are random, as they are in every run on the untrained base."""
    home, write = (
        cache_folder() / f"voice-demo-{1 if untrained else 2}",
        write_encoder if untrained else write_filter_bank,
    )
    layout, clips, encoder = Layout(home / "demo"), home / "clips", home / "encoder"
    files = [layout.table, layout.dropped, layout.record, clips / "clips.list"]
    files += [encoder / "model.safetensors", encoder / "config.json"]
    for name in (f"{number:02}.wav" for number in range(_CLIPS)):
        files += [clips / name, layout.audio / name, layout.speech_of(name), layout.stamp_of(name)]

    def make() -> None:
        for folder in (layout.audio, layout.speech):  # or `prepare` takes the experiment for another program's
            shutil.rmtree(folder, ignore_errors=True)
        with torch.random.fork_rng([]):  # loading the encoder draws numbers, which the first run alone would lack
            listed = write_clips(clips) if untrained else write_clips(clips, breath=_CLEAR)
            prepare_voice(listed, layout.root, write(encoder), device="cpu")

    ensure_generated(home, files, make)
    return layout.root


def write_clips(
    folder: Path, count: int = _CLIPS, seed: int = 0, formant_scale: float = 1.0, breath: float = 0.002
) -> Path:
    random, lines = np.random.default_rng(seed), []
    for number in range(count):
        words = random.choice(list(_VOWELS), random.integers(3, 7))
        write_wav(folder / f"{number:02}.wav", (_sung(word, formant_scale, breath, random) for word in words), _RATE)
        lines.append(f"{number:02}.wav|demo|en|{' '.join(words)}.\n")
    write_text(folder / "clips.list", "".join(lines))
    return folder / "clips.list"


def _sung(word: str, formant_scale: float, breath: float, random: np.random.Generator) -> np.ndarray:
    times = np.arange(int(random.uniform(0.25, 0.35) * _RATE)) / _RATE
    harmonics = 180 * np.arange(1, 40)[:, None]
    gains = sum(1 / (1 + ((harmonics - formant_scale * formant) / 120) ** 2) for formant in _VOWELS[word])
    tone = (gains * np.sin(2 * np.pi * harmonics * times)).sum(0) * np.sin(np.pi * times / times[-1])
    return 0.3 * tone / np.abs(tone).max() + random.normal(0, breath, len(times))


def write_filter_bank(folder: Path) -> Path:
    """Write a HuBERT that is set by hand to measure frequency bands, as an untrained one hardly tells vowels apart."""
    from transformers import HubertConfig, HubertModel

    width, taps, averaged = SIZES["tiny"].unit_width, 80, 65
    front = {"conv_dim": [width] * 2, "conv_kernel": [taps, averaged], "conv_stride": [5, 64], "conv_bias": True}
    layers = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32, "num_conv_pos_embeddings": 8}
    config = HubertConfig(hidden_size=width, feat_extract_norm="layer", **front, **layers)
    with torch.device("meta"):
        shapes = HubertModel(config).state_dict()
    # With these, the norms only normalise, and the transformer adds nothing.
    weights = {
        key: torch.full(value.shape, float(key.endswith(("norm.weight", "original1")))) for key, value in shapes.items()
    }
    hertz = np.linspace(200, 3000, width)[:, None, None]
    filters = np.cos(2 * np.pi * hertz * (np.arange(taps) - taps // 2) / ENCODER_RATE) * np.hanning(taps) * 4 / taps
    weights["feature_extractor.conv_layers.0.conv.weight"] = torch.from_numpy(filters).float()
    weights["feature_extractor.conv_layers.0.conv.bias"][-1] = 300  # a fixed level, against which loudness shows
    weights["feature_extractor.conv_layers.1.conv.weight"] = torch.eye(width)[..., None].repeat(1, 1, averaged)
    weights["feature_projection.projection.weight"] = torch.eye(width)
    return _saved(folder, weights, config.to_json_string())


def write_encoder(folder: Path, width: int = SIZES["tiny"].unit_width) -> Path:
    from transformers import HubertConfig, HubertModel

    layers = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32, "conv_dim": [16] * 7}
    config = HubertConfig(hidden_size=width, num_conv_pos_embeddings=8, **layers)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        weights = HubertModel(config).state_dict()
    return _saved(folder, weights, config.to_json_string())


def _saved(folder: Path, weights: dict[str, torch.Tensor], config: str) -> Path:
    write_bytes(folder / "model.safetensors", safetensors.torch.save(weights, {"format": "pt"}))
    write_text(folder / "config.json", config)
    return folder
