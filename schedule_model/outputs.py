"""The one guard of every verb's outputs: none replaces an input, a run's own file or another program's results."""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from schedule_model.atomic import is_stream, remove_unfinished
from schedule_model.errors import UserError

CONFIG, CHECKPOINTS, LOGS = "config.yaml", "checkpoints", "tensorboard"
METRICS, REPORT, SPLIT = "metrics.json", "report.html", "split.csv"
SUSPECTS, TEST_REPORT = "suspects.csv", "test-report.html"
RUN_FILES = (CONFIG, METRICS, REPORT, SPLIT, SUSPECTS, TEST_REPORT)
# An export carries this somewhere near its start or its end.
MARK = "lit_tasks"
_SAMPLED_BYTES = 2**20

# Takes the start and the end of a file, and says whether an earlier run of the same verb wrote it.
Recogniser = Callable[[bytes], Any]


def is_export(sample: bytes) -> bool:
    return b"\0" in sample and MARK.encode() in sample and b"pytorch-lightning_version" not in sample


def check_outputs(
    output: Path, targets: Iterable[Path], inputs: Iterable[Any] = (), is_ours: Recogniser = is_export
) -> None:
    """Refuse, before any work, what could not be written after it or would destroy something.

    Args:
        output: What the user named: one of the targets, or their folder.
        targets: The files to write.
        inputs: The paths that the verb reads; None is passed over.
        is_ours: Recognises the files that may be replaced.
    """
    names: defaultdict[Path, list[str]] = defaultdict(list)
    targets = list(targets)
    for target in targets:
        names[target.parent].append(target.name)
        if target.name in RUN_FILES or target.suffix.lower() == ".ckpt" or target.is_symlink():
            _spare_runs(target)
    check_replaceable(targets, inputs, is_ours, "--output", output)
    for folder, own in names.items():
        with suppress(OSError):
            remove_unfinished(folder, own)


def spare_inputs(output: Path, inputs: Iterable[Any]) -> None:
    """For a user's own writer, whose files we can neither list nor recognise."""
    if not output.is_dir():
        check_outputs(output, [output], inputs, lambda _: True)


def check_replaceable(
    targets: Iterable[Path], inputs: Iterable[Any], is_ours: Recogniser, option: str, named: Path | None = None
) -> None:
    """As `check_outputs`, for a run's own files too."""
    read = {_identity(status) for source in inputs if source and (status := _status(source))}
    for target in targets:
        if problem := _problem(target, read, is_ours, target == named):
            raise UserError(f"{target} {problem}. Choose another {option}.")


def _problem(target: Path, read: set[tuple[int, int]], is_ours: Recogniser, named: bool) -> str | None:
    local = isinstance(target, Path)
    try:
        status = target.stat()
    except FileNotFoundError:
        return _unwritable(target) if local else None
    except OSError as error:
        return f"cannot be written: {error.strerror or error}"
    if local and _identity(status) in read and stat.S_ISREG(status.st_mode):
        return "is an input, and would be replaced"
    if stat.S_ISDIR(status.st_mode):
        return "is a folder"
    if (local and is_stream(status)) or not status.st_size:
        return None
    sample = sample_of(target)
    # A file of one word holds no one's results.
    if not (is_ours(sample) or (named and re.fullmatch(rb"\s*[A-Za-z]{1,12}\s*", sample))):
        return "exists, and this command did not write it, so it is not replaced"
    return "is read-only" if local and not os.access(target, os.W_OK) else None


def _unwritable(target: Path) -> str | None:
    folder = next(folder for folder in Path(os.path.realpath(target)).parents if folder.exists())
    writable = folder.is_dir() and os.access(folder, os.W_OK)
    return None if writable else f"cannot be written: {folder} is not a folder that you may write to"


def sample_of(path: Path) -> bytes:
    """Return a file's start and its end, or nothing if there is no such file."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        start = file.read(_SAMPLED_BYTES)
        file.seek(max(path.stat().st_size - _SAMPLED_BYTES, len(start)))
        return start + file.read()


def is_run_folder(folder: Path) -> bool:
    return (folder / CHECKPOINTS / "last.ckpt").is_file() or b"config_version:" in sample_of(folder / CONFIG)


def _spare_runs(target: Path) -> None:
    real = Path(os.path.realpath(target)) if isinstance(target, Path) else target
    in_checkpoints = real.parent.name == CHECKPOINTS and re.fullmatch(r"(last|best|epoch-\d+)\.ckpt", real.name)
    folder = real.parent.parent if in_checkpoints else real.parent
    if (in_checkpoints or real.name in RUN_FILES) and is_run_folder(folder):
        raise UserError(f"{target} belongs to the run in {folder}. Choose another --output.")


def _status(path: Any) -> os.stat_result | None:
    try:
        return os.stat(path)  # noqa: PTH116
    except (OSError, ValueError, TypeError):
        return None


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
