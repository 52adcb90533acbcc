"""Read a table's class labels."""

import json
import re
import unicodedata

from datamodules.findings import Findings
from datamodules.tables.grid import Row
from datamodules.tables.table import Table, folded
from datamodules.vision.sample import Sample
from lit_tasks.errors import UserError, listed
from schedule_model.text import unique_keys

_LABEL_HEADER = re.compile(r"labels?|class(es)?|class[ _]?name|category|categories|tags?|target")
_NO_VALUE = re.compile(r"n/a|nan|<na>|null|#n/a|#(div/0|value|ref|num|null)!|#name\?|\?")
# A list, tuple, set or array of texts, as Python, JSON or NumPy prints one.
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_SEQUENCE = re.compile(rf"[\[({{](?:\s*(?:{_QUOTED.pattern}),?)*\s*[\])}}]")
_OBJECT = re.compile(r"""\[?\s*\{\s*["'][^"']*["']\s*:""")
_FLAGS = {"1": True, "1.0": True, "true": True, "yes": True, "0": False, "0.0": False, "false": False, "no": False}


def read_classes(
    table: Table,
    wanted: str | int | list[str] | None,
    group: str | int | None,
    many: bool | None,
    separator: str | None,
) -> tuple[list[str], list[Sample]]:
    """Return the names of the 0-or-1 columns, if the labels are such, and the good rows; the bad ones become faults.

    Args:
        table: The table.
        wanted: The column of labels, or the columns of 0 and 1, that the user chose.
        group: The column of groups.
        many: Whether a photo may have several classes; None if the user has not said.
        separator: What parts the labels in a cell.
    """
    group_column = None if group is None else table.column(group, "group")
    columns = _label_columns(table, group_column, many) if wanted is None else table.columns(wanted, "label")
    if len(columns) > 1 and many is None:
        raise UserError("Several label columns make the data multi-label. Say so with --data.multi_label true.")
    flagged = len(columns) > 1 or bool(
        many and table.header and _holds_flags(table, columns[0]) and not _is_label_header(table.name(columns[0]))
    )
    samples = []
    for row in table.rows:
        sample = table.sample(row, group_column)
        label = _flagged(table, row, columns) if flagged else _written(table, row, columns[0], many, separator)
        if label is not None and not many and len(label) != 1:
            table.findings.fault(f"{table.where(row)}: it has {len(label)} classes, not one")
        elif sample is not None and label is not None:
            sample.label = tuple(sorted(set(label)))
            samples.append(sample)
    return [table.name(column) for column in columns if flagged], samples


def _holds_flags(table: Table, column: int) -> bool:
    return all(folded(row[column]) in _FLAGS for row in table.rows[:20])


def _is_label_header(name: str) -> bool:
    return bool(_LABEL_HEADER.fullmatch(folded(name)))


def _label_columns(table: Table, group: int | None, many: bool | None) -> list[int]:
    spare = table.spare_columns(group)
    named = [column for column, name in enumerate(table.header) if _is_label_header(name) and column != group]
    if len(named or spare) == 1:
        table.findings.note(f"The labels of {table.path.name} are in '{table.name((named or spare)[0])}'.")
        return named or spare
    flags = [column for column in spare if _holds_flags(table, column)]
    if many is not None and spare and flags == spare:
        return flags
    if not spare:
        raise UserError(f"{table.path} has no column of labels beside its images.")
    raise UserError(
        f"{table.path} has several columns that could be the label: {listed(map(table.name, spare))}. Choose one "
        "with --data.label. For one column of 0 and 1 a class, give them as A,B,C with --data.multi_label true."
    )


def _flagged(table: Table, row: Row, columns: list[int]) -> list[str] | None:
    unclear = [column for column in columns if folded(row[column]) not in _FLAGS]
    for column in unclear:
        table.cell_fault(row, column, f"{row[column]!r} is neither 0 nor 1")
    return None if unclear else [table.name(column) for column in columns if _FLAGS[folded(row[column])]]


def _written(table: Table, row: Row, column: int, many: bool | None, separator: str | None) -> list[str] | None:
    cell = row[column].replace("\u00a0", " ")
    if any(unicodedata.category(character) == "Cc" for character in cell):
        table.cell_fault(row, column, f"the label {cell!r} has a line break or a control character in it")
        return None
    if _NO_VALUE.fullmatch(folded(cell)) or not (cell or many):
        table.cell_fault(row, column, f"{cell!r} is no label" if cell else "the label is empty")
        return None
    choices = None
    if _OBJECT.match(cell) and (choices := _choices(cell)) is None:
        table.cell_fault(row, column, f"{cell[:60]!r} is an annotation of another kind, not a class or a list of them")
        return None
    if many is None and (len(choices) > 1 if choices else re.search("[;|]", cell) or _SEQUENCE.fullmatch(cell)):
        raise UserError(
            f"{table.where(row)}: {cell!r} looks like several labels. Set --data.multi_label to true if it is, "
            "or to false if it is one class's name."
        )
    if choices is not None:
        return choices
    if not many:
        return [cell]
    if _SEQUENCE.fullmatch(cell):
        return [re.sub(r"\\(.)", r"\1", quoted[1:-1]) for quoted in _QUOTED.findall(cell)]
    bare = cell[1:-1] if re.fullmatch(r"\[[^\[\]]*\]", cell) else cell
    return [
        name for part in (bare.split(separator) if separator else re.split("[;|,]", bare)) if (name := part.strip())
    ]


def _choices(cell: str) -> list[str] | None:
    """Read Label Studio's {"choices": ["cat", "dog"]}."""
    try:
        names = json.loads(cell, object_pairs_hook=unique_keys)["choices"]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        return None
    names = [unicodedata.normalize("NFC", name).replace("\u00a0", " ").strip() for name in names]
    broken = any(unicodedata.category(character) in ("Cc", "Cs") for character in "".join(names))
    return None if broken or not all(names) else names


def warn_of_similar_names(samples: list[Sample], findings: Findings) -> None:
    """Point out classes that look like two spellings of one. They stay apart, as 'A' and 'a' may be meant to."""
    first_use: dict[str, Sample] = {}
    for sample in samples:
        for name in sample.label:
            first_use.setdefault(str(name), sample)
    spelling: dict[str, str] = {}
    for name, sample in first_use.items():
        other = spelling.setdefault(re.sub(r"<[^<>]+>|[*_ -]|\.0?$", "", folded(name)) or name, name)
        if other != name and name.lstrip("-") != other.lstrip("-"):
            findings.warn(
                f"{name!r} at {sample} and {other!r} at {first_use[other]} are spelt nearly alike, and are two classes."
            )
        if name == "NA":
            findings.warn(f"'NA' at {sample} is taken as a class. If it means a missing label, empty the cell.")
        if "," in name and all(part.strip() in first_use for part in name.split(",")):
            findings.warn(f"{name!r} at {sample} is taken as one class. For several, set --data.multi_label true.")
        elif sample.line and " " in name and all(word in first_use for word in name.split()):
            findings.warn(f"{name!r} at {sample} is taken as one class. For several, set --data.label_separator ' '.")
