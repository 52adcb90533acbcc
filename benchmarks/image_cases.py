"""The image cases. Each side imports what it needs, since imports count towards its peak memory."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Case, CaseError, Clock

_MODEL = "resnet18.a1_in1k"
_LOOP, _LOADER = "a plain timm loop", "torchvision's ImageFolder and transforms"
# A round of a loader stands for the ten epochs of a default run: the first, and nine like the second.
_EPOCH_WEIGHTS = (1.0, 9.0)
_LOOP_EPOCHS = 3


def cases() -> Iterator[Case]:
    photos = partial(_write_photos, 348, 348, 80, 75)
    yield Case("image-finetune", _LOOP, _our_epochs, _loop_epochs, 1.3, photos, counts_flops=True)
    options: dict[str, Any] = {"rounds": 3, "warm_up": 0, "on_request": True}
    yield Case("image-probe-vs-finetune", _LOOP, _our_probe, _loop_training, None, _require_fruit, **options)
    onnx, checkpoint = (partial(_predict_one, model) for model in ("model.onnx", "run/checkpoints/best.ckpt"))
    yield Case("image-predict-onnx", "the same with the checkpoint", onnx, checkpoint, None, _write_model, rounds=3)
    small, large = partial(_write_photos, 348, 348, 640, 75), partial(_write_photos, 4000, 3000, 16, 90)
    yield _loader_case("image-loader", small, 3.0)
    yield _loader_case("image-loader-uncached", small, cached=False)
    yield _loader_case("image-loader-jitter", small, jitter=0.5)
    yield _loader_case("image-loader-all-cores", small, one_core=False)
    yield _loader_case("image-loader-12mp", large, 4.0)
    yield _loader_case("image-loader-12mp-uncached", large, cached=False)


def _loader_case(
    name: str,
    photos: Callable[[Path], None],
    target: float | None = None,
    one_core: bool = True,
    cached: bool = True,
    jitter: float = 0.0,
) -> Case:
    ours, theirs = partial(_our_loading, one_core, cached, jitter), partial(_torchvision_loading, one_core, jitter)
    options: dict[str, Any] = {"rounds": 3, "warm_up": 0, "weights": _EPOCH_WEIGHTS, "on_request": target is None}
    return Case(name, _LOADER, ours, theirs, target, photos, **options)


def _write_photos(*arguments: Any) -> None:
    from benchmarks.photos import write_photos

    write_photos(*arguments)


def _forget_checks(clock: Clock) -> None:
    os.environ["LIT_TASKS_CACHE"] = str(clock.folder / f"cache-{len(clock.record.seconds)}")


def _fit(task: Any, root: Path, clock: Clock, callback: Any, **options: Any) -> None:
    """Train as `lightning fit` does, but like the loop with no files written."""
    import lightning

    from datamodules import ImageFolderDataModule
    from lit_tasks.device import cuda_precision

    options |= dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options |= {"precision": cuda_precision(task) if clock.device == "cuda" else None, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(accelerator=clock.device, devices=1, callbacks=[callback], **options)
    trainer.fit(task, ImageFolderDataModule(root))


def _our_epochs(clock: Clock) -> None:
    from lightning.pytorch.callbacks import LambdaCallback

    from lit_tasks import ImageClassifier

    _forget_checks(clock)
    task = ImageClassifier(f"timm/{_MODEL}", pretrained=False, mode="finetune")
    turns = LambdaCallback(on_train_epoch_start=lambda *_: clock.start(), on_train_epoch_end=lambda *_: clock.stop())
    _fit(task, clock.folder / "photos", clock, turns, max_epochs=clock.turns)


def _loop_epochs(clock: Clock) -> None:
    from benchmarks.image_baseline import TimmLoop

    loop = TimmLoop(_MODEL, False, clock.folder / "photos", clock.device, clock.turns)
    for _ in clock:
        loop.epoch()
        loop.accuracy()


def _command(folder: Path, line: str) -> None:
    """In a new process, since most of its time is imports."""
    done = subprocess.run([sys.executable, "-m", "cli", *line.split()], cwd=folder, capture_output=True)
    if done.returncode:
        raise CaseError(done.stderr.decode(errors="replace"))


def _write_model(folder: Path) -> None:
    _write_photos(1024, 768, 16, 90, folder)
    _command(folder, "fit --config classify --data.root photos --trainer.max_epochs 1 --trainer.default_root_dir run")
    _command(folder, "export --ckpt_path run/checkpoints/best.ckpt --format onnx --output model.onnx")


def _predict_one(model: str, clock: Clock) -> None:
    for _ in clock:
        _command(clock.folder, f"predict --ckpt_path {model} --input photos/train/0/0.jpg --output answer.json")
        clock.results["confidence"] = json.loads((clock.folder / "answer.json").read_bytes())[0]["confidence"]


def _fruit() -> Path:
    return Path(os.environ.get("LIT_TASKS_DATA", "")) / "grocery-fruit"


def _require_fruit(folder: Path) -> None:
    import timm

    if not _fruit().is_dir():
        raise CaseError("Set LIT_TASKS_DATA to the folder that holds grocery-fruit/; see docs/development.md.")
    timm.create_model(_MODEL, pretrained=True)  # so that neither side waits for the download


def _our_probe(clock: Clock) -> None:
    import lightning
    import timm  # noqa: F401 (neither side's imports are timed)

    from datamodules import ImageFolderDataModule  # noqa: F401
    from lit_tasks import ImageClassifier

    for seed in clock:
        _forget_checks(clock)
        lightning.seed_everything(seed, verbose=False)
        task: Any = ImageClassifier(f"timm/{_MODEL}", mode="probe")
        _fit(task, _fruit(), clock, lightning.Callback(), max_epochs=1)
        clock.results[f"probe's accuracy, seed {seed}"] = accuracy = task.best["scores"]["val/accuracy"]
        (clock.folder / f"goal-{seed}").write_text(repr(accuracy), encoding="utf-8")


def _loop_training(clock: Clock) -> None:
    """Stop at the first epoch that is as accurate as the probe. Of the validations, only the last is timed."""
    import timm  # noqa: F401
    import torch

    from benchmarks.image_baseline import TimmLoop

    untimed = [0.0] * clock.turns
    for seed in clock:
        torch.manual_seed(seed)
        goal = float((clock.folder / f"goal-{seed}").read_text(encoding="utf-8"))
        loop = TimmLoop(_MODEL, True, _fruit(), clock.device, _LOOP_EPOCHS)
        for epoch in range(1, _LOOP_EPOCHS + 1):
            loop.epoch()
            began = time.perf_counter()
            clock.results[f"loop's accuracy, seed {seed}, epoch {epoch}"] = accuracy = loop.accuracy()
            if accuracy >= goal - 1e-6 or epoch == _LOOP_EPOCHS:
                break
            untimed[seed] += time.perf_counter() - began
    clock.record.seconds[:] = [whole - part for whole, part in zip(clock.record.seconds, untimed, strict=True)]


def _our_loading(one_core: bool, cached: bool, jitter: float, clock: Clock) -> None:
    import torch

    from datamodules import ImageFolderDataModule

    if one_core:
        torch.set_num_threads(1)
    _forget_checks(clock)
    options: dict[str, Any] = {} if cached else {"cache_megabytes": 0}
    data = ImageFolderDataModule(clock.folder / "photos", batch_size=16, jitter=jitter, hue=jitter, **options)
    data.setup("fit")
    for turn in clock:
        if turn % len(_EPOCH_WEIGHTS) == 0:
            loader = data.train_dataloader()  # with nothing decoded yet
        clock.results["photos"] = sum(len(batch["image"]) for batch in loader)


def _torchvision_loading(one_core: bool, jitter: float, clock: Clock) -> None:
    import torch

    from benchmarks.image_baseline import torchvision_loader

    if one_core:
        torch.set_num_threads(1)
    loader = torchvision_loader(clock.folder / "photos", workers=0 if one_core else 2, jitter=jitter)
    for _ in clock:
        clock.results["photos"] = sum(len(images) for images, _ in loader)
