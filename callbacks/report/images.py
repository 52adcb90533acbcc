"""The report's sections for image classification and regression."""

import io
from collections.abc import Iterable
from typing import Any

from callbacks.report.page import Html, number, paragraph, picture, plot, section, table, tag
from lit_tasks.media.images import UnreadableImage, read_image
from lit_tasks.vision.classifier import ImageClassifier
from lit_tasks.vision.module import ImageTask

_THUMBNAIL = 224
_LARGEST_MATRIX = 40
_MOST_CONFUSIONS = 30
_MOST_PLOTS = 12


def sections(task: ImageTask, data: Any) -> list[Html]:
    """Describe the best validation, with its photos if the data module can name them."""
    samples = getattr(data, "samples", {}).get("val")
    assert task.best is not None
    review, names = task.best["review"], task.names
    if isinstance(task, ImageClassifier):
        parts = [_outcomes(names, review) if task.multi_label else _confusion(names, review), _per_class(names, review)]
        title, captions = "Most confident mistakes", _mistakes(names, review)
    else:
        parts = [_predicted_against_true(names, review, task)]
        title, captions = "Worst predictions", _worst(names, review)
    if samples is not None:
        shown = [_photo(samples[int(review["index"][row])], lines) for row, lines in captions]
        parts.append(section(title, tag("div", *shown, class_="gallery") if shown else paragraph("There are none.")))
    return parts


def _photo(sample: Any, lines: Iterable[str]) -> Html:
    try:
        image = read_image(sample.path, at_least=_THUMBNAIL)
        image.thumbnail((_THUMBNAIL, _THUMBNAIL))
        image.save(data := io.BytesIO(), "JPEG", quality=85, comment=b"")
        shown = picture(data.getvalue(), "jpeg", sample.name)
    except UnreadableImage as error:
        shown = paragraph(f"The file {error.reason}.")
    return tag("figure", shown, tag("figcaption", *(tag("div", line) for line in lines), tag("small", sample.name)))


def _mistakes(names: list[str], review: dict[str, Any]) -> list[tuple[int, list[str]]]:
    def spelt(places: list[int]) -> str:
        return ", ".join(names[place] for place in places) or "nothing"

    return [
        (m["row"], [f"said {spelt(m['said'])} ({m['sure']:.0%})", f"is {spelt(m['true'])}"]) for m in review["mistakes"]
    ]


def _confusion(names: list[str], review: dict[str, Any]) -> Html:
    counts = {(true, said): count for true, said, count in review["confusion"].tolist()}
    support = review["support"].tolist()
    if len(names) > _LARGEST_MATRIX:
        return _large_confusion(names, counts, support)

    def cell(true: int, said: int) -> Html:
        count = counts.get((true, said), 0)
        colour, strength = "45 164 78" if true == said else "207 34 46", 0.15 + 0.6 * count / max(support[true], 1)
        return tag("td", count, style=f"background: rgb({colour} / {strength:.2f})") if count else tag("td")

    places = range(len(names))
    rows = ([tag("th", names[true]), *(cell(true, said) for said in places)] for true in places)
    legend = paragraph("Each row is a true class, and each column a predicted one.")
    return section("Confusion matrix", legend, table(["", *names], rows, "matrix"))


def _large_confusion(names: list[str], counts: dict[tuple[int, int], int], support: list[float]) -> Html:
    def draw(axes: Any) -> None:
        true, said = zip(*counts, strict=True)
        shares = [count / support[row] for (row, _), count in counts.items()]
        side = max(330 / len(names), 1) ** 2
        axes.scatter(said, true, side, shares, marker="s", cmap="Blues", vmin=-0.3, vmax=1, lw=0, rasterized=True)
        axes.set(xlabel="predicted class", ylabel="true class", xlim=(-1, len(names)), ylim=(len(names), -1))

    wrong = sorted(((count, true, said) for (true, said), count in counts.items() if true != said), reverse=True)
    rows = ((names[true], names[said], count) for count, true, said in wrong[:_MOST_CONFUSIONS])
    return section(
        "Confusion matrix", plot("confusion matrix", draw, (6, 6)), table(("True", "Predicted", "Images"), rows)
    )


def _outcomes(names: list[str], review: dict[str, Any]) -> Html:
    rows = ([name, *counts] for name, counts in zip(names, review["outcomes"].tolist(), strict=True))
    return section(
        "Confusion matrix of each class", table(("Class", "Found", "False alarms", "Rightly absent", "Missed"), rows)
    )


def _per_class(names: list[str], review: dict[str, Any]) -> Html:
    columns = (review[key].tolist() for key in ("support", "precision", "recall"))
    rows = ((name, int(count), number(p), number(r)) for name, count, p, r in zip(names, *columns, strict=True))
    return section("Each class", table(("Class", "Images", "Precision", "Recall"), rows))


def _predicted_against_true(names: list[str], review: dict[str, Any], task: ImageTask) -> Html:
    def scatter(place: int) -> Html:
        def draw(axes: Any) -> None:
            true, predicted = review["true"][:, place].numpy(), review["predicted"][:, place].numpy()
            ends = [min(true.min(), predicted.min()), max(true.max(), predicted.max())]
            axes.plot(ends, ends, color="#8c959f", lw=1)
            axes.scatter(true, predicted, 16, alpha=0.55, color="#0969da", lw=0, rasterized=len(true) > 2000)
            axes.set(title=names[place], xlabel="true", ylabel="predicted")

        return plot(f"{names[place]}: predicted against true", draw, (4.4, 4.2))

    parts = [scatter(place) for place in range(min(len(names), _MOST_PLOTS))]
    if len(names) > _MOST_PLOTS:
        parts.append(paragraph(f"The first {_MOST_PLOTS} of {len(names)} targets are drawn."))
    if len(names) > 1 and task.best is not None:
        keys = [*(f"val/{score}" for score in task.headline_metrics), "baseline/rmse"]
        rows = ([name, *(number(task.best["scores"].get(f"{key}/{name}")) for key in keys)] for name in names)
        parts.append(table(["Target", *keys], rows))
    return section("Predicted against true", *parts)


def _worst(names: list[str], review: dict[str, Any]) -> list[tuple[int, list[str]]]:
    def lines(row: int) -> list[str]:
        values = zip(names[:_MOST_PLOTS], review["predicted"][row].tolist(), review["true"][row].tolist(), strict=False)
        return [f"{name}: said {number(predicted)}, is {number(true)}" for name, predicted, true in values]

    return [(row, lines(row)) for row in review["worst"]]
