import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import cli
from tests.helpers import CLASSIFY, REGRESS, brightness_table, colour_folders


def pytest_configure(config):
    if not config.option.markexpr.startswith("gpu"):  # the expected figures are a CPU's
        os.environ.update(CUDA_VISIBLE_DEVICES="-1", PL_TRAINER_ACCELERATOR="cpu")
    if config.option.markexpr != "real":
        os.environ["HF_HUB_OFFLINE"] = "1"
        # Tiny networks gain nothing from threads, and the tests run side by side.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["LIT_TASKS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Run in an empty folder, and undo what seeding and launching leave in the environment."""
    monkeypatch.chdir(tmp_path)
    before = {name: value for name, value in os.environ.items() if name != "PL_GLOBAL_SEED"}
    yield
    os.environ.clear()
    os.environ.update(before)
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def run(capsys):
    """Run the real command in this process, and check its exit status."""

    def command(*arguments, status=0):
        capsys.readouterr()
        returned = cli.main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert returned == status, err
        return SimpleNamespace(out=out, err=err)

    return command


@pytest.fixture(scope="session")
def real_data():
    assert "LIT_TASKS_DATA" in os.environ, "set LIT_TASKS_DATA to the folder that docs/development.md describes"
    return Path(os.environ["LIT_TASKS_DATA"])


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Class folders with 21 training, 9 validation and 6 test photos."""
    root = tmp_path_factory.mktemp("colours")
    for seed, (split, count) in enumerate({"train": 7, "val": 3, "test": 2}.items()):
        colour_folders(root / split, count, seed)
    return root


@pytest.fixture(scope="session")
def levels(tmp_path_factory):
    return brightness_table(tmp_path_factory.mktemp("levels"))


@pytest.fixture(scope="session")
def classified(tmp_path_factory, colours, cache):
    """A finished classification run, which tests must not change."""
    folder = tmp_path_factory.mktemp("classified")
    options = ["--data.root", colours, "--data.batch_size", 4, "--trainer.max_epochs", 3]
    assert cli.main([*CLASSIFY, *map(str, options), f"--trainer.default_root_dir={folder}"]) == 0
    return folder


@pytest.fixture(scope="session")
def regressed(tmp_path_factory, levels, cache):
    """A finished regression run of five epochs that kept every second one, which tests must not change."""
    folder = tmp_path_factory.mktemp("regressed")
    options = ["--data.table", levels, "--data.batch_size", 4, "--trainer.max_epochs", 5]
    options += ["--checkpoints.keep_every_n_epochs", 2]
    assert cli.main([*REGRESS, *map(str, options), f"--trainer.default_root_dir={folder}"]) == 0
    return folder
