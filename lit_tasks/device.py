"""The `--device` of the verbs that run without a Trainer, and the precision that suits a GPU."""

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


def cuda_precision(task: object, forks: bool = False) -> str | None:
    """Return the task's choice, with fp16 for bf16 on a GPU without it. A process that `forks` may not ask the GPU."""
    wanted = getattr(task, "cuda_precision", None)
    if wanted == "bf16-mixed" and (forks or not torch.cuda.is_bf16_supported(including_emulation=False)):
        return "16-mixed"
    return wanted
