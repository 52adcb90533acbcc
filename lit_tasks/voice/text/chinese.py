"""The normalisation that Mandarin and Cantonese share."""

import functools
import re
import warnings

import cn2an
import opencc

from lit_tasks.voice.text.symbols import PUNCTUATION, without_repeated_punctuation

_MARKS = str.maketrans(
    dict.fromkeys("：；，·、/^", ",")
    | dict.fromkeys("。$", ".")
    | dict.fromkeys("~～", "…")
    | {"！": "!", "？": "?", "—": "-"}
)
_DIGITS = str.maketrans("0123456789", "零一二三四五六七八九")
_UNITS = {
    "km": "千米",
    "cm": "厘米",
    "mm": "毫米",
    "kg": "千克",
    "ml": "毫升",
    "m": "米",
    "s": "秒",
    "℃": "度",
    "°C": "度",
}
_COUNTED = "个位只条张本件次天岁年点台辆杯种名块倍周万亿千百"


@functools.cache
def _simplifier() -> opencc.OpenCC:
    return opencc.OpenCC("t2s")


def _time(match: re.Match[str]) -> str:
    minutes = (
        "半" if match[2] == "30" else "" if match[2] == "00" else f"{match[2].replace('0', '零', match[2] < '10')}分"
    )
    return f"{int(match[1])}点{minutes}"


def _spell_numbers(text: str) -> str:
    text = text.translate(str.maketrans("０１２３４５６７８９％", "0123456789%"))
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text)
    text = re.sub(r"(?<!\d)(\d{4})[-/](\d\d?)[-/](\d\d?)(?!\d)", lambda m: f"{m[1]}年{int(m[2])}月{int(m[3])}日", text)
    text = re.sub(r"(?<!\d)([01]?\d|2[0-3]):([0-5]\d)(?!\d)", _time, text)
    text = re.sub(rf"(?<=\d)({'|'.join(_UNITS)})(?![A-Za-z])", lambda match: _UNITS[match[1]], text)
    # Telephone numbers and codes are read digit by digit.
    text = re.sub(r"(?<![\d.])(0\d{2,}|\d{11,})", lambda match: match[0].translate(_DIGITS).replace("一", "幺"), text)
    text = re.sub(rf"(?<![\d.第])2(?=[{_COUNTED}])", "两", text)
    with warnings.catch_warnings(action="ignore"):  # what it cannot convert stays, and is read digit by digit
        return cn2an.transform(text, "an2cn").translate(_DIGITS)


def normalize(text: str) -> tuple[str, list[str]]:
    """Return simplified characters and punctuation, and the words in other scripts that were dropped."""
    text = _spell_numbers(_simplifier().convert(text)).replace("...", "…").translate(_MARKS)
    kept = re.sub(f"[^一-龥{re.escape(PUNCTUATION)}]", "", text)
    return without_repeated_punctuation(kept), re.findall(r"[^\W_一-龥]+", text)
