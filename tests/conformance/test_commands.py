"""The habits that go through our command, on every task."""

import json
import uuid
from pathlib import Path

import fsspec
import pytest

import lit_tasks
from tests.conformance.workloads import STEPS
from tests.helpers import checkpoint, differing, metrics, write

BEST = "run/checkpoints/best.ckpt"


def fit(run, workload, *flags, folder="run", **options):
    return run("fit", "--config", workload.config(**options), "--trainer.default_root_dir", folder, *flags)


def exported(run, workload, path):
    format, output = (
        ("gpt-sovits", "gpt.ckpt") if workload.name == "voice-gpt" else ("safetensors", "model.safetensors")
    )
    assert output in run("export", "--ckpt_path", path, "--format", format, "--output", output).out
    return Path(output)


@pytest.mark.slow
def test_barebones_trains_and_says_what_it_leaves_out(run, workload):
    assert "writes no checkpoint" in fit(run, workload, "--trainer.barebones=true").err
    fit(run, workload, folder="usual")
    assert metrics("run") == metrics("usual") and not Path("run/checkpoints").exists()


def test_overfit_batches(run, workload):
    fit(run, workload, "--trainer.overfit_batches=1", "--trainer.max_epochs=3")
    assert checkpoint("run")["global_step"] == 3


@pytest.mark.slow
def test_a_remote_run_folder_is_written_resumed_and_read(run, workload):
    address = f"memory://bucket-{uuid.uuid4().hex}/run"
    fit(run, workload, "--ckpt_path=last", "--trainer.max_steps=6", folder=address)
    fit(run, workload, "--ckpt_path=last", folder=address)
    fit(run, workload, folder="local")
    files = {name.partition("/run/")[2] for name in fsspec.filesystem("memory").find(address)}
    assert files >= {"config.yaml", "metrics.json", "report.html", "checkpoints/last.ckpt", "checkpoints/best.ckpt"}
    assert any(name.startswith("tensorboard/events") for name in files)
    assert not list(Path().glob("memory*")) and not [name for name in files if "unfinished" in name]

    remote, local = (f"{folder}/checkpoints/last.ckpt" for folder in (address, "local"))
    assert not differing(lit_tasks.load(remote).state_dict(), lit_tasks.load(local).state_dict())
    assert run("validate", "--ckpt_path", remote).out == run("validate", "--ckpt_path", local).out
    assert exported(run, workload, remote).exists()
    refusal = run("fit", "--config", workload.config(), "--trainer.default_root_dir", address, status=1)
    assert "holds a run already" in refusal.err


@pytest.mark.slow
def test_ones_own_subclass_through_every_verb(run, workload):
    name, kind = f"mine_{workload.kind.__name__.lower()}", workload.kind.__name__
    write(
        f"{name}.py",
        f"import lit_tasks\n\nclass Mine(lit_tasks.{kind}):\n"
        "    def __init__(self, note: str = '', **options):\n        super().__init__(**options)\n",
    )
    fit(run, workload, "--model.note=kept", model=f"{name}.Mine")
    run("fit", "--ckpt_path=run/checkpoints/last.ckpt", "--trainer.max_epochs=3")
    assert checkpoint("run")["global_step"] == 3 * STEPS and checkpoint("run")["hyper_parameters"]["note"] == "kept"

    run("validate", "--ckpt_path", BEST, "--output=scores.json")
    scores = json.loads(Path("scores.json").read_text(encoding="utf-8"))
    assert scores["val/loss"] == pytest.approx(metrics("run")["val/loss"])
    assert exported(run, workload, BEST).exists()
    if workload.sample is None:
        return

    source, output = workload.sample, "predicted.csv" if kind.startswith("Image") else "predicted"
    run("predict", "--ckpt_path", BEST, "--input", source, "--output", output)
    assert source.name in Path(output).read_text(encoding="utf-8") if "." in output else any(Path(output).iterdir())
    if workload.name == "codec":
        run("encode", "--ckpt_path", BEST, "--input", source, "--output=coded.ltc")
        run("decode", "--ckpt_path", BEST, "--input=coded.ltc", "--output=heard.wav")
        assert Path("heard.wav").is_file()
