"""Question classes that look like something else. Only what can hardly be meant is refused."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from datamodules.findings import Findings
from datamodules.split_names import split_in, words_of
from datamodules.tables.numbers import readings
from datamodules.tables.table import TableFormat
from datamodules.vision import layouts
from datamodules.vision.folders import OTHER_LABELS, is_storage_name
from datamodules.vision.sample import Sample
from lit_tasks.errors import UserError, listed

_INSIST = "If the folders are the classes, say so with --data.labels_from folders."
# A vehicle, and the opposite of "invalid".
_ALSO_CLASSES = ("train", "valid")
_FEWEST_TO_JUDGE = 5


def are_storage(names: Collection[str]) -> bool:
    """Whether the names say where files are kept, as `images` and `masks` do, or `xray_train` and `xray_test`."""
    splits = set(map(split_in, names))
    return bool(names) and (all(map(is_storage_name, names)) or (len(splits) > 1 and None not in splits))


def question_folders(root: Path, samples: list[Sample], format: TableFormat, findings: Findings) -> None:
    classes = sorted({str(sample.label[0]) for sample in samples})
    numbered = len(classes) > 1 and len({tuple(words_of(name)) for name in classes}) == 1  # test_1 and test_2
    if classes and all(map(is_storage_name, classes)) and not numbered:
        raise UserError(
            f"{root} has no class folders: {listed(classes)} say where files are kept, not what they show. "
            f"{OTHER_LABELS} {_INSIST}"
        )
    odd = [name for name in classes if is_storage_name(name) and name.lower() not in _ALSO_CLASSES]
    if odd := classes if are_storage(classes) else odd:
        findings.warn(f"named like a split or a store of files, but taken as a class: {listed(odd)}. {_INSIST}")
    _question_tables(root, samples, len(classes), format, findings)
    _question_nesting(samples, findings)


def _question_tables(root: Path, samples: list[Sample], classes: int, format: TableFormat, findings: Findings) -> None:
    folder_of: dict[str, object] = {}
    for table in layouts.listings(root, format):
        folder_of = folder_of or {sample.file: sample.label for sample in samples}
        rows = [(row, folder_of[str(image)]) for row, image in table.some_images() if str(image) in folder_of]
        folders = {folder for _, folder in rows}
        # A column agrees with the folders if it parts the photos as they do, under whatever names.
        pairings = ({(row[column], folder) for row, folder in rows} for column in table.spare_columns(None))
        agrees = any(len(pairs) == len(folders) == len({cell for cell, _ in pairs}) for pairs in pairings)
        if len(rows) > classes and not agrees:
            findings.warn(
                f"{table.path.name} lists these photos, and none of its columns matches their folders, which are "
                f"taken as the classes. For its labels, give --data.table {table.path}. {_INSIST}"
            )


def _question_nesting(samples: list[Sample], findings: Findings) -> None:
    outer: dict[str, set[object]] = defaultdict(set)
    for sample in samples:
        *_, folder, _ = sample.name.split("/")
        if folder == sample.label[0] or sample.name.count("/") < (2 if sample.split is None else 3):
            return
        outer[folder].add(sample.label)
    names = sorted(outer)
    if not are_storage(names) and len(names) > 1:
        # Folders that recur, as in site1/cat and site2/cat, are more likely the classes.
        advice = f"{listed(names, 6)}. To take those as the classes, set --data.labels_from inner_folders."
        if any(len(classes) > 1 for classes in outer.values()):
            findings.warn(f"the class folders hold only other folders, whose names recur: {advice}")
        else:
            findings.note(f"The class folders hold only other folders: {advice}")
    elif len(set(map(split_in, names)) - {None}) > 1:
        findings.warn(
            f"{listed(names)} inside the class folders are not taken as splits, so their photos are mixed. "
            f"To keep them apart, arrange them as SPLIT/CLASS/. {_INSIST}"
        )


def question_labels(samples: list[Sample], findings: Findings) -> None:
    """Measurements, ids and captions give nearly each photo a class of its own."""
    names = sorted({str(name) for sample in samples for name in sample.label})
    if len(names) < _FEWEST_TO_JUDGE or len(names) * 2 <= len(samples):
        return
    seen = f"{len(samples)} images have {len(names)} different labels: {listed(names, 4)}."
    from_table = bool(samples[0].line)
    insist = f"If they are classes, say so with --data.labels_from {'table' if from_table else 'folders'}."
    if not (from_table and all(values := [readings(name).values() for name in names])):
        findings.warn(f"{seen} {'Is --data.label the right column? ' if from_table else ''}{insist}")
        return
    advice = f"{seen} They look like measurements, which --config regress predicts. {insist}"
    if any(not value.is_integer() for each in values for value in each):
        raise UserError(advice)
    findings.warn(advice)  # whole numbers may be ids
