"""Generated photos, in the class folders that both sides of a case read."""

from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = 4


def write_photos(width: int, height: int, count: int, quality: int, folder: Path) -> None:
    """Write `count` training photos to photos/train, and a fifth as many to photos/val."""
    random = np.random.default_rng(0)
    scene = _scene(width + count * 2, height, random)
    for number in range(count + max(count // 5, CLASSES)):
        path = folder / "photos" / ("train" if number < count else "val") / str(number % CLASSES) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        scene.crop((number, 0, number + width, height)).save(path, quality=quality)


def _scene(width: int, height: int, random: np.random.Generator) -> Image.Image:
    """Noise with detail at every scale, as photos have. A smooth picture would decode too fast."""
    total = np.full((height, width, 3), 128, np.float32)
    for grain, strength in ((1, 0.05), (3, 0.1), (9, 0.2), (27, 0.3), (81, 0.5)):
        noise = random.integers(256, size=(height // grain + 1, width // grain + 1, 3), dtype=np.uint8)
        layer = Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)
        total += (np.asarray(layer) - np.float32(128)) * np.float32(strength)
    return Image.fromarray(total.clip(0, 255).astype(np.uint8))
