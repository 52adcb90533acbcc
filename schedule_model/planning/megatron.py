"""A layout as Megatron-LM's arguments."""

from itertools import groupby
from typing import Any

from schedule_model.costs.analytic import ShapeCosts
from schedule_model.costs.base import Costs
from schedule_model.costs.kernels import Kernels, Setting
from schedule_model.costs.measured import Profile
from schedule_model.costs.transformer import Transformer
from schedule_model.errors import UserError
from schedule_model.orders import group_sizes
from schedule_model.planning.layout import Layout

MEGATRON_SCHEDULES = ("1f1b", "interleaved-1f1b")

# For each flag, its value or values; True for a switch; or False or None to leave it out.
Flags = dict[str, Any]


def objection(costs: Costs, layout: Layout) -> str | None:
    if not costs.has_ends:
        return "the model was not given as a transformer's shape or a MindSpeed profile"
    if layout.schedule not in MEGATRON_SCHEDULES:
        return f"Megatron-LM does not run {layout.schedule}"
    if layout.ranks > 1 and (layout.shard_weights or layout.gradients == "sharded"):
        return "Megatron-LM does not shard weights or gradients within a pipeline"
    if isinstance(costs, ShapeCosts) and (reason := _model_objection(costs.shape, layout)):
        return reason
    if layout.chunks_per_rank > 1:
        sizes = group_sizes(layout.schedule, layout.ranks, layout.microbatches)
        # Its last group may be the only short one, and no group may be smaller than the pipeline.
        if layout.ranks == 1 or sizes[-1] < layout.ranks or len(set(sizes[:-1])) > 1:
            return (
                f"Megatron-LM cannot interleave {layout.microbatches} microbatches over {layout.ranks} ranks this way"
            )
    return None


def _model_objection(shape: Transformer, layout: Layout) -> str | None:
    if shape.experts and layout.tensor_parallel > 1 and not layout.sequence_parallel:
        return "Megatron-LM needs sequence_parallel for experts beside tensor ranks"
    if shape.multi_token_layers > 1 and layout.paired_share(layout.schedule, layout.chunks_per_rank):
        return "Megatron-LM hides the experts' traffic beside at most one multi-token layer"
    if shape.chunked or not shape.causal or (shape.value_size != shape.head_size and not shape.kv_rank):
        return "Megatron-LM's GPT has no flags for this model's attention"
    return None


def megatron_flags(costs: Costs, layout: Layout) -> list[str]:
    if reason := objection(costs, layout):
        raise UserError(f"There are no Megatron flags for this plan: {reason}.")
    shape = costs.shape if isinstance(costs, ShapeCosts) else None
    flags = _division(layout, shape.multi_token_layers if shape else 0) | _recomputation(layout, shape)
    if isinstance(costs, ShapeCosts):
        flags |= _sharding(costs, layout) | _kernels(costs, layout) | _model(costs.shape)
    elif isinstance(costs, Profile) and (ulysses := costs.ulysses_parallel) > 1:
        ring = layout.context_parallel // ulysses
        flags["cp-comm-type"] = "a2a+p2p" if ring > 1 else "a2a"
        flags["hierarchical-context-parallel-sizes"] = ring > 1 and [ulysses, ring]
    words = []
    for name, value in flags.items():
        if value is not None and value is not False:
            words += [f"--{name}", *map(str, [] if value is True else value if isinstance(value, list) else [value])]
    return words


def _division(layout: Layout, multi_token_layers: int) -> Flags:
    flags: Flags = {
        "tensor-model-parallel-size": layout.tensor_parallel,
        "pipeline-model-parallel-size": layout.ranks,
        "micro-batch-size": layout.micro_batch_size,
        "global-batch-size": layout.global_batch,
        "context-parallel-size": layout.context_parallel > 1 and layout.context_parallel,
        "expert-model-parallel-size": layout.expert_parallel > 1 and layout.expert_parallel,
    }
    layers = list(layout.partition)
    layers[0] -= 1
    layers[-1] -= 1
    if len(set(layers)) > 1 or not layers[0]:
        flags["pipeline-model-parallel-layout"] = _layout_text(layers, multi_token_layers)
    elif layout.chunks_per_rank > 1:
        flags["num-layers-per-virtual-pipeline-stage"] = layers[0]
    group = group_sizes(layout.schedule, layout.ranks, layout.microbatches)[0]
    if layout.chunks_per_rank > 1 and group != layout.ranks:
        flags["microbatch-group-size-per-virtual-pipeline-stage"] = group
    return flags


def _recomputation(layout: Layout, shape: Transformer | None) -> Flags:
    flags: Flags = {"recompute-granularity": layout.recompute != "none" and layout.recompute}
    if layout.recompute == "full":
        flags["recompute-method"] = "block" if layout.recompute_layers else "uniform"
        flags["recompute-num-layers"] = layout.recompute_layers or 1
    elif layout.recompute == "selective" and shape and shape.attention == "flash":
        flags["recompute-modules"] = [
            "layernorm",
            *["moe_act"] * (shape.experts > 0),
            *["mla_up_proj"] * (shape.kv_rank > 0),
        ]
    return flags


def _sharding(costs: ShapeCosts, layout: Layout) -> Flags:
    scattered = layout.shard_weights or layout.gradients == "sharded"
    sharded = scattered or layout.shard_optimizer
    flags: Flags = {
        "sequence-parallel": layout.sequence_parallel,
        "use-distributed-optimizer": sharded,
        "grad-reduce-in-bf16": costs.reduces_in_16_bits(layout),
    }
    if scattered:
        flags |= {
            "use-megatron-fsdp": True,
            "data-parallel-sharding-strategy": "optim_grads_params" if layout.shard_weights else "optim_grads",
            "megatron-fsdp-main-grads-dtype": "bf16" if layout.gradients == "bf16" else "fp32",
            "ckpt-format": "fsdp_dtensor",
        }
    return flags | {
        "tp-comm-overlap": layout.overlap and layout.sequence_parallel and layout.tensor_parallel > 1,
        "overlap-grad-reduce": layout.overlap,
        "overlap-param-gather": layout.overlap and sharded,
        "overlap-moe-expert-parallel-comm": layout.paired_share(layout.schedule, layout.chunks_per_rank) > 0,
        "fp8-param-gather": layout.precision == "fp8" and sharded,
    }


def _kernels(costs: ShapeCosts, layout: Layout) -> Flags:
    shape, fp8 = costs.shape, layout.precision == "fp8"
    kernels = Kernels(shape, costs.device, Setting.of(layout))
    ways = {kind: kernels.context_exchange(kind)[0] for kind in set(shape.kinds)}
    each = [ways[kind] for kind in shape.kinds]
    return {
        "bf16": True,
        "fp8-format": fp8 and "hybrid",
        "fp8-recipe": fp8 and "tensorwise",
        "attention-backend": shape.attention,
        "cross-entropy-loss-fusion": shape.attention == "flash",
        "cp-comm-type": layout.context_parallel > 1 and (each if len(set(each)) > 1 else each[0]),
    }


def _model(shape: Transformer) -> Flags:
    """What the costs depend on. Norms, positions and the router's scoring stay the user's to give."""
    flags: Flags = {
        "num-layers": shape.layers,
        "hidden-size": shape.hidden_size,
        "ffn-hidden-size": shape.ffn_size,
        "num-attention-heads": shape.heads,
        "seq-length": shape.sequence_length,
        "max-position-embeddings": shape.sequence_length,
        "vocab-size": shape.vocab_size,
        "swiglu": shape.gated,
        "untie-embeddings-and-output-weights": not shape.tied_embeddings,
    }
    if not shape.dropout:
        flags |= {"hidden-dropout": 0, "attention-dropout": 0}
    if shape.kv_rank:
        flags |= {
            "multi-latent-attention": True,
            "q-lora-rank": shape.q_rank or None,
            "kv-lora-rank": shape.kv_rank,
            "qk-head-dim": shape.head_size - shape.rope_size,
            "qk-pos-emb-head-dim": shape.rope_size,
            "v-head-dim": shape.value_size,
        }
    else:
        grouped = shape.kv_heads < shape.heads
        flags |= {
            "kv-channels": shape.head_size,
            "group-query-attention": grouped,
            "num-query-groups": grouped and shape.kv_heads,
        }
    if shape.window:
        flags["window-size"] = f"{shape.window - 1},0"
        flags["window-attn-skip-freq"] = bool(shape.full_attention_layers) and _pattern(
            [kind.windowed for kind in shape.kinds]
        )
    if shape.experts:
        flags |= {
            "num-experts": shape.experts,
            "moe-router-topk": shape.experts_per_token,
            "moe-router-pre-softmax": shape.experts_per_token == 1,
            "moe-ffn-hidden-size": shape.expert_size,
            "moe-shared-expert-intermediate-size": shape.shared_expert_size or None,
            "moe-layer-freq": bool(shape.dense_layers) and _pattern([kind.routed for kind in shape.kinds]),
            "expert-tensor-parallel-size": 1,
            "moe-token-dispatcher-type": "alltoall",
            "moe-grouped-gemm": True,
            "moe-permute-fusion": True,
            "disable-bias-linear": True,
        }
    if shape.multi_token_layers:
        flags |= {"mtp-num-layers": shape.multi_token_layers, "position-embedding-type": "rope"}
    return flags


def _pattern(layers: list[bool]) -> str:
    """Write a 1 or a 0 for each layer, as a Python list with its repeats multiplied."""
    period = next(size for size in range(1, len(layers) + 1) if layers == layers[:size] * (len(layers) // size))
    runs = "+".join(f"[{int(value)}]*{len(list(same))}" for value, same in groupby(layers[:period]))
    return f"({runs})*{len(layers) // period}" if period < len(layers) else f"({runs})"


def _layout_text(layers: list[int], multi_token_layers: int) -> str:
    """Write each chunk's transformer layers as t, between the embedding E and the multi-token layers m and loss L."""
    first, *middle, last = ("t" * size if size < 3 else f"t*{size}" for size in layers)
    runs = [(text, len(list(same))) for text, same in groupby(middle)]
    return (
        f"E{first}|"
        + "".join(f"({text}|)*{times}" if times > 1 else f"{text}|" for text, times in runs)
        + f"{last}{'m' * multi_token_layers}L"
    )
