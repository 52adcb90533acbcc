"""Each page's commands and Python, run in order on stand-ins."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import ranks
from tests.helpers import write
from tests.manual import pages, stand_ins

pytestmark = pytest.mark.slow

LAUNCHERS = {"torchrun": "torchrun", "srun": "slurm"}
ON_CPU = "--trainer.accelerator=cpu"
# What makes a recipe or a verb small enough. It comes after the documented flags, so those are parsed all the same.
SMALLER = {
    "classify-jetson": ["--model.pretrained=false", "--model.backbone_weights=null", "--model.image_size=32"],
    "codec-small": ["--data.batch_size=36"],  # enough to start the codebooks in two steps
    "codec": [*stand_ins.NARROW_CODEC, *stand_ins.FEW_CLIPS],
    "codec-mimi": stand_ins.FEW_CLIPS,
    "encodec-24k-240d": [*stand_ins.NARROW_CODEC, *stand_ins.FEW_CLIPS, "--model.bandwidths=null"],
    "voice-v4": ["--model.size=tiny", "--model.val_draws=1", "--model.sample_steps=2"],
    "schedule profile": ["--threads=1", "--rounds=1"],
    "schedule verify": ["--steps=1"],
}


def examples(page):
    """Return the words of each of our commands, and the source of each Python block."""
    found = []
    for language, block in pages.blocks(page):
        if language == "python":
            found.append(block)
        elif language == "sh":
            found += [words for words in pages.commands(block) if "lightning" in words]
    return found


def value_of(flag, words):
    return words[words.index(flag) + 1] if flag in words else None


def shortened(words):
    if words[0] == "fit":
        steps = 4 if "--ckpt_path" in words else 2
        return [*words, *SMALLER.get(value_of("--config", words), ()), f"--trainer.max_steps={steps}"]
    if words[0] == "schedule" and "--profile" in words:
        return [*words, "--schedule=1f1b"]
    return [*words, *SMALLER.get(" ".join(words[:2]), ())]


def run_command(line, run):
    """Several ranks, however many the page asks for, are two forked ones."""
    words = line[line.index("lightning") + 1 :]
    if line[0] in LAUNCHERS:
        ranks.command(*shortened(words), ON_CPU, launcher=LAUNCHERS[line[0]])
    elif words[:2] in (["schedule", "profile"], ["schedule", "verify"]):
        ranks.command(*shortened(words))
    elif value_of("--trainer.num_nodes", words):
        ranks.command(*shortened(words), ON_CPU, "--trainer.devices=1", "--trainer.num_nodes=2", launcher="nodes")
    elif value_of("--trainer.devices", words) not in (None, "1"):
        ranks.command(*shortened(words), ON_CPU, "--trainer.devices=2")
    else:
        run(*shortened(words))


def run_python(source):
    if 'default_root_dir="RUN"' in source:
        shutil.rmtree("RUN", ignore_errors=True)  # another way to make the run, not a next step
    if "__main__" in source:
        result = subprocess.run([sys.executable, write("script.py", source)], capture_output=True, encoding="utf-8")
        assert result.returncode == 0, result.stderr
    else:
        exec(source, {"__name__": "example"})


@pytest.fixture(scope="session")
def stage(tmp_path_factory, cache):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("stage")):
        stand_ins.make_all()
    return folder


@pytest.mark.parametrize("page", [page for page in pages.PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run(page, stage, run):
    shutil.copytree(stage, ".", dirs_exist_ok=True)
    first_use = next((str(example) for example in examples(page) if "RUN" in str(example)), "")
    if "RUN/" in first_use and "default_root_dir" not in first_use:
        Path("FINISHED").rename("RUN")  # the page is about a run that the reader has already
    for example in examples(page):
        if isinstance(example, str):
            run_python(example)
        else:
            run_command(example, run)
            assert Path(value_of("--output", example) or ".").exists(), example
