"""What goes wrong around a run gets a message, and leaves the process as it was."""

import os
import platform
import signal
import subprocess
import sys
import zipfile

import pytest
import torch

import lit_tasks
from datamodules import ImageFolderDataModule
from tests.helpers import CLASSIFY, REPOSITORY, write
from tests.memory import memory_cap


class Doomed(ImageFolderDataModule):
    @staticmethod
    def collate(samples):
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_dead_worker_is_named_with_the_remedy(run, colours):
    flags = ["--data", f"{__name__}.Doomed", "--data.root", colours, "--data.num_workers=1"]
    assert "--data.num_workers" in run(*CLASSIFY, *flags, status=1).err


def test_a_packed_checkpoint_is_refused_before_it_is_unpacked(run):
    torch.save({"weight": torch.zeros(1)}, "plain.ckpt")
    with (
        zipfile.ZipFile("plain.ckpt") as plain,
        zipfile.ZipFile("packed.ckpt", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed,
    ):
        for name in plain.namelist():
            with packed.open(name, "w") as entry:
                entry.writelines([bytes(2**20)] * 300 if name.endswith("data/0") else [plain.read(name)])
    with memory_cap(100), pytest.raises(lit_tasks.UserError, match=r"unpacks to 300 MB.*256 MB"):
        lit_tasks.load("packed.ckpt")
    assert "unpacks to" in run("validate", "--ckpt_path=packed.ckpt", status=1).err


def test_a_module_hidden_by_ours_is_explained(run):
    write("callbacks.py", "import lightning\n\nclass Mine(lightning.Callback): pass\n")
    assert "Rename it" in run(*CLASSIFY, "--trainer.callbacks+=callbacks.Mine", status=1).err


_PRUNED = """
import contextlib, lightning, psutil, datamodules
from tests.codec.parts import SMALL_DATA, tiny
from tests.helpers import trainer

def kept_megabytes():
    before = psutil.Process().memory_info().rss
    block = b"x" * (200 << 20)
    del block
    return (psutil.Process().memory_info().rss - before) >> 20

class Prune(lightning.Callback):
    def on_train_batch_end(self, *_):
        print(kept_megabytes())
        raise ZeroDivisionError

with contextlib.suppress(ZeroDivisionError):
    trainer(max_epochs=1, callbacks=[Prune()]).fit(tiny(), datamodules.AudioFolderDataModule(**SMALL_DATA))
print(kept_megabytes())
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is set")
def test_freed_memory_is_returned_again_after_a_failed_fit():
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    result = subprocess.run(
        [sys.executable, "-c", _PRUNED], env=environment, capture_output=True, text=True, check=True
    )
    during, after = map(int, result.stdout.split())
    assert during > 100 and after < 20
