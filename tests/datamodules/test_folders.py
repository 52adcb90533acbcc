import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

import lit_tasks
from datamodules import ImageFolderDataModule
from datamodules.sampling import Draw
from datamodules.vision import check
from lit_tasks import UserError
from tests.helpers import (
    CLASSIFY,
    FOLDERS,
    classifier,
    colour_folders,
    fitted,
    metrics,
    photo,
    rows_of,
    symlink,
    trainer,
)


def prepared(root, stage="fit", **options):
    data = ImageFolderDataModule(root, **options)
    data.setup(stage)
    return data


def sizes(data):
    return len(data.samples["train"]), len(data.samples["val"])


def notes(data):
    return "\n".join(data.findings.notes)


def test_val_missing_class():
    data = prepared(FOLDERS / "val-missing-class")
    assert data.classes == ["blue", "green", "red"] and data.dataset("val").targets.tolist() == [1, 1, 2, 2]
    assert "No validation images for 'blue'" in notes(data)


def test_val_unknown_class():
    with pytest.raises(UserError, match="'yellow' is absent from train"):
        prepared(FOLDERS / "val-unknown-class")
    data = prepared(FOLDERS / "val-unknown-class", skip_bad=True)
    assert sizes(data) == (9, 2) and "yellow" in data.findings.skipped[0]


def test_clutter():
    data = prepared(FOLDERS / "clutter")
    assert Counter(sample.label[0] for sample in data.samples["train"]) == {"blue": 3, "green": 4, "red": 3}
    assert sizes(data) == (10, 3) and "Warning" not in notes(data)


def test_damaged():
    with pytest.raises(UserError, match=r"train/red/cut.jpg is damaged.*\n.*val/blue/empty.jpg is unreadable"):
        prepared(FOLDERS / "damaged")
    assert sizes(prepared(FOLDERS / "damaged", skip_bad=True)) == (9, 3)


def test_empty_class():
    data = prepared(FOLDERS / "empty-class")
    assert len(data.classes) == 3 and "train/yellow has no images" in notes(data)


def test_numbered_valid():
    data = prepared(FOLDERS / "numbered-valid")
    assert data.classes == ["1", "10", "2"] and sizes(data) == (9, 3) and not data.split_was_made


def test_leak():
    data = prepared(FOLDERS / "leak")
    assert "val/red/copy.png is identical to train/red/0.png" in notes(data) and sizes(data) == (9, 4)
    assert sizes(prepared(FOLDERS / "leak", skip_bad=True)) == (8, 4)


def test_no_split_is_split_saved_and_can_be_given_back(run):
    run(*CLASSIFY, "--data.root", FOLDERS / "no-split", "--trainer.max_epochs", 1, "--trainer.default_root_dir", "run")
    rows = rows_of("run/split.csv")
    assert sorted(Counter((row["label"], row["split"]) for row in rows).values()) == [1, 1, 1, 4, 4, 4]
    again = prepared(None, table="run/split.csv", split_seed=5)
    assert [str(sample.path) for sample in again.samples["val"]] == [
        row["image"] for row in rows if row["split"] == "val"
    ]
    assert len({tuple(map(str, prepared(FOLDERS / "no-split", split_seed=s).samples["val"])) for s in range(4)}) > 1


def test_all_faults_come_in_one_go(capsys):
    shutil.copytree(FOLDERS / "leak", "data")
    Path("data/train/red/cut.jpg").write_bytes(b"\xff\xd8")
    photo(Path("data/train/loose.png"))
    photo(Path("data/val/yellow/0.png"), seed=1)
    symlink("data/val/red/gone.png", "nothing")
    with pytest.raises(UserError, match="4 problem") as refusal:
        prepared("data")
    assert all(name in str(refusal.value) for name in ("cut.jpg", "loose.png", "yellow", "gone.png"))
    assert "copy.png is identical" in capsys.readouterr().err


def test_the_check_is_remembered_until_a_file_changes(monkeypatch):
    colour_folders(Path("data"), 3)
    prepared("data")
    decoded, inspect = [], check._inspect
    monkeypatch.setattr(check, "_inspect", lambda path, **more: decoded.append(path.name) or inspect(path, **more))
    prepared("data")
    assert decoded == []
    Path("data/red/1.png").write_bytes(b"gone")
    with pytest.raises(UserError, match=r"red/1\.png"):
        prepared("data")
    assert decoded == ["1.png"]


def test_a_class_may_be_called_train_and_links_may_loop():
    for place, name in enumerate(["bus", "train", "bus", "train"]):
        photo(Path(f"data/{name}/{place}.png"), seed=place)
    symlink("data/bus/again", Path("data").absolute())
    data = prepared("data")
    assert data.classes == ["bus", "train"] and sizes(data) == (2, 2)


def test_with_only_train_and_test_validation_comes_from_train():
    colour_folders(Path("data/Train"), 5)
    colour_folders(Path("data/test"), 2, seed=1)
    assert sizes(prepared("data")) == (12, 3) and len(prepared("data", "test").samples["test"]) == 6


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.png"], "no class folders"),
        (["train/a.png", "val/b.png"], "no class folders"),
        (["training_set/cat/a.png", "test_set/cat/b.png"], "look like splits"),
        (["cat/a.png", "cat/b.png"], "at least two classes"),
        (["cat/a.png", "dog/b.png"], "cannot be split"),
        (["train/cat/a.png", "val/cat/b.png", "valid/cat/c.png"], "both val/ and valid/"),
        (["val/cat/a.png", "val/dog/b.png"], "no usable 'train' images"),
    ],
)
def test_layouts_that_cannot_train(files, message):
    for seed, name in enumerate(files):
        photo(Path("data") / name, seed=seed)
    with pytest.raises(UserError, match=message):
        prepared("data")


def test_validating_unsplit_data_never_scores_a_training_image(run):
    colour_folders(Path("data"), 5)
    run(*CLASSIFY, "--data.root", "data", "--trainer.max_epochs", 1, "--trainer.default_root_dir", "run")
    validate = ["validate", "--ckpt_path", "run/checkpoints/best.ckpt"]
    assert f"{metrics('run')['val/loss']:.6g}" in run(*validate).out
    photo(Path("data/red/new.png"), seed=77)
    assert "Scoring 4 of its 16" in run(*validate).err
    assert "Scoring 6 of its 6" in run(*validate, "--data.root", colour_folders(Path("other"), 2, seed=3)).err
    trainer().validate(lit_tasks.load(validate[-1]), data := ImageFolderDataModule("data", split_seed=3), verbose=False)
    held_out = {Path(row["image"]) for row in rows_of("run/split.csv") if row["split"] == "val"}
    assert {sample.path for sample in data.samples["val"]} == held_out | {Path("data/red/new.png").absolute()}


def test_evaluation_maps_classes_through_the_model(colours):
    task = fitted(classifier(mode="probe", classes=["red", "blue", "green"]), ImageFolderDataModule(colours))
    shutil.copytree(colours / "val/red", "only/val/red")
    assert trainer().validate(task, ImageFolderDataModule("only"), verbose=False)[0]["val/accuracy"] == 1
    photo(Path("only/val/pink/0.png"))
    with pytest.raises(UserError, match="'pink' is absent from the model"):
        trainer().validate(task, ImageFolderDataModule("only"))


def test_augmentation_is_seeded_per_sample_and_can_be_turned_off(colours):
    train = prepared(colours, jitter=0.3, hue=0.1, vertical_flip=True).dataset("train")
    draws = [Draw(0, 1, 0), Draw(0, 1, 0), Draw(0, 2, 0), Draw(0, 1, 1)]
    first, same, *others = (train[draw]["image"] for draw in draws)
    assert torch.equal(first, same) and not any(torch.equal(first, other) for other in others)
    plain = prepared(colours, flip=False, min_crop_area=1).dataset("train")
    assert torch.equal(plain[Draw(0, 1)]["image"], plain[0]["image"])
    assert prepared(colours, patch_size=96).dataset("train")[Draw(0, 0)]["image"].shape == (3, 96, 96)


def test_the_default_augmentation_keeps_size_and_colour(colours):
    train = prepared(colours).dataset("train")
    for epoch in range(10):
        image = train[Draw(0, epoch)]["image"]
        assert (
            image.shape == (3, 224, 224) and (image.float().mean((1, 2)) - torch.tensor([40, 60, 200])).abs().max() < 5
        )


def test_a_root_for_a_tables_classifier_is_its_images_or_other_class_folders(run, colours):
    rows = [f"{number}.png,{path.parent.name}\n" for number, path in enumerate(sorted(colours.glob("train/*/*")))]
    Path("photos").mkdir()
    for number, path in enumerate(sorted(colours.glob("train/*/*"))):
        shutil.copy(path, f"photos/{number}.png")
    Path("labels.csv").write_text("image,kind\n" + "".join(rows), encoding="utf-8")
    data = ["--data.table=labels.csv", "--data.root=photos", "--data.label=kind"]
    run(*CLASSIFY, *data, "--trainer.max_epochs=1", "--trainer.default_root_dir=run")
    Path("photos").rename("moved")
    validate = ["validate", "--ckpt_path=run/checkpoints/best.ckpt", "--output=scores.json"]
    assert "Scoring 3 of its 21" in run(*validate, "--data.root=moved").err
    assert "its class folders are read" in run(*validate, "--data.root", colours).err
