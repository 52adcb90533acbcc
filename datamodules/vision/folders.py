"""Find the photos in a folder tree, and their classes in the names of its folders or files."""

import re
from collections.abc import Iterator
from pathlib import Path

from datamodules.findings import Findings
from datamodules.split_names import SPLIT_NAMES, split_in, words_of
from datamodules.vision.sample import Sample
from lit_tasks.errors import UserError, listed
from lit_tasks.media.files import files_under, readable_name, visible_entries
from lit_tasks.media.images import is_image_name

MAX_IMAGES = 5_000_000
OTHER_LABELS = (
    "Put each class's photos in a folder, give a --data.table, or if each file's name starts with its class, "
    "set --data.labels_from names."
)
_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_STORAGE_WORDS = {*SPLIT_NAMES, "images", "imgs", "photos", "pictures", "labels", "annotations", "masks", "unlabeled"}
_FILLER_WORDS = {"set", "data", "dataset", "part", "batch", "all", "image", "img", "jpeg", "jpg", "png", "files"}
_CLASS_THEN_NUMBER = re.compile(r"(.+?)[ ._(-]+\d.*|(\D+)\d+(?:[ ._(-]\D*)?")


def refuse_archive(path: Path) -> None:
    if path.name.lower().endswith(_ARCHIVES) and path.is_file():
        raise UserError(f"{path} is an archive. Unzip it first, and give what comes out.")


def is_storage_name(name: str) -> bool:
    """Tell `train_images` or `labels`, which say how files are kept, from a name that says what they show."""
    words = set(words_of(name))
    return bool(words & _STORAGE_WORDS) and words <= _STORAGE_WORDS | _FILLER_WORDS


def subfolders(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in visible_entries(folder) if entry.is_dir()]


def has_images(folder: Path) -> bool:
    return any(files_under(folder, is_image_name, []))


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


def class_folders(
    root: Path, splits: set[str], labels_from: str | None, findings: Findings
) -> tuple[list[Sample], dict[str, Path]]:
    """Read `root/CLASS/...` or `root/SPLIT/CLASS/...`. Return the wanted splits' samples, and the split folders."""
    folders = _flat_split_folders(root, findings) if labels_from == "names" else _split_folders(root, findings)
    if "val" not in folders and "val" in splits:
        splits = splits | {"train"}  # validation is cut from it
    sources = {split: folder for split, folder in folders.items() if split in splits} if folders else {None: root}
    others: list[Path] = []
    read = _named_in if labels_from == "names" else _classes_in
    samples = limited((s for split, top in sources.items() for s in read(top, root, split, others, findings)), root)
    if labels_from == "inner_folders":
        for sample in samples:
            sample.label = (readable_name(sample.path.parent.name),)
    note_other_files(others, root, findings)
    return samples, folders


def class_names(folder: Path) -> list[str]:
    return sorted(readable_name(entry.name) for entry in visible_entries(folder) if entry.is_dir())


def _split_folders(root: Path, findings: Findings) -> dict[str, Path]:
    names = [entry.name for entry in visible_entries(root) if entry.is_dir()]
    # "train" may be a class, beside "car" and "bus": a split holds folders.
    splits = [name for name in names if name.lower() in SPLIT_NAMES and _holds_classes(root / name)]
    if names and not splits and all(name.lower() in SPLIT_NAMES for name in names):
        raise UserError(f"{root / names[0]} has no class folders. {OTHER_LABELS}")
    if not names:
        raise UserError(f"{root} has no class folders. {OTHER_LABELS}")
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
    return {split: classes_top(folder) for split, folder in _one_folder_each(root, splits).items()}


def classes_top(split_folder: Path) -> Path:
    """Step into train/train/, which unzipping train.zip leaves, or train/images/, if the classes are in there."""
    inner = subfolders(split_folder)
    if len(inner) == 1 and is_storage_name(inner[0].name) and len(subfolders(inner[0])) > 1:
        return inner[0]
    return split_folder


def _flat_split_folders(root: Path, findings: Findings) -> dict[str, Path]:
    entries = [entry for entry in visible_entries(root) if entry.is_dir() or is_image_name(entry.name)]
    splits = [e.name for e in entries if e.is_dir() and is_storage_name(e.name) and split_in(e.name)]
    if splits and (rest := [entry.name for entry in entries if entry.name not in splits]):
        if "train" not in map(split_in, splits):
            raise UserError(f"{root} has {listed(splits)} but no train folder. Move {listed(rest, 3)} into one.")
        findings.warn(f"{listed(rest, 5)} in {root}: not a split, so ignored.")
    return _one_folder_each(root, splits)


def _one_folder_each(root: Path, splits: list[str]) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for name in splits:
        if (first := folders.setdefault(split_in(name.lower(), name) or name, root / name)).name != name:
            raise UserError(f"{root} has both {first.name}/ and {name}/. Merge them, or rename one.")
    return folders


def _named_in(folder: Path, root: Path, split: str | None, others: list[Path], findings: Findings) -> Iterator[Sample]:
    for image in files_under(folder, is_image_name, others):
        name = "/".join(image.parts[len(root.parts) :])
        if match := _CLASS_THEN_NUMBER.fullmatch(readable_name(image.stem)):
            yield Sample(str(image), name, (match[1] or match[2],), split)
        else:
            findings.fault(f"{name} is not named by a class and then a number, as cat.1.jpg or cat_001.jpg is")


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
