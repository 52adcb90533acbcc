"""A layout as Megatron-LM's arguments."""

from itertools import groupby

from schedule_model.costs.analytic import ShapeCosts
from schedule_model.costs.base import Costs
from schedule_model.errors import UserError
from schedule_model.orders import group_sizes
from schedule_model.planning.layout import Layout

MEGATRON_SCHEDULES = ("1f1b", "interleaved-1f1b")
_RECOMPUTE = {
    "none": [],
    "selective": ["--recompute-granularity", "selective"],
    "full": ["--recompute-granularity", "full", "--recompute-method", "uniform", "--recompute-num-layers", "1"],
}


def objection(costs: Costs, layout: Layout) -> str | None:
    if not costs.has_ends:
        return "the model was not given as a transformer's shape or a MindSpeed profile"
    if layout.schedule not in MEGATRON_SCHEDULES:
        return f"Megatron-LM does not run {layout.schedule}"
    if layout.chunks_per_rank > 1:
        sizes = group_sizes(layout.schedule, layout.ranks, layout.microbatches)
        # Its last group may be the only short one, and no group may be smaller than the pipeline.
        if layout.ranks == 1 or sizes[-1] < layout.ranks or len(set(sizes[:-1])) > 1:
            return (
                f"Megatron-LM cannot interleave {layout.microbatches} microbatches over {layout.ranks} ranks this way"
            )
    return None


def megatron_flags(costs: Costs, layout: Layout) -> list[str]:
    if reason := objection(costs, layout):
        raise UserError(f"There are no Megatron flags for this plan: {reason}.")
    values: dict[str, object] = {
        "tensor-model-parallel-size": layout.tensor_parallel,
        "pipeline-model-parallel-size": layout.ranks,
        "micro-batch-size": layout.micro_batch_size,
        "global-batch-size": layout.global_batch,
    }
    layers = list(layout.partition)
    layers[0] -= 1
    layers[-1] -= 1
    if len(set(layers)) > 1 or not layers[0]:
        values["pipeline-model-parallel-layout"] = _layout_text(layers)
    elif layout.chunks_per_rank > 1:
        values["num-layers-per-virtual-pipeline-stage"] = layers[0]
    group = group_sizes(layout.schedule, layout.ranks, layout.microbatches)[0]
    if layout.chunks_per_rank > 1 and group != layout.ranks:
        values["microbatch-group-size-per-virtual-pipeline-stage"] = group
    flags = [word for name, value in values.items() for word in (f"--{name}", str(value))]
    switches = {
        "--sequence-parallel": layout.sequence_parallel,
        "--use-distributed-optimizer": layout.shard_optimizer,
        "--use-flash-attn": isinstance(costs, ShapeCosts) and costs.shape.attention == "flash",
    }
    return flags + _RECOMPUTE[layout.recompute] + [switch for switch, on in switches.items() if on]


def _layout_text(layers: list[int]) -> str:
    """Write each chunk's transformer layers as t, between the embedding E and the loss L."""
    first, *middle, last = ("t" * size if size < 3 else f"t*{size}" for size in layers)
    runs = [(text, len(list(same))) for text, same in groupby(middle)]
    return (
        f"E{first}|" + "".join(f"({text}|)*{times}" if times > 1 else f"{text}|" for text, times in runs) + f"{last}L"
    )
