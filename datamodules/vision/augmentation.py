"""The random changes that training makes to a photo."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2 import functional

from lit_tasks.errors import check_range
from lit_tasks.vision.preprocessing import Pixels, Preprocessing, to_tensor

_WIDEST_ASPECT = 4 / 3


@dataclass(frozen=True)
class Augmentation:
    """A checked copy of the data modules' arguments of the same names."""

    flip: bool
    vertical_flip: bool
    min_crop_area: float
    jitter: float
    hue: float
    patch_size: int | None

    def __post_init__(self) -> None:
        check_range("data.min_crop_area", self.min_crop_area, 0, 1, "(]")
        check_range("data.jitter", self.jitter, 0, 1)
        check_range("data.hue", self.hue, 0, 0.5)
        check_range("data.patch_size", self.patch_size, 8)

    @property
    def crops(self) -> bool:
        return self.min_crop_area < 1

    @property
    def zoom(self) -> float:
        """How many times a side of the photo may be as long as that of a crop."""
        return math.sqrt(_WIDEST_ASPECT / self.min_crop_area)

    def __call__(self, pixels: Pixels, geometry: Preprocessing, random: np.random.Generator) -> Pixels:
        """`pixels` is the whole photo if this `crops`, and otherwise what validation would see of it."""
        area = random.uniform(self.min_crop_area, 1)
        if self.crops:
            pixels = geometry.fit(_random_part(pixels, area, geometry, random))
        if self.flip and random.random() < 0.5:
            pixels = _mirrored(pixels)
        if self.vertical_flip and random.random() < 0.5:
            pixels = pixels[::-1].copy()
        if self.patch_size is not None:
            left, top = random.integers(geometry.size - self.patch_size + 1, size=2).tolist()
            pixels = pixels[top : top + self.patch_size, left : left + self.patch_size]
        return self._recoloured(pixels, random) if self.jitter or self.hue else pixels

    def _recoloured(self, pixels: Pixels, random: np.random.Generator) -> Pixels:
        picture = Image.fromarray(pixels)
        colours = [(functional.adjust_brightness, 1, self.jitter), (functional.adjust_contrast, 1, self.jitter)]
        colours.append((functional.adjust_hue, 0, self.hue))
        for place in random.permutation(len(colours)):
            adjust, neutral, reach = colours[place]
            if reach:
                picture = adjust(picture, random.uniform(neutral - reach, neutral + reach))
        return np.array(picture)


def _mirrored(pixels: Pixels) -> Pixels:
    if torch.get_num_threads() == 1:  # torch is five times as fast, but would start threads within the loader's own
        return to_tensor(pixels).flip(2).numpy().transpose(1, 2, 0)
    return pixels.take(np.arange(pixels.shape[1])[::-1], 1)


def _random_part(pixels: Pixels, area: float, geometry: Preprocessing, random: np.random.Generator) -> Pixels:
    """Pick a part with about the shape that evaluation sees: the photo's own, or a square."""
    rows, columns = pixels.shape[:2]
    usual = 1 if geometry.resize == "crop" else columns / rows
    aspect, count = usual * _WIDEST_ASPECT ** random.uniform(-1, 1), area * rows * columns
    width = max(min(round(math.sqrt(count * aspect)), columns), 1)
    height = max(min(round(math.sqrt(count / aspect)), rows), 1)
    left, top = round(random.uniform(0, columns - width)), round(random.uniform(0, rows - height))
    return pixels[top : top + height, left : left + width]
