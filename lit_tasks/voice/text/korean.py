"""Korean to the jamo of its pronounced form, by ko-pron."""

import re
import unicodedata
from collections.abc import Mapping

from ko_pron import romanise

from lit_tasks.voice.text.reading import Reading, unread
from lit_tasks.voice.text.rules import Rule, rewrite
from lit_tasks.voice.text.symbols import IDS

_GLIDES = dict(
    zip(
        "ㅘㅙㅚㅝㅞㅟㅢㅑㅒㅕㅖㅛㅠ",
        re.findall("..", "ㅗㅏㅗㅐㅗㅣㅜㅓㅜㅔㅜㅣㅡㅣㅣㅏㅣㅐㅣㅓㅣㅔㅣㅗㅣㅜ"),
        strict=True,
    )
)
_MARKS = dict.fromkeys("：；，·、:;", ",") | {"。": ".", "！": "!", "？": "?", " ": "空"}
_DIGITS = "영일이삼사오육칠팔구"
# Things and hours are counted in native numerals, and all else in Sino-Korean ones.
_COUNTERS = "개(?!월|년|국)|명|마리|살|시|권|잔|병|그루|켤레|군데|가지|사람"
_NATIVE_TENS = ("", "열", "스물", "서른", "마흔", "쉰", "예순", "일흔", "여든", "아흔")
_NATIVE_ONES = ("", "한", "두", "세", "네", "다섯", "여섯", "일곱", "여덟", "아홉")
# Sounds change across a space too, unless the next word starts with a vowel (the syllables 아 to 잏).
_PHRASE = re.compile("[가-힣]+(?: (?![아-잏])[가-힣]+)*")
_UNITS = {"%": "퍼센트", "℃": "도", "°C": "도", "km": "킬로미터", "cm": "센티미터", "mm": "밀리미터", "m": "미터"}
_UNITS |= {"kg": "킬로그램", "g": "그램", "ml": "밀리리터", "L": "리터"}
_RULES = [
    Rule(r"(?<=\d) ?~ ?(?=\d)|(?<=\d:\d\d)-(?=\d)", "에서 "),
    Rule(
        r"(?<!\d)([01]?\d|2[0-4]):([0-5]\d)(?!\d)",
        lambda match: f"{int(match[1])}시" + f" {int(match[2])}분" * (match[2] != "00"),
    ),
    Rule(r"(?<![\d.-])([1-9][\d.]*)-([\d.]+)(?![\d.-])", r"\1에서 \2", is_guess=True),
    Rule(rf"(?<=\d) ?({'|'.join(_UNITS)})(?![A-Za-z/])", lambda match: _UNITS[match[1]]),
]


def read(text: str, given: Mapping[str, list[str]]) -> Reading:
    text, warnings = rewrite(text, _RULES)
    text = re.sub(rf"([0-9]+(?:,[0-9]{{3}})*)(?:\.([0-9]+))?(?=( ?(?:{_COUNTERS}))?)", _number, text)
    lost = re.findall("[^가-힣]+", text)
    spoken = _PHRASE.sub(_pronounced, re.sub(r"[^\W_가-힣]", "", text).strip())
    letters = "".join(_GLIDES.get(letter, letter) for letter in map(_letter, unicodedata.normalize("NFD", spoken)))
    phonemes = [
        _MARKS.get(letter, letter if letter in IDS else "停") for letter in re.sub("(?<=[ㄱ-ㅣ])$", ".", letters)
    ]
    return Reading(phonemes, text, warnings=warnings + unread(lost, "Korean"))


def _number(match: re.Match[str]) -> str:
    whole, decimals, counter = match[1].replace(",", ""), match[2], match[3]
    if whole[0] == "0" or len(whole) > 12:
        words = _digit_by_digit(whole)
    elif counter and not decimals and len(whole) < 3:
        words = "스무" if whole == "20" else _NATIVE_TENS[int(whole) // 10] + _NATIVE_ONES[int(whole) % 10]
    else:
        words = _sino_korean(int(whole))
    return words + (f"점{_digit_by_digit(decimals)}" if decimals else "")


def _digit_by_digit(digits: str) -> str:
    return "".join(_DIGITS[int(digit)] for digit in digits)


def _sino_korean(number: int) -> str:
    for size, name in ((10**8, "억"), (10**4, "만"), (1000, "천"), (100, "백"), (10, "십")):
        if number >= size:
            count, rest = divmod(number, size)
            return (_sino_korean(count) if count > 1 or name == "억" else "") + name + _sino_korean(rest)
    return _DIGITS[number] if number else ""


def _pronounced(phrase: re.Match[str]) -> str:
    """ko-pron lists every accepted form, parted by slashes and with a syllable for each written one."""
    syllables = iter(romanise(phrase[0].replace(" ", ""), "ph").split("/")[-1])
    return "".join(written if written == " " else next(syllables) for written in phrase[0])


def _letter(character: str) -> str:
    """Give a jamo its free-standing form, which is the same at either end of a syllable."""
    name = re.fullmatch(r"HANGUL \w+SEONG (.*)", unicodedata.name(character, ""))
    return unicodedata.lookup(f"HANGUL LETTER {name[1]}") if name else character
