"""Cut a validation split that is seeded, stratified, and keeps groups, copies and look-alikes on one side."""

import hashlib
from collections import Counter, defaultdict

from datamodules.vision.sample import Sample
from lit_tasks.errors import UserError

_NEARLY = 0.6


def make_split(samples: list[Sample], fraction: float, seed: int, stratified: bool) -> None:
    """Set each sample's `split`. It depends on the files' content, not on their names or their order."""

    def strata(unit: list[Sample]) -> Counter[object]:
        return Counter(name for sample in unit for name in (sample.label if stratified and sample.label else [None]))

    total = strata(samples)
    wanted = {name: max(round(fraction * count), 1) for name, count in total.items()}
    held: Counter[object] = Counter()

    def leaves_some_to_train_on(counts: Counter[object]) -> bool:
        return all(held[name] + count < total[name] for name, count in counts.items())

    def gain(counts: Counter[object]) -> float:
        short = {name: wanted[name] - held[name] for name in counts}
        return sum((abs(short[name]) - abs(short[name] - count)) / wanted[name] for name, count in counts.items())

    def lot(unit: list[Sample]) -> bytes:
        return hashlib.sha256(f"{seed} {min(sample.digest for sample in unit)}".encode()).digest()

    def hold_out(unit: list[Sample], counts: Counter[object]) -> None:
        held.update(counts)
        for sample in unit:
            sample.split = "val"

    clusters = defaultdict(list)
    for sample in samples:
        sample.split = "train"
        clusters[sample.cluster].append(sample)
    units = [(unit, strata(unit)) for unit in sorted(clusters.values(), key=lot)]
    full: set[object] = set()
    # Rare classes choose first, while the common ones that come with them still have room.
    for unit, counts in sorted(units, key=lambda pair: min(total[name] for name in pair[1])):
        if gain(counts) <= 0:
            # Topping a class up with whatever is small enough would fill validation with its odd photos.
            full.update(name for name in counts if len(unit) > 1 and held[name] >= _NEARLY * wanted[name])
        elif leaves_some_to_train_on(counts) and not full.issuperset(counts):
            hold_out(unit, counts)
    # Where every unit is far larger than the share, the smallest is better than none.
    for unit, counts in sorted(units, key=lambda pair: len(pair[0])):
        if unit[0].split == "train" and not all(held[name] for name in counts) and leaves_some_to_train_on(counts):
            hold_out(unit, counts)
    if not held:
        raise UserError(
            f"These {len(samples)} images cannot be split: holding any out, with its copies and its group, would "
            "leave a class or the whole set with nothing to train on. Add images, give a validation set, or "
            "train without scores, with --data.train_on_all true."
        )
