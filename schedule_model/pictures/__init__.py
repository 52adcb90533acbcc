"""Timelines as SVG, HTML and Perfetto traces. Each takes results by their titles."""

import json
from collections.abc import Mapping
from pathlib import Path

from schedule_model.atomic import PathLike, write_text
from schedule_model.errors import UserError
from schedule_model.pictures.perfetto import trace
from schedule_model.pictures.timeline import svg
from schedule_model.step import Step

ENDINGS = (".svg", ".html", ".trace.json", ".json")
_MOST_DRAWN = {".svg": 200_000, ".html": 200_000, ".trace.json": 1_000_000}
_MOST_INLINE = 20_000

_PAGE = """\
<!doctype html>
<html lang="en"><meta charset="utf-8"><title>Pipeline timeline</title>
<style>
body {{ margin: 16px; font: 14px system-ui, sans-serif; color: #222; background: #fff }}
#frame {{ overflow-x: auto }} svg {{ width: 100%; min-width: 900px; height: auto; max-width: none !important }}
</style>
<label>Zoom <input type="range" min="0" max="5" step="0.1" value="0"
 oninput="document.querySelector('svg').style.width = 100 * 2 ** this.value + '%'"></label>
Point at an action for its times.
<div id="frame">{}</div>
</html>
"""


def ending_of(path: PathLike) -> str:
    ending = next((ending for ending in ENDINGS if Path(path).name.lower().endswith(ending)), None)
    if ending is None:
        raise UserError(f"Cannot tell what to write to {path}. End its name with one of {', '.join(ENDINGS)}.")
    return ending


def save(path: PathLike, results: Mapping[str, Step]) -> None:
    ending, actions = ending_of(path), sum(len(result.schedule) for result in results.values())
    if actions > _MOST_DRAWN.get(ending, actions):
        raise UserError(
            f"{path} would show {actions:,} actions. The limit is {_MOST_DRAWN['.svg']:,} for a picture, and "
            f"{_MOST_DRAWN['.trace.json']:,} for a .trace.json."
        )
    if ending == ".trace.json":
        text = json.dumps(trace(results))
    elif ending == ".json":
        figures = {title: result.to_dict() for title, result in results.items()}
        text = json.dumps(next(iter(figures.values())) if len(figures) == 1 else figures)
    else:
        text = svg(results) if ending == ".svg" else _PAGE.format(svg(results))
    write_text(path, text)


def inline(results: Mapping[str, Step]) -> str:
    """Return what a notebook shows."""
    actions = sum(len(result.schedule) for result in results.values())
    if actions > _MOST_INLINE:
        return f"<p>{actions:,} actions are too many to show here. Save a .html or .trace.json file instead.</p>"
    return svg(results)
