"""No verb destroys a file."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.helpers import (
    AUDIO,
    COMMAND,
    REGRESS,
    REPOSITORY,
    brightness_table,
    needs_posix,
    photo,
    rows_of,
    symlink,
    write,
)
from tests.stored.test_formats import FILES

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs links and pipes")

CLASSIFIER, CODEC = (f"--ckpt_path={name}/checkpoints/last.ckpt" for name in ("classify", "codec"))
# Each command, and a name for its output.
VERBS = {
    "validate": (["validate", CLASSIFIER], "out.json"),
    "predict": (["predict", CLASSIFIER, "--input=photo.png"], "out.csv"),
    "export": (["export", CLASSIFIER, "--format=safetensors"], "out.safetensors"),
    "export-voice": (["export", "--ckpt_path=voice/checkpoints/last.ckpt", "--format=gpt-sovits"], "out.pth"),
    "encode": (["encode", CODEC, "--input=speech.wav"], "out.ltc"),
    "predict-audio": (["predict", CODEC, "--input=speech.wav"], "out.wav"),
    "simulate": (
        ["schedule", "simulate", "--schedule=1f1b", "--ranks=2", "--microbatches=2", "--forward=1", "--backward=2"],
        "out.json",
    ),
}
each_verb = pytest.mark.parametrize(("command", "output"), VERBS.values(), ids=VERBS)


@pytest.fixture(autouse=True)
def files(isolated):
    shutil.copytree(FILES, ".", dirs_exist_ok=True)
    shutil.copy(AUDIO / "plain_16k.wav", "speech.wav")
    photo(Path("photo.png"))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@each_verb
def test_only_the_verbs_own_results_are_replaced(run, command, output):
    run(*command, "--output", output)
    run(*command, "--output", output)
    write(output, "id,result\n1,a year of work\n")
    before = contents()
    assert output in run(*command, "--output", output, status=1).err
    assert contents() == before


@each_verb
@pytest.mark.parametrize(
    "target", ["classify/checkpoints/last.ckpt", "classify/config.yaml", "photo.png", "speech.wav"]
)
def test_inputs_and_a_runs_files_are_spared_behind_a_link(run, command, output, target):
    symlink(output, target)
    before = contents()
    assert "--output" in run(*command, "--output", output, status=1).err
    assert contents() == before


@each_verb
@needs_posix
def test_a_link_and_a_pipe_are_written_through(run, command, output):
    link, real = Path(output), Path("elsewhere", output)
    real.parent.mkdir()
    symlink(link, real)
    run(*command, "--output", output)
    assert link.is_symlink() and real.stat().st_size

    link.unlink()
    os.mkfifo(link)
    received = []
    reader = threading.Thread(target=lambda: received.append(link.read_bytes()), daemon=True)
    reader.start()
    run(*command, "--output", output)
    reader.join(10)
    assert link.is_fifo() and len(received[0]) == real.stat().st_size


@pytest.mark.parametrize(
    "verb", ["simulate", *(pytest.param(v, marks=pytest.mark.slow) for v in ("encode", "validate"))]
)
@needs_posix
def test_standard_output_holds_the_file_alone(run, verb):
    command, output = VERBS[verb]
    run(*command, "--output", output)
    symlink(f"piped-{output}", "/dev/stdout")
    result = subprocess.run([*COMMAND, *command, f"--output=piped-{output}"], capture_output=True, check=True)
    assert result.stdout == Path(output).read_bytes()


@each_verb
def test_a_link_to_itself_gets_a_message(run, command, output):
    symlink(output, output)
    assert output in run(*command, "--output", output, status=1).err


def test_scores_and_the_split_spare_the_table(run):
    table = brightness_table(Path("data")).rename("data/split.csv")
    before = table.read_bytes()
    assert "is an input" in run(*REGRESS, "--data.table", table, "--trainer.default_root_dir=data", status=1).err
    run(*REGRESS, "--data.table", table, "--trainer.default_root_dir=run", "--trainer.max_epochs=1")
    assert "is an input" in run("validate", "--ckpt_path=run/checkpoints/last.ckpt", "--output", table, status=1).err
    assert table.read_bytes() == before


@needs_posix
def test_any_name_is_one_row(run):
    names = sorted(["a\rb.png", "c\nd.png", 'e,"f.png'])
    for name in names:
        photo(Path("odd", name))
    run("predict", CLASSIFIER, "--input=odd")
    assert sorted(Path(row["path"]).name for row in rows_of("predictions.csv")) == names


@needs_posix
def test_a_stopped_write_leaves_no_partial_file():
    script = "import signal\nfrom lit_tasks.files import replacing\nwith replacing('photo.png') as file:\n"
    script += "    file.write(b'half')\n    signal.raise_signal(signal.SIGTERM)\n"
    before = contents()
    result = subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(REPOSITORY)})
    assert result.returncode == -signal.SIGTERM and contents() == before
