"""Choose where to cut a recording into clips. It is read in blocks, and lengths are in frames of 10 ms."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from datamodules.voice.levels import DIGITAL_SILENCE, FRAMES_A_SECOND, band_powers, smoothed

SHORTEST, LONGEST = 2 * FRAMES_A_SECOND, 12 * FRAMES_A_SECOND
# The background is measured anew for each such stretch, since it changes over a long recording.
_STRETCH = 30 * FRAMES_A_SECOND
_OVER_BACKGROUND, _UNDER_SPEECH, _UNDER_ALL_SPEECH = 5, 1e-4, 1e-5
# The closure of a "p" or a "t" is a silence inside a word, and is shorter than a sure pause.
_SURE_PAUSE, _GOOD_PAUSE, _LONG_PAUSE = 12, 35, 100
_MARGIN = 20
_LONGEST_CLICK = 12
_BETWEEN_FORCED_CUTS = 50


class Span(NamedTuple):
    """A clip, in samples. One that is `forced` ends where there was no sure pause."""

    start: int
    stop: int
    forced: bool


class _Pause(NamedTuple):
    start: int
    stop: int
    cost: float


def find_clips(blocks: Iterable[np.ndarray], rate: int, samples: int) -> list[Span]:
    """Return clips of 2 to 12 s that hold all the speech. A shorter recording is one clip, and steady noise none."""
    judged = [_judge(smoothed(stretch)) for stretch in _stretches(band_powers(blocks, rate))]
    if not judged:
        return []
    sounding, power = map(np.concatenate, zip(*judged, strict=True))
    if not (pauses := _pauses(sounding & (power > _UNDER_ALL_SPEECH * np.percentile(power, 99)), power)):
        return []
    if len(power) <= SHORTEST:
        return [Span(0, samples, False)]
    spans = []
    for first, last in pairwise(_cheapest(pauses)):
        start, stop = _bounds(pauses, first, last)
        forced = last < len(pauses) - 1 and pauses[last].stop - pauses[last].start < _SURE_PAUSE
        spans.append(Span(start * rate // FRAMES_A_SECOND, stop * rate // FRAMES_A_SECOND, forced))
    return spans


def _stretches(parts: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    pending = None
    for part in parts:
        pending = part if pending is None else np.concatenate([pending, part])
        while len(pending) >= 2 * _STRETCH:  # so that the last is no shorter than the others
            yield pending[:_STRETCH]
            pending = pending[_STRETCH:]
    if pending is not None:
        yield pending


def _judge(bands: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each frame stands out in any band, as a soft "f" does in just one, and its power."""
    power = bands.sum(1)
    if not (live := power > DIGITAL_SILENCE).any():
        return live, power
    loud, threshold = np.percentile(power[live], 95), _OVER_BACKGROUND * np.percentile(bands[live], 5, 0)
    if not live.all():  # a noise gate may have left no background to measure
        threshold = np.minimum(threshold, loud / 30)
    return (bands > np.maximum(threshold, _UNDER_SPEECH * loud)).any(1), power


def _pauses(sounding: np.ndarray, power: np.ndarray) -> list[_Pause]:
    """List the places where a cut could go. The first and the last are the recording's ends."""
    sounds = np.flatnonzero(np.diff(sounding, prepend=False, append=False)).reshape(-1, 2)
    apart = np.concatenate([[True], sounds[1:, 0] - sounds[:-1, 1] > _GOOD_PAUSE, [True]])
    sounds = sounds[~(apart[:-1] & apart[1:] & (sounds[:, 1] - sounds[:, 0] <= _LONGEST_CLICK))]
    pauses, end = [], 0
    for start, stop in sounds.tolist():
        # A long pause is better cut than kept inside a clip.
        cost = 60 * max(1 - (start - end) / _GOOD_PAUSE, 0) ** 3 + 1 - 3 * max((start - end) / _LONG_PAUSE - 0.5, 0)
        pauses.append(_Pause(end, start, cost))
        for at in range(start + 1, stop - _BETWEEN_FORCED_CUTS, _BETWEEN_FORCED_CUTS):
            dip = at + int((near := power[at : at + _BETWEEN_FORCED_CUTS]).argmin())
            pauses.append(_Pause(dip, dip, 70 + 30 * float(near.min() / near.max()) ** 0.25))
        end = stop
    return [*pauses, _Pause(end, len(power), 0)] if pauses else []


def _bounds(pauses: list[_Pause], first: int, last: int) -> tuple[int, int]:
    """Give the sound between two pauses a margin, and more of them if it is too short without."""
    before, after = pauses[first], pauses[last]
    lowest = (before.start + before.stop) // 2 if first else 0
    highest = (after.start + after.stop) // 2 if last < len(pauses) - 1 else after.stop
    start, stop = max(before.stop - _MARGIN, lowest), min(after.start + _MARGIN, highest)
    if (lacking := SHORTEST + 1 - (stop - start)) > 0:  # one more, since samples are rounded
        start = max(min(start - lacking // 2, highest - SHORTEST - 1), lowest)
        stop = min(start + SHORTEST + 1, highest)
    return start, stop


def _cheapest(pauses: list[_Pause]) -> list[int]:
    """Choose all cuts together, so that a good one now does not force a bad one later."""
    costs, previous = [0.0], [0]
    for last in range(1, len(pauses)):
        options = []
        for first in range(last - 1, -1, -1):
            start, stop = _bounds(pauses, first, last)
            if stop - start > LONGEST:
                break
            options.append((costs[first] + 1000 * (stop - start <= SHORTEST) + ((stop - start) / LONGEST) ** 2, first))
        cost, first = min(options)
        costs.append(cost + pauses[last].cost)
        previous.append(first)
    chosen = [len(pauses) - 1]
    while chosen[-1]:
        chosen.append(previous[chosen[-1]])
    return chosen[::-1]
