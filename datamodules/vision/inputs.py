"""Find the photos that `lightning predict --input` names. An ONNX export uses this without torch."""

from pathlib import Path

from datamodules.findings import Findings
from datamodules.tables.table import TableFormat, is_table_name, read_table
from datamodules.vision import check, folders
from datamodules.vision.sample import Sample
from lit_tasks.errors import UserError
from lit_tasks.media.files import files_under
from lit_tasks.media.images import is_image_name


def photos_to_predict(
    source: Path, root: Path | None, format: TableFormat, white_level: int | None, findings: Findings
) -> list[Sample]:
    """Take a photo, a folder tree or a table. Photos that cannot be read are named, and left out."""
    if not source.exists():
        raise UserError(f"--input {source} does not exist.")
    if source.is_dir():
        others: list[Path] = []
        paths = files_under(source, is_image_name, others)
        samples = folders.limited((Sample(str(path), path.as_posix()) for path in paths), source)
        folders.note_other_files(others, source, findings)
    elif is_table_name(source.name):
        table = read_table(source, root, format, findings)
        samples = [sample for row in table.rows if (sample := table.sample(row))]
    else:
        folders.refuse_archive(source)
        samples = [Sample(str(source), source.as_posix())]
    samples = check.readable(samples, source.absolute(), findings, white_level)
    findings.settle(skip=True)
    if not samples:
        raise UserError(f"--input {source} has no readable image.")
    return samples
