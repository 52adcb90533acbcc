"""Text to phonemes, as GPT-SoVITS prepares it. Nothing here uses the network."""

import importlib
import importlib.util
import re

from lit_tasks.errors import UserError, install_hint
from lit_tasks.voice.text.pronunciations import Pronunciations
from lit_tasks.voice.text.reading import Reading
from lit_tasks.voice.text.scripts import plain, split_runs
from lit_tasks.voice.text.symbols import IDS, PUNCTUATION

MAX_CHARACTERS = 10_000
# Each code's module here, which is also its extra's name, and the packages that it needs.
_LANGUAGES = {
    "en": ("english", {}),
    "zh": ("mandarin", {name: name for name in ("pypinyin", "jieba", "opencc", "wetext")}),
    "yue": ("cantonese", {name: name for name in ("ToJyutping", "opencc", "wetext")}),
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


def read_aloud(text: str, code: str, pronunciations: Pronunciations | None = None) -> Reading:
    """Return the runs of `read_runs` as one reading.

    In a Chinese line, the first character of an English run counts all of that run's phonemes, and the rest none.
    """
    runs = read_runs(text, code, pronunciations)
    counts = [
        count for run in runs for count in run.per_character or [len(run.phonemes), *[0] * (len(run.normalized) - 1)]
    ]
    return Reading(
        [symbol for run in runs for symbol in run.phonemes],
        "".join(run.normalized for run in runs),
        counts if code in ("zh", "yue") else None,
        list(dict.fromkeys(warning for run in runs for warning in run.warnings)),
        code,
    )


def read_runs(text: str, code: str, pronunciations: Pronunciations | None = None) -> list[Reading]:
    """Read each run of one language in a line, to be chained. `code` may also be "auto".

    A line with nothing to pronounce raises `UserError`.
    """
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"the text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    given = pronunciations or Pronunciations()
    line = given.respell(" ".join(plain(text).split()))
    parts = split_runs(line, code)
    runs = [_read_run(run, language, given) for language, run in parts]
    if all(_SILENT.issuperset(run.phonemes) for run in runs):
        raise UserError(f"the text {line[:40]!r} has nothing to pronounce in the language '{code}'")
    spoken = [run for run in runs if run.phonemes and run.normalized]
    notes = [warning for run in runs if run not in spoken for warning in run.warnings]
    notes += [
        f"the number that ends {run.strip()[-40:]!r} is read in English, which is a guess"
        for language, run in parts[:-1]
        if language == "en" and re.search(r"\d ?$", run)
    ]
    return [spoken[0]._replace(warnings=[*spoken[0].warnings, *notes]), *spoken[1:]]


def _read_run(text: str, code: str, given: Pronunciations) -> Reading:
    require_language(code)
    module = importlib.import_module(f"{__name__}.{_LANGUAGES[code][0]}")
    reading: Reading = module.read(text, given.sounds.get(code, {}))
    return reading._replace(phonemes=[each if each in IDS else "UNK" for each in reading.phonemes], language=code)
