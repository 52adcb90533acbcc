"""Which code a checkpoint may name: ours, Lightning's, and what this user's own `fit` has run from the same place."""

import getpass
import hashlib
import importlib.util
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from lit_tasks.errors import UserError
from lit_tasks.files import cache_folder, write_text
from lit_tasks.options import OUR_PACKAGES

_LIGHTNINGS = (
    r"lightning\.(pytorch|fabric)\."
    r"(accelerators|callbacks|loggers|profilers|strategies|plugins(\.(environments|io|precision))?)"
)
_HARMLESS = re.compile(rf"({'|'.join(OUR_PACKAGES)}|{_LIGHTNINGS})\.[A-Z]\w+")
# Here, and in the place of a whole section, the parser takes a string for a class or a file of further settings.
_TAKE_CLASSES = {"accelerator", "callbacks", "config", "logger", "plugins", "profiler", "strategy"}


def is_harmless(name: object) -> bool:
    return bool(_HARMLESS.fullmatch(str(name)))


def code_named(settings: Any, anywhere: bool = False, sections: bool = True) -> Iterator[str]:
    """Yield all that a config could make the parser import or call, apart from our classes and Lightning's.

    `anywhere` says that any string in it could be taken for code, as in the options of a class that is not ours.
    `sections` says that this is the config's top level.
    """
    if isinstance(settings, dict):
        name = settings.get("class_path")
        if name is not None and not is_harmless(name):
            yield str(name)
        anywhere = anywhere if name is None else str(name).partition(".")[0] not in OUR_PACKAGES
        for key, value in settings.items():
            takes_class = key in _TAKE_CLASSES or (sections and not isinstance(value, dict))
            yield from code_named(value, anywhere or takes_class, sections=False) if key != "class_path" else ()
    elif isinstance(settings, list):
        for item in settings:
            yield from code_named(item, anywhere, sections)
    elif isinstance(settings, str) and anywhere and not is_harmless(settings):
        is_importable = re.fullmatch(r"\w+(\.\w+)+", settings) and _places(settings)
        if is_importable or (settings.lower().endswith((".yaml", ".yml", ".json")) or _names_class(settings)):
            yield settings
        with suppress(yaml.YAMLError, RecursionError, ValueError):
            if (parsed := yaml.safe_load(settings)) != settings:
                yield from code_named(parsed, anywhere)


def _names_class(path: str) -> bool:
    """Whether this is a file, by any name, that the parser could read as settings."""
    with suppress(OSError, ValueError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return bool(re.match(rb"\s*[\[{\"'#!%-]|[\w.]+\s*(:|$)", file.read(4096)))
    return False


def remember(names: Iterable[str]) -> None:
    for name in names:
        with suppress(UserError):  # without a record, the only cost is a flag
            if not (record := _record(name)).exists():
                write_text(record, name)


def require(names: Iterable[str], source: object) -> None:
    for name in names:
        if not _record(name).exists():
            raise UserError(
                f"{source} names {name[:200]}, which is code that no `fit` of yours has used from here. "
                "If you trust it, add --trust_code."
            )


def _record(name: str) -> Path:
    """A stranger's mine.py in another folder is not the user's own mine.py."""
    try:
        user = getpass.getuser()
    except (OSError, KeyError):  # a container's user may have no name
        user = ""
    key = json.dumps([user, name, _places(name)])
    return cache_folder() / "trusted-1" / hashlib.sha256(key.encode()).hexdigest()


def _places(name: str) -> list[str]:
    """Say where a name's top-level module would be imported from, without importing it."""
    sys.path.append(str(Path.cwd()))
    try:
        spec = importlib.util.find_spec(name.partition(".")[0])
        places = [] if spec is None else list(spec.submodule_search_locations or [spec.origin or ""])
    except (ImportError, ValueError):
        return []
    finally:
        sys.path.pop()
    return sorted({os.path.realpath(place) if os.path.isabs(place) else place for place in places})  # noqa: PTH117
