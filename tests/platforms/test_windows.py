"""What Windows does differently, with stand-ins for it. macOS spawns its workers too."""

import multiprocessing
import os
import subprocess
import sys
import types
import zipfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy

from datamodules import AudioFolderDataModule, ImageFolderDataModule, workers
from lit_tasks import UserError
from lit_tasks.distributed import any_rank
from lit_tasks.training import private
from schedule_model import atomic
from tests import ranks
from tests.codec.parts import SMALL_DATA, tiny
from tests.helpers import CLASSIFY, classifier, differing, fitted, metrics, write

GUARDED = 'if __name__ == "__main__":\n    train()\n'


@pytest.fixture
def spawning(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: "spawn")


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)


def as_main(monkeypatch, source):
    main = types.ModuleType("__main__")
    if source is not None:
        main.__file__ = str(write("train.py", source).absolute())
    monkeypatch.setitem(sys.modules, "__main__", main)
    return main


@pytest.mark.parametrize("source", [GUARDED, None], ids=["script", "notebook"])
def test_a_gpu_gets_spawned_workers(spawning, many_cores, monkeypatch, source):
    as_main(monkeypatch, source)
    assert workers.default_workers(1, [1]) == 4 and workers.default_workers(8, [1]) == 1


def test_what_a_spawned_worker_would_fail_on_is_named(spawning, many_cores, monkeypatch):
    as_main(monkeypatch, "train()\n")
    with pytest.warns(UserWarning, match="__name__"):
        assert workers.default_workers(1, [1]) == 0
    exec("class Own: pass", vars(notebook := as_main(monkeypatch, None)))
    for sent in (notebook.Own(), lambda: None):
        with pytest.warns(UserWarning, match="top level of a module"):
            assert workers.default_workers(1, sent) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_linux_forks_whatever_pythons_default_is(many_cores, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: "forkserver")
    assert workers.start_method() == "fork" and workers.default_workers(1, lambda: None) == 8


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classify", "codec"])
def test_spawned_workers_give_the_same_weights(spawning, colours, kind):
    def weights(count):
        if kind == "classify":
            task, data = classifier(mode="finetune"), ImageFolderDataModule(colours, batch_size=4, num_workers=count)
        else:
            task, data = tiny(), AudioFolderDataModule(**SMALL_DATA | {"num_workers": count})
        return fitted(task, data, limit_val_batches=0).state_dict()

    assert not differing(weights(1), weights(0))


@pytest.fixture
def held_open(monkeypatch):
    """Refuses so many renames, as Windows does while another program reads the file."""
    refusals, rename = [], Path.replace

    def replace(staged, target):
        if refusals:
            raise refusals.pop()
        return rename(staged, target)

    monkeypatch.setattr(Path, "replace", replace)
    return lambda count: refusals.extend([PermissionError(13, "Access is denied")] * count)


def test_a_save_waits_for_a_reader_and_then_names_it(held_open, monkeypatch):
    path = write("last.ckpt", "first")
    held_open(3)
    atomic.write_text(path, "second")
    held_open(100)
    monkeypatch.setattr(atomic, "_RETRY_SECONDS", 0.2)
    with pytest.raises(UserError, match="another program has it open"):
        atomic.write_text(path, "third")
    assert path.read_bytes() == b"second" and list(Path().iterdir()) == [path]


@pytest.mark.slow
def test_pips_launcher_starts_its_ranks(colours):
    with zipfile.ZipFile("lightning.exe", "w") as archive:
        archive.writestr("__main__.py", "import sys, cli\nif __name__ == '__main__':\n    sys.exit(cli.main())\n")
    write("cli.py", "raise SystemExit('the wrong cli.py')")
    flags = [
        f"--data.root={colours}",
        "--trainer.devices=2",
        "--trainer.max_epochs=1",
        "--trainer.default_root_dir=run",
    ]
    result = subprocess.run([sys.executable, "lightning.exe", *CLASSIFY, *flags], capture_output=True, timeout=300)
    assert result.returncode == 0 and b"2 devices" in result.stderr and metrics("run"), result.stderr


@pytest.mark.parametrize(
    ("has_nccl", "asked", "used"), [(False, None, "gloo"), (True, None, None), (False, "mpi", "mpi")]
)
def test_gpus_without_nccl_use_gloo(monkeypatch, has_nccl, asked, used):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    strategy = DDPStrategy(parallel_devices=[torch.device("cuda", 0)], process_group_backend=asked)
    with ExitStack() as undo:
        private.use_gloo_without_nccl(types.SimpleNamespace(strategy=strategy), undo)
        assert strategy.process_group_backend == used
    assert strategy.process_group_backend == asked


def agree_beside_nccl():
    dist.init_process_group("gloo")
    groups, reduce = [], dist.all_reduce
    dist.get_backend = lambda: "nccl"
    dist.all_reduce = lambda tensor, group: groups.append(group) or reduce(tensor, group=group)
    answers = [any_rank(False), any_rank(dist.get_rank() == 1)]
    return answers, groups[0] is groups[1] is not dist.group.WORLD


def test_ranks_agree_to_stop_without_asking_the_gpus():
    assert ranks.call(agree_beside_nccl) == [([False, True], True)] * 2
