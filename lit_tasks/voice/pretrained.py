"""Find what GPT-SoVITS keeps in its pretrained_models folder."""

from pathlib import Path


def find_pretrained(name: str, *neighbours: str | Path | None) -> Path | None:
    """Look beside files that are in their places: in that folder or, as v4's base is, one level down."""
    folders = (folder for each in neighbours if each and Path(each).is_absolute() for folder in Path(each).parents[:2])
    return next((folder / name for folder in folders if (folder / name).exists()), None)
