"""Sample data for voice-demo: sung vowels and an untrained encoder, put through the real `prepare`."""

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
from lit_tasks.voice.versions import SIZES

_RATE = 24_000
_CLIPS = 20
# Each word's first two formants, in Hz.
_VOWELS = {"ah": (730, 1090), "ee": (270, 2290), "oh": (570, 840), "ooh": (300, 870), "eh": (530, 1840)}


def demo_experiment() -> Path:
    home = cache_folder() / "voice-demo-1"
    layout, clips, encoder = Layout(home / "demo"), home / "clips", home / "encoder"
    files = [layout.table, layout.dropped, layout.record, clips / "clips.list"]
    files += [encoder / "model.safetensors", encoder / "config.json"]
    for name in (f"{number:02}.wav" for number in range(_CLIPS)):
        files += [clips / name, layout.audio / name, layout.speech_of(name), layout.stamp_of(name)]

    def make() -> None:
        for folder in (layout.audio, layout.speech):  # or `prepare` takes the experiment for another program's
            shutil.rmtree(folder, ignore_errors=True)
        with torch.random.fork_rng([]):  # loading the encoder draws numbers, which the first run alone would lack
            prepare_voice(write_clips(clips), layout.root, write_encoder(encoder), device="cpu")

    ensure_generated(home, files, make)
    return layout.root


def write_clips(folder: Path, count: int = _CLIPS) -> Path:
    random, lines = np.random.default_rng(0), []
    for number in range(count):
        words = random.choice(list(_VOWELS), random.integers(3, 7))
        write_wav(folder / f"{number:02}.wav", (_sung(word, random) for word in words), _RATE)
        lines.append(f"{number:02}.wav|demo|en|{' '.join(words)}.\n")
    write_text(folder / "clips.list", "".join(lines))
    return folder / "clips.list"


def _sung(word: str, random: np.random.Generator) -> np.ndarray:
    times = np.arange(int(random.uniform(0.25, 0.35) * _RATE)) / _RATE
    harmonics = 180 * np.arange(1, 40)[:, None]
    gains = sum(1 / (1 + ((harmonics - formant) / 120) ** 2) for formant in _VOWELS[word])
    tone = (gains * np.sin(2 * np.pi * harmonics * times)).sum(0) * np.sin(np.pi * times / times[-1])
    return 0.3 * tone / np.abs(tone).max() + random.normal(0, 0.002, len(times))


def write_encoder(folder: Path, width: int = SIZES["tiny"].unit_width) -> Path:
    from transformers import HubertConfig, HubertModel

    layers = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32, "conv_dim": [16] * 7}
    config = HubertConfig(hidden_size=width, num_conv_pos_embeddings=8, **layers)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        weights = HubertModel(config).state_dict()
    write_bytes(folder / "model.safetensors", safetensors.torch.save(weights, {"format": "pt"}))
    write_text(folder / "config.json", config.to_json_string())
    return folder
