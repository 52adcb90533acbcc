"""Find the photos in a folder tree, and their classes in its folders' names."""

import re
from collections.abc import Iterator
from pathlib import Path

from datamodules.findings import Findings
from datamodules.split_names import SPLIT_NAMES
from datamodules.vision.sample import Sample
from lit_tasks.errors import UserError, listed
from lit_tasks.media.files import files_under, readable_name, visible_entries
from lit_tasks.media.images import is_image_name

MAX_IMAGES = 5_000_000


def limited(samples: Iterator[Sample], source: Path) -> list[Sample]:
    kept = []
    for sample in samples:
        kept.append(sample)
        if len(kept) > MAX_IMAGES:
            raise UserError(f"{source} has more than {MAX_IMAGES:,} images, which is the limit.")
    return kept


def note_other_files(others: list[Path], root: Path, findings: Findings) -> None:
    if others:
        names = listed((path.relative_to(root).as_posix() for path in others), 5)
        findings.note(f"{len(others)} file(s) are in no image format that is read, and are ignored: {names}.")


def class_folders(root: Path, splits: set[str], findings: Findings) -> tuple[list[Sample], dict[str, Path]]:
    """Read `root/CLASS/...` or `root/SPLIT/CLASS/...`. Return the wanted splits' samples, and the split folders."""
    if not root.is_dir():
        hint = "is a file; a label table is given as --data.table" if root.exists() else "does not exist"
        raise UserError(f"--data.root {root} {hint}.")
    folders = _split_folders(root, findings)
    if "val" not in folders and "val" in splits:
        splits = splits | {"train"}  # validation is cut from it
    sources = {split: folder for split, folder in folders.items() if split in splits} if folders else {None: root}
    others: list[Path] = []
    found = (s for split, folder in sources.items() for s in _classes_in(folder, root, split, others, findings))
    samples = limited(found, root)
    note_other_files(others, root, findings)
    return samples, folders


def class_names(folder: Path) -> list[str]:
    return sorted(readable_name(entry.name) for entry in visible_entries(folder) if entry.is_dir())


def _split_folders(root: Path, findings: Findings) -> dict[str, Path]:
    names = [entry.name for entry in visible_entries(root) if entry.is_dir()]
    # "train" may be a class, beside "car" and "bus": a split holds folders.
    splits = [name for name in names if name.lower() in SPLIT_NAMES and _holds_classes(root / name)]
    if names and not splits and all(name.lower() in SPLIT_NAMES for name in names):
        raise UserError(f"{root / names[0]} has no class folders. Sort its photos into some, or give a --data.table.")
    if not names:
        raise UserError(f"{root} has no class folders. Put each class's photos in one, or give a --data.table.")
    has_train = any(SPLIT_NAMES[name.lower()] == "train" for name in splits)
    if not has_train and any(name.lower() not in SPLIT_NAMES for name in names):
        worded = [name for name in names if SPLIT_NAMES.keys() & re.findall("[a-z]+", name.lower())]
        if len(worded) > 1 and all(_holds_classes(root / name) for name in worded):
            raise UserError(f"{listed(worded)} in {root} look like splits. Rename them to train, val and test.")
        return {}
    if len(splits) < len(names):
        findings.warn(
            f"{listed(n for n in names if n not in splits)} in {root}: not a split with class folders, so ignored."
        )
    folders: dict[str, Path] = {}
    for name in splits:
        if (first := folders.setdefault(SPLIT_NAMES[name.lower()], root / name)).name != name:
            raise UserError(f"{root} has both {first.name}/ and {name}/. Merge them, or rename one.")
    return folders


def _holds_classes(folder: Path) -> bool:
    return any(entry.is_dir() for entry in visible_entries(folder))


def _classes_in(
    folder: Path, root: Path, split: str | None, others: list[Path], findings: Findings
) -> Iterator[Sample]:
    for entry in visible_entries(folder):
        path = folder / entry.name
        if entry.is_dir():
            empty, label = True, (readable_name(entry.name),)
            for image in files_under(path, is_image_name, others, frozenset({root.resolve(), folder.resolve()})):
                empty = False
                yield Sample(str(image), "/".join(image.parts[len(root.parts) :]), label, split)
            if empty:
                findings.warn(f"the class folder {path.relative_to(root).as_posix()} has no images, and is ignored.")
        elif is_image_name(entry.name):
            findings.fault(f"{path.relative_to(root).as_posix()} is in no class folder")
        else:
            others.append(path)
