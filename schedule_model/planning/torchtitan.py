"""A layout as torchtitan's options."""

from itertools import islice

from schedule_model.costs.analytic import ShapeCosts
from schedule_model.costs.base import Costs
from schedule_model.errors import UserError
from schedule_model.orders import make_schedule
from schedule_model.planning.layout import Layout
from schedule_model.schedule import Schedule

_NAMES = {
    "gpipe": "GPipe",
    "1f1b": "1F1B",
    "interleaved-1f1b": "Interleaved1F1B",
    "looped-bfs": "LoopedBFS",
    "interleaved-zb": "InterleavedZeroBubble",
    "zb-v": "ZBVZeroBubble",
    "dualpipe-v": "DualPipeV",
}


def objection(costs: Costs, layout: Layout) -> str | None:
    if not isinstance(costs, ShapeCosts):
        return "the model was not given as a transformer's shape"
    if costs.shape.sequence_length % (pieces := 2 * layout.context_parallel * layout.tensor_parallel):
        return f"torchtitan needs a sequence_length that {pieces} divides"
    if layout.tensor_parallel > costs.shape.kv_heads:
        return "torchtitan does not divide a key head among tensor ranks"
    if layout.ranks == 1 and layout.chunks > 1:
        return "torchtitan has no chunks on one rank"
    if not _is_sharded(layout) and layout.context_parallel * layout.tensor_parallel % layout.expert_parallel:
        return "torchtitan takes its expert ranks from sharded replicas, so it needs shard_optimizer"
    return None


def name_of(layout: Layout, schedule: Schedule) -> str | None:
    """Return PyTorch's name for the order, if it has one and takes so many microbatches."""
    name, ranks, microbatches = layout.schedule, layout.ranks, layout.microbatches
    if (
        name not in _NAMES
        or microbatches < {"1f1b": ranks, "dualpipe-v": 2 * ranks}.get(name, 0)
        or (name.startswith("interleaved") and microbatches % max(1, microbatches // ranks))
        or (name not in ("gpipe", "1f1b") and layout.chunks_per_rank == 1)
        or schedule != make_schedule(name, ranks, layout.chunks_per_rank, microbatches=microbatches)
    ):
        return None
    return _NAMES[name]


def torchtitan_options(costs: Costs, layout: Layout, schedule: Schedule, schedule_csv: str | None) -> list[str]:
    if reason := objection(costs, layout):
        raise UserError(f"There are no torchtitan options for this plan: {reason}.")
    assert isinstance(costs, ShapeCosts)
    length, sharded = costs.shape.sequence_length, _is_sharded(layout)
    values: dict[str, object] = {
        "tensor_parallel_degree": layout.tensor_parallel,
        "pipeline_parallel_degree": layout.ranks,
        "context_parallel_degree": layout.context_parallel,
        "expert_parallel_degree": layout.expert_parallel,
        "data_parallel_shard_degree": layout.data_parallel if sharded else 1,
        "data_parallel_replicate_degree": 1 if sharded else layout.data_parallel,
        "fsdp_reshard_after_forward": "always" if layout.shard_weights else "never",
    }
    if layout.ranks > 1:
        values["num_pp_microbatches"] = layout.microbatches
        values["pipeline_parallel_schedule"] = (name := name_of(layout, schedule)) or "PipelineScheduleMulti"
        if not name:
            if schedule_csv is None:
                raise UserError(
                    f"PyTorch has no name for this {layout.schedule} order, so torchtitan needs its .csv file too."
                )
            values["pipeline_parallel_schedule_csv"] = schedule_csv
    values = {f"parallelism.{name}": value for name, value in values.items()} | {
        "training.max_context_length": length,
        "training.num_tokens_per_microbatch_per_dp_rank": layout.micro_batch_size * length,
        "training.num_tokens_per_train_step": layout.global_batch * length,
    }
    words = [word for name, value in values.items() for word in (f"--{name}", str(value))]
    if layout.tensor_parallel > 1 and not layout.sequence_parallel:
        words.append("--parallelism.no_enable_sequence_parallel")
    if layout.ranks > 1:
        modules = iter(["tok_embeddings", *(f"layers.{at}" for at in range(costs.shape.layers)), "norm,lm_head"])
        words += [
            "--parallelism.module_fqns_per_model_part",
            *(",".join(islice(modules, size)) for size in layout.partition),
        ]
    return words


def remarks(layout: Layout, schedule: Schedule, schedule_csv: str | None) -> list[str]:
    """Say what the options leave to the user."""
    lines = []
    if layout.ranks > 1 and schedule_csv is None and not name_of(layout, schedule):
        lines.append("Add --output order.csv to write that order.")
    layers = f" of {layout.recompute_layers} layers a chunk" * (layout.recompute_layers > 0)
    elsewhere = {
        f"{layout.recompute} activation checkpointing{layers}": layout.recompute != "none",
        "float8 products": layout.precision == "fp8",
        "asynchronous tensor parallelism": layout.overlap and layout.tensor_parallel > 1,
    }
    if wanted := [name for name, needed in elsewhere.items() if needed]:
        lines.append(f"Set {' and '.join(wanted)} in the model's config.")
    return [*lines, "torchtitan keeps weights and gradients otherwise than Megatron-LM, whose way was costed."]


def _is_sharded(layout: Layout) -> bool:
    return layout.shard_optimizer or layout.shard_weights or layout.gradients == "sharded"
