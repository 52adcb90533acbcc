"""Keep a task's history, whoever wrote its steps."""

from collections.abc import Mapping
from typing import Any

from lit_tasks.console import say
from lit_tasks.training.base import TaskCallback, logs_at


class History(TaskCallback):
    """Where a subclass's own steps do not call `track` or `record`, it takes what they return and log."""

    def begin(self, trainer: Any, task: Any, stage: str) -> None:
        self._warned = False
        if stage == "fit" and trainer.global_step == 0:
            task.forget_run()  # a resumed run gets its own back from the checkpoint

    def on_train_batch_start(self, trainer: Any, task: Any, batch: Any, batch_idx: int) -> None:
        task.validated = task.improved = False
        if batch_idx == 0:
            task.means.reset()
        self._calls, self._step = task.means.calls, trainer.global_step + 1

    def on_train_batch_end(self, trainer: Any, task: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if task.means.calls != self._calls or not isinstance(outputs, Mapping) or outputs.get("loss") is None:
            return
        # Lightning has divided the loss by the number of batches in a step.
        loss = outputs["loss"] * (trainer.accumulate_grad_batches if task.automatic_optimization else 1)
        task.means.add({"loss": loss}, 1, self._step)
        if logs_at(trainer, self._step):
            task.log("train/step_loss", loss, prog_bar=True, on_step=True, on_epoch=False)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        pl_module.last_metrics, pl_module.last_review = {}, {}

    on_test_start = on_validation_start

    def on_validation_end(self, trainer: Any, task: Any) -> None:
        if not task.fitting or trainer.sanity_checking:
            return
        if not task.last_metrics:
            logged = trainer.callback_metrics.items()
            task.add_to_history({name: float(value) for name, value in logged if name.startswith("val/")}, {}, {})
        if task.monitor not in task.last_metrics and not self._warned:
            self._warned = True
            remedy = "Log it in validation_step, or override `monitor`."
            say(f"Warning: validation gives no '{task.monitor}', so there is no best checkpoint. {remedy}")
