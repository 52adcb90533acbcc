"""Lightning's own hooks are empty, so people override them without `super()`. Ours must run all the same."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from lit_tasks.options import is_ours


def keep_our_hooks(kind: type, is_hook: Callable[[str], bool]) -> None:
    """Run our hook before each override, in a user's subclass, that does not name it."""
    ours = {name: hook for base in reversed(kind.__mro__) if is_ours(base) for name, hook in vars(base).items()}
    for name in filter(is_hook, ours):
        theirs = getattr(kind, name)
        code = getattr(inspect.unwrap(theirs), "__code__", None)
        if code is not None and not (is_ours(theirs) or name in code.co_names or hasattr(theirs, "runs_ours")):
            setattr(kind, name, _both(ours[name], theirs))


def _both(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def hook(*args: Any, **kwargs: Any) -> Any:
        first, second = ours(*args, **kwargs), theirs(*args, **kwargs)
        if ours.__name__ != "configure_callbacks":
            return second
        return [*first, *(second if isinstance(second, Sequence) else filter(None, [second]))]

    hook.runs_ours = True  # type: ignore[attr-defined]
    return hook
