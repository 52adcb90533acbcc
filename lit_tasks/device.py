"""Which device a run uses, the precision that suits it, and the line that names both."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch

from lit_tasks.console import say
from lit_tasks.errors import UserError, first_line
from lit_tasks.installation import unusable_card

# Turing's small chips have no tensor cores, and users report NaN and silence from fp16 on them.
_FAILS_IN_FP16 = re.compile(r"\b(GTX 16\d\d|MX[45]50|T[456]\d0|T1[02]00|T2000)\b")


@contextlib.contextmanager
def trying_device(name: str | None) -> Iterator[torch.device]:
    """Yield the named device, or CUDA if there is any, and name the option if its first use fails."""
    problem = None if name == "cpu" else unusable_card()
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() and not problem else "cpu"))
        yield device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"--device {name} cannot be used: {problem or first_line(error)[:200]}") from error
    if problem:
        say(f"Warning: {problem}")
    say(f"Running on {describe(device)}.")


def describe(device: torch.device, count: int = 1, precision: str = "32-true") -> str:
    name = f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type
    return f"{name}, {count} device{'s' * (count > 1)}, precision {precision}"


def hardware_of(trainer: Any) -> str:
    return describe(trainer.strategy.root_device, trainer.world_size, trainer.precision)


def cuda_precision(task: object, forks: bool = False) -> str | None:
    """Return the first of the task's precisions that all the GPUs suit. A process that `forks` may not ask them."""
    wanted = getattr(task, "cuda_precision", None)
    choices = [wanted, getattr(task, "cuda_fallback_precision", "16-mixed")] if wanted else []
    unsuited = {"bf16-mixed"} if forks else set().union(*map(_unsuited, range(torch.cuda.device_count())))
    return next((choice for choice in choices if choice not in unsuited), None)


def _unsuited(index: int) -> set[str]:
    capability = torch.cuda.get_device_capability(index)
    if capability < (7, 0) or _FAILS_IN_FP16.search(torch.cuda.get_device_name(index)):
        return {"bf16-mixed", "16-mixed"}
    return set() if capability >= (8, 0) else {"bf16-mixed"}
