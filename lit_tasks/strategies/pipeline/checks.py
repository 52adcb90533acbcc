"""What a pipeline cannot do, each said before any training."""

import math
from typing import Any

import lightning
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_tasks.console import say
from lit_tasks.errors import UserError, listed
from lit_tasks.task import Task
from lit_tasks.training import private
from schedule_model import LayeredModel, Plan
from schedule_model.planning.plans import runnable_profile
from schedule_model.running.layered import PRECISIONS

_AVERAGING = "copies the whole model; use --model.ema_decay"
_CALLBACKS = {
    callbacks.WeightAveraging: _AVERAGING,
    callbacks.StochasticWeightAveraging: _AVERAGING,
    callbacks.ModelPruning: "needs all of the weights on one rank",
    callbacks.BatchSizeFinder: "changes the batch size, which the plan fixes",
    callbacks.LearningRateFinder: "reloads the whole model in the middle of a run",
}
_REPLAN = "Profile and plan this model, with the same --model options."


def check_plan(plan: Plan) -> None:
    if (size := plan.layout.tensor_parallel) > 1:
        raise UserError(f"The plan has tensor_parallel {size}, and PipelineStrategy has no tensor parallelism.")
    runnable_profile(plan)


def check_devices(plan: Plan, devices: int, nodes: int) -> None:
    layout = plan.layout
    if devices * nodes != layout.devices:
        raise UserError(
            f"The plan is for {layout.devices} device(s), as {layout.data_parallel} pipeline(s) of {layout.ranks}, and "
            f"the Trainer has {devices * nodes}. Set --trainer.devices and --trainer.num_nodes to match, or plan again."
        )


def check_trainer(trainer: lightning.Trainer) -> None:
    if trainer.state.fn == "predict":
        raise UserError("PipelineStrategy does not predict. Its checkpoint opens in one process, with no strategy.")
    if trainer.strategy.root_device.type not in ("cpu", "cuda"):
        raise UserError(f"PipelineStrategy runs on the CPU and on CUDA, not on {trainer.strategy.root_device.type}.")
    if trainer.precision not in PRECISIONS or (
        isinstance(plugin := trainer.precision_plugin, MixedPrecision) and plugin.scaler is not None
    ):
        raise UserError(f"PipelineStrategy takes --trainer.precision {listed(PRECISIONS)}, not '{trainer.precision}'.")
    parts = trainer.lightning_module.modules()
    if private.synchronises_batch_norm(trainer) or any(isinstance(part, torch.nn.SyncBatchNorm) for part in parts):
        raise UserError("PipelineStrategy has no --trainer.sync_batchnorm: batch norm sees one microbatch at a time.")
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for kind, reason in _CALLBACKS.items():
            if isinstance(callback, kind):
                raise UserError(f"PipelineStrategy cannot run {type(callback).__name__}, which {reason}.")


def check_module(module: lightning.LightningModule) -> None:
    name = type(module).__name__
    if isinstance(module, Task) and not hasattr(module, "pipeline_step"):
        raise UserError(
            f"PipelineStrategy cannot train a {name}, whose step is more than one chain of layers and a loss. "
            "Leave --trainer.strategy out, and --trainer.devices trains it with data parallelism."
        )
    if isinstance(module, Task) and not type(module).training_step.__module__.startswith("lit_tasks."):
        raise UserError(
            f"{name} replaces the task's training_step, which a pipeline does not call. Use data parallelism."
        )
    if not callable(getattr(module, "layered", None)):
        raise UserError(f"{name} has no method `layered(micro_batch_size, length)`, which lists a pipeline's layers.")
    if not module.automatic_optimization or is_overridden("backward", module):
        raise UserError(f"A pipeline runs the backward itself, so {name} cannot have manual optimization or its own.")


def check_layers(plan: Plan, model: LayeredModel, precision: str) -> None:
    profile = runnable_profile(plan)
    names = profile.layer_names
    if list(model.layers) != names:
        raise UserError(
            f"The plan is for another model. It has {len(names)} layers ({listed(names, 4)}), and this one has "
            f"{len(model.layers)} ({listed(model.layers, 4)}). {_REPLAN}"
        )
    profiled = profile.run.get("precision", "32-true")
    costs = profile.by_size[plan.layout.micro_batch_size] if profile.knows_memory else []
    # The last layer is left out, since the data may choose its size.
    for (name, layer), cost in zip(model.layers.items(), costs[:-1], strict=False):
        size = sum(
            tensor.numel() * (2 if profiled == "bf16-true" and tensor.is_floating_point() else tensor.element_size())
            for tensor in (*layer.parameters(), *layer.buffers())
        )
        planned = cost.resident_bytes - 3 * cost.gradient_bytes
        if not math.isclose(size, planned, rel_tol=0.01):
            raise UserError(
                f"The plan is for another model: its layer '{name}' has {planned:,.0f} bytes of weights, and this "
                f"one has {size:,}. {_REPLAN}"
            )
    if profiled != precision:
        say(f"Warning: the plan's times and memory are for {profiled}, and this run is in {precision}.")


def check_optimizers(optimizers: list[torch.optim.Optimizer]) -> None:
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers):
        raise UserError("PipelineStrategy cannot run LBFGS, which needs all of the weights on one rank.")


def check_batch_size(plan: Plan, source: Any) -> None:
    """A short batch is padded, so with a smaller size than the plan's, every step would waste its time unseen."""
    layout, size = plan.layout, getattr(source, "batch_size", None)
    planned = layout.global_batch // layout.data_parallel
    if size not in (None, planned):
        raise UserError(
            f"The batch size is {size}, and the plan's global batch of {layout.global_batch} gives each of its "
            f"{layout.data_parallel} pipeline(s) {planned}. Set --data.batch_size {planned}, or plan again."
        )
