"""The error for whatever the user can fix, and helpers that word it."""

import difflib
from collections.abc import Iterable
from typing import Any


class UserError(ValueError):
    """A fault in the user's data, options or machine. The command line prints it without a traceback."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" if one of the known words is close, else nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def listed(names: Iterable[Any], most: int = 12) -> str:
    words = [repr(name) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def hub_failure(error: BaseException) -> str:
    """Say why a model could not be had. Libraries wrap the hub's answer in advice about the connection."""
    cause: BaseException | None = error
    while cause is not None:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        kinds = {kind.__name__ for kind in type(cause).__mro__}
        if "GatedRepoError" in kinds or status == 403:
            return "the hub denies access to it. Ask for access on the model's page, and run `hf auth login`"
        if "RepositoryNotFoundError" in kinds or status == 401:
            return "the hub knows no such model. Check the name, or if it is private, run `hf auth login`"
        if "RemoteEntryNotFoundError" in kinds:
            break
        if "OfflineModeIsEnabled" in kinds:
            return "it is not in the cache, and the hub is not asked in offline mode"
        if status is not None and status >= 429:
            return f"the hub answers with error {status}. Try again later"
        cause = cause.__cause__
    return first_line(error)[:300].rstrip(".")
