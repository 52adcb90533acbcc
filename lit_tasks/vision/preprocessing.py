"""How a photo of any size becomes the network's square input."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from lit_tasks.media.images import read_image, upright_rgb

RESIZE_MODES = ("stretch", "crop", "pad")
INTERPOLATIONS = ("bicubic", "bilinear", "nearest")
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
PADDING = (128, 128, 128)

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Preprocessing:
    """The geometry that is stored with a model. Normalisation is the network's own first step."""

    size: int = 224
    resize: str = "stretch"
    interpolation: str = "bicubic"
    crop_fraction: float = 1.0

    def __call__(self, image: Image.Image | Path | str) -> torch.Tensor:
        """Return a file or a Pillow image as uint8 [3, size, size], exactly as validation sees it."""
        image = upright_rgb(image) if isinstance(image, Image.Image) else self.read(Path(image))
        return to_tensor(self.render(image, self.box(image)))

    def read(self, path: Path, zoom: float = 1.0) -> Image.Image:
        """Decode a file no larger than needed to show a part whose sides are 1/zoom of the photo's."""
        if self.interpolation == "nearest":
            return read_image(path)  # averaged pixels are not the ones that a runtime would sample
        return read_image(path, at_least=math.ceil(self.size * zoom / self.crop_fraction))

    def box(self, image: Image.Image) -> Box:
        """Return the part of the photo that evaluation looks at."""
        width, height = image.size
        if self.resize != "crop":
            return (0, 0, width, height)
        side = min(width, height) * self.crop_fraction
        return ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)

    def render(self, image: Image.Image, box: Box) -> Image.Image:
        if self.resize != "pad":
            return self._resample(image, box, self.size, self.size)
        width, height = box[2] - box[0], box[3] - box[1]
        scale = self.size / max(width, height)
        fitted = self._resample(image, box, max(round(width * scale), 1), max(round(height * scale), 1))
        canvas = Image.new("RGB", (self.size, self.size), PADDING)
        canvas.paste(fitted, ((self.size - fitted.width) // 2, (self.size - fitted.height) // 2))
        return canvas

    def _resample(self, image: Image.Image, box: Box, width: int, height: int) -> Image.Image:
        if self.interpolation != "nearest":
            return image.resize((width, height), Image.Resampling[self.interpolation.upper()], box)
        # jetson-inference takes pixel int(x * scale) in float32; Pillow's nearest is half a step further on.
        columns = np.arange(width, dtype=np.float32) * (np.float32(box[2] - box[0]) / np.float32(width)) + box[0]
        rows = np.arange(height, dtype=np.float32) * (np.float32(box[3] - box[1]) / np.float32(height)) + box[1]
        pixels = np.asarray(image).take(rows.astype(int), 0, mode="clip").take(columns.astype(int), 1, mode="clip")
        return Image.fromarray(pixels)


def to_tensor(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)
