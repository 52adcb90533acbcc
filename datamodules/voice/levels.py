"""The power of a recording in a few frequency bands, a hundred times a second."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lit_tasks.media.audio import resampled

FRAMES_A_SECOND = 100
# In Hz. Rumble and mains hum lie below the first, and a telephone passes nothing of the last band.
EDGES = np.array([100, 600, 1500, 3400, 5500, 7400])
# About 16-bit rounding noise: the recording was muted or padded here.
DIGITAL_SILENCE = 1e-10

_RATE, _HOP, _WINDOW = 16_000, 160, 320
_TAPER = np.hanning(_WINDOW).astype(np.float32)
_SMOOTHED_FRAMES = 5


def band_powers(blocks: Iterable[np.ndarray], rate: int) -> Iterator[np.ndarray]:
    """Yield [frames, bands] for a stream of samples."""
    pending, bins = np.zeros((_WINDOW - _HOP) // 2, np.float32), EDGES * _WINDOW // _RATE
    for block in resampled(blocks, rate, _RATE):
        if len(pending := np.concatenate([pending, block])) >= _WINDOW:
            frames = sliding_window_view(pending, _WINDOW)[::_HOP]
            power = np.abs(np.fft.rfft(frames * _TAPER)[:, : bins[-1]]) ** 2 * (2 / _WINDOW / np.square(_TAPER).sum())
            yield np.add.reduceat(power, bins[:-1], 1).astype(np.float32)
            pending = pending[len(frames) * _HOP :]


def smoothed(powers: np.ndarray) -> np.ndarray:
    """Average neighbouring frames, so that noise is steady."""
    padded = np.pad(powers, ((_SMOOTHED_FRAMES // 2,) * 2, (0, 0)), "edge")
    return sliding_window_view(padded, _SMOOTHED_FRAMES, 0).mean(-1)
