"""Where results that can be made again are kept between runs."""

import os
import sys
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("LIT_TASKS_CACHE"):
        return Path(chosen).expanduser()
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home()) / "lit-tasks"
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "lit-tasks"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lit-tasks"
