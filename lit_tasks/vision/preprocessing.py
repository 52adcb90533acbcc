"""How a photo of any size becomes the network's square input. An ONNX export uses this without torch."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lit_tasks.errors import UserError
from lit_tasks.media.images import decode_image, read_image, upright_rgb

if TYPE_CHECKING:
    import torch

RESIZE_MODES = ("stretch", "crop", "pad")
INTERPOLATIONS = ("bicubic", "bilinear", "nearest")
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
PADDING = (128, 128, 128)

Box = tuple[float, float, float, float]
# RGB, as [height, width, 3].
Pixels = NDArray[np.uint8]
Photo = str | os.PathLike[str] | Image.Image | NDArray[Any] | BinaryIO


@dataclass(frozen=True)
class Preprocessing:
    """The geometry that is stored with a model. Normalisation is the network's own first step."""

    size: int = 224
    resize: str = "stretch"
    interpolation: str = "bicubic"
    crop_fraction: float = 1.0
    white_level: int | None = None

    def __call__(self, image: Photo) -> "torch.Tensor":
        """Return a file, a Pillow image or an array as uint8 [3, size, size], exactly as validation sees it."""
        return to_tensor(self.pixels(image))

    def pixels(self, photo: Photo) -> Pixels:
        image = self._opened(photo)
        box = self._box(image)
        shape = self._shape(box[2] - box[0], box[3] - box[1])
        if self.interpolation == "nearest":
            return self._padded(_sampled(np.asarray(image), box, *shape))
        return self._padded(np.array(image.resize(shape, Image.Resampling[self.interpolation.upper()], box)))

    def whole(self, path: Path, zoom: float) -> Pixels:
        """Decode a file no larger than needed to `fit` a part whose sides are 1/zoom of the photo's."""
        image = self._read(path, zoom)
        factor = min(image.size) // self._needed(zoom)  # only a JPEG comes smaller by itself
        return np.asarray(image.reduce(factor) if factor > 1 and self.interpolation != "nearest" else image)

    def fit(self, part: Pixels) -> Pixels:
        """Resize all of a part, for training. torch's filters are Pillow's but for rounding, and far faster."""
        import torch

        width, height = self._shape(part.shape[1], part.shape[0])
        if self.interpolation == "nearest":
            return self._padded(_sampled(part, (0, 0, part.shape[1], part.shape[0]), width, height))
        images = torch.from_numpy(part.copy())[None].permute(0, 3, 1, 2)
        resized = torch.nn.functional.interpolate(images, (height, width), mode=self.interpolation, antialias=True)
        return self._padded(resized.numpy()[0].transpose(1, 2, 0))

    def _needed(self, zoom: float) -> int:
        return math.ceil(self.size * zoom / self.crop_fraction)

    def _opened(self, photo: Photo) -> Image.Image:
        if isinstance(photo, str | os.PathLike):
            return self._read(Path(photo).expanduser())
        if hasattr(photo, "read"):
            return decode_image(photo.read(), Path("The open file"), self._least(1), self.white_level)
        image = photo if isinstance(photo, Image.Image) else _from_array(photo)
        return upright_rgb(image, white_level=self.white_level)

    def _least(self, zoom: float) -> int | None:
        # Averaged pixels are not the ones that a runtime would sample.
        return None if self.interpolation == "nearest" else self._needed(zoom)

    def _read(self, path: Path, zoom: float = 1.0) -> Image.Image:
        return read_image(path, self._least(zoom), self.white_level)

    def _box(self, image: Image.Image) -> Box:
        """Return the part of the photo that evaluation looks at."""
        width, height = image.size
        if self.resize != "crop":
            return (0, 0, width, height)
        side = min(width, height) * self.crop_fraction
        return ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)

    def _shape(self, width: float, height: float) -> tuple[int, int]:
        if self.resize != "pad":
            return self.size, self.size
        scale = self.size / max(width, height)
        return max(round(width * scale), 1), max(round(height * scale), 1)

    def _padded(self, pixels: Pixels) -> Pixels:
        height, width = pixels.shape[:2]
        if height == width == self.size:
            return pixels
        canvas = np.tile(np.array(PADDING, np.uint8), (self.size, self.size, 1))
        top, left = (self.size - height) // 2, (self.size - width) // 2
        canvas[top : top + height, left : left + width] = pixels
        return canvas


def _from_array(photo: Any) -> Image.Image:
    import torch

    if not isinstance(photo, np.ndarray | torch.Tensor):
        raise UserError(f"A photo is a path, an open file, a Pillow image or an array, not {type(photo).__name__}.")
    array = photo.numpy(force=True) if isinstance(photo, torch.Tensor) else photo
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if not (array.size and array.ndim >= 2 and array.shape[2:] in ((), (3,), (4,))):
        raise UserError(f"A photo's array is [height, width, 3] in RGB order, not {list(photo.shape)}.")
    if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = (array * 255).round().astype(np.uint8)
    if array.dtype != np.uint8 and (array.dtype != np.uint16 or array.ndim != 2):
        raise UserError(
            f"A photo's array is uint8, or floats from 0 to 1. This one is {array.dtype}, from {array.min():g} to "
            f"{array.max():g}."
        )
    return Image.fromarray(array)


def _sampled(pixels: Pixels, box: Box, width: int, height: int) -> Pixels:
    # jetson-inference takes pixel int(x * scale) in float32; Pillow's nearest is half a step further on.
    columns = np.arange(width, dtype=np.float32) * (np.float32(box[2] - box[0]) / np.float32(width)) + box[0]
    rows = np.arange(height, dtype=np.float32) * (np.float32(box[3] - box[1]) / np.float32(height)) + box[1]
    return pixels[np.minimum(rows.astype(int), len(pixels) - 1)].take(columns.astype(int), 1, mode="clip")


def to_tensor(pixels: Pixels) -> "torch.Tensor":
    import torch

    return torch.from_numpy(pixels.transpose(2, 0, 1))
