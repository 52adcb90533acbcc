"""The report's HTML, and the sections that every workload has. Text is escaped unless it is `Html`."""

import base64
import contextlib
import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import Any

from lit_tasks.task import Task

# Every rule is under one class, so that a notebook can show the page without taking on its looks.
_STYLE = """
.lit-report {
  font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: #fff; max-width: 1180px; margin: 0 auto;
  padding: .5em 1em 2em; display: flex; flex-wrap: wrap; gap: 0 2em;
  & > * { flex: auto; max-width: 100%; box-sizing: border-box }
  & > h1, & > p, & > :has(.gallery, .versions, ul, details) { flex-basis: 100% }
  & h1 { font-size: 1.6em; margin: .5em 0 0 }
  & h2 { font-size: 1.25em; margin: 1.3em 0 .6em; border-bottom: 1px solid #d8dee4 }
  & h3 { font-size: 1em; margin: 1em 0 .3em }
  & h1, & h3, & li, & figure, & .settings td { overflow-wrap: anywhere }
  & .table { overflow-x: auto }
  & table { border-collapse: collapse; font: inherit; font-variant-numeric: tabular-nums; color: inherit; margin: 0 }
  & tr { background: none !important }
  & th, & td { padding: .25em .8em; text-align: right; border-bottom: 1px solid #eaeef2 }
  & th:first-child, & td:first-child, & .settings td, & .settings th { text-align: left }
  & .matrix td { text-align: center; padding: .25em; min-width: 1.9em }
  & .matrix thead th { writing-mode: vertical-rl; rotate: 180deg; text-align: left; padding: .4em .25em }
  & .plot { max-width: 100% }
  & .gallery { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(175px, 45%), 1fr)); gap: 1em }
  & figure { margin: 0; font-size: 13px }
  & figure img { width: 100%; aspect-ratio: 1; object-fit: contain; background: #f6f8fa }
  & .versions { display: grid; grid-template-columns: repeat(auto-fit, minmax(220px, 1fr)); gap: 1em }
  & .versions img { aspect-ratio: auto; height: 170px; object-fit: fill; display: block }
  & audio { width: 100%; height: 36px; margin-top: .3em }
  & small { color: #59636e; display: block }
  & .status { background: #fff8c5; padding: .6em 1em; margin: .4em 0; overflow-wrap: anywhere }
  @media (max-width: 500px) { padding-inline: 0; font-size: 13px; & th, & td { padding-inline: .3em } }
}
"""


class Html(str):
    """Markup that is safe as it stands."""


def tag(name: str, *content: Any, **attributes: str) -> Html:
    pairs = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    inner = "".join(part if isinstance(part, Html) else escape(str(part)) for part in content)
    return Html(f"<{name}{pairs}>" if name == "img" else f"<{name}{pairs}>{inner}</{name}>")


def document(title: str, sections: Iterable[Html]) -> str:
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    html = tag(
        "html",
        tag("head", Html(head), tag("title", title), tag("style", Html(_STYLE))),
        tag("body", tag("div", tag("h1", title), *sections, class_="lit-report")),
        lang="en",
    )
    # A file name that is not UTF-8 must not make the page invalid.
    return f"<!doctype html>\n{html}\n".encode(errors="surrogateescape").decode(errors="replace")


def section(title: str, *content: Any) -> Html:
    return tag("section", tag("h2", title), *content)


def paragraph(text: str, style: str = "") -> Html:
    return tag("p", text, class_=style)


def table(header: Sequence[Any], rows: Iterable[Sequence[Any]], style: str = "") -> Html:
    """Make a table. A cell that is `Html` is a whole <td> already."""
    head = tag("thead", tag("tr", *(tag("th", name) for name in header)))
    body = (tag("tr", *(cell if isinstance(cell, Html) else tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", head, tag("tbody", *body), class_=style), class_="table")


def picture(data: bytes, kind: str, description: str, style: str = "") -> Html:
    return tag("img", src=f"data:image/{kind};base64,{base64.b64encode(data).decode()}", alt=description, class_=style)


@contextlib.contextmanager
def _plain_text() -> Iterator[None]:
    """Leave text to the browser, which has the fonts for any script, and never read it as mathematics."""
    import matplotlib

    settings: Any = {
        "svg.fonttype": "none",
        "text.parse_math": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def plot(description: str, draw: Callable[[Any], None], size: tuple[float, float] = (3.7, 2.9)) -> Html:
    """Call `draw` with a matplotlib Axes, and return the picture."""
    from matplotlib.figure import Figure

    with _plain_text():
        figure = Figure(size, layout="constrained")
        draw(figure.subplots())
        figure.savefig(drawing := io.BytesIO(), format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    return picture(drawing.getvalue(), "svg+xml", description, "plot")


def number(value: float | None) -> str:
    if value is None or value != value:
        return "not applicable"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"


def warning(message: str) -> Html:
    return paragraph(f"Warning: {message}", "status")


def error_bar(scores: Mapping[str, float], name: str) -> str:
    if f"{name}_low" not in scores:
        return ""
    return f"95% interval {number(scores[f'{name}_low'])} to {number(scores[f'{name}_high'])}"


def metrics_section(task: Task) -> Html:
    assert task.best is not None
    scores = task.best["scores"]
    when = f"from epoch {scores['epoch']} (step {scores['step']})"
    which = "the starting model" if task.best["review"].get("is_start") else when
    return scores_section(task, scores, "val", f"The best checkpoint, by {task.monitor}, is {which}.")


def scores_section(task: Task, scores: Mapping[str, float], stage: str, introduction: str) -> Html:
    def cell(name: str) -> Html:
        bar = error_bar(scores, name)
        return tag("td", number(scores.get(name)), tag("small", bar) if bar else "")

    rows = [
        (
            tag("td", f"{stage}/{name}", tag("small", task.metric_meanings.get(re.sub(r"\d+_", "_", name), ""))),
            cell(f"{stage}/{name}"),
            number(scores.get(f"baseline/{name}")),
        )
        for name in task.headline_metrics
    ]
    header = ("Score", "Best checkpoint" if stage == "val" else "Model", task.baseline_name)
    return section("Scores", paragraph(introduction), table(header, rows))


def curves_section(task: Task) -> Html:
    assert task.best is not None
    best = task.best["scores"]
    rows = [*filter(None, [task.start_scores]), *task.history]
    axis = "epoch" if len({row["epoch"] for row in rows}) == len(rows) else "step"

    def curves(name: str) -> Html:
        def draw(axes: Any) -> None:
            for stage, colour in (("train", "#8c959f"), ("val", "#0969da")):
                if own := [row for row in rows if f"{stage}/{name}" in row]:
                    values = [row[f"{stage}/{name}"] for row in own]
                    axes.plot([row[axis] for row in own], values, ".-", label=stage, color=colour)
            if f"val/{name}" in best:
                axes.plot(best[axis], best[f"val/{name}"], "o", mfc="none", ms=11, color="#1a7f37", label="best")
            # One span for all, so that a loss which starts late is seen to.
            axes.update_datalim([(row[axis], 0) for row in rows], updatey=False)
            axes.autoscale_view()
            axes.set(title=name, xlabel=axis)
            axes.locator_params("x", integer=True, min_n_ticks=1)
            axes.legend(frameon=False)

        return plot(f"{name} by {axis}", draw)

    measured = {name.partition("/")[2] for row in task.history for name in row}
    return section("Curves", *(curves(name) for name in task.curve_metrics if name in measured))


def data_section(notes: list[str], skipped: list[str]) -> Html:
    left_out = tag("ul", *(tag("li", fault) for fault in skipped)) if skipped else paragraph("None.")
    return section("Data", tag("ul", *(tag("li", note) for note in notes)), tag("h3", "Skipped inputs"), left_out)


def settings_section(hardware: str, groups: Mapping[str, Mapping[str, Any]]) -> Html:
    tables = (
        tag("details", tag("summary", title), table(("Option", "Value"), sorted(options.items()), "settings"))
        for title, options in groups.items()
    )
    return section("Settings", paragraph(hardware), *tables)
