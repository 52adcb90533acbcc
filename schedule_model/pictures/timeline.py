"""A timeline as SVG: a lane for each rank, with its actions above its memory."""

import math
import re
import textwrap
from collections.abc import Iterator, Mapping
from html import escape

import numpy as np

from schedule_model.pictures.perfetto import KIND_NAMES
from schedule_model.step import Step
from schedule_model.wording import size_text, time_text

_WIDTH, _LEFT, _RIGHT = 1200, 64, 104
_ACTIONS, _MEMORY, _LANE = 22, 14, 42
# For each kind, a strong shade and a pale one, which a rank's chunks take in turn.
_COLOURS = (("#2b6cb0", "#9cc3ec"), ("#1f7a5a", "#9bd8bf"), ("#0f7f8c", "#97d9e0"), ("#b45f06", "#f5c58a"))
_TAIL_COLOURS = {"gradient reduction": "#8856a7", "optimizer": "#555555"}
_MEMORY_COLOUR = "#c9ced6"


def svg(results: Mapping[str, Step]) -> str:
    """Draw the results one above another, on one time axis."""
    longest = max(result.step_time for result in results.values()) or 1.0
    parts, top = list(_legend(results)), 30
    for title, result in results.items():
        for line in (line for text in result.caption for line in textwrap.wrap(text, 170)):
            top += 16
            parts.append(_text(_LEFT, top, line))
        parts += [f'<g transform="translate(0 {top})">', *_panel(title, result, longest), "</g>"]
        top += 62 + _LANE * result.schedule.ranks
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {top}" width="{_WIDTH}" role="img" '
        'style="max-width:100%;height:auto" font-family="system-ui, sans-serif" font-size="12" fill="#222">'
        f'<rect width="{_WIDTH}" height="{top}" fill="#fff"/>' + "\n".join(parts) + "</svg>\n"
    )


def _text(x: float, y: float, text: str, extra: str = "") -> str:
    # XML has no way to write most control characters, or a lone surrogate from a file's name.
    safe = re.sub("[\x00-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)
    return f'<text x="{x:.1f}" y="{y:.1f}" {extra}>{escape(safe)}</text>'


def _legend(results: Mapping[str, Step]) -> Iterator[str]:
    kinds = sorted({kind for result in results.values() for kind in np.unique(result.schedule.kind).tolist()})
    entries = {KIND_NAMES[kind]: _COLOURS[kind][0] for kind in kinds}
    for name, part in zip(_TAIL_COLOURS, ("grad_reduce", "optimizer"), strict=True):
        if any(getattr(result, part).any() for result in results.values()):
            entries[name] = _TAIL_COLOURS[name]
    x = _LEFT
    for name, colour in (entries | {"activations held": _MEMORY_COLOUR}).items():
        yield f'<rect x="{x}" y="8" width="12" height="12" fill="{colour}"/>' + _text(x + 16, 18, name)
        x += 36 + round(6.5 * len(name))
    if any(result.schedule.chunks > result.schedule.ranks for result in results.values()):
        yield _text(x, 18, "pale: every second chunk of a rank", 'fill="#666"')


def _panel(title: str, result: Step, longest: float) -> Iterator[str]:
    schedule, scale = result.schedule, (_WIDTH - _LEFT - _RIGHT) / longest
    heading = f"{title}: step {time_text(result.step_time, result.physical)}, bubble {result.bubble_rate:.1%}"
    yield _text(_LEFT, 18, heading, 'font-size="14" font-weight="600"')
    yield _text(_WIDTH - _RIGHT + 8, 18, "predicted peak", 'fill="#666"')
    bottom = 28 + _LANE * schedule.ranks
    for time in _ticks(longest):
        x = _LEFT + time * scale
        yield f'<path d="M{x:.1f} 26V{bottom}" stroke="#e6e6e6"/>'
        yield _text(x, bottom + 13, time_text(time, result.physical), 'text-anchor="middle" fill="#666"')

    resident = np.broadcast_to(result.memory.resident, schedule.ranks)
    during, after = (level - resident[schedule.placement[schedule.chunk]] for level in result.memory.levels(schedule))
    heights = np.stack([during, after]) * _MEMORY / (during.max() or 1.0)
    lefts, rights = _LEFT + result.start * scale, _LEFT + (result.start + result.duration) * scale
    for rank, actions in enumerate(schedule.by_rank(np.arange(len(schedule)))):
        top = 28 + _LANE * rank
        yield _text(_LEFT - 8, top + 15, f"rank {rank}", 'text-anchor="end"')
        yield from _actions(result, actions.tolist(), top, scale)
        for name, start, length in (
            ("gradient reduction", result.rank_ends[rank], result.grad_reduce[rank]),
            ("optimizer", result.optimizer_start, result.optimizer[rank]),
        ):
            if length:
                yield _box(result, name, start, length, top, scale, _TAIL_COLOURS[name])
        floor = top + _ACTIONS + 1 + _MEMORY
        steps = "".join(
            f"H{lefts[at]:.2f}V{floor - heights[0, at]:.1f}H{rights[at]:.2f}V{floor - heights[1, at]:.1f}"
            for at in actions
        )
        yield f'<path d="M{_LEFT} {floor}{steps}Z" fill="{_MEMORY_COLOUR}"/>'
        peak = size_text(result.peak_memory[rank], result.physical) if during.any() else "unknown"
        yield _text(_WIDTH - _RIGHT + 8, top + 15, peak)


def _actions(result: Step, actions: list[int], top: float, scale: float) -> Iterator[str]:
    schedule = result.schedule
    pale = {chunk: turn % 2 for turn, chunk in enumerate(np.unique(schedule.chunk[actions]).tolist())}
    for at in actions:
        start, length, shade = result.start[at], result.duration[at], pale[schedule.chunk[at]]
        yield _box(result, schedule.label(at), start, length, top, scale, _COLOURS[schedule.kind[at]][shade])
        number = str(schedule.microbatch[at])
        # A narrow action gets small type, which can be read when zoomed.
        if (size := min(11, 1.4 * length * scale / len(number))) >= 2:
            ink = "#222" if shade else "#fff"
            style = f'font-size="{size:.1f}" text-anchor="middle" pointer-events="none" fill="{ink}"'
            yield _text(_LEFT + (start + length / 2) * scale, top + _ACTIONS / 2 + size / 3, number, style)


def _box(result: Step, name: str, start: float, length: float, top: float, scale: float, colour: str) -> str:
    width = max(length * scale * 0.9, length * scale - 0.6)
    times = f"{time_text(length, result.physical)}, from {time_text(start, result.physical)}"
    return (
        f'<rect x="{_LEFT + start * scale:.2f}" y="{top}" width="{width:.3f}" height="{_ACTIONS}" fill="{colour}">'
        f"<title>{name}: {times}</title></rect>"
    )


def _ticks(longest: float) -> list[float]:
    power = 10.0 ** max(math.floor(math.log10(longest)) - 1, -300)
    step = next(power * factor for factor in (1, 2, 5, 10) if longest / (power * factor) <= 12)
    return [step * index for index in range(int(longest / step) + 1)]
