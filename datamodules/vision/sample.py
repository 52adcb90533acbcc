"""One labelled photo, and a compact list of them."""

import operator
import pickle
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any


@dataclass(slots=True)
class Sample:
    """
    Attributes:
        file: Its path as text, which takes a third of the memory that `path` would.
        name: How messages and reports show it.
        label: Its class names, or its targets' values.
        split: "train", "val" or "test"; None until a split is made.
        line: The table and line that list it, if any.
        group: Photos of one group stay on one side of a split.
        digest: A hash of the file, once it is checked.
        look: A hash of its pixels, once it is checked.
        thumbnail: In base64, from the check until the photos have been compared.
        cluster: Shared with the photos of its group and those that look like it, which are no independent evidence.
    """

    file: str
    name: str
    label: tuple[str, ...] | tuple[float, ...] = ()
    split: str | None = None
    line: str = ""
    group: str | None = None
    digest: str = ""
    look: str = ""
    thumbnail: str = ""
    cluster: int = 0

    @property
    def path(self) -> Path:
        return Path(self.file)

    def __str__(self) -> str:
        return f"{self.name} ({self.line})" if self.line else self.name


class PackedSamples(Sequence[Sample]):
    """A list that cannot be changed, in a quarter of the memory, and with no objects for a forked worker to copy."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        values = operator.attrgetter(*(field.name for field in fields(Sample)))
        self._bytes, self._bounds = bytearray(), array("q", [0])
        for sample in samples:
            self._bytes += pickle.dumps(values(sample))
            self._bounds.append(len(self._bytes))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, place: Any) -> Any:
        if isinstance(at := range(len(self))[place], range):
            return [self[each] for each in at]
        return Sample(*pickle.loads(self._bytes[self._bounds[at] : self._bounds[at + 1]]))
