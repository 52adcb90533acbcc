"""The base of the callbacks that a task brings, and what they ask of a Trainer."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import lightning
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, StochasticWeightAveraging, WeightAveraging
from torch.utils.data import DataLoader


class TaskCallback(lightning.Callback):
    """Serves one task, and undoes what it changed when a run ends or fails.

    None may subclass one of Lightning's callbacks, which would evict the user's own of that class.

    Attributes:
        undo: What is called when the run ends, the last added first.
    """

    # Before the user's callbacks, so that those find the task in a state that can be saved.
    runs_first: ClassVar[bool] = True

    def __init__(self) -> None:
        self.undo = ExitStack()
        self.task_id, self.running = 0, False

    def attach(self, trainer: Any, task: Any) -> None:
        """Called before Lightning checks its flags, and before any `setup`."""

    def begin(self, trainer: Any, task: Any, stage: str) -> None:
        """Called in the place of `setup`."""

    def setup(self, trainer: Any, task: Any, stage: str) -> None:
        if self.task_id != id(task):  # the Trainer has gone on to another module
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]
            return
        self.running = True
        self.begin(trainer, task, stage)

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        self.running = False
        self.undo.close()

    def on_exception(self, trainer: Any, task: Any, exception: BaseException) -> None:
        self.teardown()


def replace(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute until `undo` is closed."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, getattr(owner, name))
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


@contextmanager
def evaluating(module: lightning.LightningModule) -> Iterator[None]:
    """Put a module in eval mode for a while. Its parts may have modes of their own."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training


def attached(fresh: list[TaskCallback], task: Any, trainer: Any) -> list[lightning.Callback]:
    """Return the callbacks to give a Trainer. One that has run this task before keeps those that it has."""
    present = of_kind(trainer, TaskCallback) if trainer is not None else []
    kept = [callback for callback in present if callback.task_id == id(task)]
    for callback in kept or fresh:
        callback.task_id = id(task)
        if trainer is not None and not trainer.state.stopped and not callback.running:
            callback.attach(trainer, task)
    return [] if kept else list(fresh)


def place_in_order(callback: lightning.Callback) -> int:
    if isinstance(callback, BatchSizeFinder | LearningRateFinder):
        return 0
    return 1 if isinstance(callback, TaskCallback) and callback.runs_first else 2


def of_kind(trainer: Any, *kinds: type) -> list[Any]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kinds)]


def averagers(trainer: Any) -> list[Any]:
    """Return the callbacks of Lightning's that average a copy of the module."""
    return of_kind(trainer, WeightAveraging, StochasticWeightAveraging)


def in_trial(trainer: Any) -> bool:
    """Whether a `Tuner` is trying some steps, which it does without callbacks, and takes back afterwards."""
    return not of_kind(trainer, TaskCallback)


def logs_at(trainer: Any, step: int) -> bool:
    return trainer.log_every_n_steps > 0 and step % trainer.log_every_n_steps == 0


def evaluation_batches(trainer: Any) -> list[int | float]:
    """Return the length of each loader of the validation or test that is running."""
    if trainer.sanity_checking:
        return list(trainer.num_sanity_val_batches)
    return list(trainer.num_test_batches if trainer.testing else trainer.num_val_batches)


def spare_training_loader(trainer: Any) -> Any:
    """Return the training loader, to read beside the epoch that its own workers have begun."""
    loader = trainer.train_dataloader
    if isinstance(loader, DataLoader):
        loader = copy.copy(loader)
        vars(loader)["persistent_workers"] = False  # torch refuses an assignment
    return loader
