"""Rewrite a text by a list of rules, and note each rewriting that is a guess."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from lit_tasks.voice.text.reading import guessed


class Rule(NamedTuple):
    pattern: str
    spoken: str | Callable[[re.Match[str]], str]
    is_guess: bool = False


def rewrite(text: str, rules: Iterable[Rule]) -> tuple[str, list[str]]:
    warnings = []
    for pattern, spoken, is_guess in rules:
        for match in re.finditer(pattern, text, re.ASCII) if is_guess else ():
            warnings.append(guessed(match[0], spoken(match) if callable(spoken) else match.expand(spoken)))
        text = re.sub(pattern, spoken, text, flags=re.ASCII)
    return text, warnings
