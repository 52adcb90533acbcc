from pathlib import Path

import pytest

from lit_tasks import UserError
from lit_tasks.voice.text import read_aloud
from lit_tasks.voice.text.pronunciations import read_pronunciations

WORDS = """# Names
NGINX EH1 N JH AH0 N EH1 K S
C++ = S IY1 P IY1
SQL = sequel
US\tUnited States
單于 = chán yú
银行,ngan4 hong2
明日 = あす
"""


def saved(text, encoding="utf-8"):
    Path("words.txt").write_bytes(text.encode(encoding))
    return read_pronunciations("words.txt")


@pytest.mark.parametrize(
    ("language", "text", "phonemes"),
    [
        ("en", "Nginx's C++", "EH1 N JH AH0 N EH1 K S AH0 Z S IY1 P IY1"),
        ("en", "SQL for us", "S IY1 K W AH0 L F AO1 R AH1 S"),
        ("zh", "单于用nginx", "ch an2 y v2 y ong4 EH1 N JH AH0 N EH1 K S"),
        ("yue", "銀行", "Yng Yan4 Yh Yong2"),
        ("ja", "明日", "a [ s u"),
    ],
)
def test_words_are_said_as_the_file_says(language, text, phonemes):
    reading = read_aloud(text, language, saved(WORDS))
    assert (" ".join(reading.phonemes), reading.warnings) == (phonemes, [])


def test_prepare_takes_the_file(run, encoder, clips):
    saved("SQL = sequel")
    Path("in.list").write_text(f"{clips.with_name('00.wav')}|me|zh|用SQL。", encoding="utf-8")
    run("prepare", "in.list", "--output=out", "--encoder", encoder, "--pronunciations=words.txt")
    assert "\ty ong4 S IY1 K W AH0 L .\t" in Path("out/2-name2text.txt").read_text(encoding="utf-8")


def test_a_file_from_windows_or_a_spreadsheet_is_the_same():
    assert saved(WORDS.replace("\n", "\r\n"), "utf-16") == saved(WORDS)
    assert saved('Word;Pronunciation\n"SQL";"sequel";;\n;;\n') == saved("SQL = sequel")
    assert saved("My words\nnote,pronunciation,word\nchecked,sequel,SQL") == saved("SQL = sequel")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("alone", "is not a word and how it is said"),
        ("GIF,jif,checked", "is not a word and how it is said"),
        ("cat K AE T", "AE is not in ARPAbet"),
        ("重庆 = chong2", "needs 2 syllables"),
        ("重庆 = chong qing", "has no tones"),
        ("SQL = S Q L", "said otherwise on line 1"),
    ],
)
def test_a_wrong_line_is_named(line, message):
    with pytest.raises(UserError, match=rf"words\.txt, line 2: .*{message}"):
        saved(f"SQL = sequel\n{line}")
