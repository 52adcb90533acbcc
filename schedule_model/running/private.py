"""Every private name of torch that this package uses. `tests/schedule_model/test_running.py` fails if one moves."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.distributed.pipelining.schedules import _PipelineScheduleRuntime
from torch.utils._pytree import tree_leaves, tree_map

from schedule_model.running.batch_norm import statistics_kept
from schedule_model.schedule import Schedule

__all__ = [
    "PipelineStage",
    "changes_of",
    "is_view",
    "next_node_number",
    "node_number",
    "own_tensors",
    "runtime_for",
    "stage_backward_input",
    "stage_backward_weight",
    "tree_leaves",
    "tree_map",
]


class PipelineStage(pipelining.PipelineStage):
    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        """Older torch greets a neighbouring stage on this very rank too, which gloo refuses."""
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.peer != torch.distributed.get_rank()]

    def _prepare_forward_infra(self, *args: Any, **kwargs: Any) -> Any:
        """This runs the stage once to find its shapes, and before torch 2.14 batch norm learns from that pass."""
        with statistics_kept(self.submod):
            return super()._prepare_forward_infra(*args, **kwargs)


def runtime_for(
    schedule: Schedule, stages: Sequence[PipelineStage], loss: Callable[..., Tensor], averages: bool = True
) -> Any:
    """Return PyTorch's runtime for this rank's stages, loaded with the order.

    If it `averages`, it divides the gradients by the number of microbatches, and with them any that were there before.
    """
    # On a failure the runtime logs the whole schedule, which would bury the cause.
    logging.getLogger("torch.distributed.pipelining.schedules").setLevel(logging.CRITICAL)
    runtime = _PipelineScheduleRuntime(list(stages), schedule.microbatches, loss_fn=loss, scale_grads=averages)
    with tempfile.TemporaryDirectory() as folder:
        schedule.save(path := Path(folder) / "schedule.csv")
        runtime._load_csv(str(path))
    return runtime


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which they are made."""
    return int(torch.autograd._get_sequence_nr())


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def own_tensors(module: nn.Module) -> list[dict[str, Any]]:
    """Return the tables in which a module looks up its own parameters and buffers."""
    return [module._parameters, module._buffers]


def changes_of(tensor: Tensor) -> int:
    """Return how often the tensor, or a view of it, has been changed in place."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()
