"""Find the file that a table's cell means."""

import os
import re
from pathlib import Path, PureWindowsPath

from lit_tasks.media.files import readable_name
from lit_tasks.media.images import is_image_name

_LONGEST_PATH = 4096


class ImageFinder:
    """Resolves paths from any system, in any letter case, with or without their extension."""

    def __init__(self, table_folder: Path, root: Path | None) -> None:
        self._table_folder, self._root = table_folder, root
        self._listings: dict[Path, dict[str, tuple[str, ...]]] = {}

    def find(self, cell: str) -> list[Path]:
        """Return the images that a cell may mean; all is well if there is exactly one."""
        if not cell or len(cell) > _LONGEST_PATH:
            return []
        parts = [part for part in re.split(r"[\\/]+", cell) if part not in ("", ".")]
        attempts = []
        if cell.startswith(("/", "\\")) or PureWindowsPath(cell).drive:
            # A path from another computer: the longest ending of it that exists in the image folder.
            attempts += [(self._root, parts[start:]) for start in range(len(parts)) if self._root is not None]
            if (local := Path(cell)).is_absolute():
                attempts.insert(0, (local.parent, [local.name]))
        else:
            attempts += [(folder, parts) for folder in (self._root, self._table_folder) if folder is not None]
        return next(filter(None, (self._follow(folder, rest) for folder, rest in attempts if rest)), [])

    def _follow(self, folder: Path, parts: list[str]) -> list[Path]:
        for part in parts[:-1]:
            names = [part] if part == ".." else self._matches(folder, part + "/")
            if len(names) != 1:
                return []
            folder /= names[0]
        return [folder / name for name in self._matches(folder, parts[-1])]

    def _matches(self, folder: Path, name: str) -> list[str]:
        if folder not in self._listings:
            self._listings[folder] = _listing(folder)
        listing, name = self._listings[folder], readable_name(name)
        return sorted(listing.get(name) or listing.get("/" + name.casefold(), ()))


def _listing(folder: Path) -> dict[str, tuple[str, ...]]:
    """Index a folder by each spelling of its entries: exact, and after a slash, folded or without the extension."""
    index: dict[str, tuple[str, ...]] = {}
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                name, own = readable_name(entry.name) + ("/" if entry.is_dir() else ""), (entry.name,)
                keys = [name, "/" + name.casefold()] if name.endswith("/") or is_image_name(name) else []
                if is_image_name(name):
                    keys.append("/" + name.casefold().rpartition(".")[0])
                for key in keys:
                    index[key] = index.get(key, ()) + own
    except (OSError, ValueError):
        return {}
    return index
