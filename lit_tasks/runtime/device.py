"""The `--device` of the verbs that run without a Trainer."""

import contextlib
from collections.abc import Iterator

import torch

from lit_tasks.errors import UserError, first_line


@contextlib.contextmanager
def trying_device(name: str | None) -> Iterator[torch.device]:
    """Yield the named device, or CUDA if there is any, and name the option if its first use fails."""
    try:
        yield torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"--device {name} cannot be used: {first_line(error)[:200]}") from error
