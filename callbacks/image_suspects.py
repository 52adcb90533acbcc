"""List an image run's likely wrong labels and near-copies, for suspects.csv and the report."""

from typing import Any, NamedTuple

import torch

from lit_tasks.files import csv_text
from lit_tasks.media.images import UnreadableImage, read_image, thumbnail
from lit_tasks.vision import thumbnails

HEADER = ("path", "problem", "label", "suggested", "score")
LABEL, NEAR_COPY = "label", "near-copy"
_LEAST_CORRELATION = 0.6
_MANY = 0.1


class Suspect(NamedTuple):
    """
    Attributes:
        suggested: A label, or the sample that this one is a near-copy of.
        score: From 0 to 1; higher is surer.
    """

    sample: Any
    problem: str
    suggested: Any
    score: float

    @property
    def label(self) -> str:
        parts = self.sample.label
        return ";".join(part if isinstance(part, str) else f"{part:.7g}" if part == part else "" for part in parts)


def suspects_of(task: Any, data: Any) -> list[Suspect]:
    """Return those of the data's check and of the probe, the most doubtful first."""
    found = near_copies_of(data)
    if task.suspects is not None:
        samples, named = data.samples, {suspect.sample.file for suspect in found}
        found += [Suspect(samples[split][at], LABEL, said, doubt) for split, at, doubt, said in task.suspects["labels"]]
        for val, train, similarity in task.suspects["copies"]:
            held_out, seen = samples["val"][val], samples["train"][train]
            if held_out.file not in named and _show_the_same(held_out, seen, task.preprocessing.white_level):
                named.add(held_out.file)
                found.append(Suspect(held_out, NEAR_COPY, seen, similarity))
    return sorted(found, key=lambda suspect: -suspect.score)


def near_copies_of(data: Any) -> list[Suspect]:
    return [Suspect(sample, NEAR_COPY, twin, value) for sample, twin, value in getattr(data, "near_copies", ())]


def _show_the_same(first: Any, second: Any, white_level: int | None) -> bool:
    """Features see through a crop, but plain or repetitive photos may have the same ones without being copies."""
    try:
        small = (thumbnail(read_image(sample.path, 256, white_level)) for sample in (first, second))
        layouts = thumbnails.layouts(thumbnails.stacked(bytearray().join(small))).float()
    except UnreadableImage:
        return False
    return bool(torch.cosine_similarity(layouts[0], layouts[1], dim=0) > _LEAST_CORRELATION)


def warnings_of(suspects: list[Suspect], photos: int, file: object) -> list[str]:
    labels = sum(suspect.problem == LABEL for suspect in suspects)
    caveat = ", though so many may only mean that the backbone cannot tell them apart"
    messages = (
        (labels, "label(s) may be wrong" + caveat * (labels > _MANY * photos)),
        (len(suspects) - labels, "held-out photo(s) have a near-copy in another split, which flatters the scores"),
    )
    return [f"{count} {what}. {file} lists them, and the report shows them." for count, what in messages if count]


def as_csv(suspects: list[Suspect]) -> str:
    rows = (
        (
            each.sample.file,
            each.problem,
            each.label,
            getattr(each.suggested, "file", each.suggested),
            round(each.score, 4),
        )
        for each in suspects
    )
    return csv_text([HEADER, *rows])
