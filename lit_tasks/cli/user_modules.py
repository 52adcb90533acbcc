"""Where class paths are looked up. It needs the standard library alone, as `schedule simulate` and `plan` do."""

import sys
from pathlib import Path


def find_users_modules() -> None:
    """Let class paths name the user's own files. They come last, so that their callbacks.py hides nothing."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
