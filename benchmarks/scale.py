"""Run `lightning fit` on the usual amount of data and on ten times that, and compare start-up and memory. Linux only.

python -m benchmarks.scale [folders] [table] [codec] [voice]
"""

import argparse
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import psutil
import soundfile
import torch
from PIL import Image

import cli
from benchmarks.harness import CaseError, apart
from lit_tasks.voice.versions import SIZES, STORED_HOP, STORED_RATE

_IMAGES = "--model.image_size=32 --data.batch_size=256 --trainer.max_epochs=1"
_CLIPS = "--trainer.max_steps=20"
_CLIP_FRAMES = 33


def _write_photos(folder: Path, count: int) -> None:
    random, rows = np.random.default_rng(0), ["image,level\n"]
    for number in range(count):
        name, pixels = f"photos/{number % 10}/{number}.bmp", random.integers(128, size=(8, 8, 3), dtype=np.uint8)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels + number % 10 * 12).save(folder / name)
        rows.append(f"{name},{number % 10}\n")
    (folder / "levels.csv").write_text("".join(rows), encoding="utf-8")


def _write_clips(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    for name in ("5-wav32k", "4-cnhubert"):
        (folder / name).mkdir(parents=True)
    for number in range(count):
        soundfile.write(
            folder / f"5-wav32k/{number}.wav", random.normal(0, 0.1, _CLIP_FRAMES * STORED_HOP), STORED_RATE
        )
        torch.save(torch.randn(1, SIZES["tiny"].unit_width, _CLIP_FRAMES), folder / f"4-cnhubert/{number}.wav.pt")
    rows = (f"{number}.wav\tHH AY1 .\tNone\tHi.\n" for number in range(count))
    (folder / "2-name2text.txt").write_text("".join(rows), encoding="utf-8")


# What writes the data, how much of it is usual, and the command, which runs in the data's folder.
_JOBS: dict[str, tuple[Callable[[Path, int], None], int, str]] = {
    "folders": (
        _write_photos,
        10_000,
        f"classify-demo --data.root=photos {_IMAGES} --model.backbone=torchvision/squeezenet1_1 --model.mode=probe",
    ),
    "table": (
        _write_photos,
        10_000,
        f"regress-demo --data.table=levels.csv {_IMAGES} --data.num_workers=2 --data.cache_megabytes=16",
    ),
    "codec": (_write_clips, 1_000, f"codec-demo --data.root=5-wav32k {_CLIPS}"),
    "voice": (_write_clips, 1_000, f"voice-demo --data.root=. {_CLIPS}"),
}


class _Started(BaseException):
    """Ends a run of which only the start is wanted."""


class Watch(lightning.Callback):
    """Notes the processor time from the command to the first batch, and the most memory held from then on."""

    only_start = False
    seconds, peak = 0.0, 0

    def on_train_batch_start(self, *_: Any) -> None:
        if not Watch.peak:
            Watch.seconds, Watch.peak = time.process_time() - Watch.seconds, _held_bytes()
            if self.only_start:
                raise _Started
            threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self) -> None:
        while True:
            Watch.peak = max(Watch.peak, _held_bytes())
            time.sleep(0.2)


def _held_bytes() -> int:
    """Count this process's and its workers' pages once each, leaving out those of files, which can be dropped."""
    total = 0
    for process in (own := psutil.Process(), *own.children()):
        try:
            text = Path(f"/proc/{process.pid}/smaps_rollup").read_text(encoding="utf-8")
        except OSError:
            continue  # a worker has just ended
        total += 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem):\s*(\d+)", text)))
    return total


def _fit(job: str, folder: Path, only_start: bool) -> tuple[float, int]:
    import timm  # noqa: F401 (imports are no part of the figures)

    import callbacks
    import datamodules
    import lit_tasks

    for package in (callbacks, datamodules, lit_tasks):
        for name in package.__all__:
            getattr(package, name)
    os.chdir(folder)
    os.environ["LIT_TASKS_CACHE"] = f"{folder}/cache-{job}"
    Watch.only_start, Watch.seconds = only_start, time.process_time()
    watch = f"--trainer.callbacks={__name__}.Watch"
    try:
        if cli.main(["fit", "--config", *_JOBS[job][2].split(), watch, "--trainer.accelerator=cpu"]):
            raise CaseError(f"The {job} run failed.")
    except _Started:
        pass
    return Watch.seconds, Watch.peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(_JOBS)}")
    jobs = parser.parse_args().jobs or list(_JOBS)
    if sys.platform != "linux" or not set(jobs) <= _JOBS.keys():
        parser.error(f"it runs on Linux, and its jobs are {', '.join(_JOBS)}.")
    print("data       files  first start, s  second start, s  training, MB")
    with tempfile.TemporaryDirectory() as scratch:
        for job in jobs:
            write, usual, _ = _JOBS[job]
            for count in (usual, 10 * usual):
                if not (folder := Path(scratch, f"{write.__name__}-{count}")).exists():
                    write(folder, count)
                (first, _), (second, peak) = (apart(_fit, job, folder, only_start) for only_start in (True, False))
                print(f"{job:8}{count:8,}{first:16.1f}{second:17.1f}{peak / 1e6:14.0f}", flush=True)


if __name__ == "__main__":
    main()
