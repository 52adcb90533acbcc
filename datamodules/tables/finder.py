"""Find the file that a table's cell means."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from datamodules.split_names import split_in
from lit_tasks.media.files import readable_name, visible_entries
from lit_tasks.media.images import is_image_name

_LONGEST_PATH = 4096
_SEARCHED_LEVELS, _SEARCHED_FOLDERS = 3, 5000
# The path in an address, or in Label Studio's link to local storage. Nothing is ever fetched.
_ADDRESS = re.compile(r".*/local-files/?\?d=([^&#]*).*|[a-z][a-z0-9+]+://[^/]*/([^?#]*).*", re.IGNORECASE)
# Label Studio puts eight hex digits before the name of each upload.
UPLOAD = re.compile(r"(?:^|/)upload/(?:\d+/)?[0-9a-f]{8}-([^/]+)$")


class ImageFinder:
    """Resolves paths and addresses from any system, in any letter case, with or without their extension."""

    def __init__(self, table_folder: Path, root: Path | None) -> None:
        self._table_folder, self._root = table_folder, root
        self._starts = [folder for folder in (root, table_folder) if folder is not None]
        if root is not None and table_folder.is_relative_to(root):
            self._starts.reverse()  # val/metadata.csv means val/1.jpg, even if the root has a 1.jpg too
        self._listings: dict[Path, dict[str, tuple[str, ...]]] = {}

    def find(self, cell: str) -> list[Path]:
        """Return the images that a cell may mean; all is well if there is exactly one."""
        if not cell or len(cell) > _LONGEST_PATH:
            return []
        return next(filter(None, self._attempts(cell)), [])

    def _attempts(self, cell: str) -> Iterator[list[Path]]:
        if address := _ADDRESS.fullmatch(cell):
            yield from self._by_ending(unquote(address[1] or address[2] or ""))
        for path in dict.fromkeys([cell, unquote(cell)]):
            if path.startswith(("/", "\\")) or PureWindowsPath(path).drive:
                if (local := Path(path)).is_absolute():
                    yield self._follow(local.parent, [local.name])
                if self._root is not None:
                    yield from self._by_ending(path)
            elif parts := _parts(path):
                yield self._relative(parts)
        if upload := UPLOAD.search(unquote(cell)):
            yield self._relative([upload[1]]) or self._relative([upload[1].replace("_", " ")])

    def _relative(self, parts: list[str]) -> list[Path]:
        return next(filter(None, (self._follow(folder, parts) for folder in self._starts)), [])

    def _by_ending(self, path: str) -> Iterator[list[Path]]:
        """A path from another computer means the longest ending of it that exists in the image folder."""
        parts = _parts(path)
        return (self._follow(self._root or self._table_folder, parts[start:]) for start in range(len(parts)))

    def _follow(self, folder: Path, parts: list[str]) -> list[Path]:
        for part in parts[:-1]:
            names = [part] if part == ".." else self._matches(folder, part + "/")
            if len(names) != 1:
                return []
            folder /= names[0]
        return [folder / name for name in self._matches(folder, parts[-1])]

    def _matches(self, folder: Path, name: str) -> list[str]:
        listing, name = self._index(folder), readable_name(name)
        return sorted(listing.get(name) or listing.get("/" + name.casefold(), ()))

    def _index(self, folder: Path) -> dict[str, tuple[str, ...]]:
        if folder not in self._listings:
            self._listings[folder] = _listing(folder)
        return self._listings[folder]


class SubfolderFinder(ImageFinder):
    """For a table that leaves out the folder of its images, as Kaggle's do."""

    def __init__(self, table: Path, root: Path | None) -> None:
        super().__init__(table.parent, root)
        top = root or table.parent
        splits = {folder: split_in(*folder.relative_to(top).parts) for folder in _folders_below(top)}
        images: dict[str | None, set[str]] = {}
        for folder, split in splits.items():
            images.setdefault(split, set()).update(key for key in self._index(folder) if not key.endswith("/"))
        own = "test" if "submission" in table.name.lower() else split_in(table.stem) or splits.get(table.parent)
        own = own if own and images.get(own) else "train"
        # Where each split numbers its photos from 1, another split's folder would give the wrong ones.
        apart = {
            split
            for split, names in images.items()
            if split not in (own, None) and any(names & others for other, others in images.items() if other != split)
        }
        self._holders: dict[str, list[Path]] = {}
        self._with_images = 0
        for folder in (folder for folder, split in splits.items() if split not in apart):
            self._with_images += any(not key.endswith("/") for key in self._index(folder))
            for key in self._index(folder):
                self._holders.setdefault(key, []).append(folder)

    def _relative(self, parts: list[str]) -> list[Path]:
        key = "/" + readable_name(parts[0]).casefold() + ("/" if parts[1:] else "")
        return [path for folder in self._holders.get(key, ()) for path in self._follow(folder, parts)]

    def _by_ending(self, path: str) -> Iterator[list[Path]]:
        # Without its folder, a lost cat/1.jpg would be found as dog/1.jpg.
        parts = _parts(path)
        return (self._relative(parts[start:]) for start in range(len(parts) - (self._with_images > 1)))


def _parts(path: str) -> list[str]:
    return [part for part in re.split(r"[\\/]+", path) if part not in ("", ".")]


def _folders_below(top: Path) -> list[Path]:
    """List the nearest levels in full, or not at all: a table may lie in a home folder."""
    found: list[Path] = []
    level = [top]
    for _ in range(_SEARCHED_LEVELS):
        readable = (folder for folder in level if os.access(folder, os.R_OK | os.X_OK))
        level = [folder / entry.name for folder in readable for entry in visible_entries(folder) if entry.is_dir()]
        if len(found) + len(level) > _SEARCHED_FOLDERS:
            break
        found += level
    return found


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
