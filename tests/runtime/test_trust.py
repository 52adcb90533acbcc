"""A checkpoint never runs a stranger's code, and using one downloads nothing."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

import lit_tasks
from tests.helpers import CLASSIFY, checkpoint, trainer, write
from tests.helpers import TINY as TINY_OPTIONS

SOURCE = """\
import pathlib, lightning, lit_tasks, datamodules
pathlib.Path("imported").touch()
class Mine(lit_tasks.ImageClassifier): pass
class Data(datamodules.ImageFolderDataModule): pass
class Call(lightning.Callback): pass
"""
LAST = "run/checkpoints/last.ckpt"
VERBS = [
    ["fit"],
    ["validate"],
    ["test"],
    ["predict", "--input=."],
    ["export", "--format=safetensors", "--output=model.safetensors"],
    ["encode", "--input=a.wav", "--output=a.ltc"],
    ["decode", "--input=a.ltc", "--output=a.wav"],
]


@pytest.fixture(autouse=True)
def module(isolated):
    write("stranger.py", SOURCE)
    yield
    forget()


def forget():
    """As in a new process."""
    sys.modules.pop("stranger", None)
    Path("imported").unlink(missing_ok=True)


def edit(classified, **entry):
    content = checkpoint(shutil.copytree(classified, "run"))
    content["lit_tasks"] |= entry
    torch.save(content, LAST)
    return content


@pytest.mark.parametrize("verb", VERBS, ids=lambda verb: verb[0])
def test_a_strangers_task_is_not_imported(run, classified, verb):
    edit(classified, class_path="stranger.Mine")
    assert "--trust_code" in run(*verb, "--ckpt_path", LAST, status=1).err
    assert not Path("imported").exists()


def test_load_imports_nothing(classified, monkeypatch):
    edit(classified, class_path="stranger.Mine")
    monkeypatch.syspath_prepend(".")
    with pytest.raises(lit_tasks.UserError, match="Import the module"):
        lit_tasks.load(LAST)
    assert not Path("imported").exists()


def test_a_strangers_data_module_needs_trust_or_a_replacement(run, classified, colours):
    edit(classified, data_class_path="stranger.Data")
    assert "--trust_code" in run("validate", "--ckpt_path", LAST, status=1).err
    run("validate", "--ckpt_path", LAST, "--data=datamodules.ImageFolderDataModule", "--data.root", colours)
    assert not Path("imported").exists()
    run("validate", "--ckpt_path", LAST, "--trust_code")
    assert Path("imported").exists()


@pytest.mark.parametrize("named", [[{"class_path": "stranger.Call"}], ["stranger.Call"], "stranger.Call"])
def test_the_config_beside_a_checkpoint_is_no_more_trusted(run, classified, named):
    edit(classified)
    settings = yaml.safe_load(Path("run/config.yaml").read_text(encoding="utf-8"))
    settings["trainer"]["callbacks"] = named
    write("run/config.yaml", yaml.safe_dump(settings))
    assert "--trust_code" in run("fit", "--ckpt_path", LAST, status=1).err
    assert not Path("imported").exists()


def test_trust_holds_for_one_command_and_no_config_gives_it(run, classified):
    edit(classified, class_path="stranger.Mine")
    assert run("validate", "--ckpt_path", LAST, "--trust_code").out.startswith("val/")
    forget()
    run("validate", "--ckpt_path", LAST, status=1)
    run("validate", "--ckpt_path", LAST, "--config", write("trust.yaml", "trust_code: true"), status=1)
    assert not Path("imported").exists()


def test_ones_own_fit_is_remembered_for_that_file_alone(run, colours, monkeypatch):
    own = ["--model=stranger.Mine", "--data.root", colours, "--trainer.callbacks+=stranger.Call"]
    run(*CLASSIFY, *own, "--trainer.max_epochs=1", "--trainer.default_root_dir=run")
    for verb in (["validate"], ["fit", "--trainer.max_epochs=2"], VERBS[4]):
        forget()
        run(*verb, "--ckpt_path", LAST)

    forget()
    monkeypatch.chdir(write("download/stranger.py", SOURCE).parent)
    assert "--trust_code" in run("validate", "--ckpt_path", f"../{LAST}", status=1).err
    assert not Path("imported").exists()


def test_a_fit_in_python_is_remembered_too(run, colours, monkeypatch):
    with monkeypatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        import stranger

        loop = trainer(max_epochs=1)
        loop.fit(stranger.Mine(**TINY_OPTIONS), stranger.Data(colours))
        loop.save_checkpoint("mine.ckpt")
    forget()
    assert run("validate", "--ckpt_path=mine.ckpt").out.startswith("val/")


def test_a_notebooks_class_is_named_as_such(run, classified):
    edit(classified, class_path="__main__.Mine")
    assert "notebook" in run("validate", "--ckpt_path", LAST, "--trust_code", status=1).err
