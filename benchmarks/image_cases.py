"""The image cases. Each side imports what it needs, since imports count towards its peak memory."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Case, CaseError, Clock

_MODEL = "resnet18.a1_in1k"
_LOOP, _LOADER = "a plain timm loop", "the jetson trainer's loader, rewritten"
# A round of a loader stands for the ten epochs of a default run: the first, and nine like the second.
_EPOCH_WEIGHTS = (1.0, 9.0)


def cases() -> Iterator[Case]:
    photos = partial(_write_photos, 348, 348, 80, 75)
    yield Case("image-finetune", _LOOP, _our_epochs, _loop_epochs, 1.1, photos, counts_flops=True)
    yield Case("image-time-to-accuracy", _LOOP, _our_training, _loop_training, 5, _require_fruit, rounds=1, warm_up=0)
    yield from _loader_cases("image-loader", 5, partial(_write_photos, 348, 348, 640, 75))
    yield from _loader_cases("image-loader-12mp", 4, partial(_write_photos, 4000, 3000, 16, 90))


def _loader_cases(name: str, target: float, photos: Callable[[Path], None]) -> Iterator[Case]:
    for suffix, one_core, cached in (("", True, True), ("-uncached", True, False), ("-all-cores", False, True)):
        ours, theirs = partial(_our_loading, one_core, cached), partial(_trainers_loading, one_core)
        options: dict[str, Any] = {"rounds": 3, "warm_up": 0, "weights": _EPOCH_WEIGHTS, "on_request": bool(suffix)}
        yield Case(name + suffix, _LOADER, ours, theirs, None if suffix else target, photos, **options)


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

    loop = TimmLoop(_MODEL, False, clock.folder / "photos", clock.device)
    for _ in clock:
        loop.train(1)
        loop.accuracy()


def _fruit() -> Path:
    return Path(os.environ.get("LIT_TASKS_DATA", "")) / "grocery-fruit"


def _require_fruit(folder: Path) -> None:
    import timm

    if not _fruit().is_dir():
        raise CaseError("Set LIT_TASKS_DATA to the folder that holds grocery-fruit/; see docs/development.md.")
    timm.create_model(_MODEL, pretrained=True)  # so that neither side waits for the download


def _loop_training(clock: Clock) -> None:
    import timm  # noqa: F401
    import torch

    from benchmarks.image_baseline import TimmLoop

    for seed in clock:
        torch.manual_seed(seed)
        loop = TimmLoop(_MODEL, True, _fruit(), clock.device)
        loop.train(3)
        clock.results[f"loop's accuracy, seed {seed}"] = accuracy = loop.accuracy()
        (clock.folder / f"goal-{seed}").write_text(repr(accuracy), encoding="utf-8")


def _our_training(clock: Clock) -> None:
    import lightning
    import timm  # noqa: F401 (neither side's imports are timed)
    from lightning.pytorch.callbacks import LambdaCallback

    from datamodules import ImageFolderDataModule  # noqa: F401
    from lit_tasks import ImageClassifier

    def stop_at_the_goal(trainer: Any, task: Any) -> None:
        trainer.should_stop |= task.best["scores"]["val/accuracy"] >= goal - 1e-6

    clock.wait()  # the loop goes first, and sets each round's goal
    for seed in clock:
        _forget_checks(clock)
        goal = float((clock.folder / f"goal-{seed}").read_text(encoding="utf-8"))
        lightning.seed_everything(seed, verbose=False)
        task: Any = ImageClassifier(f"timm/{_MODEL}")
        _fit(task, _fruit(), clock, LambdaCallback(on_validation_end=stop_at_the_goal), max_epochs=11)
        clock.results[f"our accuracy, seed {seed}"] = reached = task.best["scores"]["val/accuracy"]
        if reached < goal - 1e-6:
            raise CaseError(f"With seed {seed} we reached an accuracy of {reached:.3f}, and the loop {goal:.3f}.")


def _our_loading(one_core: bool, cached: bool, clock: Clock) -> None:
    import torch

    from datamodules import ImageFolderDataModule

    if one_core:
        torch.set_num_threads(1)
    _forget_checks(clock)
    options: dict[str, Any] = {} if cached else {"cache_megabytes": 0}
    data = ImageFolderDataModule(clock.folder / "photos", **options)
    data.setup("fit")
    for turn in clock:
        if turn % len(_EPOCH_WEIGHTS) == 0:
            loader = data.train_dataloader()  # with nothing decoded yet
        clock.results["photos"] = sum(len(batch["image"]) for batch in loader)


def _trainers_loading(one_core: bool, clock: Clock) -> None:
    import torch

    from benchmarks.image_baseline import trainers_loader

    if one_core:
        torch.set_num_threads(1)
    loader = trainers_loader(clock.folder / "photos", workers=0 if one_core else 2)
    for _ in clock:
        clock.results["photos"] = sum(len(images) for images, _ in loader)
