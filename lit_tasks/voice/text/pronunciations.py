"""A user's file of words, each with how it is said."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from lit_tasks.errors import UserError
from lit_tasks.files import PathLike, as_path, read_text
from lit_tasks.voice.text.scripts import HAN, LATIN
from lit_tasks.voice.text.syllables import from_jyutping, from_pinyin
from lit_tasks.voice.text.symbols import ARPABET, IDS

_HEADER = re.compile(r"(?i)words?\W+(pronunciation|phoneme|reading|sound|said)s?\W*")
_SEPARATORS = (r"\t", "[=|]", "[,;:]", r"\s")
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
    for number, written in enumerate(read_text(as_path(path), "pronunciation file").split("\n"), 1):
        line = unicodedata.normalize("NFKC", written).strip().strip('\t ,;"')
        if not line or line.startswith(("# ", "##")) or line == "#" or (not earlier and _HEADER.fullmatch(line)):
            continue
        try:
            word, said = _fields(line)
            first, before = earlier.setdefault(word, (number, said))
            if before != said:
                raise UserError(f"{word!r} is said otherwise on line {first}")
            _add(found, word, said)
        except UserError as error:
            raise UserError(f"{path}, line {number}: {error}.") from error
    return found


def _fields(line: str) -> tuple[str, str]:
    line = line.partition(" # ")[0]
    parts = next((re.split(each, line, maxsplit=1) for each in _SEPARATORS if re.search(each, line)), [line, ""])
    word, said = (" ".join(part.replace('"', " ").split()) for part in parts)
    if not word or not re.search(r"\w", said):
        raise UserError(f"{line[:40]!r} is not a word and how it is said, such as 'SQL = sequel'")
    return word, said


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
