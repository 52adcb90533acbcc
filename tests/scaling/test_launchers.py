"""The real ways to start ranks, each with its slow imports."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests import ranks
from tests.helpers import COMMAND, checkpoint, differing, metrics, spawn, write
from tests.scaling.workloads import WITNESS, final_weights, in_folder, signalling

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


@pytest.fixture
def regress(two_ranks):
    return two_ranks("regress")


@pytest.mark.slow
def test_lightning_starts_the_ranks_and_torchrun_goes_on(regress):
    env = {name: value for name, value in os.environ.items() if name != "TORCH_CPP_LOG_LEVEL"}
    stopped = spawn(*regress.fit, WITNESS, "--trainer.devices=2", env=env | signalling(1, 5))
    (folder,) = Path("runs").iterdir()
    assert stopped.returncode == 143 and checkpoint(folder)["global_step"] == 6, stopped.stderr
    assert stopped.stderr.count("16 training and 7 validation") == 1 and "Warning" not in stopped.stderr
    resume = [f"--master-port={ranks.free_port()}", COMMAND[1], "fit", f"--ckpt_path={folder}/checkpoints/last.ckpt"]
    resumed = subprocess.run([*TORCHRUN, *resume], capture_output=True, text=True, timeout=600)
    assert resumed.returncode == 0, resumed.stderr
    assert not differing(final_weights(folder, 1), final_weights(regress.folder))


@pytest.mark.slow
def test_a_signal_to_every_process_spares_the_workers_until_the_save(regress):
    fit = [*regress.fit, "--data.num_workers=1", "--trainer.max_epochs=500", "--trainer.default_root_dir=run"]
    process = subprocess.Popen([*COMMAND, *fit], stderr=subprocess.PIPE, text=True, start_new_session=True)
    while not Path("run/metrics.json").exists():
        assert process.poll() is None
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGTERM)
    said = process.communicate(timeout=300)[1]
    assert process.returncode == 143 and "Stopped on request" in said and "Traceback" not in said, said


def test_a_rank_does_not_wait_for_a_first_rank_that_has_gone(regress):
    # As Lightning starts it, but by another process than the one named.
    child = {"LOCAL_RANK": 1, "MASTER_PORT": ranks.free_port(), "LIT_TASKS_FIRST_PROCESS": os.getpid()}
    (end,) = ranks.start(*regress.fit, "--trainer.devices=2", ranks=1, env=child).wait()
    assert end.status == 1 and "The first rank ended before the ranks had connected" in end.err


@pytest.mark.slow
def test_the_command_forks_its_ranks_on_request(regress):
    fit = [*regress.fit, *in_folder("run"), "--trainer.devices=2", "--trainer.strategy=ddp_notebook"]
    (refused,) = ranks.start(*fit, "--data.table=nowhere.csv", ranks=1).wait()
    assert refused.status == 1 and "nowhere.csv" in refused.err and "Traceback" not in refused.err
    (stopped,) = ranks.start(*fit, ranks=1, env=signalling(1, 5)).wait()
    assert stopped.status == 143 and checkpoint("run")["global_step"] == 6, stopped.err
    assert "Nothing was trained" not in ranks.command(*fit, ranks=1)[0].err
    assert metrics("run") == metrics(regress.folder)


def test_flags_that_a_launcher_cannot_honour_are_refused(run, regress, monkeypatch):
    for end in ranks.start(*regress.fit, "--trainer.devices=1").wait():
        assert end.status == 1 and "torchrun started 2 process(es) on each of 1 node(s)" in end.err
    assert "needs a launcher" in run(*regress.fit, "--trainer.num_nodes=2", status=1).err
    write("bin/srun", "").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert "Put srun before the command" in run(*regress.fit, status=1).err
