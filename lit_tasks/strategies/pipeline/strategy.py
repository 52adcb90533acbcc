"""The Lightning strategy that trains by a plan."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torchmetrics import Metric

from lit_tasks.distributed import require_agreement
from lit_tasks.strategies.pipeline import checks
from lit_tasks.strategies.pipeline.mesh import Mesh
from lit_tasks.strategies.pipeline.placement import Placement
from lit_tasks.strategies.pipeline.stages import Stages
from lit_tasks.strategies.pipeline.user_step import UserStep
from lit_tasks.task import Task
from lit_tasks.training.base import replace
from schedule_model import LayeredModel, Plan
from schedule_model.planning.plans import runnable_profile
from schedule_model.running.layered import Setting, build_model


class PipelineStrategy(DDPStrategy):
    """Trains a module's layers on several devices, as a plan from `lightning schedule plan` lays them out."""

    strategy_name = "pipeline"

    def __init__(
        self,
        plan: str | Path | Plan,
        *,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        timeout: timedelta = timedelta(minutes=30),
    ) -> None:
        """
        Args:
            plan: The plan's .json file, or the plan itself.
            start_method: How the ranks are started, as in DDPStrategy. A notebook needs "fork".
            timeout: How long a rank waits for the others.
        """
        super().__init__(start_method=start_method, timeout=timeout)
        self.plan = plan if isinstance(plan, Plan) else Plan.load(Path(plan).expanduser())
        self.plan_path = None if isinstance(plan, Plan) else str(Path(plan).expanduser().resolve())
        checks.check_plan(self.plan)
        self.stages: Stages | None = None
        self._user_step: UserStep | None = None
        # These outlast a run, since the optimizer's state stays spread over the ranks and may yet be saved.
        self._mesh: Mesh | None = None
        self._placement: Placement | None = None
        self._undo = ExitStack()
        self._failed = False

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        layout = self.plan.layout
        return {"num_replicas": layout.data_parallel, "rank": self.global_rank // layout.ranks}

    def set_world_ranks(self) -> None:
        checks.check_devices(self.plan, self.num_processes, self.num_nodes)
        super().set_world_ranks()

    def setup_environment(self) -> None:
        module = self._connected
        checks.check_module(module)
        checks.check_trainer(module.trainer)
        if module.trainer.state.fn == "fit" and isinstance(module, Task):
            checks.check_batch_size(self.plan, getattr(module.trainer, "datamodule", None))
        super().setup_environment()
        require_agreement({"the plan": (self.plan.layout, self.plan.schedule.rows())})
        self._mesh = self._mesh or Mesh(self.plan.layout, self.root_device)

    @property
    def _connected(self) -> lightning.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Build in host memory, since the whole model need not fit on a device."""
        with super().tensor_init_context(empty_init), torch.device("cpu"):
            yield

    def setup(self, trainer: lightning.Trainer) -> None:
        assert self.accelerator is not None and self._mesh is not None
        self.accelerator.setup(trainer)
        module, fitting, self._failed = self._connected, trainer.state.fn == "fit", False
        if fitting and isinstance(module, Task):
            module.check_pipeline()  # type: ignore[operator]
        model = self._layered(module)
        checks.check_layers(self.plan, model, trainer.precision)
        self.precision_plugin.convert_module(module)
        setting = Setting(self.root_device.type, torch.get_num_threads(), trainer.precision)
        stages = Stages(self.plan, module, list(model.layers.values()), setting, self._mesh)
        self._undo.callback(stages.relay.remove)
        stages.placement.place_own()
        if fitting:
            self.setup_optimizers(trainer)  # while every weight still has its shape
            checks.check_optimizers(self.optimizers)
        self.stages, self._placement = stages, stages.placement
        stages.placement.release_others(self.optimizers if fitting else [])
        self.model_to_device()
        for chunk in stages.chunks.values():
            setting.place(chunk, self.root_device)
        self.setup_precision_plugin()
        replace(self._undo, self.precision_plugin, "clip_grad_by_norm", stages.gradients.clip_by_norm)
        for metric in module.modules():
            if isinstance(metric, Metric) and metric.process_group is None:
                replace(self._undo, metric, "process_group", self._mesh.data_parallel_group)
        if fitting and not isinstance(module, Task):
            self._user_step = UserStep(module, model, stages)

    def _layered(self, module: lightning.LightningModule) -> LayeredModel:
        length = runnable_profile(self.plan).model.get("sequence_length")
        modes = {part: part.training for part in module.modules()}
        model = build_model(lambda size: module.layered(size, length), self.plan.layout.micro_batch_size)  # type: ignore[operator]
        for part, mode in modes.items():
            part.training = mode
        return model

    def on_train_start(self) -> None:
        checks.check_batch_size(self.plan, self._connected.trainer.train_dataloader)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        assert self.stages is not None
        self.stages.accumulated = self._connected.trainer.accumulate_grad_batches
        if batch_idx % self.stages.accumulated == 0:
            self.stages.gradients.clear()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self.stages is not None
        with self.precision_plugin.train_step_context():
            if self._user_step is not None:
                return self._user_step(args[0])
            return self._connected.pipeline_step(args[0], self.stages.train_on)  # type: ignore[operator]

    def pre_backward(self, closure_loss: Tensor) -> None:
        assert self.stages is not None
        self.stages.gradients.put_back()

    def optimizer_step(
        self, optimizer: torch.optim.Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        stages = self.stages
        assert stages is not None

        def averaged() -> Any:
            loss = closure()
            stages.gradients.average_over_replicas()
            return loss

        result = super().optimizer_step(optimizer, averaged, model, **kwargs)
        stages.placement.align_after_step()
        return result

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        batch = super().batch_to_device(batch, device, dataloader_idx)
        if self.stages is None or self._connected.trainer.training:
            return batch
        # Outputs come from the first rank's batch, and another's loader may have drawn a different one.
        return move_data_to_device(self.stages.mesh.share(0, batch), self.root_device)

    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        """A logged sum counts each pipeline once, though all of its ranks log the value."""
        if group is None and reduce_op == "sum" and self._mesh is not None:
            group = self._mesh.data_parallel_group
        return super().reduce(tensor, group, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Gather from each pipeline once."""
        return super().all_gather(tensor, group or (self._mesh and self._mesh.data_parallel_group), sync_grads)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        own = super().lightning_module_state_dict()
        return self.stages.placement.completed(own) if self.stages else own

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        own = super().optimizer_state(optimizer)
        return self._placement.whole_optimizer_state(own) if self._placement else own

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        whole = self.stages.placement.completed(checkpoint) if self.stages else checkpoint
        super().save_checkpoint(whole, filepath, storage_options)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self._placement is not None
        states = map(self._placement.own_optimizer_state, self.optimizers, checkpoint["optimizer_states"])
        super().load_optimizer_state_dict({"optimizer_states": list(states)})

    def on_exception(self, exception: BaseException) -> None:
        self._failed = True

    def teardown(self) -> None:
        stages, self.stages, self._user_step = self.stages, None, None
        self._undo.close()
        super().teardown()
        if stages is not None and not self._failed:  # after a failure, the other ranks may never answer
            stages.placement.regain_others()
