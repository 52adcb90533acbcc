"""Keep what Lightning and torch print, and how they fail, as plain as the command line's own messages."""

import contextlib
import logging
import threading
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from lit_tasks.errors import UserError, plain_message

# Lightning's advice that does not apply to our loaders and tasks, and its own use of deprecated torch names.
_NOISE = "(?s).*(have many workers|smaller than the logging interval|`max_epochs` was not set|LeafSpec|Grad strides)"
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
        if not _is_lightnings_refusal(error):
            raise
        raise UserError(str(error)) from error
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        raise
    except ProcessRaisedException as error:
        if (message := plain_message(error)) == str(error).strip():
            raise
        raise UserError(message) from error
    except ProcessExitedException as error:
        if error.exit_code > 128:
            raise SystemExit(error.exit_code) from error
        raise UserError(f"Rank {error.error_index} has died: {error}. Any checkpoint is intact.") from error
    finally:
        threading.excepthook = usual_hook


def _is_failed_log(error: BaseException | None) -> bool:
    frames = traceback.extract_tb(error.__traceback__) if isinstance(error, OSError) else []
    return any("tensorboard" in (*Path(frame.filename).parts, Path(frame.filename).stem) for frame in frames)


def _is_lightnings_refusal(error: Exception) -> bool:
    """Tell Lightning's own complaint about a flag from an error that merely passed through it."""
    origin = traceback.extract_tb(error.__traceback__)[-1]
    own = Path(origin.filename).is_relative_to(Path(lightning.__file__).parent) and "raise " in (origin.line or "")
    return own or isinstance(error, MisconfigurationException)
