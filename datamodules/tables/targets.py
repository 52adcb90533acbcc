"""Read a table's regression targets."""

import math
import re

from datamodules.tables.numbers import marks_shown, read_numbers, readings
from datamodules.tables.table import Table, folded
from datamodules.vision.sample import Sample
from lit_tasks.errors import UserError, listed

_MISSING = re.compile(r"|n/?a|#n/a|<na>|nan|null|none|[-–—?]")


def read_targets(
    table: Table,
    wanted: str | int | list[str] | None,
    expected: list[str],
    group: str | int | None,
    decimal: str | None,
    marks_seen: set[str],
    missing_allowed: bool,
) -> tuple[list[str], list[Sample]]:
    """Return the targets' names and the good rows; the bad ones become faults.

    Args:
        table: The table.
        wanted: The columns that the user chose.
        expected: The targets of the model or of the training table, which this table must supply too.
        group: The column of groups.
        decimal: The decimal mark, if the user named it.
        marks_seen: The decimal marks of the tables read before; this one's are added.
        missing_allowed: Whether a row may lack some of its targets, which are then NaN.
    """
    group_column = None if group is None else table.column(group, "group")
    if wanted is not None:
        columns = table.columns(wanted, "target")
    elif expected and table.header and (expected != ["value"] or table.has("value")):
        columns = table.columns(expected, "target")
    else:
        columns = [_only_numeric_column(table, group_column)]
    names = [table.name(column) for column in columns] if table.header or len(columns) > 1 else ["value"]
    if expected:
        if sorted(map(folded, names)) == sorted(map(folded, expected)):
            columns = [columns[list(map(folded, names)).index(folded(name))] for name in expected]
        elif len(names) != len(expected) or (table.header and expected != ["value"]):
            raise UserError(f"The targets must be {listed(expected)}, but those of {table.path} are {listed(names)}.")

    cells_by_column = [[row[column] for row in table.rows] for column in columns]
    marks_seen.update(*map(marks_shown, cells_by_column))
    # Locales with a decimal comma save CSV with semicolons, but so do the programs that write value;path lists.
    semicolons = table.separator == ";" and bool(table.header or table.image_column == 0)
    commas_likely = "comma" in marks_seen or (semicolons and not marks_seen)
    values = [read_numbers(cells, decimal, commas_likely) for cells in cells_by_column]
    samples = []
    for row, *cells in zip(table.rows, *values, strict=True):
        sample = table.sample(row, group_column)
        missing = [bool(_MISSING.fullmatch(folded(row[column]))) for column in columns]
        for column, cell, absent in zip(columns, cells, missing, strict=True):
            gap = absent and not all(missing)
            if isinstance(cell, str) and not (gap and missing_allowed):
                remedy = "; --data.missing_targets true learns from the row's other targets" if gap else ""
                table.cell_fault(row, column, cell + remedy)
                sample = None
        if sample is not None:
            # Always the same NaN, so that two rows with the same gaps have equal labels.
            sample.label = tuple(math.nan if absent else cell for cell, absent in zip(cells, missing, strict=True))
            samples.append(sample)
    return expected or names, samples


def _only_numeric_column(table: Table, group: int | None) -> int:
    spare = table.spare_columns(group)
    # A column with units or gaps in it still counts, or its neighbour would be taken without a word.
    numeric = [column for column in spare if any(_holds_a_number(row[column]) for row in table.rows[:1000])]
    if len(numeric or spare) == 1:
        return (numeric or spare)[0]
    if not numeric:
        raise UserError(f"{table.path} has no column of numbers to predict. Name one with --data.target.")
    raise UserError(
        f"{table.path} has several columns of numbers: {listed(map(table.name, numeric))}. "
        "Choose with --data.target NAME, or with --data.target A,B for more than one."
    )


def _holds_a_number(cell: str) -> bool:
    return bool(readings(re.sub(r"^[$€£¥]\s*|\s*[^\d)]{1,6}$", "", cell)))
