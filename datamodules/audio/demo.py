"""Synthesise the sample recordings of the codec's demo, as ordinary files."""

from pathlib import Path

import numpy as np

from datamodules.checking import ensure_generated
from lit_tasks.files import cache_folder
from lit_tasks.media.wav import write_wav

_RATE = 8000
_FILES = 24
_SYLLABLES = 6
# The first two resonances of a, e, i, o and u, in Hz.
_VOWELS = np.array([(730, 1090), (530, 1840), (270, 2290), (570, 840), (300, 870)])


def vowels_folder() -> Path:
    """Return a folder of sung vowels, two seconds each."""
    root = cache_folder() / "demo-1" / "vowels"
    files = [root / f"{number:02}.wav" for number in range(_FILES)]

    def make() -> None:
        for number, path in enumerate(files):
            random = np.random.default_rng(number)
            write_wav(path, [_syllable(random) for _ in range(_SYLLABLES)], _RATE)

    ensure_generated(root, files, make)
    return root


def _syllable(random: np.random.Generator) -> np.ndarray:
    time = np.linspace(0, 1, _RATE // 3)
    pitch = random.uniform(110, 220) * (1 + random.uniform(-0.15, 0.15) * time)
    harmonics = np.arange(1, 15)[:, None] * pitch
    strengths = sum(1 / (1 + ((harmonics - centre) / 120) ** 2) for centre in random.choice(_VOWELS))
    tone = (strengths * np.sin(2 * np.pi * harmonics.cumsum(1) / _RATE)).sum(0)
    return 0.12 * tone * np.sin(np.pi * time) ** 2 + random.normal(0, 0.002, len(time))
