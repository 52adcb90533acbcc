"""The 732 phoneme symbols. A symbol's place is its row in the published embedding."""

import re

PUNCTUATION = "!?…,.-"


def _words(text: str) -> list[str]:
    return text.split()


def _numbered(names: str, digits: str) -> list[str]:
    return [name + digit for name in names.split() for digit in digits]


ARPABET = sorted(
    _numbered("AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW", "012")
    + _words("B CH D DH F G HH JH K L M N NG P R S SH T TH V W Y Z ZH")
)
_MANDARIN = _words("AA EE OO b c ch d f g h j k l m n p q r s sh t w x y z zh") + _numbered(
    "E En a ai an ang ao e ei en eng er i i0 ia ian iang iao ie in ing iong ir iu o ong ou "
    "u ua uai uan uang ui un uo v van ve vn",
    "12345",
)
_JAPANESE = _words("I N U a by cl dy e gy hy i ky my ny o py ry ts u v")
_KOREAN = "ㄱㄲㄴㄷㄸㄹㅁㅂㅃㅅㅆㅇㅈㅉㅊㅋㅌㅍㅎㅏㅐㅓㅔㅗㅜㅡㅣ停空"
_CANTONESE = _words("a aa ai ak au b c d e f g gw h j k kw l m n ng o oi ok on ou p s t uk w z") + _numbered(
    "a aa aai aak aam aan aang aap aat aau ai ak am an ang ap at au e ei ek eng eoi eon eot g i ik im in ing ip it iu "
    "k m n o oe oek oeng oi ok on ong ot ou p t u ui uk un ung ut yu yun yut",
    "123456",
)

SYMBOLS = (
    *sorted({*PUNCTUATION, *ARPABET, *_MANDARIN, *_JAPANESE, *_words("ER IH SP SP2 SP3 UNK _")}),
    *"[]",
    *_KOREAN,
    *sorted(f"Y{name}" for name in _CANTONESE),
)
IDS = {symbol: place for place, symbol in enumerate(SYMBOLS)}


def without_repeated_punctuation(text: str) -> str:
    marks = re.escape(PUNCTUATION)
    return re.sub(f"([{marks}])[{marks}]+", r"\1", text)
