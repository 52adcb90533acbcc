"""The names that people give to the splits, as folders or in a table's column."""

import re

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def words_of(name: str) -> list[str]:
    """Part `train_set2` or `trainSet` into its words, without the numbers."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_in(*names: str) -> str | None:
    """Return the split that the first of these names to mention just one is about."""
    mentioned = ({SPLIT_NAMES[word] for word in words_of(name) if word in SPLIT_NAMES} for name in names)
    return next((splits.pop() for splits in mentioned if len(splits) == 1), None)
