"""Read a JSON array of objects, or JSON Lines, as the records of a table."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lit_tasks.errors import UserError
from schedule_model.text import unique_keys

SUFFIXES = (".json", ".jsonl", ".ndjson")
_BLANK = re.compile(r"\s*")


def is_json(path: Path, text: str) -> bool:
    return path.suffix.lower() in SUFFIXES or bool(re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', text))


def read_records(text: str, path: Path, number: type[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each object with the line on which it starts. Numbers keep their spelling, as texts of the given type."""
    decoder = json.JSONDecoder(object_pairs_hook=unique_keys, parse_float=number, parse_int=number, parse_constant=str)

    def past_blanks(place: int) -> int:
        return blank.end() if (blank := _BLANK.match(text, place)) else place

    at, line, counted = past_blanks(0), 1, 0
    if in_array := text.startswith("[", at):
        at = past_blanks(at + 1)
    try:
        while not text.startswith("]", at) if in_array else at < len(text):
            line, counted = line + text.count("\n", counted, at), at
            record, at = decoder.raw_decode(text, at)
            if not isinstance(record, dict):
                raise ValueError('a row must be an object, such as {"image": "1.jpg", "label": "cat"}')
            yield line, record
            at = past_blanks(at)
            if in_array and not text.startswith("]", at):
                if not text.startswith(",", at):
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
                at = past_blanks(at + 1)
        if in_array and (at := past_blanks(at + 1)) < len(text):
            raise json.JSONDecodeError("Extra data", text, at)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno} is not valid JSON: {error.msg.removesuffix(' at')}.") from error
    except RecursionError as error:
        raise UserError(f"{path}, line {line}: the values are nested too deeply.") from error
    except ValueError as error:
        raise UserError(f"{path}, line {line}: {error}.") from error
