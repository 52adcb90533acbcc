"""Divide a text into runs of one language each, by script."""

import itertools
import re
import unicodedata

HAN = "\u3007\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
LATIN = "A-Za-zÀ-ÖØ-öø-ɏ"
_KANA = "\u3041-\u3096\u30a1-\u30fa\uff66-\uff9d"
# These letters belong to the number before them, and so to its language.
_UNIT = r"(?<=\d) ?(?:km/h|m/s|[kcm]?m[23]?|[km]?g|m[lL]|L|kW|min|[hs]|°[CF]|x(?= ?\d))(?![A-Za-z])"
_WORD = re.compile(f"(?P<unit>{_UNIT})|(?P<en>[{LATIN}]+)|(?P<ko>[가-힣]+)|(?P<ja>[{_KANA}]+)|(?P<han>[{HAN}々]+)")
# 5G网络 and 3D打印 start with a Chinese number.
_GRADE = re.compile(f"[0-9]+ ?[A-Z]{{1,2}} ?[{HAN}]")
_CLAUSE = re.compile(r"(?:[^，。！？；：、,.!?;:…]|(?<=\d)[,.:：](?=\d))+")
_NARROW = {
    point: unicodedata.normalize("NFKC", chr(point))
    for point in (*range(0xFF01, 0xFF5F), *range(0x3380, 0x33E0))
    if chr(point) not in "，！？；"
}


def plain(text: str) -> str:
    """Drop invisible marks, and give full-width letters, digits and signs, and units such as ㎡, their usual form."""
    visible = "".join(each for each in text if each.isspace() or unicodedata.category(each) not in ("Cf", "Cc"))
    return unicodedata.normalize("NFC", visible).translate(_NARROW)


def split_runs(text: str, code: str) -> list[tuple[str, str]]:
    """Return each run's language and text. Digits and marks join the word before, or their clause's first word."""
    starts: list[tuple[int, str]] = []
    for clause in _CLAUSE.finditer(text if code != "en" else ""):
        named = code if code != "auto" else "ja" if re.search(f"[{_KANA}]", clause[0]) else "zh"
        words = (word for word in _WORD.finditer(text, *clause.span()) if word.lastgroup != "unit")
        for place, word in enumerate(words):
            script = str(word.lastgroup)
            language = script if script == "en" or (code == "auto" and script != "han") else named
            start = word.start() if place else clause.end() - len(clause[0].lstrip())
            if not place and named in ("zh", "yue") and _GRADE.match(text, start):
                starts.append((start, named))
                start = word.start()
            starts.append((start, language))
    starts = [next(same) for _, same in itertools.groupby(starts, lambda each: each[1])]
    starts[:1] = [(0, starts[0][1] if starts else "en" if code == "auto" else code)]
    ends = [start for start, _ in starts[1:]] + [len(text)]
    return [(language, text[start:end]) for (start, language), end in zip(starts, ends, strict=True)]
