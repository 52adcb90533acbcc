"""Text to phonemes, as GPT-SoVITS prepares it. Nothing here uses the network."""

import importlib
import importlib.util
import unicodedata

from lit_tasks.errors import UserError, install_hint
from lit_tasks.voice.text.reading import Reading
from lit_tasks.voice.text.scripts import split_runs
from lit_tasks.voice.text.symbols import IDS, PUNCTUATION

MAX_CHARACTERS = 10_000
# Each code's module here, which is also its extra's name, and the packages that it needs.
_LANGUAGES = {
    "en": ("english", {}),
    "zh": ("mandarin", {name: name for name in ("pypinyin", "jieba", "cn2an", "opencc")}),
    "yue": ("cantonese", {name: name for name in ("ToJyutping", "cn2an", "opencc")}),
    "ja": ("japanese", {"pyopenjtalk": "pyopenjtalk-plus"}),
    "ko": ("korean", {"ko_pron": "ko-pron"}),
}
LANGUAGES = tuple(_LANGUAGES)
_SILENT = {*PUNCTUATION, "UNK", "SP3", "停", "空"}


def language_code(written: str) -> str | None:
    code = written.strip().lower()
    return "ja" if code == "jp" else code if code in _LANGUAGES else None


def require_language(code: str) -> None:
    name, packages = _LANGUAGES[code]
    if missing := [package for module, package in packages.items() if importlib.util.find_spec(module) is None]:
        raise UserError(f"To read {name.capitalize()}, {install_hint(' '.join(missing), name)}.")


def read_aloud(text: str, code: str) -> Reading:
    """Return the phonemes of a line in one language. A line that has none raises `UserError`."""
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"the text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    require_language(code)
    line = unicodedata.normalize("NFC", " ".join(text.split()))
    warnings = ["'%' is read as a pause; write it as a word"] if "%" in line else []
    module = importlib.import_module(f"{__name__}.{_LANGUAGES[code][0]}")
    reading: Reading = module.read(line.replace("%", "-").replace("￥", ","))
    phonemes = [symbol if symbol in IDS else "UNK" for symbol in reading.phonemes]
    if _SILENT.issuperset(phonemes):
        raise UserError(f"the text {line[:40]!r} has nothing to pronounce in the language '{code}'")
    return reading._replace(phonemes=phonemes, warnings=[*warnings, *reading.warnings])


def read_runs(text: str, code: str) -> list[Reading]:
    """Read each run of one language in a line, to be chained. `code` may also be "auto".

    A line with nothing to pronounce raises `UserError`.
    """
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"the text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    line = unicodedata.normalize("NFC", " ".join(text.split()))
    runs = [_read_run(run, language) for language, run in split_runs(line, code)]
    if all(_SILENT.issuperset(run.phonemes) for run in runs):
        raise UserError(f"the text {line[:40]!r} has nothing to pronounce in the language '{code}'")
    return runs


def _read_run(text: str, code: str) -> Reading:
    require_language(code)
    reading: Reading = importlib.import_module(f"{__name__}.{_LANGUAGES[code][0]}").read(text)
    return reading._replace(phonemes=[each if each in IDS else "UNK" for each in reading.phonemes], language=code)
