"""Real processes with a launcher's environment, forked from a server that has done the slow imports once."""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import cli

_PRELOADED = ["lit_tasks.cli.trainer", "callbacks", "datamodules", "timm", "peft", "torch.utils.tensorboard"]
_PRELOADED += ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.pipelining", "matplotlib.figure", "pystoi"]
_PRELOADED += ["lit_tasks.vision.regressor", "lit_tasks.codec.module", "lit_tasks.voice.module", "tests.helpers"]
# Generous, since it only turns a hang into a failure.
_SECONDS = 600


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _variables(launcher, rank, ranks):
    if launcher == "torchrun":
        return {"TORCHELASTIC_RUN_ID": "none", "GROUP_RANK": 0, "RANK": rank, "LOCAL_RANK": rank} | dict.fromkeys(
            ("WORLD_SIZE", "LOCAL_WORLD_SIZE"), ranks
        )
    if launcher == "nodes":
        return {"NODE_RANK": rank, "LOCAL_RANK": 0}
    assert launcher == "slurm"
    own = {"PROCID": rank, "NODEID": rank, "LOCALID": 0, "NTASKS": ranks, "NNODES": ranks, "NTASKS_PER_NODE": 1}
    return {f"SLURM_{name}": value for name, value in (own | {"JOB_ID": 4242, "STEP_ID": 0, "JOB_NAME": "fit"}).items()}


class Job:
    """Calls a module-level function in each of so many processes.

    `launcher` is "torchrun" (one node), or "nodes" or "slurm" (a node for each rank). A lone process has none.
    """

    def __init__(self, function, *arguments, ranks=2, launcher="torchrun", env=None):
        if sys.platform == "win32":
            pytest.skip("needs fork")
        context = multiprocessing.get_context("forkserver")
        os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # as the command sets it, before torch is imported
        context.set_forkserver_preload(_PRELOADED)
        self._folder = tempfile.TemporaryDirectory()
        loopback = "lo" if sys.platform == "linux" else "lo0"
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": loopback}
        self.processes = []
        for rank in range(ranks):
            own = shared | _variables(launcher, rank, ranks) if ranks > 1 else {}
            variables = os.environ | {name: str(value) for name, value in (own | (env or {})).items()}
            stem = Path(self._folder.name) / str(rank)
            self.processes.append(context.Process(target=_run, args=(function, arguments, variables, rank, stem)))
            self.processes[-1].start()

    def wait_until(self, condition):
        deadline = time.monotonic() + _SECONDS
        while not condition():
            if time.monotonic() > deadline or not all(process.is_alive() for process in self.processes):
                self.kill()
                pytest.fail(f"the job ended or stalled first: {self.wait()}")
            time.sleep(0.001)

    def kill(self):
        for process in self.processes:
            process.kill()

    def wait(self):
        """Return each rank's `status`, `out`, `err`, and the `value` that the function returned."""
        deadline = time.monotonic() + _SECONDS
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
        hung = [process.is_alive() for process in self.processes]
        self.kill()
        ends = [self._end(rank, process.exitcode) for rank, process in enumerate(self.processes)]
        assert not any(hung), f"a rank hangs: {ends}"
        return ends

    def _end(self, rank, status):
        out, err, value = (
            path.read_bytes() if (path := Path(self._folder.name) / f"{rank}.{kind}").exists() else b""
            for kind in ("out", "err", "value")
        )
        return SimpleNamespace(status=status, out=out.decode(), err=err.decode(), value=value and pickle.loads(value))


def _run(function, arguments, variables, rank, stem):
    from lightning.fabric.utilities.rank_zero import rank_zero_only

    os.environ.clear()
    os.environ.update(variables)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it as ignored
    multiprocessing.set_start_method("fork", force=True)
    # Lightning reads this from the environment when it is imported. Nodes started by hand all read 0.
    rank_zero_only.rank = 0 if "NODE_RANK" in variables else int(variables.get("LOCAL_RANK", 0)) or rank
    for number, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(stem.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), number)
    stem.with_suffix(".value").write_bytes(pickle.dumps(function(*arguments)))


def _main(*arguments):
    sys.exit(cli.main(arguments))


def start(*arguments, **options):
    """Start the real command. On several ranks it needs --trainer.accelerator cpu and its devices or num_nodes."""
    return Job(_main, *map(str, arguments), **options)


def succeeded(job):
    ends = job.wait()
    assert not any(end.status for end in ends), "\n".join(f"status {end.status}: {end.err}" for end in ends)
    return ends


def command(*arguments, **options):
    return succeeded(start(*arguments, **options))


def call(function, *arguments, **options):
    """Return what the function returns on each rank."""
    return [end.value for end in succeeded(Job(function, *arguments, **options))]
