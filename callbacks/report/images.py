"""The report's sections for image classification and regression."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from callbacks.image_suspects import LABEL, Suspect, as_csv, near_copies_of, suspects_of, warnings_of
from callbacks.report.page import Html, number, paragraph, picture, plot, section, table, tag
from lit_tasks.files import SUSPECTS, write_text
from lit_tasks.media.images import UnreadableImage, read_image
from lit_tasks.vision.classifier import ImageClassifier
from lit_tasks.vision.metrics import WORST_SHOWN, Metrics
from lit_tasks.vision.module import ImageTask

_THUMBNAIL = 224
_LARGEST_MATRIX = 40
_MOST_CONFUSIONS = 30
_MOST_PLOTS = 12


def sections(task: ImageTask, data: Any) -> list[Html]:
    """Describe the best validation, with its photos if the data module can name them."""
    assert task.best is not None
    choice = [section("Features", paragraph(task.choice_of_features))] if task.choice_of_features else []
    return _described(task, task.best["scores"], task.best["review"], "val", data) + choice


def test_sections(task: ImageTask, data: Any) -> list[Html]:
    described = _described(task, task.last_metrics, task.last_review, "test", data)
    return described + _near_copies(task, near_copies_of(data))


def _described(task: ImageTask, scores: Metrics, review: dict[str, Any], stage: str, data: Any) -> list[Html]:
    samples, names = getattr(data, "samples", {}).get(stage), task.names
    if isinstance(task, ImageClassifier):
        parts = [_outcomes(names, review) if task.multi_label else _confusion(names, review), _per_class(names, review)]
        parts += [_thresholds(review["curves"], scores, stage)] if review.get("curves") else []
        title, captions = "Most confident mistakes", _mistakes(names, review)
    else:
        parts = [_predicted_against_true(names, review, task, scores, stage)]
        title, captions = "Worst predictions", _worst(names, review)
    if samples is not None:
        parts.append(section(title, _gallery([_photo(task, samples[int(review["index"][r])], c) for r, c in captions])))
    return parts


class SuspectsAudit:
    files: ClassVar = {SUSPECTS: lambda text: text.startswith(as_csv([]).encode())}

    @staticmethod
    def write(task: ImageTask, data: Any, folder: Path) -> tuple[list[str], list[Html]]:
        if not hasattr(data, "near_copies"):  # only our data modules say which file a sample is
            return [], []
        suspects = suspects_of(task, data)
        write_text(folder / SUSPECTS, as_csv(suspects))
        photos = len(data.samples["train"]) + len(data.samples["val"])
        return warnings_of(suspects, photos, folder / SUSPECTS), _suspects_sections(task, suspects)


def _suspects_sections(task: Any, suspects: list[Suspect]) -> list[Html]:
    labels = [suspect for suspect in suspects if suspect.problem == LABEL]
    shown = [
        _photo(task, s.sample, [f"labelled {s.label or 'nothing'}", f"looks like {s.suggested or 'nothing'}"])
        for s in labels[:WORST_SHOWN]
    ]
    if task.suspects is None:
        content = [paragraph("They were not looked for. That is part of the probe, which --model.mode finetune skips.")]
    else:
        how = f"A head that had not seen them disagrees with {len(labels)} label(s). {SUSPECTS} lists them all."
        content = [*([paragraph(how)] if labels else []), _gallery(shown)]
    return [section("Likely wrong labels", *content), *_near_copies(task, [s for s in suspects if s.problem != LABEL])]


def _near_copies(task: ImageTask, suspects: list[Suspect]) -> list[Html]:
    pairs = [(suspect.sample, suspect.suggested) for suspect in suspects[: WORST_SHOWN // 2]]
    shown = [
        _photo(task, each, [f"pair {at}: {each.split or 'train'}"]) for at, pair in enumerate(pairs, 1) for each in pair
    ]
    return [section("Near-copies across splits", _gallery(shown))] if shown else []


def _gallery(photos: list[Html]) -> Html:
    return tag("div", *photos, class_="gallery") if photos else paragraph("There are none.")


def _photo(task: ImageTask, sample: Any, lines: Iterable[str]) -> Html:
    try:
        image = read_image(sample.path, _THUMBNAIL, task.preprocessing.white_level)
        image.thumbnail((_THUMBNAIL, _THUMBNAIL))
        image.save(data := io.BytesIO(), "JPEG", quality=85, comment=b"")
        shown = picture(data.getvalue(), "jpeg", sample.name)
    except UnreadableImage as error:
        shown = paragraph(f"The file {error.reason}.")
    return tag("figure", shown, tag("figcaption", *(tag("div", line) for line in lines), tag("small", sample.name)))


def _thresholds(curves: dict[str, Any], scores: Metrics, stage: str) -> Html:
    def curve(name: str) -> Html:
        def draw(axes: Any) -> None:
            recall, precision = curves[name].numpy().T
            axes.step([0, *recall], [precision[0], *precision], color="#0969da")
            if None not in (
                chosen := [scores.get(f"{stage}/{key}_at_threshold/{name}") for key in ("recall", "precision")]
            ):
                axes.plot(*chosen, "o", mfc="none", ms=11, color="#1a7f37")
            axes.set(title=name, xlabel="recall", ylabel="precision", xlim=(-0.04, 1.04), ylim=(-0.04, 1.04))

        return plot(f"{name}: precision against recall", draw)

    keys = ("auroc", "average_precision", "threshold", "precision_at_threshold", "recall_at_threshold")
    rows = ([name, *(number(scores.get(f"{stage}/{key}/{name}")) for key in keys)] for name in curves)
    return section(
        "Precision and recall",
        paragraph("The ring is the threshold on p(CLASS) with the best F1 in validation. The label column uses 0.5."),
        *map(curve, list(curves)[:_MOST_PLOTS]),
        table(("Class", "AUROC", "Average precision", "Threshold", "Precision there", "Recall there"), rows),
    )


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


def _predicted_against_true(
    names: list[str], review: dict[str, Any], task: ImageTask, scores: Metrics, stage: str
) -> Html:
    def scatter(place: int) -> Html:
        def draw(axes: Any) -> None:
            true, predicted = review["true"][:, place].numpy(), review["predicted"][:, place].numpy()
            ends = [np.nanmin([true, predicted]), np.nanmax([true, predicted])]
            axes.plot(ends, ends, color="#8c959f", lw=1)
            axes.scatter(true, predicted, 16, alpha=0.55, color="#0969da", lw=0, rasterized=len(true) > 2000)
            axes.set(title=names[place], xlabel="true", ylabel="predicted")

        return plot(f"{names[place]}: predicted against true", draw, (4.4, 4.2))

    parts = [scatter(place) for place in range(min(len(names), _MOST_PLOTS))]
    if len(names) > _MOST_PLOTS:
        parts.append(paragraph(f"The first {_MOST_PLOTS} of {len(names)} targets are drawn."))
    if len(names) > 1:
        keys = [*(f"{stage}/{score}" for score in task.headline_metrics), "baseline/rmse"]
        rows = ([name, *(number(scores.get(f"{key}/{name}")) for key in keys)] for name in names)
        parts.append(table(["Target", *keys], rows))
    return section("Predicted against true", *parts)


def _worst(names: list[str], review: dict[str, Any]) -> list[tuple[int, list[str]]]:
    def lines(row: int) -> list[str]:
        values = zip(names[:_MOST_PLOTS], review["predicted"][row].tolist(), review["true"][row].tolist(), strict=False)
        return [
            f"{name}: said {number(predicted)}, is {number(true)}" for name, predicted, true in values if true == true
        ]

    return [(row, lines(row)) for row in review["worst"]]
