"""Spell out Chinese numbers, by wetext. The rules before it settle what it misreads, or reads unlike GPT-SoVITS."""

import re

import wetext

from lit_tasks.voice.text.rules import Rule, rewrite

_DIGITS = str.maketrans("0123456789.〇", "零一二三四五六七八九点零")
_SIGNS = str.maketrans({"+": "加", "-": "减", "÷": "除", "/": "除", "=": "等于"} | dict.fromkeys("×*x", "乘"))
_UNITS = {"℃": "度", "°C": "度", "km": "千米", "g": "克", "mg": "毫克", "mL": "毫升"}
_COUNTED = (
    "[个位只条张本件次天岁年点台辆杯种名块毛倍周万亿千遍句部场份顿趟节门篇封间把支根片颗套组对声口步回站项款斤米秒元人]"
)
_NUMBER = r"\d+(?:\.\d+)?"
_TIME = r"(?<![\d:])([01]?\d|2[0-4]):([0-5]\d)(?::([0-5]\d))?(?![\d:])"
_DASH = " ?[-~–—〜]{1,2} ?"
_CODE = "拨打|拨|致电|电话|号码|热线|手机号|编号|验证码|密码|邮编|尾号|房间号?|工号|学号|单号|卡号"
_NORMALIZER = wetext.Normalizer(lang="zh", operator="tn")


def _quantity(number: str) -> str:
    """A measure word keeps wetext from taking the number for a year or a telephone's."""
    return "二" if number == "2" else _NORMALIZER.normalize(f"{number}个").removesuffix("个")


def _code(digits: str) -> str:
    return re.sub("[- ]", "", digits).replace("1", "幺").translate(_DIGITS)


def _time(match: re.Match[str]) -> str:
    hour, minute, second = (int(part or 0) for part in match.groups())
    minutes = "半" if (minute, second) == (30, 0) else f"{'零' * (minute < 10)}{minute}分" if minute else ""
    return f"{hour}点{minutes}" + (f"{'零' * (second < 10)}{second}秒" if second else "")


def _sum(match: re.Match[str]) -> str:
    spelled = re.sub(f"({_NUMBER})(%?)", lambda each: "百分之" * len(each[2]) + _quantity(each[1]), match[0])
    return re.sub(r"(?<![^=+×*x÷(])-", "负", spelled.replace(" ", "")).translate(_SIGNS)


_RULES = [
    Rule(r"(?<=\d),(?=\d{3}(?!\d))", ""),
    Rule(rf"(?<=\d) ?({'|'.join(_UNITS)})(?![A-Za-z/²³23])", lambda match: _UNITS[match[1]]),
    Rule(rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?){_DASH}(?=\d{{4}})", r"\1至"),
    Rule(
        r"(?<![\d.])(\d{4})([-/.])(\d\d?)\2(\d\d?)(?!\.?\d)",
        lambda match: f"{match[1]}年{int(match[3])}月{int(match[4])}日",
    ),
    Rule(r"(?<!\d)\d+(?:\.\d+){2,}", lambda match: match[0].translate(_DIGITS)),
    Rule(r"(比[分例]\D{0,3}\d+)[-:](?=\d)", r"\1比"),
    Rule(rf"(?<=\d:\d\d){_DASH}(?=\d\d?:\d\d)", "至"),
    Rule(_TIME, _time),
    Rule(
        rf"((?:{_CODE})[是为:]? ?)(\d[-\d]{{2,}}(?: \d{{3,}})*)(?![\d.多]|{_COUNTED})",
        lambda match: match[1] + _code(match[2]),
    ),
    Rule(
        r"(?<![\d.])(?:0\d{2,3}-\d{7,8}|\d{3}[- ]\d{3,4}[- ]\d{4}|0\d{2,}|\d{11,}(?![\d.元人个]))",
        lambda match: _code(match[0]),
    ),
    Rule(r"(?<![\d.])\d{3,}(?=室|路|房|次列车|航班|网站|热线)", lambda match: _code(match[0]), is_guess=True),
    Rule(rf"(?<![\d.])-?{_NUMBER}%?(?: ?[-+×*x÷/] ?{_NUMBER}%?)* ?= ?-?{_NUMBER}%?", _sum),
    Rule(r"(?<=\d) ?([+×*x÷]) ?(?=\d)", lambda match: match[1].translate(_SIGNS)),
    Rule(rf"(?<![\d.])({_NUMBER}){_DASH}(?={_NUMBER}%)", r"\1%到"),
    Rule(rf"(?<!\d)(\d{{4}}){_DASH}(?=\d{{4}}年)", lambda match: f"{match[1].translate(_DIGITS)}到"),
    Rule(rf"(?<![\d.])({_NUMBER})-({_NUMBER})(?![\d.]| ?[一-龥A-Za-z°])", r"\1到\2", is_guess=True),
    Rule(rf"(?<=\d){_DASH}(?=-?[$¥]?\d)", "到"),
    Rule(rf"(\d(?:[%A-Za-z月日号时分半度]|{_COUNTED}){{1,2}}){_DASH}(?=-?\d)", r"\1至"),
    Rule(rf"(?<![\d.])({_NUMBER})‰", r"千分之\1"),
    Rule(rf"([$¥€£])({_NUMBER}[万亿]+)", lambda match: match[2] + _NORMALIZER.normalize(f"{match[1]}1")[1:]),
    Rule(r"(?<![\d.])(1000|[3-9]\d{3})(?=年)", lambda match: _quantity(match[0])),
    Rule(r"(?<![\d.])\d\d(?=年(?:出?生(?![活产涯命])|\d\d?月))", lambda match: match[0].translate(_DIGITS)),
    Rule(r"(?:(?<=[第零])|(?<=星期|礼拜)|(?<=[^每一]周))2(?![\d.])|(?<![\d.])2(?=[日号月楼]|年级|单元)", "二"),
    Rule(rf"(?<![\d./:])2(?= ?{_COUNTED})", "两"),
    # With nothing to count, it may as well be a code or a year.
    Rule(
        r"(?<![\d.$¥€£/:-])\d{3,}(?= ?(?:$|[，。！？；、,!?;]|\.(?!\d)))",
        lambda match: _NORMALIZER.normalize(match[0]),
        is_guess=True,
    ),
]


def spell_numbers(text: str) -> tuple[str, list[str]]:
    text, warnings = rewrite(text.replace("￥", "¥"), _RULES)
    # wetext escapes quotes and fails on some signs, so it sees only what it may have to read.
    text = re.sub(r"[一-龥A-Za-z0-9 .:/%°²³$¥€£<>≤≥±+=-]+", _normalized, text)
    return re.sub(r"[\d〇]", lambda match: match[0].translate(_DIGITS), text), warnings


def _normalized(match: re.Match[str]) -> str:
    return _NORMALIZER.normalize(match[0])
