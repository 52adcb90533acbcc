"""Say what is wrong with the installed torch, and which command mends it."""

import os
import re
import shutil
import subprocess
import traceback
from pathlib import Path

from lit_tasks.errors import first_line

_COMPANIONS = ("torchaudio", "torchvision")
# CUDA 13 needs driver 580 and a Turing card. PyTorch's CUDA 12.6 builds serve older ones, up to Blackwell.
_CUDA_13_DRIVER, _CUDA_13_CAPABILITY = 580, 7.5
_OLDEST_DRIVER, _OLDEST_CAPABILITY, _BLACKWELL = 525, 5.0, 10.0


def _reinstall(build: str) -> str:
    index = f"https://download.pytorch.org/whl/{build}"
    return f"pip install --force-reinstall torch torchvision torchaudio --index-url {index}"


def mismatched_packages(error: BaseException | None) -> str | None:
    """Explain an error that torchaudio or torchvision raised while it loaded its compiled part, if this is one."""
    while error is not None:
        for frame in traceback.extract_tb(error.__traceback__):
            package = Path(frame.filename).parent.name
            if frame.name == "<module>" and package in _COMPANIONS and isinstance(error, RuntimeError | OSError):
                import torch

                build = f"cu{torch.version.cuda.replace('.', '')}" if torch.version.cuda else "cpu"
                return (
                    f"{package} does not load beside torch {torch.__version__} ({first_line(error)[:120]}). "
                    f"Take all three packages from one index: {_reinstall(build)}"
                )
        error = error.__cause__
    return None


def unusable_card() -> str | None:
    """If this machine has NVIDIA cards and torch can use none, say why."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    if hidden or not (cards := _cards()):
        return None
    import torch

    targets = torch.cuda.get_arch_list()
    if torch.cuda.is_available() and any(_has_kernels(targets, card[2]) for card in cards):
        return None
    name, driver, capability = max(cards, key=lambda card: card[2])
    problem = f"torch {torch.__version__} cannot use this machine's {name}"
    if capability < _OLDEST_CAPABILITY:
        return f"{problem}, which is too old for any build of it."
    if driver < (_CUDA_13_DRIVER if capability >= _BLACKWELL else _OLDEST_DRIVER):
        return f"{problem}: its driver {driver} is too old. Install NVIDIA's current one."
    build = "cu130" if driver >= _CUDA_13_DRIVER and capability >= _CUDA_13_CAPABILITY else "cu126"
    if not targets and torch.version.cuda and build.startswith(f"cu{torch.version.cuda.partition('.')[0]}"):
        return f'{problem}, though it is built for it. This says why: python -c "import torch; torch.cuda.init()"'
    return f"{problem}. To mend that, run: {_reinstall(build)}"


def _has_kernels(targets: list[str], capability: float) -> bool:
    """An `sm` kernel runs on later cards of its own generation, and a `compute` one on any later card."""
    built = [(kind, int(number) / 10) for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(targets))]
    return not built or any(
        oldest <= capability and (kind == "compute" or int(oldest) == int(capability)) for kind, oldest in built
    )


def _cards() -> list[tuple[str, int, float]]:
    """Return each card's name, driver and compute capability."""
    if (tool := shutil.which("nvidia-smi")) is None:
        return []
    query = [tool, "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, encoding="utf-8", errors="replace", timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    rows = re.findall(r"(?m)^(.+), (\d+)[\d.]*, (\d+\.\d+)\s*$", answer)
    return [(name, int(driver), float(capability)) for name, driver, capability in rows]
