import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from lit_tasks import recipes
from tests.helpers import CLASSIFY, REGRESS, checkpoint, metrics, write

ONE_EPOCH = ["--trainer.max_epochs", 1]


def test_help_recipes_and_a_mistyped_verb(run):
    assert all(verb in run("--help").out for verb in ("fit", "validate", "test", "predict", "export", "import"))
    assert [line.split()[0] for line in run("recipes").out.splitlines()] == recipes.names()
    assert yaml.safe_load(run("recipes", "regress").out)["model"]["class_path"] == "lit_tasks.ImageRegressor"
    assert "Did you mean 'fit'" in run("fitt", status=2).err
    assert "Did you mean 'classify'" in run("recipes", "clasify", status=1).err


def test_help_lists_a_models_own_and_shared_options(run, capsys):
    with pytest.raises(SystemExit) as stop:
        run("fit", "--model.help", "lit_tasks.ImageClassifier")
    shown = capsys.readouterr().out
    assert stop.value.code == 0 and "label_smoothing" in shown and "The rank of the adapters" in shown


@pytest.mark.parametrize("name", ["lightning", "lit-tasks"])
def test_both_names_are_installed(name):
    script = shutil.which(name, path=Path(sys.executable).parent)
    assert "classify-jetson" in subprocess.run([script, "recipes"], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("recipe", [name for name in recipes.names() if name.startswith(("classify", "regress"))])
def test_every_image_recipe_trains(run, recipe, colours, levels):
    data = ["--data.table", levels] if recipe.startswith("regress") else ["--data.root", colours]
    offline = [
        "--model.pretrained",
        "false",
        "--model.backbone_weights",
        "null",
        "--model.backbone",
        "timm/test_resnet",
    ]
    run("fit", "--config", recipe, *data, *offline, *ONE_EPOCH, "--trainer.default_root_dir", "run")
    assert metrics("run")["epoch"] == 0 and metrics("run")["val/loss"] > 0


@pytest.mark.slow
def test_the_demos_learn(run):
    run("fit", "--config", "classify-demo", "--trainer.default_root_dir", "classify")
    run("fit", "--config", "regress-demo", "--trainer.default_root_dir", "regress")
    assert metrics("classify")["val/accuracy"] >= 0.9
    assert metrics("regress")["val/rmse"] < metrics("regress")["baseline/rmse"] / 3


def test_a_run_folder_holds_what_is_promised(classified):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    files = {path.relative_to(classified).as_posix() for path in classified.rglob("*")}
    assert {"config.yaml", "checkpoints/last.ckpt", "checkpoints/best.ckpt", "metrics.json", "report.html"} <= files
    assert all(isinstance(value, int | float) for value in metrics(classified).values())
    curve = EventAccumulator(str(classified / "tensorboard")).Reload().Scalars("val/loss")
    history = checkpoint(classified)["lit_tasks"]["history"]
    assert [point.value for point in curve] == pytest.approx([row["val/loss"] for row in history])


def test_runs_get_new_folders_and_never_overwrite(run, colours):
    fit = [*CLASSIFY, "--data.root", colours, *ONE_EPOCH]
    run(*fit)
    run(*fit)
    first, _ = sorted(Path("runs").iterdir())
    before = (first / "checkpoints/last.ckpt").read_bytes()
    assert "holds a run already" in run(*fit, "--trainer.default_root_dir", first, status=1).err
    assert (first / "checkpoints/last.ckpt").read_bytes() == before


def test_a_refused_run_leaves_its_folder_free(run, colours):
    run(*CLASSIFY, "--data.root", "nowhere", "--trainer.default_root_dir", "run", status=1)
    run(*CLASSIFY, "--data.root", "nowhere", status=1)
    assert not list(Path("runs").iterdir())
    run(*CLASSIFY, "--data.root", colours, *ONE_EPOCH, "--trainer.default_root_dir", "run")


def test_the_saved_config_repeats_the_run_from_any_folder(run, colours, monkeypatch):
    run(*CLASSIFY, "--data.root", os.path.relpath(colours), *ONE_EPOCH, "--trainer.default_root_dir", "first")
    monkeypatch.chdir("first")
    run("fit", "--config", "config.yaml", "--trainer.default_root_dir", "again")
    assert metrics("again") == metrics(".")


def test_configs_stack_and_their_callbacks_do_not_displace_ours(run, colours):
    own = "trainer:\n  callbacks: [{class_path: lightning.pytorch.callbacks.LearningRateMonitor}]\n  max_epochs: 1\n"
    write("own.yaml", own + f"model: {{lr: 2e-3}}\ndata: {{root: {json.dumps(str(colours))}}}\n")
    run(*CLASSIFY, "--config", "own.yaml", "--model.top_k", 2, "--trainer.default_root_dir", "run")
    saved = checkpoint("run", "best")["hyper_parameters"]
    assert (saved["lr"], saved["top_k"], saved["schedule"]) == (0.002, 2, "constant")


def test_any_text_survives_a_config(run, colours):
    shutil.copytree(colours, "café 照片 🍎")
    write("own.yaml", "data:\n  root: café 照片 🍎\n", "utf-16")
    run(*CLASSIFY, "--config", "own.yaml", "--trainer.fast_dev_run", "true")


def test_a_smoke_run_writes_nothing(run):
    run(*REGRESS, "--trainer.fast_dev_run", "true")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data.rot", "x"], "There is no option 'data.rot'. Did you mean 'root'?"),
        (["--trainer.max_epoch", "3"], "Did you mean 'max_epochs'?"),
        (["--model.lr", "fast"], "--model.lr is fast; it must be a number."),
        (["--model.lr", "-1"], "--model.lr is -1.0; it must be at least 0"),
        (["--model.mode", "all"], "choose one of 'auto', 'probe', 'finetune', 'lora'"),
        (["--model.backbone", "resnet19"], "Did you mean 'resnet18'?"),
        (["--model.backbone", "nobody/nothing"], "Could not load the backbone 'nobody/nothing'"),
        (["--data.batch_size", "0"], "--data.batch_size is 0"),
        (["--data.root", "nowhere"], "does not exist"),
        (["--trainer.max_time", "10m"], "DD:HH:MM:SS"),
        (["--trainer.precision", "bf16-true"], "bf16-mixed"),
        (["--data.batch_size", "1"], "Raise --data.batch_size"),
        (["--trainer.val_check_interval", "100"], "must be less than or equal to"),
        (["--trainer.accumulate_grad_batches", "0"], "must be at least 1"),
        (["--seed_everything", "-1"], "--seed_everything is -1"),
        (["--ckpt_path", "best"], "The checkpoint best does not exist"),
        (["--config_version", "2"], "Upgrade lit-tasks"),
    ],
)
def test_a_mistake_gets_a_short_message(run, flags, message):
    said = run(*CLASSIFY, *flags, status=1).err.partition("error: ")[2]
    assert message in said and len(said.splitlines()) <= 2


def test_scoring_needs_only_the_checkpoint(run, classified):
    best = classified / "checkpoints/best.ckpt"
    run("validate", "--ckpt_path", best, "--output", "scores.json")
    scores = json.loads(Path("scores.json").read_text(encoding="utf-8"))
    assert scores == pytest.approx({name: metrics(classified)[name] for name in scores})
    assert {"val/accuracy", "val/recall/red", "baseline/accuracy"} <= scores.keys()
    assert "could replace one" in run("validate", "--ckpt_path", best, "--output", best, status=1).err
    assert "test/accuracy" in run("test", "--ckpt_path", best).out
    assert [path.name for path in Path().iterdir()] == ["scores.json"]


def test_another_split_finds_its_images_where_the_first_did(run, levels):
    table = shutil.copy(levels, "table.csv")
    run(*REGRESS, "--data.table", table, "--data.root", levels.parent, *ONE_EPOCH, "--trainer.default_root_dir", "run")
    assert "test/rmse" in run("test", "--ckpt_path", "run/checkpoints/best.ckpt", "--data.test_table", table).out


@pytest.mark.slow
def test_the_users_modules_resolve_but_cannot_hide_ours(colours):
    write("callbacks.py", "raise SystemExit('the wrong callbacks')")
    write("mine.py", "import lightning\nclass Hello(lightning.Callback):\n  def on_fit_end(self, *a): print('hello')")
    script = shutil.which("lit-tasks", path=Path(sys.executable).parent)
    flags = ["--data.root", str(colours), "--trainer.max_epochs=1", "--trainer.callbacks+=mine.Hello"]
    result = subprocess.run([script, *CLASSIFY, *flags], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "hello\n"), result.stderr
    assert "Warning" not in result.stderr
