"""Divide a text into runs of one language each, by script."""

import re

HAN = "\u3007\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_KANA = "\u3041-\u3096\u30a1-\u30fa\uff66-\uff9d"
_LATIN = "A-Za-zÀ-ÖØ-öø-ɏＡ-Ｚａ-ｚ"
_WORD = re.compile(f"(?P<en>[{_LATIN}]+)|(?P<ko>[가-힣]+)|(?P<ja>[{_KANA}]+)|(?P<han>[{HAN}々]+)")
_CLAUSE = re.compile(r"[^，。！？；：,.!?;:…]*[，。！？；：,.!?;:…]*")


def split_runs(text: str, code: str) -> list[tuple[str, str]]:
    """Return each run's language and text. Digits and marks join the run before them, or the first."""
    starts: list[tuple[int, str]] = []
    for clause in _CLAUSE.finditer(text if code != "en" else ""):
        han = code if code != "auto" else "ja" if re.search(f"[{_KANA}]", clause[0]) else "zh"
        for word in _WORD.finditer(text, *clause.span()):
            script = str(word.lastgroup)
            language = "en" if script == "en" else script if code == "auto" and script != "han" else han
            if not starts or starts[-1][1] != language:
                starts.append((word.start() if starts else 0, language))
    starts = starts or [(0, "en" if code == "auto" else code)]
    ends = [start for start, _ in starts[1:]] + [len(text)]
    return [(language, text[start:end]) for (start, language), end in zip(starts, ends, strict=True)]
