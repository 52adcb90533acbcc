"""Find the photos that are near-copies of each other, and those that merely look alike."""

import base64
from collections import defaultdict

from torch import Tensor

from datamodules.vision.sample import Sample
from lit_tasks.vision import thumbnails
from lit_tasks.vision.similarity import look_alike_groups, near_copies

# Two photos and their similarity, from 0 to 1.
Pair = tuple[Sample, Sample, float]
# Simple pictures come a little less close by chance.
_LEAST_SIMILARITY = 0.86


def near_copy_pairs(samples: list[Sample]) -> list[Pair]:
    """As with `cluster`, the result depends on the files' content, not on their names or their order."""
    ordered, pixels = _in_order(samples)
    rows = thumbnails.has_detail(pixels).nonzero()[:, 0].tolist()
    found = near_copies(thumbnails.layouts(pixels[rows])) if rows else {}
    pairs = [(ordered[rows[a]], ordered[rows[b]], value) for (a, b), value in found.items()]
    return sorted((pair for pair in pairs if pair[2] >= _LEAST_SIMILARITY), key=lambda pair: -pair[2])


def cluster(samples: list[Sample], pairs: list[Pair], by_class: bool) -> None:
    """Give the same `cluster` to the photos that belong on one side of a split."""
    ordered, pixels = _in_order(samples)
    place_of = {id(sample): place for place, sample in enumerate(ordered)}
    copies = [[place_of[id(first)], place_of[id(second)]] for first, second, _ in pairs]
    classes: dict[object, list[int]] = defaultdict(list)
    for place, sample in enumerate(ordered):
        classes[sample.label if by_class else ()].append(place)
    alike = [
        [places[row] for row in group]
        for places in classes.values()
        if len(places) > 2
        for group in look_alike_groups(thumbnails.scenes(pixels[places]))
    ]
    for sample, number in zip(ordered, _clusters(ordered, classes, copies + alike), strict=True):
        sample.cluster = number


def _in_order(samples: list[Sample]) -> tuple[list[Sample], Tensor]:
    ordered, data = sorted(samples, key=lambda sample: sample.digest), bytearray()
    for sample in ordered:
        data += base64.b64decode(sample.thumbnail)
    return ordered, thumbnails.stacked(data)


def _clusters(samples: list[Sample], classes: dict[object, list[int]], alike: list[list[int]]) -> list[int]:
    """Join the same pixels and the user's groups, and then the look-alikes while that leaves enough to split."""
    leader, size = list(range(len(samples))), [1] * len(samples)

    def find(place: int) -> int:
        while leader[place] != place:
            leader[place] = leader[leader[place]]
            place = leader[place]
        return place

    def join(first: int, second: int, most: float) -> None:
        first, second = find(first), find(second)
        if first != second and size[first] + size[second] <= most:
            leader[second], size[first] = first, size[first] + size[second]

    firsts: dict[object, int] = {}
    for place, sample in enumerate(samples):
        for key in (sample.look, *([] if sample.group is None else [("group", sample.group)])):
            join(firsts.setdefault(key, place), place, len(samples))
    room = {place: max(len(places) / 2, 2) for places in classes.values() for place in places}
    for first, *others in alike:
        for other in others:
            join(first, other, min(room[first], room[other]))
    return [find(place) for place in range(len(samples))]
