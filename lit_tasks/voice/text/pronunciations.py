"""A user's file of words, each with how it is said."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from lit_tasks.errors import UserError
from lit_tasks.files import PathLike, as_path, read_text
from lit_tasks.voice.text.scripts import HAN, LATIN, plain
from lit_tasks.voice.text.syllables import from_jyutping, from_pinyin
from lit_tasks.voice.text.symbols import ARPABET, IDS

_COLUMNS = (re.compile("(?i)words?"), re.compile("(?i)(pronunciation|phoneme|reading)s?"))
_SEPARATORS = "\t=|,，;；:"
_TONE_MARKS = "\u0304\u0301\u030c\u0300"
_SYLLABLES: dict[str, Callable[[str], list[str]]] = {"zh": from_pinyin, "yue": from_jyutping}


@dataclass(frozen=True)
class Pronunciations:
    """
    Attributes:
        spellings: Words, and the text to read in their place.
        sounds: For each language's code, words and their phonemes. A Chinese word has two for each character.
    """

    spellings: dict[str, str] = field(default_factory=dict)
    sounds: dict[str, dict[str, list[str]]] = field(default_factory=dict)

    def respell(self, text: str) -> str:
        return "".join(self.spellings.get(word, piece) for piece, word in cut_at(self.spellings, text))


def cut_at(words: Iterable[str], text: str) -> list[tuple[str, str]]:
    """Cut a text before and after each of `words`. Return every piece, with the word that it is or else ""."""
    folded = text.lower()
    present = sorted((word for word in words if word.lower() in folded), key=len, reverse=True)
    pieces, start = [], 0
    for match in re.finditer("|".join(map(_pattern, present)), text) if present else ():
        pieces += [(text[start : match.start()], ""), (match[0], present[(match.lastindex or 0) - 1])]
        start = match.end()
    return [*pieces, (text[start:], "")]


def _pattern(word: str) -> str:
    """Match a whole word in any case, unless it is short and has capitals: US is not us."""
    kinds = (f"[{LATIN}]", "[0-9]")
    before = "".join(f"(?<!{kind})" for kind in kinds if re.match(kind, word[0]))
    after = "".join(f"(?!{kind})" for kind in kinds if re.match(kind, word[-1]))
    return f"{before}((?{'i' * (len(word) > 3 or word.islower())}:{re.escape(word)})){after}"


def read_pronunciations(path: PathLike | None) -> Pronunciations:
    found = Pronunciations()
    if path is None:
        return found
    earlier: dict[str, tuple[int, str]] = {}
    for number, cells in _rows(read_text(as_path(path), "pronunciation file")):
        try:
            if len(cells) != 2 or not cells[0] or not re.search(r"\w", cells[1]):
                raise UserError(f"{' '.join(cells)[:40]!r} is not a word and how it is said, such as 'SQL = sequel'")
            word, said = cells
            first, before = earlier.setdefault(word, (number, said))
            if before != said:
                raise UserError(f"{word!r} is said otherwise on line {first}")
            _add(found, word, said)
        except UserError as error:
            raise UserError(f"{path}, line {number}: {error}.") from error
    return found


def _rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """Give each entry's line and cells. A header chooses the columns, and what is above it is a title."""
    lines = (re.sub(r"^\s*#+(\s.*)?$|\s# .*", "", line) for line in plain(text).split("\n"))
    rows = [(number, cells) for number, cells in enumerate(map(_cells, lines), 1) if any(cells)]
    for place, (_, header) in enumerate(rows):
        columns = [at for name in _COLUMNS for at, cell in enumerate(header) if name.fullmatch(cell)]
        if len(columns) == 2:
            return ((number, [cells[at] for at in columns if at < len(cells)]) for number, cells in rows[place + 1 :])
    return ((number, [cell for cell in cells if cell]) for number, cells in rows)


def _cells(line: str) -> list[str]:
    unquoted = re.sub('"[^"]*"', "", line)
    separator = next((each for each in _SEPARATORS if each in unquoted.strip()), None)
    if separator is None or len(line) > csv.field_size_limit():
        return line.split(maxsplit=1)
    return [" ".join(cell.split()) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _add(found: Pronunciations, word: str, said: str) -> None:
    if re.fullmatch(f"[{HAN}]+", word) and (readings := _chinese(word, said)):
        for code, phonemes in readings.items():
            found.sounds.setdefault(code, {})[word] = phonemes
    elif re.search(r"(?i)\b[AEIOU][AEHORWY]\d\b", said) or _lacks_stress(said):
        if wrong := [each for each in said.upper().split() if each not in ARPABET]:
            raise UserError(f"{wrong[0]} is not in ARPAbet, whose vowels end in a stress of 0, 1 or 2, as in K AE1 T")
        if not re.search(f"[{LATIN}]", word) or re.search(f"[{HAN}ぁ-ヺ가-힣]", word):
            raise UserError(f"ARPAbet is for words in Latin letters. Give {word!r} another spelling instead")
        found.sounds.setdefault("en", {})[word] = said.upper().split()
    else:
        found.spellings[word] = said


def _lacks_stress(said: str) -> bool:
    sounds = said.split()
    return any(f"{each}0" in ARPABET for each in sounds) and all({each, f"{each}0"} & {*ARPABET} for each in sounds)


def _chinese(word: str, said: str) -> dict[str, list[str]]:
    """Return the phonemes in each language that has these syllables, or nothing for another spelling."""
    syllables = [_numbered(each) for each in re.findall(r"[^\s\d]+\d?", said.lower())]
    if not all(re.fullmatch(r"[a-z]+\d?", each) for each in syllables):
        return {}
    if not any(each[-1].isdigit() for each in syllables):
        if _phonemes([f"{each}1" for each in syllables]):
            raise UserError(f"{said!r} has no tones. Write them as in 'chong2 qing4'")
        return {}
    readings = _phonemes([each if each[-1].isdigit() else f"{each}5" for each in syllables])
    if not readings or len(syllables) != len(word):
        raise UserError(f"{word} needs {len(word)} syllables of pinyin or jyutping, as in 'chong2 qing4', not {said!r}")
    return readings


def _phonemes(syllables: list[str]) -> dict[str, list[str]]:
    readings = {code: [each for one in syllables for each in split(one)] for code, split in _SYLLABLES.items()}
    return {code: each for code, each in readings.items() if len(each) == 2 * len(syllables) and {*each} <= IDS.keys()}


def _numbered(syllable: str) -> str:
    letters = unicodedata.normalize("NFD", syllable).replace("u\u0308", "v")
    tones = "".join(str(_TONE_MARKS.index(each) + 1) for each in letters if each in _TONE_MARKS)
    return re.sub(f"[{_TONE_MARKS}]", "", letters) + tones[:1]
