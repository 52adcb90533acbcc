"""A task's or data module's options: in `hparams`, in a checkpoint and in a logger."""

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from lit_tasks.errors import UserError

T = TypeVar("T")
OUR_PACKAGES = ("lit_tasks", "datamodules", "callbacks")


def is_ours(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] in OUR_PACKAGES


class SavedOptions:
    """Keeps every option in `hparams`, as the innermost constructor got it. A subclass may fix or change some.

    Attributes:
        unstored_options: A subclass's own arguments that are not plain values, such as a loss module.
    """

    hparams: Any
    save_hyperparameters: Any

    def _save_options(self) -> None:
        calls = list(_constructor_calls(self))
        used = {name: value for _, given in reversed(calls) for name, value in given.items()}
        defaults = {
            name: each.default for kind, _ in calls if is_ours(kind) for name, each in _parameters(kind).items()
        }
        self.unstored_options = [name for name, value in used.items() if name not in defaults and not is_plain(value)]
        self.save_hyperparameters(ignore=self.unstored_options)
        of_lightning_cli = {name: value for name, value in self.hparams.items() if name.startswith("_")}
        self._initial = {name: plain(value, name) for name, value in used.items() if name not in self.unstored_options}
        self.hparams.clear()
        self.hparams.update(self._initial | of_lightning_cli)

        kind, outermost = calls[-1]
        given = {
            name: plain(value, name) for name, value in outermost.items() if name in self._initial and is_plain(value)
        }
        self._passed_on_changed = {name: value for name, value in given.items() if value != self._initial[name]}
        self._always_stored = set(self._initial if is_ours(kind) else given)
        # What a subclass gives our constructor by itself cannot come through its **kwargs as well.
        takes_any = any(each.kind is each.VAR_KEYWORD for each in _parameters(kind).values())
        self._settable = {name for name, value in defaults.items() if takes_any and self._initial.get(name) == value}

    def current_options(self) -> dict[str, Any]:
        return {name: plain(value, name) for name, value in self.hparams.items() if name[0] != "_" and is_plain(value)}

    def stored_options(self) -> dict[str, Any]:
        """Return the plain values with which this class's constructor makes such an object again."""
        stored = {
            name: value
            for name, value in self.current_options().items()
            if name in self._always_stored or (name in self._settable and value != self._initial.get(name))
        }
        return stored | self._passed_on_changed | {k: v for k, v in self.hparams.items() if k.startswith("_")}

    def _logged_options(self, other: Any, prefix: str) -> dict[str, Any]:
        """Lightning logs a module's and a data module's options as one, and refuses a name that both have."""
        taken = getattr(other, "hparams", {})
        return {prefix + name if name in taken else name: value for name, value in self.current_options().items()}


def from_hparams(kind: type[T], hparams: Mapping[str, Any]) -> T:
    """Fill a dataclass of options, which checks them."""
    return kind(**{name: hparams[name] for name in kind.__dataclass_fields__})  # type: ignore[attr-defined]


def _parameters(kind: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(kind.__init__).parameters  # type: ignore[misc]


def _constructor_calls(owner: Any) -> Iterator[tuple[type, dict[str, Any]]]:
    """Yield each class whose constructor is running for `owner`, the innermost first, with its arguments."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            names, _, keywords, values = inspect.getargvalues(frame)
            if names and values.get(names[0]) is owner:
                given = {name: values[name] for name in names[1:] if name in values}
                yield values.get("__class__", type(owner)), given | values.get(keywords or "", {})
        frame = frame.f_back


def is_plain(value: Any) -> bool:
    try:
        plain(value, "")
    except UserError:
        return False
    return True


def plain(value: Any, option: str) -> Any:
    """Convert an option to built-in types: one Path or NumPy scalar would defeat `weights_only=True`."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {plain(key, option): plain(item, option) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(item, option) for item in value]
    raise UserError(f"The option '{option}' is a {type(value).__name__}; a checkpoint stores only plain values.")
