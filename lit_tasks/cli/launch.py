"""Make the Trainer's flags agree with the launcher that started this process, if one did."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    LSFEnvironment,
    MPIEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from lit_tasks.console import is_first_rank
from lit_tasks.errors import UserError
from lit_tasks.training.base import replace


class _Launch(NamedTuple):
    launcher: str
    nodes: int
    processes_a_node: int


def leads() -> bool:
    """Whether this is the first process of the first node, before any Trainer can say."""
    return is_first_rank() and LightningEnvironment().node_rank() == 0


def follow_launcher(settings: dict[str, Any]) -> None:
    """Fill in `devices` and `num_nodes`. Left alone, each process would train by itself, or wait for ever."""
    plugins = settings["plugins"] or []
    plugins = plugins if isinstance(plugins, list) else [plugins]
    if any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
        return
    if (launch := _detect()) is None:
        if SLURMEnvironment.detect():
            # Lightning would expect SLURM to have started a process for each device, and use one of them.
            settings["plugins"] = [*plugins, LightningEnvironment()]
        elif settings["num_nodes"] > 1 and not _has_cluster():
            raise UserError(
                f"--trainer.num_nodes {settings['num_nodes']} needs a launcher: start the command with torchrun or "
                "srun, or set MASTER_ADDR, MASTER_PORT and NODE_RANK on each node."
            )
        return
    devices, nodes = settings["devices"], settings["num_nodes"]
    count = _count(devices)
    if count not in (None, launch.processes_a_node) or nodes not in (1, launch.nodes):
        raise UserError(
            f"{launch.launcher} started {launch.processes_a_node} process(es) on each of {launch.nodes} node(s), "
            f"which contradicts --trainer.devices {devices} and --trainer.num_nodes {nodes}. "
            "With --trainer.devices auto --trainer.num_nodes 1, the launcher's numbers are used."
        )
    settings.update(devices=launch.processes_a_node if count is None else devices, num_nodes=launch.nodes)


@contextlib.contextmanager
def ranks_start_as_the_command() -> Iterator[None]:
    """pip's lightning.exe is a zip whose module is `__main__`, and Lightning would start `python -m __main__`."""
    main = sys.modules["__main__"]
    with contextlib.ExitStack() as undo:
        if getattr(main.__spec__, "name", None) == "__main__":
            replace(undo, main, "__spec__", ModuleSpec("cli", None))
            if "PYTHONSAFEPATH" not in os.environ:  # or a cli.py or callbacks.py in the current folder would hide ours
                os.environ["PYTHONSAFEPATH"] = "1"
                undo.callback(os.environ.pop, "PYTHONSAFEPATH")
        yield


def _has_cluster() -> bool:
    return "MASTER_PORT" in os.environ or LSFEnvironment.detect() or MPIEnvironment.detect()


def _detect() -> _Launch | None:
    if TorchElasticEnvironment.detect():
        total = int(os.environ["WORLD_SIZE"])
        local = int(os.environ.get("LOCAL_WORLD_SIZE", total))
        return _Launch("torchrun", total // local, local)
    if not SLURMEnvironment.detect() or (total := int(os.environ["SLURM_NTASKS"])) == 1:
        return None
    if "SLURM_STEP_ID" not in os.environ and shutil.which("srun"):
        raise UserError(f"This SLURM job has {total} tasks, and only this one is running. Put srun before the command.")
    nodes = int(os.environ.get("SLURM_NNODES", 1))
    if total % nodes:
        raise UserError(f"SLURM's {total} tasks do not divide among its {nodes} nodes. Use --ntasks-per-node.")
    os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(total // nodes))  # Lightning refuses a job without it
    return _Launch("srun", nodes, total // nodes)


def _count(devices: int | str | list[int]) -> int | None:
    """Return how many devices a flag names, or None if it leaves that open."""
    if isinstance(devices, list):
        return len(devices)
    text = str(devices).strip()
    if "," in text:
        return len([part for part in text.split(",") if part.strip()])
    return int(text) if text.isdecimal() else None
