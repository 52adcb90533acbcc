"""The package as users get it: built into a wheel, installed away from the checkout, and run in an empty folder."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.helpers import REPOSITORY, metrics

PACKAGES = ("lit_tasks", "datamodules", "callbacks", "schedule_model")
DEMOS = ("classify", "regress", "codec", "voice", "voice-gpt")
# One process, since the imports cost more than the training.
RUN_DEMOS = f"""
import json, sys, cli
for demo in {DEMOS}:
    short = ["--trainer.max_epochs=1", "--trainer.limit_train_batches=4", "--trainer.default_root_dir", demo]
    assert cli.main(["fit", "--config", demo + "-demo", *short]) == 0
ours = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in {("cli", *PACKAGES)}]
print(json.dumps([module.__file__ for module in ours]))
"""
PLAN = "schedule plan --layers 32 --hidden_size 4096 --heads 32 --sequence_length 2048 --hardware a100-80gb"
PLAN += " --devices 16 --global_batch 64 --output timeline.html"


def output_of(*command):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", env=variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


def build(folder):
    """Build from a copy, so that no stale `build/` of the checkout's gets in."""
    for name in PACKAGES:
        shutil.copytree(REPOSITORY / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("cli.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, folder)
    sources = {path.relative_to(folder).as_posix() for path in folder.glob("*/**/*") if path.is_file()}
    output_of(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder / "dist", folder)
    (wheel,) = (folder / "dist").iterdir()
    return wheel, sources | {"cli.py"}


def install(wheel, folder):
    """Make an environment that borrows this one's dependencies, and return its folders."""
    venv.create(folder)
    paths = {name: Path(path) for name, path in sysconfig.get_paths("venv", {"base": str(folder)}).items()}
    # A path in a .pth file does not bring that folder's own .pth files, so the editable install stays out.
    borrowed = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    (paths["purelib"] / "borrowed.pth").write_text("\n".join(borrowed), encoding="utf-8")
    python = shutil.which("python", path=paths["scripts"])
    output_of(python, "-m", "pip", "install", "--no-deps", "--no-index", "--ignore-installed", wheel)
    return paths["scripts"], paths["purelib"]


@pytest.mark.slow
def test_every_demo_runs_from_the_wheel(tmp_path_factory, monkeypatch):
    wheel, sources = build(tmp_path_factory.mktemp("source"))
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == sources
    scripts, installed = install(wheel, tmp_path_factory.mktemp("environment"))
    monkeypatch.setenv("LIT_TASKS_CACHE", str(tmp_path_factory.mktemp("empty")))

    files = json.loads(output_of(shutil.which("python", path=scripts), "-c", RUN_DEMOS).splitlines()[-1])
    assert len(files) > 100 and all(Path(file).is_relative_to(installed) for file in files)
    assert all(metrics(demo)["step"] == 4 and Path(demo, "report.html").is_file() for demo in DEMOS)
    assert "fastest" in output_of(shutil.which("lightning", path=scripts), *PLAN.split())
    assert "<svg" in Path("timeline.html").read_text(encoding="utf-8")
    assert "voice-demo" in output_of(shutil.which("lit-tasks", path=scripts), "recipes")
