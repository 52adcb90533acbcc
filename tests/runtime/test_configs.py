import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_tasks import UserError
from lit_tasks.cli.configs import read_config
from lit_tasks.files import csv_text, without_formula_guard
from tests.helpers import write

YAML = "data:\n  root: café 照片\ntrainer:\n  max_epochs: 3\n"
JSON = '{\n\t"data": {"root": "café 照片"},\n\t"trainer": {"max_epochs": 3}\n}'


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (YAML, "utf-8-sig"),
        (YAML.replace("\n", "\r\n"), "utf-16"),
        (YAML.replace("\n", "\r"), "utf-8"),
        (YAML.replace(" ", "\u00a0"), "utf-8"),
        (f"```yaml\n{YAML}```\n", "utf-8"),
        (JSON, "utf-8-sig"),
        ("// mine\n" + JSON.replace("3}\n", "3},\n"), "utf-8"),
    ],
)
def test_configs_as_people_save_them(text, encoding):
    write("config", text, encoding)
    assert read_config("config", "fit") == {"data": {"root": "café 照片"}, "trainer": {"max_epochs": 3}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no settings"),
        (YAML + "data:\n  flip: false\n", "line 5: 'data' is set twice"),
        (YAML.replace("  max", "\tmax"), "line 4: a tab is used"),
        ('{"data": "C:\\photos"}', "line 1, column 13.*Windows path"),
        ("trainer: &loop [*loop]", "which is the limit"),
    ],
)
def test_a_broken_config_is_named_with_its_line(text, message):
    write("config", text)
    with pytest.raises(UserError, match=message):
        read_config("config", "fit")


def test_yaml_does_not_turn_times_and_dates_into_other_things():
    write("config", "data: 2024-05-01\ntrainer: {max_time: 1:00:00:00, max_epochs: 3}\nmodel:\n")
    assert read_config("config", "fit") == {
        "data": "2024-05-01",
        "trainer": {"max_time": "1:00:00:00", "max_epochs": 3},
    }


@settings(derandomize=True, deadline=None)
@given(st.text("=+-@'a1. ", min_size=1))
def test_a_cell_never_starts_a_formula_and_reads_back(cell):
    written = csv_text([[cell]]).removesuffix("\n")
    assert without_formula_guard(written) == cell
    assert written[0] not in "=+-@" or float(written) is not None
