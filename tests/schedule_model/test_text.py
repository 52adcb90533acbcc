import gzip
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from schedule_model.checks import Fields
from schedule_model.errors import UserError
from schedule_model.text import decode, read_text, unix_lines
from tests.helpers import AUDIO, FORMATS, write

ROWS = "".join(f"photos/{number:06}.png,{number % 7}\n" for number in range(20_000))


def decoded(data, encoding=None):
    notes = []
    return decode(data, Path("file"), encoding, "--encoding", notes.append), notes


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.text(st.characters(exclude_categories=["Cc", "Cs"], exclude_characters="\ufeff", include_characters="\t\n")))
@example("a+AGEAYgBj-.png,1\n")  # valid UTF-7
@example("~{<:Ky2;S{#,~}\n")  # valid HZ
@example("# coding: cp1251\nroot: café\n")
@example("ID3,BM\n1,2\n")
@example("Hi\x1a")
@example("a,1\n" + "\0" * 500)
@example("a,1\n" * 500 + "\x1b[0m\x0c\x1f" + "a,1\n" * 500)
def test_valid_utf8_is_never_misread(text):
    assert decoded(text.encode()) == (text, [])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"])
def test_unicode_needs_no_note(encoding):
    text = "image,label\nphotos/1.png,café\nphotos/2.png," + "ありがとう" * 9 + "🍎\n"
    assert decoded(text.encode(encoding)) == (text, [])


@pytest.mark.parametrize(
    ("word", "encoding"), [("café", "utf-8"), ("café", "cp1252"), ("苹果样品", "gbk"), ("яблоко", "cp1251")]
)
@pytest.mark.parametrize("end", ["", "\n" + ROWS], ids=["last", "within"])
def test_one_late_word_settles_the_encoding(word, encoding, end):
    text, notes = decoded(f"{ROWS}photos/last.png,{word}{end}".encode(encoding))
    assert text.split("\n")[20_000] == f"photos/last.png,{word}"
    assert [f"line 20001 has 'photos/last.png,{word}'" in note for note in notes] == [True] * (encoding != "utf-8")


def test_without_a_listener_the_note_is_on_stderr(capsys):
    assert read_text(write("labels.txt", "Äpfel\r\nGemüse\r\nSoße\r\n", "cp1252"), "list") == "Äpfel\nGemüse\nSoße\n"
    out, err = capsys.readouterr()
    assert not out and "labels.txt is read as cp1252, so line 1 has 'Äpfel'" in err and "--" not in err


def test_a_mark_comes_before_the_given_encoding_and_that_before_detection():
    assert decoded("猫".encode("utf-16"), "gbk") == decoded("猫".encode("gbk"), "gbk") == ("猫", [])


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        ((FORMATS / "reference.png").read_bytes(), None, "file is not a text file"),
        ((AUDIO / "plain_16k.wav").read_bytes(), None, "file is not a text file"),
        (gzip.compress(ROWS.encode()), None, "file is not a text file"),
        (bytes(1000), None, "file is not a text file"),
        (b"\xef\xbb\xbfa\nb\n\xe9\n", None, "line 3 is not utf-8"),
        ("上\nb\nc".encode("utf-16")[:-1], None, "line 3 is not utf-16"),
        (b"a\r\nb\x81\r\n", "cp1252", "line 2 is not cp1252"),
        (b"a", "klingon", "--encoding klingon is not a known"),
        (b"a", "hex", "--encoding hex is not a known"),
    ],
    ids=range(9),
)
def test_what_is_not_text_is_refused(data, encoding, message):
    with pytest.raises(UserError, match=message):
        decoded(data, encoding)


def test_a_repeated_json_key_is_refused():
    with pytest.raises(UserError, match=r"plan\.json is not valid JSON: 'ranks' is set twice"):
        Fields.read(write("plan.json", '{"ranks": 2, "ranks": 4}'), "plan")


def test_line_ends():
    assert unix_lines("a\r\nb\r\r\nc\r\rd\n") == "a\nb\nc\n\nd\n"
    assert unix_lines("\r" * 10**6).count("\n") == 10**6
