"""Draw the sample data of the demo recipes, as ordinary files."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from lit_tasks.files import cache_folder, csv_text, write_bytes, write_text

_SIDE = 64
_COLOURS = {"apple": (205, 45, 45), "lemon": (230, 210, 60), "lime": (120, 200, 60), "plum": (110, 55, 160)}
_PER_CLASS = 40
_TRAYS = 240


def shapes_folder() -> Path:
    """Return class folders of coloured discs, with no split."""
    root = cache_folder() / "demo-1" / "fruit"
    for place, (name, colour) in enumerate(_COLOURS.items()):
        for number in range(_PER_CLASS):
            random = np.random.default_rng([place, number])
            centre = random.uniform(20, _SIDE - 20, (1, 2))
            _draw(root / name / f"{number:03}.png", centre, random.uniform(10, 18), colour, random)
    return root


def counts_table() -> Path:
    """Return a table of trays, and the number of apples on each."""
    table = cache_folder() / "demo-1" / "trays" / "counts.csv"
    places = np.stack(np.meshgrid(*[np.arange(8, _SIDE, 16)] * 2), -1).reshape(-1, 2)
    rows: list[list[str | float]] = [["image", "apples"]]
    for number in range(_TRAYS):
        random = np.random.default_rng([len(_COLOURS), number])
        centres = random.permutation(places)[: random.integers(1, 13)]
        name = f"photos/{number:03}.png"
        _draw(table.parent / name, centres + random.uniform(-2, 2, centres.shape), 6, _COLOURS["apple"], random)
        rows.append([name, len(centres)])
    if not table.is_file():
        write_text(table, csv_text(rows))
    return table


def _draw(path: Path, centres: np.ndarray, radius: float, colour: tuple[int, ...], random: np.random.Generator) -> None:
    if path.is_file():
        return
    image = Image.fromarray(random.normal(random.uniform(90, 150), 8, (_SIDE, _SIDE, 3)).clip(0, 255).astype(np.uint8))
    for x, y in centres:
        shade = tuple(random.normal(colour, 14).clip(0, 255).astype(int).tolist())
        ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), fill=shade)
    image.save(picture := io.BytesIO(), "PNG")
    write_bytes(path, picture.getvalue())
