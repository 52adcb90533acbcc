"""Find where a downloaded or exported data set begins, and the label tables that came with it."""

import filecmp
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from datamodules.findings import Findings
from datamodules.split_names import SPLIT_NAMES, split_in, words_of
from datamodules.tables.table import Table, TableFormat, is_table_name, read_table
from datamodules.vision.folders import classes_top, has_images, is_storage_name, refuse_archive, subfolders
from datamodules.vision.sample import Sample
from lit_tasks.errors import UserError, listed
from lit_tasks.media.files import readable_name, visible_entries
from lit_tasks.media.images import is_image_name

ROBOFLOW_TABLE = "_classes.csv"
_OPTIONS = {"train": "table", "val": "val_table", "test": "test_table"}
_USUAL_WORDS = {*SPLIT_NAMES, "metadata", "labels", "label", "set"}
_NO_LABELS = {"readme", "license", "licence", "submission"}
# More than this in one folder are notes on single photos.
_MOST_TABLES = 20
_MOST_WRAPPERS = 10


def unwrapped(root: Path, findings: Findings, classes: Collection[str] = ()) -> Path:
    """Step through the folders that hold only one other, which is neither a split nor one of the `classes`."""
    if not root.is_dir():
        refuse_archive(root)
        hint = "is a file; a label table is given as --data.table" if root.exists() else "does not exist"
        raise UserError(f"--data.root {root} {hint}.")
    if not has_images(root):
        for entry in visible_entries(root):
            refuse_archive(root / entry.name)
    top = root
    for _ in range(_MOST_WRAPPERS):
        inner = subfolders(top)
        inner = list(islice(filter(has_images, inner), 2)) if len(inner) > 1 else inner
        if len(inner) != 1 or inner[0].name.lower() in SPLIT_NAMES or readable_name(inner[0].name) in classes:
            break
        if any(is_image_name(entry.name) for entry in visible_entries(top)):
            break
        if not (subfolders(inner[0]) or _table_files(inner[0])):
            break
        if any(_is_usual(path) or _listing(path, top, TableFormat()) for path in _table_files(top)):
            break
        top = inner[0]
    if top != root:
        findings.note(f"All the images of {root} are in {top.relative_to(root).as_posix()}/, so that is read.")
    return top


def class_folder_names(root: Path) -> list[str]:
    """Name the folders with images that would be taken for classes."""
    tops = [classes_top(folder) for folder in subfolders(root) if folder.name.lower() in SPLIT_NAMES]
    inner = [folder for top in tops for folder in subfolders(top)]
    return sorted({readable_name(folder.name) for folder in inner or subfolders(root) if has_images(folder)})


def label_tables(root: Path, splits: set[str], format: TableFormat, findings: Findings) -> dict[str, Path]:
    """Return the root and its splits' tables by the options that would name them, or nothing if it has no table."""
    tables: dict[str, Path] = {}
    candidates = list(_candidates(root))
    for split, option in _OPTIONS.items():
        paths = [path for own, path in candidates if own == split and split in {*splits, "train"}]
        # A usual name is believed, so that a fault in that file is reported and not passed over.
        found = [path for path in paths if _is_usual(path) and not _lacks_labels(path, root, format)]
        found = found or [path for path in paths if _listing(path, root, format)]
        names = [path.relative_to(root).as_posix() for path in found]
        if len(found) > 1:
            raise UserError(f"{listed(names)} in {root} could each hold the labels. Choose with --data.{option}.")
        if found:
            tables[option] = found[0]
    if tables:
        names = [path.relative_to(root).as_posix() for path in tables.values()]
        findings.note(f"The labels are read from {listed(names)} in {root}.")
        if "val" in splits and tables.keys() == {"table"}:
            _warn_of_unlabelled_validation(root, tables["table"], format, findings)
    return tables and {"root": root} | tables


def listings(root: Path, format: TableFormat) -> Iterator[Table]:
    """Yield the tables that say something about the root's photos."""
    return filter(None, (_listing(path, root, format) for _, path in _candidates(root)))


def split_by_folder(samples: list[Sample], root: Path) -> list[Sample]:
    """Where one table lists the photos of train/ and of val/ or test/, those folders are the split."""
    open_ones = [sample for sample in samples if sample.split is None]
    tops = [sample.path.parts[len(root.parts)] if sample.path.is_relative_to(root) else "" for sample in open_ones]
    splits = {top: split_in(top) if is_storage_name(top) else None for top in set(tops)}
    if "train" in splits.values() and None not in splits.values() and len(set(splits.values())) > 1:
        for sample, top in zip(open_ones, tops, strict=True):
            sample.split = splits[top]
    return samples


def warn_of_own_table(sources: dict[str, Path], findings: Findings) -> None:
    """A checkpoint's table outlasts a new root, which may be other data with the same file names."""
    root, table = sources.get("root"), sources.get("table")
    if root is None or table is None or not (root.is_dir() and table.is_file()) or table.is_relative_to(root):
        return
    own = [path for _, path in _candidates(root) if _is_usual(path)]
    if own and not any(filecmp.cmp(path, table, shallow=False) for path in own):
        findings.warn(f"the labels are those of {table}, not of {own[0]}. To use that, give it as --data.table.")


def _warn_of_unlabelled_validation(root: Path, table: Path, format: TableFormat, findings: Findings) -> None:
    for folder in subfolders(root):
        if is_storage_name(folder.name) and split_in(folder.name) == "val" and has_images(folder):
            main = _listing(table, root, format)
            if main and not any(image.is_relative_to(folder) for _, image in main.some_images()):
                findings.warn(f"no table labels the images in {folder.name}/. Give one with --data.val_table.")


def _candidates(root: Path) -> Iterator[tuple[str, Path]]:
    """Yield the files that could be tables, in the root and its split folders, each with its split."""
    yield from ((split_in(path.stem) or "train", path) for path in _table_files(root))
    for folder in subfolders(root):
        if is_storage_name(folder.name):
            yield from ((split_in(folder.name, path.stem) or "train", path) for path in _table_files(folder))


def _table_files(folder: Path) -> list[Path]:
    names = [entry.name for entry in visible_entries(folder) if entry.is_file()]
    photos = {name.rpartition(".")[0] for name in names if is_image_name(name)}
    paths = [folder / name for name in names if is_table_name(name)]
    paths = [path for path in paths if path.stem not in photos or _is_usual(path)]
    paths = [path for path in paths if _NO_LABELS.isdisjoint(words_of(path.stem)) and not path.name.startswith("~$")]
    return paths if len(paths) <= _MOST_TABLES else list(filter(_is_usual, paths))


def _is_usual(path: Path) -> bool:
    """A labels.txt or labels.json is as often a list of the classes."""
    words = set(words_of(path.stem))
    vague = path.suffix.lower() in (".txt", ".json")
    return path.name == ROBOFLOW_TABLE or (bool(words) and words <= _USUAL_WORDS and not vague)


def _quietly_read(path: Path, root: Path, format: TableFormat) -> Table | None:
    try:
        return read_table(path, root, format, Findings(quiet=True))
    except (UserError, OSError):
        return None


def _lacks_labels(path: Path, root: Path, format: TableFormat) -> bool:
    table = _quietly_read(path, root, format)
    return table is not None and not table.spare_columns(None)


def _listing(path: Path, root: Path, format: TableFormat) -> Table | None:
    table = _quietly_read(path, root, format)
    if table is None or not table.spare_columns(None):
        return None
    return table if len(table.some_images()) * 4 >= min(len(table.rows), 1000) else None
