"""One labelled photo."""

from dataclasses import dataclass
from pathlib import Path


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
    """

    file: str
    name: str
    label: tuple[str, ...] | tuple[float, ...] = ()
    split: str | None = None
    line: str = ""
    group: str | None = None
    digest: str = ""
    look: str = ""

    @property
    def path(self) -> Path:
        return Path(self.file)

    def __str__(self) -> str:
        return f"{self.name} ({self.line})" if self.line else self.name
