"""What an export needs of an image model."""

from typing import Any, ClassVar, Protocol

from torch import Tensor

from lit_tasks.vision.network import ImageNetwork
from lit_tasks.vision.options import Options
from lit_tasks.vision.preprocessing import Preprocessing


class ImageModel(Protocol):
    names_option: ClassVar[str]
    network: ImageNetwork
    history: list[dict[str, float]]
    best: dict[str, Any] | None

    @property
    def names(self) -> list[str]: ...

    @property
    def options(self) -> Options: ...

    @property
    def preprocessing(self) -> Preprocessing: ...

    def fact(self, name: str) -> Any: ...

    def answers(self, outputs: Tensor) -> Tensor: ...
