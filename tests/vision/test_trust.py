"""What a run says about its data and its score."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchmetrics.functional import classification

import lit_tasks
from datamodules import ImageFolderDataModule, ImageTableDataModule
from datamodules.vision.sample import Sample
from datamodules.vision.splits import make_split
from lit_tasks import UserError
from lit_tasks.vision.decisions import Decision, auroc_ratio
from lit_tasks.vision.linear_head import make_folds
from lit_tasks.vision.similarity import look_alike_groups, near_copies
from lit_tasks.vision.uncertainty import Ratio, conformal_bound, error_bars
from tests.helpers import (
    CLASSIFY,
    REGRESS,
    brightness_table,
    checkpoint,
    classifier,
    colour_folders,
    differing,
    fitted,
    metrics,
    photo,
    regressor,
    rows_of,
    write,
)

PROBE = ["--model.mode", "probe", "--trainer.default_root_dir", "run"]
quick = settings(max_examples=25, deadline=None, derandomize=True)


def report(name="report.html"):
    return Path("run", name).read_text(encoding="utf-8")


def scene(path, seed, shake=0):
    """A smooth random picture. Shots of one scene differ by a small shift."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    wide = Image.fromarray(coarse).resize((80, 80), Image.Resampling.BICUBIC)
    wide.crop((shake, shake, shake + 64, shake + 64)).save(path)
    return path


def test_a_made_split_keeps_the_shots_of_a_scene_together():
    for place, name in enumerate("ab"):
        for number in range(40):
            scene(f"data/{name}/{number // 4}-{number % 4}.png", [place, number // 4], 2 * (number % 4))
    data = ImageFolderDataModule("data")
    data.setup("fit")
    train, val = ({sample.name.partition("-")[0] for sample in data.samples[split]} for split in ("train", "val"))
    assert 12 <= len(data.samples["val"]) <= 20 and not train & val and not data.near_copies


def test_a_made_split_is_not_topped_up_with_the_photos_that_are_like_no_other():
    sizes = [8] * 6 + [1] * 12
    samples = [
        Sample("", "", ("a",), digest=f"{c} {n}", cluster=c) for c, size in enumerate(sizes) for n in range(size)
    ]
    shares = []
    for seed in range(200):
        make_split(samples, 0.2, seed, True)
        shares.append([np.mean([sample.split == "val" for sample in some]) for some in (samples, samples[-12:])])
    of_all, of_odd = np.mean(shares, 0)
    assert of_all == pytest.approx(0.2, abs=0.03) and of_odd < 1.5 * of_all


def test_a_run_resumes_with_the_split_that_it_began_with(run, monkeypatch):
    table = brightness_table(Path("levels"))
    with monkeypatch.context() as first_release:  # which kept no look-alikes together
        first_release.setattr("datamodules.vision.look_alikes.look_alike_groups", lambda _: [])
        run(*REGRESS, "--data.table", table, "--trainer.max_epochs", 1, "--trainer.default_root_dir", "run")
    before, resume = rows_of("run/split.csv"), ["fit", "--ckpt_path", "run/checkpoints/last.ckpt"]
    assert "data differs" in run(*resume, "--data.split_seed", 1, status=1).err
    assert "its own split" in run(*resume, "--trainer.max_epochs", 2).err and rows_of("run/split.csv") == before
    photo(Path("levels/photos/0.png"), seed=99)
    assert "data differs" in run(*resume, "--trainer.max_epochs", 3, status=1).err


def test_near_copies_across_the_users_splits_are_named(run):
    for place, (split, count) in enumerate({"train": 8, "val": 2, "test": 2}.items()):
        for number in range(2 * count):
            scene(f"data/{split}/{'ab'[number % 2]}/{number}.png", [place, number])
    Image.open("data/train/a/0.png").resize((48, 40)).save("data/val/a/smaller.jpg", quality=70)
    ImageOps.mirror(Image.open("data/train/b/1.png")).save("data/test/b/mirrored.png")
    write("data/test/a/broken.png", "not for `fit` to judge")
    said = run(*CLASSIFY, "--data.root", "data", *PROBE).err
    assert "val/a/smaller.jpg of train/a/0.png" in said and "test/b/mirrored.png of train/b/1.png" in said
    rows = [row for row in rows_of("run/suspects.csv") if row["problem"] == "near-copy"]
    pairs = {(Path(row["path"]).name, Path(row["suggested"]).name) for row in rows}
    assert pairs == {("smaller.jpg", "0.png"), ("mirrored.png", "1.png")} and "Near-copies across" in report()

    said = run("test", "--ckpt_path", "run/checkpoints/best.ckpt", "--data.skip_bad", "true").err
    page = report("test-report.html")
    assert "mirrored.png" in said and "smaller.jpg" not in said
    assert all(text in page for text in ("test/accuracy", "95% interval", "Confusion matrix", "mirrored.png"))


@pytest.mark.parametrize("blocks", [False, True])
def test_wrong_labels_are_the_suspects(run, monkeypatch, blocks):
    if blocks:
        monkeypatch.setattr("lit_tasks.vision.suspects._MOST_ROWS_TO_CHOOSE_ON", 40)
    colour_folders(Path("data/train"), 16), colour_folders(Path("data/val"), 4, seed=1)
    shutil.move("data/train/red/0.png", "data/train/blue/red.png")
    shutil.move("data/val/green/0.png", "data/val/red/green.png")
    assert "2 label(s) may be wrong" in run(*CLASSIFY, "--data.root", "data", *PROBE).err
    rows = rows_of("run/suspects.csv")
    assert {(Path(row["path"]).name, row["problem"], row["label"], row["suggested"]) for row in rows} == {
        ("red.png", "label", "blue", "red"),
        ("green.png", "label", "red", "green"),
    }
    assert float(rows[0]["score"]) >= float(rows[1]["score"]) and "looks like green" in report()


def test_a_wrong_value_is_a_suspect(run):
    table = brightness_table(Path("levels"), 60)
    write(table, table.read_text(encoding="utf-8").replace("photos/0.png,40.0", "photos/0.png,200"))
    run(*REGRESS, "--data.table", table, *PROBE)
    first = rows_of("run/suspects.csv")[0]
    assert (Path(first["path"]).name, first["label"]) == ("0.png", "200") and float(first["suggested"]) < 80


def test_a_model_that_only_guesses_says_so_and_blames_no_label(run):
    for number in range(40):
        photo(Path(f"data/{'flawed' if number < 4 else 'sound'}/{number}.png"), seed=number)
    said = run(*CLASSIFY, "--data.root", "data", *PROBE).err
    for words in ("does not beat the baseline", "misses the rare class", "--model.balance_classes true"):
        assert words in said and words in report()
    assert not rows_of("run/suspects.csv") and "val/auroc/flawed" in metrics("run")


def test_a_good_binary_run_has_a_threshold_and_no_warning(run):
    for seed, split in enumerate(("train", "val", "test")):
        shutil.rmtree(colour_folders(Path("data", split), 12, seed) / "green")
    assert "Warning" not in run(*CLASSIFY, "--data.root", "data", *PROBE).err
    scores = metrics("run")
    assert scores["val/auroc"] == scores["val/recall_at_threshold/red"] == 1 and "Precision and recall" in report()
    assert scores["val/accuracy_low"] == pytest.approx(24 / (24 + 1.96**2))  # Wilson's, at no mistakes
    tested = run("test", "--ckpt_path", "run/checkpoints/best.ckpt").out
    assert f"{scores['val/threshold/red']:.6g}" in next(line for line in tested.splitlines() if "/threshold" in line)


@pytest.mark.parametrize("mode", ["probe", "finetune"])
def test_an_odd_photo_is_unfamiliar(colours, mode):
    task = fitted(classifier(mode=mode), ImageFolderDataModule(colours), 2)
    known, odd = task.predict([colours / "train/red/0.png", scene("odd.png", 0)])
    assert known["novelty"] == pytest.approx(0, abs=1e-4) and (known["unfamiliar"], odd["unfamiliar"]) == (0, 1)


@pytest.mark.parametrize("log_targets", [False, True])
def test_intervals_cover_nine_new_photos_in_ten(log_targets):
    random = np.random.default_rng(0)
    for name, count in {"train": 60, "val": 150, "new": 300}.items():
        lines = ["image,level"]
        for number, level in enumerate(random.uniform(60, 200, count)):
            path = photo(Path(f"{name}/{number}.png"), (level,) * 3, [count, number], (16, 16))
            lines.append(f"{path},{level + random.normal(0, 10)}")
        write(f"{name}.csv", "\n".join(lines))
    data = ImageTableDataModule("train.csv", val_table="val.csv", batch_size=64)
    task, rows = fitted(regressor(mode="probe", log_targets=log_targets), data), rows_of("new.csv")
    said = task.predict([row["image"] for row in rows])
    inside = [a["level_low"] <= float(b["level"]) <= a["level_high"] for a, b in zip(said, rows, strict=True)]
    assert 0.85 <= np.mean(inside) <= 0.95 and said[0]["level_low"] < said[0]["level"] < said[0]["level_high"]


def test_the_calibration_is_that_of_the_weights_in_hand(run, levels):
    flags = ["--model.mode", "lora", "--model.lr", 0.02, "--data.batch_size", 4, "--trainer.max_epochs", 2]
    run(*REGRESS, "--data.table", levels, *flags, "--trainer.default_root_dir", "run")
    task = fitted(regressor(mode="lora", lr=0.02), ImageTableDataModule(levels, batch_size=4), 2)
    assert task.best["scores"]["epoch"] == 0
    for each in (task, *(lit_tasks.load(f"run/checkpoints/{name}.ckpt") for name in ("best", "last"))):
        seen = next(row["image"] for row in rows_of("run/split.csv") if row["split"] == "train")
        assert each.predict(seen)["novelty"] == pytest.approx(0, abs=1e-4)


def test_training_on_all_photos(run, colours):
    colour_folders(Path("one-shot"), 1)
    assert "--data.train_on_all true" in run(*CLASSIFY, "--data.root", "one-shot", *PROBE, status=1).err
    assert "last.ckpt" in run(*CLASSIFY, "--data.root", "one-shot", "--data.train_on_all", "true", *PROBE).err
    said = lit_tasks.load("run/checkpoints/last.ckpt").predict(colours / "val/red/0.png")
    assert said["label"] == "red" and "unfamiliar" not in said and not Path("run/metrics.json").exists()
    assert "trained on all" in run("validate", "--ckpt_path", "run/checkpoints/last.ckpt", status=1).err

    flags = ["--data.train_on_all", "true", "--trainer.max_epochs", 2, "--trainer.default_root_dir", "all"]
    assert "30 training and 0 validation" in run(*CLASSIFY, "--data.root", colours, *flags).err
    assert len(checkpoint("all")["lit_tasks"]["calibration"]["reference"]) == 30
    assert "test/accuracy" in run("test", "--ckpt_path", "all/checkpoints/last.ckpt").out
    assert "trained on" in run("validate", "--ckpt_path", "all/checkpoints/last.ckpt").err


@pytest.mark.parametrize("mode", ["probe", "lora"])
def test_missing_targets_are_learnt_from_the_cells_that_are_filled(run, levels, mode):
    lines = [f"{row['image']},{row['level']},{-float(row['level'])}" for row in rows_of(levels)]
    gaps = [line if place % 3 else line.rpartition(",")[0] + "," for place, line in enumerate(lines)]
    write("gaps.csv", "\n".join(["image,up,down", *gaps]))
    data = ["--data.table", "gaps.csv", "--data.root", levels.parent, "--data.target", "up,down"]
    flags = ["--data.missing_targets", "true", "--model.mode", mode, "--trainer.max_epochs", 2]
    run(*REGRESS, *data, *flags, "--trainer.default_root_dir", "run")
    task = lit_tasks.load("run/checkpoints/best.ckpt")
    held_out = [row for row in rows_of("run/split.csv") if row["split"] == "val" and row["down"]]
    errors = [task.predict(row["image"])["down"] - float(row["down"]) for row in held_out]
    scores = metrics("run")
    assert scores["val/rmse/down"] == pytest.approx(np.sqrt(np.mean(np.square(errors))), rel=1e-3)
    assert task.predict(photo(Path("grey.png"), (120,) * 3, 99))["down"] == pytest.approx(-120, rel=0.1)


def test_dim_16_bit_images_are_refused_until_their_range_is_given(run):
    for number in range(12):
        path = Path(f"data/{'dark' if number % 2 else 'light'}/{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(number).integers(0, 40, (32, 32))
        Image.fromarray((noise + (0 if number % 2 else 80)).astype(np.uint16)).save(path)
    assert "--model.white_level 127" in run(*CLASSIFY, "--data.root", "data", *PROBE, status=1).err
    run(*CLASSIFY, "--data.root", "data", "--model.white_level", 127, *PROBE)
    task = lit_tasks.load("run/checkpoints/best.ckpt")
    assert metrics("run")["val/accuracy"] == 1 and task.preprocessing("data/light/0.png").float().mean() > 190


def test_a_few_blank_images_are_named_and_mostly_blank_ones_refused():
    colour_folders(Path("data"), 3)
    Image.new("RGBA", (8, 8)).save("data/red/clear.png")
    data = ImageFolderDataModule("data")
    data.setup("fit")
    assert any("all black or all white: 'red/clear.png'" in note for note in data.findings.notes)
    for path in Path("data").glob("*/[01].png"):
        Image.new("L", (8, 8), 1).save(path)
    with pytest.raises(UserError, match="7 of 10 images decode as all black"):
        data.setup("fit")


def test_a_run_that_is_resumed_before_its_first_validation_has_the_same_suspects(run):
    colour_folders(Path("data/train"), 16), colour_folders(Path("data/val"), 2, seed=1)
    shutil.move("data/train/red/0.png", "data/train/blue/red.png")
    run(*CLASSIFY, "--data.root", "data", *PROBE)
    run(*CLASSIFY, "--data.root", "data", *PROBE[:2], "--trainer.max_steps", 2, "--trainer.default_root_dir", "cut")
    run("fit", "--ckpt_path", "cut/checkpoints/last.ckpt", "--trainer.max_steps", -1)
    assert rows_of("cut/suspects.csv") == rows_of("run/suspects.csv") != []
    assert not differing(checkpoint("cut")["state_dict"], checkpoint("run")["state_dict"])
    assert not checkpoint("run", "best")["lit_tasks"]["features"]


@quick
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9)), min_size=1, max_size=60))
def test_a_fold_never_parts_a_group_or_holds_out_a_classes_only_one(rows):
    strata, groups = torch.tensor(rows).T
    folds = make_folds(strata, groups)
    for group in groups.unique():
        assert len(folds[(groups == group) & (folds >= 0)].unique()) <= 1
    for stratum in strata.unique():
        assert (folds[strata == stratum] < 0).all() == (len(groups[strata == stratum].unique()) == 1)


def test_copies_and_clusters_are_found_across_many_leaves():
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(4000, 40, generator=generator)
    assert not near_copies(points) and not list(look_alike_groups(points.view(25, 6400)))
    points[-50:] = points[:50] + 0.1 * torch.randn(50, 40, generator=generator)
    assert set(near_copies(points)) == {(place, 3950 + place) for place in range(50)}


@quick
@given(st.lists(st.tuples(st.integers(-4, 4), st.booleans()), max_size=30))
def test_decisions_are_scored_as_torchmetrics_does(rows):
    logits, truth = map(torch.tensor, zip(*rows, (0, True), (1, False), strict=True))
    decision, chances = Decision(logits.double(), truth), logits.sigmoid()
    assert decision.auroc() == pytest.approx(float(classification.binary_auroc(chances, truth.long())), abs=1e-6)
    assert float(auroc_ratio([decision]).score()) == pytest.approx(decision.auroc())
    assert decision.average_precision() == pytest.approx(classification.binary_average_precision(chances, truth.long()))
    scores = [classification.binary_f1_score(logits >= cut, truth) for cut in range(-4, 5)]
    assert classification.binary_f1_score(chances >= decision.best_threshold(), truth) == pytest.approx(max(scores))


def test_an_error_bar_counts_look_alikes_as_one():
    right = (torch.arange(400) < 320)[:, None]
    ratios = {"accuracy": Ratio(right, torch.ones_like(right))}
    alone, grouped = (error_bars(ratios, groups) for groups in (torch.full((400,), -1), torch.arange(400) // 10))
    assert [alone["accuracy_low"], alone["accuracy_high"]] == pytest.approx([0.76, 0.84], abs=0.006)
    assert [grouped["accuracy_low"], grouped["accuracy_high"]] == pytest.approx([0.675, 0.925], abs=0.03)


def test_a_conformal_bound_needs_enough_values():
    assert [conformal_bound(torch.arange(1.0, end), 0.9) for end in (20, 10)] == pytest.approx([18, 9], abs=0.02)
    assert conformal_bound(torch.arange(8.0), 0.9) is None
