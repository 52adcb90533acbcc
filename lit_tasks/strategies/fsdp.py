"""FSDP2 over all devices while fitting, with ordinary checkpoints."""

import copy
import warnings
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy, Strategy
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_tasks.console import say
from lit_tasks.distributed import is_sharded, sharded_like, whole
from lit_tasks.errors import UserError
from lit_tasks.training import private


def adopt(trainer: lightning.Trainer) -> None:
    """Take over a stock `ModelParallelStrategy`, whose checkpoints are neither whole nor written atomically."""
    if isinstance(trainer.strategy, FSDPStrategy):
        raise UserError("The tasks shard with FSDP2. Use lit_tasks.FSDP2Strategy.")
    if type(trainer.strategy) is ModelParallelStrategy:
        if private.asked_tensor_parallel_size(trainer.strategy) not in ("auto", 1):
            raise UserError("The tasks have no tensor parallelism. Use lit_tasks.FSDP2Strategy.")
        _require_parts(trainer.lightning_module)
        warnings.warn("Give the tasks lit_tasks.FSDP2Strategy, not ModelParallelStrategy.", DeprecationWarning, 1)
        trainer.strategy.__class__ = FSDP2Strategy


def _require_parts(module: Any) -> None:
    if not hasattr(module, "parts_to_shard"):
        raise UserError(f"A {type(module).__name__} cannot be sharded. Leave out --trainer.strategy.")


def is_sharding(trainer: lightning.Trainer | None) -> bool:
    return trainer is not None and isinstance(trainer.strategy, FSDP2Strategy) and trainer.state.fn == "fit"


class FSDP2Strategy(ModelParallelStrategy):
    """Shards the parts that a task names in `parts_to_shard`, and keeps the rest, and all adapters, on every device.

    The task is built and restored whole on the CPU, and is whole again after `fit`.
    """

    # Each sharded part's name, and an empty twin that takes its weights at the end.
    _twins: dict[str, nn.Module]

    restore_checkpoint_after_setup = False
    lightning_restore_optimizer = True
    load_checkpoint = Strategy.load_checkpoint
    load_model_state_dict = Strategy.load_model_state_dict
    lightning_module_state_dict = Strategy.lightning_module_state_dict
    optimizer_state = Strategy.optimizer_state

    def __init__(self, *, timeout: timedelta = timedelta(minutes=30)) -> None:
        """
        Args:
            timeout: How long a rank waits for the others.
        """
        super().__init__(timeout=timeout)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def setup_environment(self) -> None:
        _require_parts(self.lightning_module)
        super().setup_environment()

    def setup(self, trainer: lightning.Trainer) -> None:
        self._twins = {}
        if is_sharding(trainer):
            self._shard(self.lightning_module)
        Strategy.setup(self, trainer)

    def _shard(self, task: Any) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        for tensor in task.state_dict().values():
            tensor.copy_(self._from_first_rank(tensor))
        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        names = {module: name for name, module in task.named_modules()}
        for part in task.parts_to_shard():
            adapters = {parameter for name, parameter in part.named_parameters() if "lora_" in name}
            empty = {id(p): nn.Parameter(p.detach().to("meta"), p.requires_grad) for p in part.parameters()}
            self._twins[names[part]] = copy.deepcopy(part, empty)
            for parameter in part.parameters():
                parameter.data = parameter.data.contiguous()
            fully_shard(part, mesh=mesh, reshard_after_forward=True, ignored_params=adapters)
        total = sum(parameter.numel() for parameter in task.parameters())
        sharded = sum(parameter.numel() for parameter in task.parameters() if is_sharded(parameter))
        say(f"{sharded / total:.0%} of the {total:,} weights are sharded over {self.world_size} device(s).")

    def _from_first_rank(self, tensor: Tensor) -> Tensor:
        travelling = tensor.to(self.root_device).contiguous()
        dist.broadcast(travelling, 0)
        return travelling

    def post_backward(self, closure_loss: Tensor) -> None:
        """Average the gradients that FSDP does not."""
        assert self.lightning_module is not None
        own = (parameter.grad for parameter in self.lightning_module.parameters())
        if gradients := [each for each in own if each is not None and not is_sharded(each)]:
            mean = torch.cat([each.flatten() for each in gradients]) / self.world_size
            dist.all_reduce(mean)
            for each, values in zip(gradients, mean.split([each.numel() for each in gradients]), strict=True):
                each.copy_(values.view(each.shape))

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        from torch.distributed.tensor.experimental import implicit_replication

        with implicit_replication():  # the optimizer and the clipping get both kinds of tensor in one list
            return super().optimizer_step(*args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            optimizer.load_state_dict(saved | {"state": _sharded_state(optimizer, saved["state"])})

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        Strategy.save_checkpoint(self, self._gathered(checkpoint), filepath, storage_options)

    def _gathered(self, value: Any) -> Any:
        """Only the first rank keeps the whole tensors, and on the CPU."""
        if is_sharded(value):
            gathered = whole(value)
            return gathered.cpu() if self.is_global_zero else None
        if isinstance(value, dict):
            value = copy.copy(value)  # which keeps the layer versions of a state dictionary
            value.update({key: self._gathered(item) for key, item in value.items()})
        return [self._gathered(item) for item in value] if isinstance(value, list) else value

    def teardown(self) -> None:
        task: Any = self.lightning_module
        # After an error, the other ranks may not be there to gather from.
        if task is not None and not task.trainer.interrupted:
            for name, twin in self._twins.items():
                part = task.get_submodule(name)
                weights = part.state_dict()
                weights.update({key: whole(tensor).cpu() for key, tensor in weights.items()})
                twin.load_state_dict(weights, assign=True)
                task.set_submodule(name, twin.train(part.training))
            self._twins = {}
            task.cpu()
        super().teardown()


def _sharded_state(optimizer: Optimizer, state: dict[int, dict[str, Any]]) -> dict[int, dict[str, Any]]:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return {
        place: {
            name: sharded_like(value, parameters[place]) if getattr(value, "ndim", 0) else value
            for name, value in entries.items()
        }
        for place, entries in state.items()
    }
