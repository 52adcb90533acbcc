"""Mandarin to initials and toned finals, by pypinyin, with the tone changes of running speech."""

import logging
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pypinyin import Style, lazy_pinyin

from lit_tasks.voice.text.chinese import read_characters
from lit_tasks.voice.text.reading import Reading
from lit_tasks.voice.text.syllables import from_pinyin
from lit_tasks.voice.text.symbols import IDS, PUNCTUATION

with warnings.catch_warnings(action="ignore"):  # jieba uses names that Python has deprecated
    import jieba
    import jieba.posseg

jieba.setLogLevel(logging.WARNING)

_NUMERALS = set("零一二三四五六七八九十百千万亿两")
_PARTICLES = "吧呢哈啊呐噻嘛吖嗨哦哒额滴哩哟喽啰耶喔诶的地得"
_FULL_TONE_ENDING = re.compile("[男女分原量莲石瓜电粒因孔君]子|人人|天天|年年|处处|想想|幽幽|种种")
# Everyday words whose second syllable is neutral.
_NEUTRAL_ENDING = re.compile(
    "东西|朋友|时候|喜欢|明白|清楚|漂亮|舒服|衣服|事情|地方|告诉|认识|知识|意思|休息|消息|先生|学生|关系|麻烦|客气|热闹|"
    "便宜|聪明|月亮|眼睛|耳朵|头发|名字|故事|豆腐|窗户|商量|打算|觉得|记得|什么|怎么|这么|那么|多么|这个|那个|多少|"
    "丈夫|姑娘|石头|木头|馒头|骨头|厉害|暖和|葡萄|萝卜|力气|脾气|运气|功夫|收拾|答应|困难|部分|态度|主意|生意|大夫"
)
_FULL_ER = re.compile("[女男婴幼孤胎健患妻少孙侄育托]儿")
# jieba takes these for names, in which 儿 would be a syllable of its own.
_SUFFIX_ER = re.compile("(院|胡同|媳妇|老汉|撒欢|范)儿$")


@dataclass
class _Word:
    text: str
    tag: str


def read(text: str, given: Mapping[str, list[str]]) -> Reading:
    reading = read_characters(text.replace("嗯", "恩").replace("呣", "母"), "Mandarin", _is_known, _pronounce, given)
    if "^" not in text:
        return reading
    return reading._replace(
        phonemes=["SP3" if symbol == "," else symbol for symbol in reading.phonemes],
        warnings=["'^' turns every comma of the line into the pause SP3", *reading.warnings],
    )


def _is_known(character: str) -> bool:
    return IDS.keys() >= set(from_pinyin(_pinyin(character)[0]))


def _pronounce(text: str) -> list[list[str]]:
    sounds: list[list[str]] = []
    for mark, clause in re.findall(f"([{re.escape(PUNCTUATION)}])|([^{re.escape(PUNCTUATION)}]+)", text):
        sounds += [[mark]] if mark else [from_pinyin(each) for word in _words(clause) for each in _syllables(word)]
    return sounds


def _pinyin(text: str) -> list[str]:
    return lazy_pinyin(text, Style.TONE3, neutral_tone_with_five=True, errors=_unknown)


def _unknown(characters: str) -> Any:
    return ["?5"] * len(characters)  # pypinyin takes a list, though its annotation does not say so


def _words(clause: str) -> list[_Word]:
    """Segment a clause, and join the words across which a tone changes."""
    words: list[_Word] = []
    for text, tag in jieba.posseg.cut(clause):
        before = words[-1].text if words else ""
        if before == "一" and len(words) > 1 and words[-2].text == text and words[-2].tag == "v":
            words[-2:] = [_Word(f"{text}一{text}", "v")]
        elif before in ("不", "一"):
            words[-1] = _Word(before + text, tag)
        elif before and (text in (before, "儿") or _third_tones_meet(before, text)):
            words[-1].text += text
        else:
            words.append(_Word(text, tag))
    return words


def _third_tones_meet(first: str, second: str) -> bool:
    return len(first + second) <= 3 and _pinyin(first)[-1][-1] == _pinyin(second)[0][-1] == "3"


def _syllables(word: _Word) -> list[str]:
    text, pinyin = word.text, _pinyin(word.text)
    tones = [syllable[-1] for syllable in pinyin]
    _change_bu_and_yi(text, tones)
    _make_neutral(word, tones)
    _change_third_tones(text, tones)
    stands_alone = word.tag in ("a", "j", "nr") or _FULL_ER.fullmatch(text[-2:])
    if _SUFFIX_ER.search(text) or (len(text) > 1 and text[-1] == "儿" and not stands_alone):
        tones[-1] = tones[-2]
    return [syllable[:-1] + tone for syllable, tone in zip(pinyin, tones, strict=True)]


def _change_bu_and_yi(text: str, tones: list[str]) -> None:
    for place, character in enumerate(text[:-1]):
        in_the_middle, before_fourth = len(text) == 3 and place == 1, tones[place + 1] == "4"
        if character == "不":
            tones[place] = "5" if in_the_middle else "2" if before_fourth else tones[place]
        elif character == "一" and not _NUMERALS.issuperset(text):
            if in_the_middle and text[0] == text[2]:
                tones[place] = "5"
            else:
                tones[place] = "1" if text.startswith("第一") else "2" if before_fourth else "4"


def _make_neutral(word: _Word, tones: list[str]) -> None:
    text, tag = word.text, word.tag
    if _FULL_TONE_ENDING.fullmatch(text[-2:]):
        return
    for place in range(1, len(text)):
        doubled = text[place] == text[place - 1] and tag[0] in "nva"
        classifier = text[place] == "个" and text[place - 1] in {*_NUMERALS, *"几有半多各整每做是"}
        if doubled or classifier or _NEUTRAL_ENDING.fullmatch(text[place - 1 : place + 1]):
            tones[place] = "5"
    before, last = text[-2:-1], text[-1]
    if (
        last in _PARTICLES
        or text == "个"
        or (text in ("了", "着", "过") and tag in ("ul", "uz", "ug"))
        or (before and last in "们子" and tag in ("r", "n"))
        or (before and last in "上下里" and tag in ("s", "l", "f"))
        or (before and last in "来去" and before in "上下进出回过起开")
    ):
        tones[-1] = "5"


def _change_third_tones(text: str, tones: list[str]) -> None:
    kept = set()
    if tones == ["3"] * 3 and jieba.get_FREQ(text[1:]) and not jieba.get_FREQ(text[:2]):
        kept = {0}  # one syllable and then a word of two, as in 小老虎
    elif len(text) == 4:
        kept = {1}
    for place in range(len(text) - 1):
        if tones[place] == tones[place + 1] == "3" and place not in kept:
            tones[place] = "2"
