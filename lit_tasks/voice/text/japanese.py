"""Japanese to phonemes with marks for the pitch accent, by OpenJTalk."""

import contextlib
import io
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from lit_tasks.voice.text.reading import Reading, unread
from lit_tasks.voice.text.rules import Rule, rewrite
from lit_tasks.voice.text.symbols import without_repeated_punctuation

with contextlib.redirect_stdout(io.StringIO()):  # it prints advice on optional models
    import pyopenjtalk

_SPOKEN = "A-Za-z0-9々\u3040-\u30ff\u4e00-\u9fff０-９Ａ-Ｚａ-ｚ\uff66-\uff9d"
_MARKS = str.maketrans(dict.fromkeys("：；，·、:;", ",") | {"。": ".", "！": "!", "？": "?"})
# OpenJTalk works in a buffer of fixed size.
_LONGEST_PIECE = 500
# OpenJTalk reads numbers and units, and is not shown the signs around them.
_RULES = [
    Rule(r"(?<=\d),(?=\d{3}(?!\d))", ""),
    Rule(r"(?<=\d) ?[~〜] ?(?=\d)|(?<=\d:\d\d)-(?=\d)", "から"),
    Rule(r"(?<!\d)(\d{4})[-/]0?(\d\d?)[-/]0?(\d\d?)(?!\d)", r"\1年\2月\3日"),
    Rule(
        r"(?<!\d)([01]?\d|2[0-4]):([0-5]\d)(?!\d)",
        lambda match: f"{int(match[1])}時" + f"{int(match[2])}分" * (match[2] != "00"),
    ),
    Rule(r"(?<![\d.-])([\d.]+)-([\d.]+)(?![\d.-])", r"\1から\2", is_guess=True),
    Rule(r"[¥￥](\d+)", r"\1円"),
    Rule(r"\$([\d.]*\d)", r"\1ドル"),
    Rule("%", "パーセント"),
    Rule("℃|°C", "度"),
]


def read(text: str, given: Mapping[str, list[str]]) -> Reading:
    normalized = without_repeated_punctuation(text)
    spelled, warnings = rewrite(normalized, _RULES)
    pieces = re.findall(rf"((?:[{_SPOKEN}]|(?<=\d)\.(?=\d)){{1,{_LONGEST_PIECE}}})|(\S)", spelled.lower())
    phonemes: list[str] = []
    dropped = [mark for _, mark in pieces]
    for spoken, mark in pieces:
        words = pyopenjtalk.run_frontend(spoken) if spoken else []
        dropped += [word["string"] for word in words if word["pron"] == "、"]  # an unknown word becomes a pause
        phonemes += _piece(words) if spoken else [mark.translate(_MARKS)]
    return Reading(phonemes, normalized, warnings=warnings + unread(dropped, "Japanese"))


def _piece(words: list[Any]) -> list[str]:
    labels = pyopenjtalk.make_label(words)
    phonemes = []
    for label, following in pairwise(labels[1:]):
        sound = label.partition("-")[2].partition("+")[0]
        phonemes.append("_" if sound == "pau" else sound.lower() if sound in tuple("AEIOU") else sound)
        here = re.search(r"/A:(-?\d+)\+(\d+)\+(\d+).*/F:(\d+)_", label)
        if here is None:
            continue
        from_accent, mora, from_end, moras = map(int, here.groups())
        next_mora = int(found[1]) if (found := re.search(r"/A:-?\d+\+(\d+)", following)) else None
        if from_end == 1 and next_mora == 1 and phonemes[-1] in (*"aeiouN", "cl"):
            phonemes.append("#")  # not in the table: the published weights know a phrase's end as UNK
        elif from_accent == 0 and next_mora == mora + 1 and mora != moras:
            phonemes.append("]")
        elif mora == 1 and next_mora == 2:
            phonemes.append("[")
    return phonemes
