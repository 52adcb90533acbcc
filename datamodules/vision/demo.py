"""Draw the sample data of the demo recipes, as ordinary files."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from datamodules.checking import ensure_generated
from lit_tasks.files import cache_folder, csv_text, write_bytes, write_text

_SIDE = 64
_COLOURS = {"apple": (205, 45, 45), "lemon": (230, 210, 60), "lime": (120, 200, 60), "plum": (110, 55, 160)}
_PER_CLASS = 40
_TRAYS = 240


def shapes_folder() -> Path:
    """Return class folders of coloured discs, with no split."""
    root = cache_folder() / "demo-1" / "fruit"
    photos = {
        root / name / f"{number:03}.png": ([place, number], colour)
        for place, (name, colour) in enumerate(_COLOURS.items())
        for number in range(_PER_CLASS)
    }

    def make() -> None:
        for path, (seed, colour) in photos.items():
            random = np.random.default_rng(seed)
            centre = random.uniform(20, _SIDE - 20, (1, 2))
            _draw(path, centre, random.uniform(10, 18), colour, random)

    ensure_generated(root, list(photos), make)
    return root


def counts_table() -> Path:
    """Return a table of trays, and the number of apples on each."""
    table = cache_folder() / "demo-1" / "trays" / "counts.csv"
    names = [f"photos/{number:03}.png" for number in range(_TRAYS)]

    def make() -> None:
        places = np.stack(np.meshgrid(*[np.arange(8, _SIDE, 16)] * 2), -1).reshape(-1, 2)
        rows: list[list[str | float]] = [["image", "apples"]]
        for number, name in enumerate(names):
            random = np.random.default_rng([len(_COLOURS), number])
            centres = random.permutation(places)[: random.integers(1, 13)]
            _draw(table.parent / name, centres + random.uniform(-2, 2, centres.shape), 6, _COLOURS["apple"], random)
            rows.append([name, len(centres)])
        write_text(table, csv_text(rows))

    ensure_generated(table.parent, [table, *(table.parent / name for name in names)], make)
    return table


def _draw(path: Path, centres: np.ndarray, radius: float, colour: tuple[int, ...], random: np.random.Generator) -> None:
    image = Image.fromarray(random.normal(random.uniform(90, 150), 8, (_SIDE, _SIDE, 3)).clip(0, 255).astype(np.uint8))
    for x, y in centres:
        shade = tuple(random.normal(colour, 14).clip(0, 255).astype(int).tolist())
        ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), fill=shade)
    image.save(picture := io.BytesIO(), "PNG")
    write_bytes(path, picture.getvalue())
