import re
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import ImageFolderDataModule, ImageTableDataModule
from datamodules.tables.numbers import read_numbers
from lit_tasks import UserError
from tests.helpers import REGRESS, TABLES, metrics, write

NAMES = ["001.png", "002.png", "003.png", "004.png", "tray 5.png", "样品6.png"]
SIX = list(zip(NAMES, [1.5, 2.25, 12.0, 0.75, 30.5, 1250.5], strict=True))
PLAIN = (TABLES / "plain.csv").read_text(encoding="utf-8")


def read(table, kind=ImageTableDataModule, **options):
    """Return each row's file name and label in the table's order, and the data module."""
    data = kind(table=table, **options)
    data.setup("fit")
    samples = sorted([*data.samples["train"], *data.samples["val"]], key=lambda sample: int(sample.line.split()[-1]))
    return [(sample.path.name, *sample.label) for sample in samples], data


@pytest.fixture
def table():
    """Write a table beside a copy of the six photos."""
    shutil.copytree(TABLES / "photos", "photos")
    return lambda text, encoding="utf-8", name="table.csv": write(name, text, encoding)


@pytest.mark.parametrize(
    "name",
    [
        "plain.csv",
        "bom-crlf.csv",
        "no-header.csv",
        "semicolon-decimal-comma.csv",
        "thousands.csv",
        "gbk.csv",
        "utf16-tabs.txt",
        "backslashes.csv",
        "title-row.csv",
        "blank-rows.csv",
        "value-first.txt",
        "path-space-value.txt",
        "workbook.xlsx",
    ],
)
def test_tables_that_hold_the_six(name):
    assert read(TABLES / name)[0] == SIX


def test_a_byte_order_mark_is_not_part_of_the_first_name():
    assert read(TABLES / "bom-crlf.csv", image_column="image")[0] == SIX


def test_a_legacy_encoding_is_reported():
    data = read(TABLES / "gbk.csv")[1]
    assert data.targets == ["重量"] and "GBK" in data.findings.notes[0]


def test_paths_from_another_computer_need_the_image_folder():
    with pytest.raises(UserError, match=r"D:\\lab\\photos\\001.png on line 2.*--data\.root"):
        read(TABLES / "other-machine.csv")
    assert read(TABLES / "other-machine.csv", root=TABLES / "photos")[0] == SIX


def test_bare_ids_are_found_in_the_image_folder_or_below_the_table():
    assert read(TABLES / "stems.csv", root=TABLES / "photos")[0] == SIX
    rows, data = read(TABLES / "stems.csv")
    assert rows == SIX and "are found in 'photos'" in data.findings.notes[0]


@pytest.mark.parametrize(
    ("name", "message", "kept"),
    [
        ("missing-target.csv", r"line 3, column 'weight': the value is empty\n.*line 5.*'N/A'", [0, 2, 4, 5]),
        ("missing-file.csv", r"line 8: there is no image photos/007\.png", range(6)),
        ("unit-in-cell.csv", r"unit-in-cell\.csv, line 4, column 'weight': '12 g' is not a number", [0, 1, 3, 4, 5]),
    ],
)
def test_bad_rows_are_named_and_skipped_only_on_request(name, message, kept):
    with pytest.raises(UserError, match=message):
        read(TABLES / name)
    assert read(TABLES / name, skip_bad=True)[0] == [SIX[place] for place in kept]


@pytest.mark.parametrize("seed", range(8))
def test_a_conflict_is_named_and_stays_on_one_side(seed):
    data = read(TABLES / "conflict.csv", split_seed=seed, val_fraction=0.4)[1]
    assert "line 2" in data.findings.notes[0] and "line 8" in data.findings.notes[0]
    assert sorted(sum(s.path.name == "001.png" for s in data.samples[split]) for split in ("train", "val")) == [0, 2]


def test_two_targets_must_be_chosen_and_the_index_is_not_offered():
    with pytest.raises(UserError, match=r"numbers: 'weight', 'length'\. Choose"):
        read(TABLES / "index-and-two-targets.csv")
    rows = read(TABLES / "index-and-two-targets.csv", target="length, Weight")[0]
    assert rows == [(name, length, weight) for (name, weight), length in zip(SIX, [10, 12, 20, 8, 28, 95], strict=True)]


def test_zero_and_negative_targets(run):
    fit = [*REGRESS, "--data.table", TABLES / "zero-and-negative.csv", "--trainer.max_epochs", 1]
    run(*fit, "--trainer.default_root_dir", "run")
    assert metrics("run")["val/rmse"] >= metrics("run")["val/mae"] > 0 and "val/log_rmse" not in metrics("run")
    report = Path("run/report.html").read_text(encoding="utf-8")
    assert re.search(r"<td>val/log_rmse<small>[^<]*</small></td><td>not applicable</td>", report)
    assert "no logarithm" in run(*fit, "--model.log_targets", "true", status=1).err


def test_without_openpyxl_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(UserError, match="pip install openpyxl"):
        read(TABLES / "workbook.xlsx")


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\n" + PLAIN.replace(",", ";"),
        "```csv\n" + PLAIN + "```\n",
        "Exported by,the lab\nDate,2024-05-01\n\n" + PLAIN,
        PLAIN.replace("weight\n", "weight\n,(kg)\n"),
        PLAIN.replace("\n", ",\n"),
        PLAIN.replace("photos/003", "# weighed twice\nimage,weight\nphotos/003"),
        PLAIN.replace("photos/001.png", "./Photos/001.PNG"),
        PLAIN.replace("weight", "weight,note").replace("1.5\n", '1.5,"two\nlines"\n'),
        PLAIN.replace("1250.5", "1.2505E+03").replace("2.25", "２．２５"),
        PLAIN.replace(",", "|"),
        PLAIN.replace("image,weight", "file_name,2020"),
        "".join(f"{value:.3f};photos/{name}\n" for name, value in SIX) + "# 9;photos/001.png\n",
        "".join(f"photos/{name} {str(value).replace('.', ',')}\n" for name, value in SIX),
        "".join(f"{line},{place - 1 if place else ''}\n" for place, line in enumerate(PLAIN.splitlines())),
        PLAIN.replace("\n", ",\n").replace("1.5,", "1.5,blurred"),
        PLAIN.replace(",", " "),
        PLAIN.replace("\n", "\r"),
    ],
)
def test_other_spellings_of_the_six(table, text):
    assert read(table(text))[0] == SIX


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN.replace("2.25", "2,25"), "line 3: it has more cells"),
        (PLAIN.replace("2.25", '"2,25"'), "line 3.*does not use the decimal point"),
        (PLAIN.replace("\n", ",\n").replace("2.25,", "2,25"), "line 3: it has more cells"),
        (PLAIN.replace("2.25", "inf"), "line 3.*not a number"),
        (PLAIN.replace("2.25", "1e300"), "line 3.*beyond the limit"),
        (PLAIN.replace("2.25", '"2.25'), "line 3: a quotation mark"),
        (PLAIN + "Total,1297.5\n", "line 8: there is no image Total"),
        ("photos/000.png,9\n" + PLAIN.partition("\n")[2], "line 1: there is no image"),
        ("id,weight\nphotos/000,9\nphotos/001,1\nphotos/002,2\n", "line 2: there is no image"),
        ("id,weight\nphotos/lost,9\nphotos/001,1\nphotos/002,2\n", "line 2: there is no image"),
        ("photos/lost,9\nphotos/001,1\nphotos/002,2\n", "line 1: there is no image"),
        ('image,mass\nphotos/001.png,"1,250"\nphotos/002.png,3\n', r"could be 1250 or 1\.25; set --data\.decimal"),
        ("image,mass,row\nphotos/001.png,5 g,1\nphotos/002.png,3 g,1\n", "several columns of numbers"),
        ("image,y,split\nphotos/001,1,trn\nphotos/002,2,trn\nphotos/003,3,val\n", "line 2: its split 'trn' is not"),
        ("image,weight\n", "no rows that name an image"),
        ("", "is empty"),
    ],
)
def test_what_could_be_misread_is_refused(table, text, message):
    with pytest.raises(UserError, match=message):
        read(table(text))


@pytest.mark.parametrize(("target", "encoding"), [("Größe (µm)", "cp1252"), ("масса", "cp1251"), ("重さ", "cp932")])
def test_a_legacy_encoding_is_detected_or_given(table, target, encoding):
    data = read(table("\n".join(PLAIN.splitlines()[:6]).replace("weight", target), encoding))[1]
    assert data.targets == [target]
    assert re.search(rf"line 1 has 'image,{re.escape(target)}'.*--data\.encoding", data.findings.notes[0])
    data = read("table.csv", encoding=encoding)[1]
    assert data.targets == [target] and "is read as" not in data.findings.notes[0]


def test_a_validation_table_supplies_the_same_target_by_name(table):
    train = table("\n".join(PLAIN.splitlines()[:5]))
    val = table("length,WEIGHT,file\n7,30.5,photos/tray 5.png\n", name="val.csv")
    assert read(train, val_table=val)[1].samples["val"][0].label == (30.5,)
    with pytest.raises(UserError, match="no column 'weight'"):
        read(train, val_table=table("file,length\nphotos/tray 5.png,7\n", name="val.csv"))


def test_a_validation_table_is_not_read_against_the_training_tables_decimal_mark(table):
    train, val = table("photos/001.png\t3,5\nphotos/002.png\t4\n"), table("photos/003.png\t1.250\n", name="val.txt")
    with pytest.raises(UserError, match=r"could be 1\.25 or 1250"):
        read(train, val_table=val)


def test_spaces_may_part_several_targets_or_stand_in_a_label(table):
    text = "image weight length\n" + "".join(f"photos/{name} {value} 7{value}\n" for name, value in SIX)
    assert read(table(text), target="weight")[0] == SIX
    text = "".join(f"photos/{name} {'golden retriever' if place % 2 else 'pug'}\n" for place, name in enumerate(NAMES))
    assert read(table(text), ImageFolderDataModule)[1].classes == ["golden retriever", "pug"]


@pytest.mark.parametrize(
    ("header", "labels", "options"),
    [
        ("image,kind,plant", ["=a,1", "b,2", "=a,3", "b,4", "=a,5", "b,6"], {"label": "kind", "group": "plant"}),
        ("image,tags", ['"red, dark/b"', "b", "", "b", "b", "b"], {"label_separator": "/"}),
        ("image,cat", ["1", "0", "1", "0", "1", "0"], {"multi_label": True}),
    ],
)
def test_a_saved_split_reads_back_with_the_same_options(table, header, labels, options):
    rows, data = read(table(labelled(labels, header)), ImageFolderDataModule, **options)
    data.save_split("split.csv")
    back, again = read("split.csv", ImageFolderDataModule, **options)
    assert sorted(back) == sorted(rows) and again.fingerprint() == data.fingerprint() and "1" not in data.classes


def test_groups_stay_together(table):
    rows = "".join(f"photos/{name},{value},{place // 2}\n" for place, (name, value) in enumerate(SIX))
    for seed in range(5):
        data = read(table("image,weight,tray\n" + rows), group="tray", split_seed=seed)[1]
        assert len(data.samples["val"]) == 2 and len({sample.group for sample in data.samples["val"]}) == 1


def labelled(labels, header="image,label"):
    return header + "\n" + "".join(f"photos/{name},{label}\n" for name, label in zip(NAMES, labels, strict=True))


def test_class_labels_stay_text(table):
    rows, data = read(table(labelled(["01", "café", " 01 ", "cafe\u0301", "None", "None"])), ImageFolderDataModule)
    assert data.classes == ["01", "None", "café"] and [row[1] for row in rows[:4]] == ["01", "café", "01", "café"]


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (["a;b", "a", "b", "", "a | b", "b"], {"multi_label": True}),
        (["a b", "a", "b", "", "b a", "b"], {"label_separator": " "}),
        (["\"['a', 'b']\"", "['a']", "['b']", "[]", '"a,b"', "b"], {"multi_label": True}),
        (["\"('a', 'b')\"", "\"('a',)\"", "{'b'}", "()", "['a' 'b']", "[b]"], {"multi_label": True}),
        (["1,1", "1,0", "0,1", "0,0", "yes,TRUE", "0,1.0"], {"multi_label": True, "header": "image,a,b"}),
    ],
)
def test_several_labels_a_photo(table, labels, options):
    options = dict(options)
    rows = read(table(labelled(labels, options.pop("header", "image,label"))), ImageFolderDataModule, **options)[0]
    assert [row[1:] for row in rows] == [("a", "b"), ("a",), ("b",), (), ("a", "b"), ("b",)]


def test_doubtful_class_labels(table):
    with pytest.raises(UserError, match=r"line 2.*--data\.multi_label"):
        read(table(labelled(["a;b", *"ababa"])), ImageFolderDataModule)
    with pytest.raises(UserError, match=r"line 2.*empty\n.*line 3.*'N/A'"):
        read(table(labelled(["", "N/A", *"abab"])), ImageFolderDataModule)
    data = read(table(labelled(["Red", "red", "red", "blue", "blue", "blue"])), ImageFolderDataModule)[1]
    assert "spelt nearly alike" in data.findings.notes[1] and "line 2" in data.findings.notes[1]
    data = read(table(labelled(["a b", *"ababa"])), ImageFolderDataModule)[1]
    assert "--data.label_separator ' '" in data.findings.notes[1]
    with pytest.raises(UserError, match="the label is empty"):
        read(table(labelled([",a", ",b"] * 3, "image,label,site")), ImageFolderDataModule)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.decimals(-(10**7), 10**7, places=3), min_size=1, max_size=4),
    st.sampled_from([(".", ""), (".", ","), (".", "'"), (",", ""), (",", "."), (",", "\u00a0")]),
)
def test_a_number_is_read_rightly_or_not_at_all(values, locale):
    spelling = str.maketrans({".": locale[0], ",": locale[1]})
    cells = [f"{value.normalize():,f}".translate(spelling) for value in values]
    commas, decimal = (False, "point") if locale[0] == "." else (True, "comma")
    assert read_numbers(cells, decimal, commas) == [float(value) for value in values]
    for value, found in zip(values, read_numbers(cells, None, commas), strict=True):
        assert found == float(value) or "--data.decimal" in found
