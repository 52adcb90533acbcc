"""Checks of numbers, lists and JSON files, whose errors name the value at fault."""

import json
import numbers
import reprlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from schedule_model.atomic import PathLike
from schedule_model.errors import UserError, listed, suggestion
from schedule_model.text import read_text, unique_keys

Floats = NDArray[np.float64]
Integers = NDArray[np.intp]

MOST_RANKS = 4096
MOST_CHUNKS = 16_384
MOST_ACTIONS = 5_000_000
MOST_LAYERS = 4096
MOST_WIDTH = 2**20
MOST_TOKENS = 2**24
MOST_DEVICES = 2**20
MOST_SAMPLES_IN_A_BATCH = 2**24
# Far above any time or size in any unit, and far below where sums overflow.
LARGEST = 1e18


def count(name: str, value: Any, most: int, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise UserError(f"{name} is {reprlib.repr(value)}; it must be a whole number from {least} to {most:,}.")
    return int(value)


def amount(name: str, value: Any, least: float = 0, most: float = LARGEST, positive: bool = False) -> float:
    given: Any = value
    is_number = isinstance(value, float | int | numbers.Real) and not isinstance(value, bool)
    if not (is_number and least <= given <= most) or (positive and given == 0):
        low = "above 0" if positive else f"at least {least:g}"
        raise UserError(f"{name} is {reprlib.repr(value)}; it must be a number, {low} and at most {most:g}.")
    return float(given)


def amounts(name: str, values: Any, shape: tuple[int, ...], each: str) -> Floats:
    """Return one number, or an array of exactly this shape, as an array of the shape."""
    if isinstance(values, float | int):
        filled = np.empty(shape)
        filled.fill(amount(name, values))
        return filled
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.asarray(None)
    wanted = f"give one number, or {' by '.join(map(str, shape))}: one for each {each}"
    if array.dtype.kind not in "iuf":
        raise UserError(f"{name} is {reprlib.repr(values)}; {wanted}.")
    if array.ndim and array.shape != shape:
        raise UserError(f"{name} has {' by '.join(map(str, array.shape))} values; {wanted}.")
    array = np.full(shape, array, float)
    valid = (array >= 0) & (array <= LARGEST)
    if not valid.all():
        place = np.argwhere(~valid)[0]
        amount(name + "".join(f"[{index}]" for index in place), float(array[tuple(place)]))
    return array


def choice(name: str, value: Any, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise UserError(
            f"{name} is {reprlib.repr(value)}; choose one of {listed(known)}.{suggestion(str(value), known)}"
        )
    return value


class Fields:
    """A JSON object that knows where it came from."""

    def __init__(self, values: Any, source: str, prefix: str = "") -> None:
        if not isinstance(values, Mapping):
            what = f"'{prefix.rstrip('.')}'" if prefix else "the content"
            raise UserError(f"{source}: {what} is {reprlib.repr(values)}; it must be a JSON object.")
        self.values, self.source, self._prefix = values, source, prefix

    @classmethod
    def read(cls, path: PathLike, kind: str, megabytes: int = 8) -> "Fields":
        text = read_text(Path(path), kind, megabytes)
        try:
            return cls(json.loads(text, object_pairs_hook=unique_keys), str(path))
        except (ValueError, RecursionError) as error:
            raise UserError(f"The {kind} {path} is not valid JSON: {error}.") from None

    def holding(self, values: Mapping[str, Any]) -> "Fields":
        """Return other values as if they came from the same place."""
        return Fields(values, self.source, self._prefix)

    def expect_format(self, name: str, version: int) -> None:
        if self.values.get("format") != name:
            found = self.values.get("format")
            raise UserError(f"{self.source} is not a {name} file: its 'format' is {reprlib.repr(found)}.")
        if self.count("version", 10**6) > version:
            raise UserError(
                f"{self.source} has version {self['version']}, and this reads {version}. Upgrade lit-tasks."
            )

    def refuse_unknown(self, known: Collection[str]) -> None:
        for key in self.values:
            if key not in known:
                raise UserError(f"{self.label(key)} is not a known key.{suggestion(key, known)}")

    def label(self, key: str) -> str:
        return f"{self.source}: '{self._prefix}{key}'"

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise UserError(f"{self.label(key)} is missing.")
        return self.values[key]

    def count(self, key: str, most: int, least: int = 1) -> int:
        return count(self.label(key), self[key], most, least)

    def amount(self, key: str, positive: bool = False) -> float:
        return amount(self.label(key), self[key], positive=positive)

    def text(self, key: str) -> str:
        return str(self._of_type(key, str, "text"))

    def flag(self, key: str) -> bool:
        return bool(self._of_type(key, bool, "true or false"))

    def items(self, key: str, most: int) -> list[Any]:
        values = self._of_type(key, list, "a list")
        count(f"{self.label(key)}'s length", len(values), most)
        return list(values)

    def object(self, key: str) -> "Fields":
        return Fields(self[key], self.source, f"{self._prefix}{key}.")

    def objects(self, key: str, most: int) -> list["Fields"]:
        values = self.items(key, most)
        return [Fields(value, self.source, f"{self._prefix}{key}[{place}].") for place, value in enumerate(values)]

    def _of_type(self, key: str, kind: type, wanted: str) -> Any:
        if not isinstance(self[key], kind):
            raise UserError(f"{self.label(key)} is {reprlib.repr(self[key])}; it must be {wanted}.")
        return self[key]
