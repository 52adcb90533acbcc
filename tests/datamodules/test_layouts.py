import json
import shutil
from pathlib import Path

import pytest

from datamodules import ImageFolderDataModule, ImageTableDataModule
from lit_tasks import UserError
from tests.helpers import CLASSIFY, photo, rows_of, write

KINDS = ["box", "disc"] * 3


def photos(pattern, count=6):
    """Make photos that all differ, at a path with `{n}` and `{kind}` in it."""
    for n in range(count):
        name = pattern.format(n=n, kind=KINDS[n % 2])
        photo(Path(name), seed=list(name.encode()), size=(8, 8))


def table(path, header, row, count=6):
    rows = [row.replace("{n}", str(n)).replace("{kind}", KINDS[n % 2]) for n in range(count)]
    return write(path, "\n".join([*filter(None, [header]), *rows]) + "\n")


def read(root="data", stage="fit", kind=ImageFolderDataModule, **options):
    data = kind(root=root, **options)
    data.setup(stage)
    return data


def labels(data, *splits):
    samples = (sample for split in splits or ("train", "val") for sample in data.samples[split])
    return {sample.path.relative_to(Path.cwd()).as_posix(): sample.label for sample in samples}


def expected(pattern, count=6):
    return {pattern.format(n=n, kind=KINDS[n % 2]): (KINDS[n % 2],) for n in range(count)}


def notes(data):
    return "\n".join(data.findings.notes)


def kaggle(name="train.csv", train="train_images", test="test_images", cell="{n}"):
    photos(f"data/{train}/{{n}}.png")
    photos(f"data/{test}/{{n}}.png", 8)
    table(f"data/{name}", "id,diagnosis", cell + ",{kind}")
    table("data/sample_submission.csv", "id,diagnosis", cell + ",box", 8)


def hugging_face():
    for split, count in {"train": 6, "validation": 2, "test": 4}.items():
        photos(f"data/{split}/{{n}}.png", count)
        table(f"data/{split}/metadata.jsonl", "", '{"file_name": "{n}.png", "label": "{kind}", "size": {n}.250}', count)


def roboflow():
    write("data/README.roboflow.txt", "Exported on 1 May\n")
    for split, count in {"train": 6, "valid": 2, "test": 2}.items():
        photos(f"data/{split}/{{n}}_jpg.rf.1f.jpg", count)
        rows = "".join(f"{n}_jpg.rf.1f.jpg, {n % 2}, {int(n < 3)}\n" for n in range(count))
        write(f"data/{split}/_classes.csv", "filename, label, torn\n" + rows)


@pytest.mark.parametrize(
    ("name", "train", "test", "cell"),
    [
        ("train.csv", "train_images", "test_images", "{n}"),
        ("labels.csv", "train", "test", "{n}.png"),
        ("trainLabels.csv", "train/train", "test/test", "{n}"),
        ("train.csv", "xray_train", "xray_test", "{n}"),
        ("doctors.tsv", "images/train", "images/test", "{n}"),
    ],
)
def test_a_kaggle_table_labels_the_training_folder_though_test_has_the_same_names(name, train, test, cell):
    kaggle(name, train, test, cell)
    table("data/test.csv", "id", cell, 8)
    for options in ({}, {"table": f"data/{name}"}, {"table": f"data/{name}", "root": None}):
        assert labels(data := read(**options)) == expected(f"data/{train}/{{n}}.png")
        assert f"are found in '{train}'" in notes(data) and "Warning" not in notes(data)
    Path(f"data/{train}/3.png").unlink()
    with pytest.raises(UserError, match="line 5: there is no image 3"):
        read()


def test_what_leaves_the_table_or_its_folder_open_is_refused():
    kaggle()
    photos("data/train_masks/{n}.png")
    with pytest.raises(UserError, match=r"'train_images/0.png', 'train_masks/0.png'; --data\.root"):
        read()
    shutil.copy("data/train.csv", "data/labels.csv")
    with pytest.raises(UserError, match=r"'labels.csv', 'train.csv' in .* Choose with --data\.table"):
        read()


def test_metadata_in_each_split_folder():
    hugging_face()
    assert labels(read(), "train") == expected("data/train/{n}.png")
    assert labels(read(), "val") == expected("data/validation/{n}.png", 2)
    assert labels(read(stage="test"), "test") == expected("data/test/{n}.png", 4)
    assert read(kind=ImageTableDataModule).dataset("val").targets.tolist() == [[0.25], [1.25]]
    write("data/validation/metadata.jsonl", '{"file_name": "0.png", "label": "box", "label": "disc"}')
    with pytest.raises(UserError, match=r"metadata\.jsonl, line 1: 'label' is set twice"):
        read()
    Path("data/validation/metadata.jsonl").unlink()
    assert "no table labels the images in validation/" in notes(read())


def test_metadata_at_the_root_is_split_by_the_folders_that_it_lists():
    photos("data/train/{n}.png")
    photos("data/val/{n}.png")
    table("data/metadata.csv", "file_name,label", "train/{n}.png,{kind}\nval/{n}.png,{kind}")
    assert labels(read(), "val") == expected("data/val/{n}.png")


def test_roboflow():
    roboflow()
    data = read()
    assert data.classes == ["label", "torn"] and data.dataset("val").targets.tolist() == [[0, 1], [1, 1]]
    for split in ("train", "valid", "test"):
        photos(f"folders/{split}/{{kind}}/{{n}}.png")
    shutil.copy("data/README.roboflow.txt", "folders")
    assert labels(read("folders"), "val") == expected("folders/valid/{kind}/{n}.png")


@pytest.mark.parametrize("root", ["data", "data/my photos"])
@pytest.mark.parametrize(
    "cell",
    [
        "/data/local-files/?d=my%20photos/shot%20{n}.png",
        "http://localhost:8080/data/local-files/?d=home%2Fmy%20photos%2Fshot%20{n}.png",
        "http://localhost:8081/my%20photos/shot%20{n}.png?v=2",
        "/data/upload/1/959d133{n}-shot_{n}.png",
        "my%20photos/shot%20{n}.png",
    ],
)
def test_label_studios_paths(cell, root):
    photos("data/my photos/shot {n}.png")
    table("data/export.csv", "annotation_id,annotator,choice,id,image,lead_time", f"{{n}},1,{{kind}},{{n}},{cell},2.5")
    assert labels(read(root, table="data/export.csv")) == expected("data/my photos/shot {n}.png")


def test_two_uploads_of_one_name_are_not_both_that_file():
    photos("data/{n}.png")
    path = table("export.csv", "image,choice\n/data/upload/1/aaaaaaaa-0.png,disc", "/data/upload/1/bbbbbbbb-{n}.png,a")
    with pytest.raises(UserError, match=r"line 3: .* uploaded under one name"):
        read(table=path)


def test_a_column_of_files_goes_before_one_of_addresses():
    photos("data/{n}.png")
    path = table("data/t.csv", "image_url,image,label", "http://localhost/{n}.png,{n}.png,{kind}")
    assert labels(read(table=path)) == expected("data/{n}.png")


@pytest.mark.parametrize("name", ["export.csv", "export.json"])
def test_label_studios_choices(name):
    photos("data/{n}.png")
    choices = [{"choices": ["disc", "box, flat"]}, *["disc"] * 2, *[{"choices": ["box, flat"]}] * 3]
    if name.endswith("json"):
        write(name, json.dumps([{"image": f"{n}.png", "choice": c} for n, c in enumerate(choices)], indent=1))
    else:
        cells = (c if c == "disc" else '"' + json.dumps(c).replace('"', '""') + '"' for c in choices)
        write(name, "image,choice\n" + "".join(f"{n}.png,{cell}\n" for n, cell in enumerate(cells)))
    data = read(table=name, multi_label=True)
    assert data.classes == ["box, flat", "disc"] and labels(data)["data/0.png"] == ("box, flat", "disc")
    with pytest.raises(UserError, match=r"line 2: .* looks like several labels"):
        read(table=name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n{"image": "0.png", "y": "a"},\n{"image": "9.png", "y": "a"}]', "line 3: there is no image 9.png"),
        ('{"image": "0.png", "y": "a"}\n\n{"image": "1.png"}', "line 3, column 'y': the label is empty"),
        ('{"image": "0.png", "y": [{"x": 1}]}', "annotation of another kind"),
        ('{"image": "\\ud800.png", "y": "a"}', "None of the images"),
        ('[{"image": "0.png", "y": "a"}\n', "line 2 is not valid JSON"),
        ('[{"image": "0.png", "y": "a"}]\n[]', "line 2 is not valid JSON"),
        ('["0.png"]', "line 1: a row must be an object"),
        ('{"0.png": "a", "1.png": "b"}', "one flat object for each image"),
        ('[{"id": 1, "data": {"image": "0.png"}}]', "export JSON-MIN"),
        pytest.param('{"a":' * 100_000, "nested too deeply|not valid JSON", id="deep"),
        ("[]", "is empty"),
    ],
)
def test_json_that_is_no_good_table(text, message):
    photos("data/{n}.png", 2)
    with pytest.raises(UserError, match=message):
        read(table=write("labels.json", text))


def test_wrapping_folders_are_stepped_through():
    photos("data/archive/shapes/train/train/{kind}/{n}.png")
    photos("data/archive/shapes/val/{kind}/{n}.png", 2)
    write("data/README.txt", "Shapes\n")
    write("data/archive/docs/terms.pdf", "")
    photos("data/__MACOSX/archive/{n}.png", 1)
    assert labels(data := read(), "train") == expected("data/archive/shapes/train/train/{kind}/{n}.png")
    assert len(data.samples["val"]) == 2 and "are in archive/shapes/" in notes(data)


@pytest.mark.parametrize("options", [{"root": "data/a.zip"}, {"root": "data"}, {"table": "data/a.zip"}])
@pytest.mark.parametrize("kind", [ImageFolderDataModule, ImageTableDataModule])
def test_an_archive_is_to_be_unzipped(options, kind):
    photos("photos/{kind}/{n}.png", 2)
    shutil.make_archive("data/a", "zip", "photos")
    with pytest.raises(UserError, match=r"a\.zip is an archive\. Unzip it first"):
        read(kind=kind, **options)


def test_nested_folders():
    photos("data/north/{kind}/{n}.png")
    photos("data/south/{kind}/{n}.png")
    assert read().classes == ["north", "south"] and "--data.labels_from inner_folders" in notes(read())
    assert "inner_folders" not in notes(read(labels_from="folders"))
    inner = expected("data/north/{kind}/{n}.png") | expected("data/south/{kind}/{n}.png")
    assert labels(read(labels_from="inner_folders")) == inner


@pytest.mark.parametrize("name", ["{kind}.{n}.png", "{kind}_00{n}_left.png", "{kind} ({n}).png", "train/{kind}{n}.png"])
def test_labels_from_names(name):
    photos(f"data/{name}")
    with pytest.raises(UserError, match=r"no class folders.*--data\.labels_from names"):
        read()
    assert labels(read(labels_from="names")) == expected(f"data/{name}")
    photo(Path(f"data/{name}").with_name("17.png"))
    with pytest.raises(UserError, match=r"17\.png is not named by a class"):
        read(labels_from="names")


@pytest.mark.parametrize("folders", [("train_images", "test_images"), ("images", "masks"), ("Train2", "TestSet")])
def test_folders_that_only_store_files_are_classes_only_on_request(folders):
    for folder in folders:
        photos(f"data/{folder}/{{n}}.png", 3)
    with pytest.raises(UserError, match=r"say where files are kept.*--data\.labels_from folders"):
        read()
    assert read(labels_from="folders").classes == sorted(folders)


@pytest.mark.parametrize(
    ("patterns", "warning"),
    [
        (["{kind}/{n}.png", "test/{n}.png"], "taken as a class: 'test'"),
        (["xray_train/{n}.png", "xray_test/{n}.png"], "taken as a class: 'xray_test', 'xray_train'"),
        (["test_1/{n}.png", "test_2/{n}.png"], "taken as a class: 'test_1', 'test_2'"),
        (["{kind}/train/{n}.png", "{kind}/val/{n}.png"], "are not taken as splits"),
        (["a{n}/0.png", "a0/1.png"], "7 images have 6 different labels"),
        (["{kind}/images/{n}.png"], None),
        (["train/{n}.png", "bus/{n}.png"], None),
    ],
)
def test_doubtful_folders_are_warned_of(patterns, warning):
    for pattern in patterns:
        photos(f"data/{pattern}")
    assert warning in notes(read()) if warning else "labels_from" not in notes(read())


def test_a_table_beside_class_folders_is_pointed_out_unless_it_agrees():
    photos("data/{kind}/{n}.png")
    table("data/labels.csv", "id,code", "{n},the {kind}")
    assert labels(data := read()) == expected("data/{kind}/{n}.png") and "Warning" not in notes(data)
    write("data/labels.csv", "id,code\n0,a\n1,a\n2,a\n3,b\n4,b\n5,b\n")
    assert read().classes == ["box", "disc"] and "none of its columns matches their folders" in notes(read())
    assert read(labels_from="table").classes == read(label="code").classes == ["a", "b"]


def test_measurements_are_not_classes():
    photos("data/{n}.png", 7)
    path = table("data/t.csv", "image,label\n6.png,10.5", "{n}.png,1{n}.5")
    with pytest.raises(UserError, match=r"7 images have 6 different labels.*--config regress.*labels_from table"):
        read(table=path)
    assert len(read(table=path, labels_from="table").classes) == 6
    assert "--config regress" in notes(read(table=table(path, "image,label\n6.png,10", "{n}.png,1{n}")))
    write(path, "image,label\n" + "".join(f"{n}.png,{n % 2}.5\n" for n in range(7)))
    assert read(table=path).classes == ["0.5", "1.5"]


def test_missing_targets():
    photos("data/{n}.png", 4)
    text = "image,weight,length,split\n0.png,1,,train\n1.png,N/A,2,train\n2.png,3,4,train\n3.png,5,,val\n"
    options = {"kind": ImageTableDataModule, "table": write("t.csv", text), "target": "weight,length"}
    with pytest.raises(UserError, match=r"line 2, column 'length': the value is empty; --data\.missing_targets true"):
        read(**options)
    data = read(**options, missing_targets=True)
    assert data.dataset("train").targets.nan_to_num(-1).tolist() == [[1, -1], [-1, 2], [3, 4]]
    assert "'length' runs from 2 to 4 in training, and is missing for 1" in notes(data)
    assert "no validation image has a value for 'length'" in notes(data)
    data.save_split("split.csv")
    assert [row["length"] for row in rows_of("split.csv")] == ["", "2.0", "4.0", ""]
    assert read(**options | {"table": "split.csv"}, missing_targets=True).fingerprint() == data.fingerprint()
    for changed, message in [
        (text.replace("3,4", ","), "line 4, column 'weight': the value is empty\n"),
        (text.replace("3,4", "3,4 cm"), "'4 cm' is not a number"),
        (text.replace("3,4", "3,").replace("N/A,2", "2,"), "No training image has a value for 'length'"),
    ]:
        write("t.csv", changed)
        with pytest.raises(UserError, match=message):
            read(**options, missing_targets=True)


def named():
    photos("data/all/train/{kind}.{n}.png")
    photos("data/all/test/{kind}.{n}.png", 2)


@pytest.mark.parametrize(
    ("make", "flags", "input", "count"),
    [
        (kaggle, [], "data/sample_submission.csv", 8),
        (named, ["--data.labels_from=names"], "data/all/test", 2),
    ],
)
def test_each_verb_reads_the_layout_from_the_checkpoint(run, make, flags, input, count):
    make()
    run(*CLASSIFY, "--data.root=data", *flags, "--trainer.max_epochs=1", "--trainer.default_root_dir=run")
    last = "--ckpt_path=run/checkpoints/last.ckpt"
    run("fit", last, "--trainer.max_epochs=2")
    assert "val/loss" in run("validate", last).out and "test/loss" in run("test", last).out
    run("predict", last, "--input", input, "--output=p.csv")
    assert len(rows_of("p.csv")) == count


def test_a_new_root_with_its_own_table_is_pointed_out():
    hugging_face()
    old = table("old.csv", "image,size", "train/{n}.png,{n}")
    assert "the labels are those of" in notes(read(stage="validate", kind=ImageTableDataModule, table=old))


def test_an_onnx_file_is_no_checkpoint(run):
    write("model.onnx", "\x08\x08")
    assert "ONNX files are not taken here" in run("validate", "--ckpt_path=model.onnx", status=1).err
