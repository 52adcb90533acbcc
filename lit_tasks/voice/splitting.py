"""Cut a text into pieces that the first stage can say in one go. Beside ours, the methods are GPT-SoVITS's."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise

METHODS = ("sentences", "cut0", "cut1", "cut2", "cut3", "cut4", "cut5")
_STOPS = "，。？！,.?!~:：—…"
_CLOSERS = "\"'”’)）」』》】"
_SHORTEST = 5
# In Latin letters: about 35 s for the original's methods, and half of that for ours.
_LONGEST, _LONGEST_SENTENCE = 510, 250
_SYLLABLE = re.compile("[\u3040-\u9fff\uac00-\ud7a3]")
_TITLES = "Mr|Mrs|Ms|Dr|Prof|St|Mt|Jr|Sr|Gen|Col|Capt|Lt|Sgt|Rev|Hon|vs|cf|approx|Fig"
_MONTHS = "Jan|Feb|Mar|Apr|Aug|Sept?|Oct|Nov|Dec"
# Stops that end nothing: in a number, a time, an address or an abbreviation, and after a title or an initial.
_INNER = re.compile(
    rf"(?<=\d)[.,:：](?=\d)|(?<=[\s-])\.(?=\d)|(?<=[A-Za-z\d])\.(?=[a-z\d])|\b(?:{_TITLES}|e\.g|i\.e|(?!I\. )[A-Z])\."
    rf"|\b(?:No|Vol|pp?|{_MONTHS})\.(?= \d)|\b(?:[ap]\.m|etc|Inc|Ltd|Co)\.(?=,| [a-z])"
)


def split(text: str, language: str, method: str = "sentences") -> list[str]:
    """Return pieces that each end in a stop. No letter or digit is lost."""
    stop = _full_stop(text, language)
    text = re.sub(r"([!?…,.-])[!?…,.-]++(?!\d)", r"\1", text).strip("\n")  # before a digit, it may be a sign
    if text and text[0] not in _STOPS and len(re.split(f"[{_STOPS}]", text)[0].strip()) < 4:
        text = stop + text  # the first stage tends to skip so short an opening
    bare = r"[,.;?!、，。？！：…]*" if method in ("cut5", "sentences") else r"[!?…,.\- 。]*"
    parts = (line for part in _cut(text, method) if not re.fullmatch(bare, part) for line in part.splitlines(True))
    # The original loses these, so they do not count towards a piece's length.
    joined = _gathered(parts, _SHORTEST, {"cut3": "。", "cut4": "."}.get(method, ""))
    longest = _LONGEST_SENTENCE if method == "sentences" else _LONGEST
    pieces = (piece for whole in joined for piece in _within(" ".join(whole.split()), longest))
    return [with_stop(piece, language) for piece in pieces if re.search(r"[^\W_]", piece)]


def with_stop(text: str, language: str) -> str:
    text = text.strip()
    return text if text.rstrip(_CLOSERS).endswith((*_STOPS,)) else text + _full_stop(text, language)


def _full_stop(text: str, language: str) -> str:
    return "." if language == "en" or (language == "auto" and not _SYLLABLE.search(text)) else "。"


def _after(text: str, stop: str, every: int = 1) -> list[str]:
    """Cut after every so many matches of a pattern, and after the quotation marks that they close."""
    inner = {place for match in _INNER.finditer(text) for place in range(*match.span())}
    found = list(re.finditer(f"(?:{stop})(?:[{_CLOSERS}](?![A-Za-z]))*", text))
    if every > 1:  # the last part has more than `every` clauses
        found = found[every - 1 : -every - text.endswith((*_STOPS,)) : every]
    ends = [match.end() for match in found if match.start() not in inner]
    return [text[start:end] for start, end in pairwise([0, *ends, len(text)]) if start < end]


def _cut(text: str, method: str) -> list[str]:
    if method == "sentences":
        return _after(text, "[.!?…。！？]+")
    if method == "cut0":
        return [text]
    if method in ("cut3", "cut4", "cut5"):
        return _after(text, {"cut3": "。", "cut4": r"(?<!\d)\.(?!\d)", "cut5": "[,.;?!、，。？！：…]"}[method])
    plain, stop = text.replace("——", "，"), f"[{_STOPS}]"
    return _after(plain, stop, 4) if method == "cut1" else _gathered(_after(plain, stop), 51, least_last=50)


def _gathered(parts: Iterable[str], least: int, uncounted: str = "", least_last: int | None = None) -> list[str]:
    """Join parts until they have so many characters. A short remainder joins the last."""
    groups, count = [""], 0
    for part in parts:
        groups[-1] += part
        count += len(part.strip(f"\n{uncounted}")) if part.strip() else 0
        if count >= least:
            groups, count = [*groups, ""], 0
    if len(groups) > 1 and count < (least_last or least):
        groups[-2:] = [groups[-2] + groups[-1]]
    return groups


def _length(text: str) -> int:
    """A character that is a syllable takes about as long to say as three letters."""
    return len(text) + 2 * len(_SYLLABLE.findall(text))


def _within(text: str, longest: int) -> Iterator[str]:
    """Fill pieces with whole clauses where they fit, then with words, and failing that with characters."""
    piece = ""
    for clause in _after(text, f"[{_STOPS};；、]"):
        for word in [clause] if _length(clause) <= longest else re.findall(r"\s*\S+", clause):
            for part in [word] if _length(word) <= longest else word:
                if _length(piece + part) > longest:
                    yield piece
                    piece = ""
                piece += part
    yield piece
