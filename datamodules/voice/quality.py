"""Notice clips that can be trained on and would harm the voice. Each flaw completes "the clip …"."""

from pathlib import Path

import numpy as np
from torchaudio.functional import edit_distance

from datamodules.voice.levels import DIGITAL_SILENCE, EDGES, band_powers, smoothed
from lit_tasks.media.audio import Recording
from lit_tasks.voice.text.reading import Reading
from lit_tasks.voice.text.symbols import PUNCTUATION

CANCELS = "has channels that cancel when mixed, as if one were inverted; keep just one of them"
_CLIPPED = "is clipped, and the voice would learn the distortion"
_NOISE = "holds only steady noise or a tone, with no speech"
_NARROW = "has no treble, like a telephone call, and the voice would sound muffled"

# Phonemes a second, and the seconds of silence that any clip may have.
_SLOWEST, _FASTEST, _SLACK = 3, 25, 2
_CLIPPED_SHARE = 0.001
# Ratios of power. Unrelated channels keep a half when mixed, and syllables swing by 20 dB or more.
_LEAST_KEPT, _LEAST_SWING, _LEAST_TREBLE = 0.2, 5, 3e-6


def sound_flaws(path: Path) -> list[str]:
    """Judge a clip, which is read whole."""
    with Recording(path) as recording:
        channels = np.concatenate(list(recording.blocks(mixed=False)))
    flaws = [_CLIPPED] * any(map(_is_clipped, np.abs(channels.T)))
    if channels.shape[1] > 1 and cancels(path):
        return [*flaws, CANCELS]
    bands = smoothed(np.concatenate(list(band_powers([channels.mean(1)], recording.rate))))
    if not len(bands := bands[bands.sum(1) > DIGITAL_SILENCE]):
        return [*flaws, _NOISE]
    low, high = np.percentile(bands, [20, 95], 0)
    density = bands.mean(0) / np.diff(EDGES)
    flaws += [_NOISE] * bool((high < _LEAST_SWING * low + high.max() / 1000).all())
    return flaws + [_NARROW] * bool(recording.rate < 12_000 or density[-1] < _LEAST_TREBLE * density[:-2].mean())


def cancels(path: Path) -> bool:
    """Judge a recording of any length."""
    mixed = apart = 0.0
    with Recording(path) as recording:
        for block in recording.blocks(mixed=False):
            if block.shape[1] == 1:
                return False
            mixed += float(np.square(block.mean(1)).sum())
            apart += float(np.square(block).sum()) / block.shape[1]
    return mixed < _LEAST_KEPT * apart * 2 / block.shape[1]


def _is_clipped(sizes: np.ndarray) -> bool:
    """Samples pile up at full scale, or at a lower peak if the level was turned down afterwards."""
    peak, enough = sizes.max(), _CLIPPED_SHARE * len(sizes)
    top, below = np.count_nonzero(sizes > 0.98 * peak), np.count_nonzero(sizes > 0.8 * peak)
    return bool(np.count_nonzero(sizes >= 0.99) > enough or top > max(enough, 0.4 * below))  # a sine has 0.31


def misfit(reading: Reading, seconds: float) -> str | None:
    """Say so if no speaker would take so long, or so short a time, over this text."""
    count = len(_spoken(reading))
    if count > _FASTEST * seconds:
        return f"the text is too long for its recording: {count} phonemes in {seconds:.1f} s"
    if count < _SLOWEST * (seconds - _SLACK):
        return f"the text is too short for its recording: {count} phonemes in {seconds:.1f} s"
    return None


def disagreement(given: Reading, heard: Reading | None, language: str) -> float:
    """The share of characters that differ, as read out. Other scripts spell one sound many ways, so go by phonemes."""
    if heard is None:
        return 1.0
    first, second = (
        [each for each in reading.normalized.casefold() if each.isalnum()] if language == "en" else _spoken(reading)
        for reading in (given, heard)
    )
    return edit_distance(first, second) / max(len(first), len(second), 1)


def _spoken(reading: Reading) -> list[str]:
    return [symbol for symbol in reading.phonemes if symbol not in (*PUNCTUATION, "[", "]")]  # Japanese marks pitch
