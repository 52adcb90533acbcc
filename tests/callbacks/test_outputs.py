"""The report and the predictions."""

import math
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.helpers import CLASSIFY, FOLDERS, FORMATS, REGRESS, colour_folders, metrics, photo, rows_of, write


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], []
        self.feed((Path(run) / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)

    def count(self, kind):
        return sum(source.startswith(f"data:image/{kind}") for source in self.sources)


def test_the_classification_report_shows_mistakes_and_keeps_names_as_text(run):
    colour_folders(Path("data/train"), 4), colour_folders(Path("data/val"), 2, seed=1)
    hostile = "=<script>$x$&"
    for split in ("train", "val"):
        Path(f"data/{split}/green").rename(f"data/{split}/{hostile}")
    Path("data/val/red/0.png").rename("data/val/blue/mislabelled.png")
    Path("data/val/red/<b>.png").touch()
    flags = ["--model.mode", "probe", "--data.skip_bad", "true", "--trainer.default_root_dir", "run"]
    run(*CLASSIFY, "--data.root", "data", *flags)
    page = Page("run")
    assert not {"script", "b", "link"} & page.tags and all(source.startswith("data:") for source in page.sources)
    assert (page.count("svg"), page.count("jpeg")) == (0, 2)  # no curve of one validation; a mistake and a suspect
    assert {hostile, "Confusion matrix", "val/blue/mislabelled.png", "is blue", "0.8333"} <= set(page.text)
    assert "val/red/<b>.png is unreadable: the file is empty" in page.text
    assert "val/top5_accuracy" not in page.text  # always perfect with three classes
    run("predict", "--ckpt_path", "run/checkpoints/best.ckpt", "--input", f"data/val/{hostile}")
    assert [row["label"] for row in rows_of("predictions.csv")] == ["'" + hostile] * 2


def test_the_regression_report(regressed):
    page = Page(regressed)
    held_out = sum(row["split"] == "val" for row in rows_of(regressed / "split.csv"))
    assert (page.count("svg"), page.count("jpeg")) == (3, held_out)
    assert {"Always the training mean", f"{metrics(regressed)['baseline/rmse']:.4g}", "val/r2"} <= set(page.text)
    pairs = [match for text in page.text if (match := re.fullmatch(r"level: said (.*), is (.*)", text))]
    errors = [abs(float(match[1]) - float(match[2])) for match in pairs]
    assert len(errors) == held_out and errors[0] == max(errors)


def test_many_classes_get_a_picture_in_place_of_the_table(run):
    for number in range(90):
        photo(Path(f"data/{number // 2}/{number}.png"), seed=number, size=(8, 8))
    run(*CLASSIFY, "--data.root", "data", "--trainer.max_epochs", 1, "--trainer.default_root_dir", "run")
    assert Page("run").count("svg") == 1 and "val/top5_accuracy" in Page("run").text


def test_predicting_on_every_format_reports_the_rest(run, classified):
    said = run(
        "predict", "--ckpt_path", classified / "checkpoints/best.ckpt", "--input", FORMATS, "--output", "a/b.csv"
    ).err
    rows = {Path(row["path"]).name: row for row in rows_of("a/b.csv")}
    columns = ["path", "label", "confidence", "p(blue)", "p(green)", "p(red)", "novelty", "unfamiliar"]
    assert len(rows) == 24 and list(rows["café 照片 (1).jpg"]) == columns
    assert rows["reference.png"]["confidence"] == rows["really-png.jpg"]["confidence"]
    assert all(name in said for name in ("truncated.jpg", "empty.jpg", "not-found-page.jpg")) and "._" not in said


def test_predictions_reproduce_the_accuracy_from_the_checkpoint_alone(run):
    shutil.copytree(FOLDERS / "val-missing-class", "data")
    run(*CLASSIFY, "--data.root", "data", "--trainer.max_epochs", 2, "--trainer.default_root_dir", "run")
    shutil.move("data/val", "val"), shutil.move("run/checkpoints/best.ckpt", "best.ckpt"), shutil.rmtree("data")
    run("predict", "--ckpt_path", "best.ckpt", "--input", "val")
    right = [row["label"] == Path(row["path"]).parent.name for row in rows_of("predictions.csv")]
    assert len(right) == 4 and sum(right) / 4 == metrics("run")["val/accuracy"]


def test_predictions_for_a_table_reproduce_the_rmse(run, regressed):
    run("predict", "--ckpt_path", regressed / "checkpoints/best.ckpt", "--input", regressed / "split.csv")
    pairs = zip(rows_of(regressed / "split.csv"), rows_of("predictions.csv"), strict=True)
    errors = [float(true["level"]) - float(said["level"]) for true, said in pairs if true["split"] == "val"]
    assert math.sqrt(sum(error**2 for error in errors) / len(errors)) == pytest.approx(
        metrics(regressed)["val/rmse"], rel=1e-4
    )


def test_multi_label_predictions_and_report(run, colours):
    tags = {"blue": "cold", "green": "cold;fresh", "red": ""}
    write("tags.csv", "image,tags\n" + "".join(f"{path},{tags[path.parent.name]}\n" for path in colours.rglob("*.png")))
    run(
        *CLASSIFY,
        "--data.table",
        "tags.csv",
        "--data.multi_label",
        "true",
        "--model.mode",
        "probe",
        "--trainer.default_root_dir",
        "run",
    )
    run("predict", "--ckpt_path", "run/checkpoints/best.ckpt", "--input", colours / "val")
    rows = rows_of("predictions.csv")
    assert list(rows[0]) == ["path", "label", "confidence", "p(cold)", "p(fresh)", "novelty", "unfamiliar"]
    assert (
        all(row["label"] == tags[Path(row["path"]).parent.name] for row in rows) and "False alarms" in Page("run").text
    )


def test_predict_refuses_what_would_lose_or_find_nothing(run, levels):
    run(*REGRESS, "--data.table", levels, "--trainer.max_epochs", 1, "--trainer.default_root_dir", "run")
    predict = ["predict", "--ckpt_path", "run/checkpoints/best.ckpt", "--input"]
    assert "is an input" in run(*predict, levels, "--output", levels, status=1).err
    assert "no readable image" in run(*predict, FORMATS / "empty.jpg", status=1).err
    assert "does not exist" in run(*predict, "nowhere", status=1).err
    assert not Path("predictions.csv").exists()
