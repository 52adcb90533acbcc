"""Load and augment photos."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, get_worker_info
from torchvision.transforms.v2 import functional

from datamodules.sampling import Draw
from lit_tasks.errors import UserError, check_range
from lit_tasks.vision.preprocessing import Box, Preprocessing, to_tensor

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

    def __call__(self, path: Path, geometry: Preprocessing, random: np.random.Generator) -> Image.Image:
        area = random.uniform(self.min_crop_area, 1)
        cropping = self.min_crop_area < 1
        image = geometry.read(path, zoom=math.sqrt(_WIDEST_ASPECT / area) if cropping else 1)
        image = geometry.render(image, _random_box(image, area, geometry, random) if cropping else geometry.box(image))
        if self.flip and random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if self.vertical_flip and random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        if self.patch_size is not None:
            left, top = random.integers(geometry.size - self.patch_size + 1, size=2).tolist()
            image = image.crop((left, top, left + self.patch_size, top + self.patch_size))
        colours = [(functional.adjust_brightness, 1, self.jitter), (functional.adjust_contrast, 1, self.jitter)]
        colours.append((functional.adjust_hue, 0, self.hue))
        for place in random.permutation(len(colours)):
            adjust, neutral, reach = colours[place]
            if reach:
                image = adjust(image, random.uniform(neutral - reach, neutral + reach))
        return image


def _random_box(image: Image.Image, area: float, geometry: Preprocessing, random: np.random.Generator) -> Box:
    """Pick a part with about the shape that evaluation sees: the photo's own, or a square."""
    usual = 1 if geometry.resize == "crop" else image.width / image.height
    aspect = usual * _WIDEST_ASPECT ** random.uniform(-1, 1)
    pixels = area * image.width * image.height
    width, height = min(math.sqrt(pixels * aspect), image.width), min(math.sqrt(pixels / aspect), image.height)
    left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
    return (left, top, min(left + width, image.width), min(top + height, image.height))


class ImageDataset(Dataset[dict[str, Any]]):
    """Gives "image" as uint8 [3, size, size], "index", and "target" where there are targets."""

    def __init__(
        self,
        paths: list[Path],
        targets: torch.Tensor | None,
        geometry: Preprocessing,
        augmentation: Augmentation | None = None,
        plain_epochs: int = 0,
    ) -> None:
        """
        Args:
            paths: The files.
            targets: One row for each.
            geometry: The task's preprocessing.
            augmentation: What training adds to it.
            plain_epochs: How many epochs at the start go without, because a probe is cached from them.
        """
        if augmentation is not None and (augmentation.patch_size or 0) > geometry.size:
            raise UserError(f"--data.patch_size is larger than the model's image size, {geometry.size}.")
        self.paths, self.targets, self.geometry = paths, targets, geometry
        self.augmentation, self.plain_epochs = augmentation, plain_epochs

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, draw: Draw | int) -> dict[str, Any]:
        draw = draw if isinstance(draw, Draw) else Draw(draw)
        path = self.paths[draw.item]
        if self.augmentation is None or draw.epoch is None or draw.epoch < self.plain_epochs:
            image = self.geometry(path)
        else:
            image = to_tensor(self.augmentation(path, self.geometry, draw.random()))
        target = {} if self.targets is None else {"target": self.targets[draw.item]}
        return {"image": image, "index": draw.item} | target

    def __getitems__(self, draws: list[Draw]) -> list[dict[str, Any]]:
        if get_worker_info() is not None:
            return [self[draw] for draw in draws]
        # With no workers the cores are idle while a batch loads, and Pillow releases the GIL.
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            return list(pool.map(self.__getitem__, draws))
