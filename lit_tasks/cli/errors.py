"""Keep what Lightning and torch print, and how they fail, as plain as the command line's own messages."""

import contextlib
import inspect
import logging
import pydoc
import re
import threading
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from lit_tasks.errors import UserError, plain_message, suggestion
from lit_tasks.options import OUR_PACKAGES

# Lightning's advice that does not apply to our loaders and tasks, and its own use of deprecated torch names.
_NOISE = (
    "(?s).*(have many workers|smaller than the logging interval|`max_epochs` was not set|LeafSpec|Grad strides"
    "|GPU available but not used|Total length of `list` across ranks is zero)"
)
_LOG_LEVELS = {
    "lightning.pytorch": logging.WARNING,
    "lightning.fabric": logging.WARNING,
    # It names a rank that dies before the ranks have connected.
    "lightning.fabric.strategies.launchers": logging.INFO,
}


@contextlib.contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's banners and tips, so that what is said about the data stands out."""
    with contextlib.ExitStack() as restore, warnings.catch_warnings():
        warnings.filterwarnings("ignore", _NOISE)
        for name, level in _LOG_LEVELS.items():
            log = logging.getLogger(name)
            restore.callback(log.setLevel, log.level)
            log.setLevel(level)
        yield


@contextlib.contextmanager
def plain_endings(trainer: lightning.Trainer) -> Iterator[None]:
    """Turn the ways in which Lightning and torch report a refusal, a Ctrl-C or a full disk into ours."""
    usual_hook = threading.excepthook

    def hook(failure: Any) -> None:
        if not _is_failed_log(failure.exc_value):  # TensorBoard raises it again in the main thread
            usual_hook(failure)

    threading.excepthook = hook
    try:
        yield
    except OSError as error:
        if not _is_failed_log(error):
            raise
        if isinstance(error.__context__, UserError | SystemExit):
            raise error.__context__ from None  # closing the log failed too, and the first cause matters more
        raise UserError(
            f"Could not write the TensorBoard log in {trainer.default_root_dir}: {error.strerror or error}. "
            "Any checkpoint is intact. Free some space, or choose another place."
        ) from error
    except (MisconfigurationException, ValueError, RuntimeError) as error:
        _refuse_dead_worker(error)
        if not _is_lightnings_refusal(error):
            raise
        raise UserError(str(error)) from error
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        raise
    except ProcessRaisedException as error:
        _refuse_dead_worker(error)
        if (message := plain_message(error)) == str(error).strip():
            raise
        raise UserError(message) from error
    except ProcessExitedException as error:
        if error.exit_code > 128:
            raise SystemExit(error.exit_code) from error
        raise UserError(f"Rank {error.error_index} has died: {error}. Any checkpoint is intact.") from error
    finally:
        threading.excepthook = usual_hook


def _refuse_dead_worker(error: Exception) -> None:
    if re.search(
        r"DataLoader worker \(pid.*(killed|exited)|unable to .*shared memory|unable to write to file </", str(error)
    ):
        raise UserError(
            "A loader's worker process has died, most often for lack of memory or of shared memory (/dev/shm). "
            "Any checkpoint is intact. Lower --data.num_workers, to 0 if need be, or --data.batch_size."
        ) from error


def _is_failed_log(error: BaseException | None) -> bool:
    frames = traceback.extract_tb(error.__traceback__) if isinstance(error, OSError) else []
    return any("tensorboard" in (*Path(frame.filename).parts, Path(frame.filename).stem) for frame in frames)


def _is_lightnings_refusal(error: Exception) -> bool:
    """Tell Lightning's own complaint about a flag from an error that merely passed through it."""
    origin = traceback.extract_tb(error.__traceback__)[-1]
    own = Path(origin.filename).is_relative_to(Path(lightning.__file__).parent) and "raise " in (origin.line or "")
    return own or isinstance(error, MisconfigurationException)


_TAKEN = (*OUR_PACKAGES, "cli", "schedule_model")
_TYPE_WORDS = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text",
    "list": "a list such as [a,b]",
}


def reword(message: str, verb: str) -> str:
    option = ".".join(dict.fromkeys(re.findall(r'Parser key "([\w.]+)"', message)))
    owner = re.findall(r"class_path '([\w.]+)'", message)
    message = re.sub(r"Group '(.+?)' does not accept option '(.+?)'", r"Option '\1.\2' is not accepted", message)
    if unknown := re.search(r"Option '(.+?)' is not accepted|unrecognized arguments: -*([^\s=]+)", message):
        group, _, name = f"{option}.{unknown[1] or unknown[2]}".strip(".").replace("init_args.", "").rpartition(".")
        kind = pydoc.locate(owner[-1]) if owner else lightning.Trainer if group == "trainer" else None
        where = f"--{group}.help {owner[-1]}" if owner else "--help"
        close = suggestion(name, _options_of(kind)) if isinstance(kind, type) else ""
        return f"There is no option '{f'{group}.{name}'.strip('.')}'.{close} `lightning {verb} {where}` lists them."
    if required := re.search(r"arguments are required: (.*)", message):
        return f"`lightning {verb}` needs --{required[1]}."
    expected = [_TYPE_WORDS[word] for word in re.findall(r"Expected a <class '(\w+)'>", message) if word in _TYPE_WORDS]
    given = re.search(r"(?:Given|Got) value: (.*)", message)
    if option and expected and given:
        return f"--{option} is {given[1]}; it must be {' or '.join(dict.fromkeys(expected))}."
    for package in re.findall(r"module '(\w+)' has no attribute|No module named '(\w+)\.", message):
        if (clash := "".join(package)) in _TAKEN and any(Path(clash + end).exists() for end in (".py", "")):
            return f"Your own '{clash}' has the name of a part of lit-tasks, which hides it. Rename it, as my_{clash}."
    if problem := re.search(r"Problem with given class_path ('.+?'):\s+(.*)", message):
        return f"--{option} {problem[1]}: {problem[2]}"
    return message


def _options_of(kind: type) -> set[str]:
    return {name for base in kind.__mro__[:-1] for name in inspect.signature(base).parameters}
