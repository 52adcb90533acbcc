"""Recognise another program's file, and hand it to the workload that converts it."""

from pathlib import Path
from typing import Any

from lit_tasks.checkpoint import ENTRY
from lit_tasks.errors import UserError


def convert(content: dict[str, Any], path: Path, **options: Any) -> dict[str, Any]:
    """Return a lit-tasks checkpoint. `options` are the flags of `lightning import` that were given."""
    if ENTRY in content:
        raise UserError(f"{path} is a lit-tasks checkpoint already.")
    from lit_tasks.codec import importing as codec
    from lit_tasks.vision import importing as vision
    from lit_tasks.voice import importing as voice

    if codec.recognises(content):
        return codec.convert(content, path, **_only(options, ("sample_rate",), path))
    if voice.is_voice(content):
        return voice.convert(path, **_only(options, ("base",), path))
    return vision.convert(content, path, **_only(options, ("labels",), path))


def _only(options: dict[str, Any], known: tuple[str, ...], path: Path) -> dict[str, Any]:
    for name in options.keys() - known:
        raise UserError(f"--{name} does not apply to a file such as {path}.")
    return options
