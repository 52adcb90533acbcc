import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_tasks import UserError
from lit_tasks.cli.arguments import read_config
from lit_tasks.files import csv_text, without_formula_guard
from tests.helpers import write
from tests.memory import memory_cap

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
        ("# 这是用来训练照片分类的设置\n" + YAML, "gbk"),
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
        ('{"data": {"root": "a", "root": "b"}}', "'root' is set twice"),
        ("seed_everything: !!int many", "config is not valid YAML.*many"),
        pytest.param("seed_everything: 0x" + "f" * 9000, "config is not valid YAML", id="endless number"),
        ("trainer: &loop [*loop]", "which is the limit"),
    ],
)
def test_a_broken_config_is_named_with_its_line(text, message):
    write("config", text)
    with pytest.raises(UserError, match=message):
        read_config("config", "fit")


def doubling(form, levels=40):
    return "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {form.replace('@', f'*a{n}')}\n" for n in range(levels))


LONG = f"a: &a {'x' * 10**5}\n"
WIDE = f"a: &a {dict.fromkeys(range(5000), 1)}\n"
EXCESSIVE = {
    "aliased text": (LONG + f"b: [{'*a,' * 5000}]", "8 MB of text"),
    "aliased key": (LONG + f"b: [{'{*a : 1},' * 5000}]", "8 MB of text"),
    "aliases in pairs": (LONG + f"b: !!pairs [{'k: *a,' * 5000}]", "8 MB of text"),
    "aliased lists": (doubling("[@, @, @, @]", 20), "200,000 keys and values"),
    "merged widely": (WIDE + f"b: [{'{<<: *a},' * 20_000}]", "200,000 keys and values"),
    "merged often": (WIDE + f"b: {{<<: [{'*a,' * 50_000}]}}", "200,000 keys and values"),
    "long list": (f"a: &a 1\nb: [{'*a,' * 2_000_000}]", "200,000 keys and values"),
    "nested by aliases": (doubling("[@]"), "32 levels"),
    "nested": ("a: " + "[" * 200 + "]" * 200, "32 levels"),
    "nested without end": ("a: " + "[" * 10**6, "32 levels"),
    "nested JSON": ('{"a":' * 500 + "1" + "}" * 500, "32 levels"),
    "JSON without end": ('{"a":' * 10**6, "32 levels"),
}


@pytest.mark.parametrize("kind", EXCESSIVE)
@pytest.mark.slow
def test_a_config_past_a_limit_is_refused(run, kind):
    text, limit = EXCESSIVE[kind]
    write("big.yaml", text)
    with memory_cap(150):
        assert f"big.yaml stands for more than {limit}" in run("fit", "--config", "big.yaml", status=1).err


@pytest.mark.parametrize("form", ["{<<: [@, @]}", "{<<: @, <<: @}"])
def test_merges_that_double_end_in_a_message(run, form):
    write("big.yaml", doubling(form))
    with memory_cap(150):
        error = run("fit", "--config", "big.yaml", status=1).err
    assert "which is the limit" in error or "no option 'a0.k'" in error  # newer PyYAML drops the repeats itself


def test_aliases_and_merges_work():
    write("config", "a: {b: &b {<<: {x: 1, y: 1}, x: 2}}\nc: {<<: *b, y: 3}\nd: *b\n")
    assert read_config("config", "fit") == {"a": {"b": {"x": 2, "y": 1}}, "c": {"x": 2, "y": 3}, "d": {"x": 2, "y": 1}}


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
