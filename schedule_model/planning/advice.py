"""What a plan's figures mean, and what would improve them."""

from dataclasses import replace
from typing import Any

from schedule_model.costs.analytic import ShapeCosts
from schedule_model.planning import accuracy
from schedule_model.planning.plans import Plan, estimate, memory_limit
from schedule_model.wording import size_text, time_text

_MUCH_BUBBLE = 1 / 3
# With so many microbatches a rank, 1F1B's bubble is under a fifth.
_ENOUGH = 4
# The mildest first.
_SAVINGS: list[dict[str, Any]] = [
    {"shard_optimizer": True},
    {"gradients": "bf16"},
    {"recompute": "selective", "recompute_layers": 0},
    {"shard_weights": True},
    {"recompute": "full", "recompute_layers": 0},
]


def speed(plan: Plan) -> list[str]:
    if not isinstance(plan.costs, ShapeCosts):
        return []
    lines = [f"{plan.tokens_per_second:,.0f} tokens a second for each device; MFU {plan.mfu:.1%} of the 16-bit peak."]
    if plan.step_range_ms:
        kind = accuracy.kind_of(plan.costs.shape)
        low, high = (time_text(float(f"{time:.3g}")) for time in plan.step_range_ms)
        lines.append(
            f"Expect {low} to {high} a step: nine in ten published runs of {kind} were as near their prediction."
        )
    return lines


def bubble_advice(plan: Plan) -> list[str]:
    layout, result, shape = plan.layout, plan.result, getattr(plan.costs, "shape", None)
    if result.bubble_rate < _MUCH_BUBBLE:
        return []
    remedies = []
    if (uneven := max(result.busy) * layout.ranks / sum(result.busy)) > 1.2:
        remedies.append(f"fewer ranks or another partition, as the busiest rank has {uneven:.1f} times the mean work")
    if layout.microbatches < _ENOUGH * layout.ranks:
        batch = _ENOUGH * layout.ranks * layout.micro_batch_size * layout.data_parallel
        remedies.append(
            f"a global_batch of {batch:,}, as {layout.ranks} ranks have only {layout.microbatches} microbatches"
        )
        if layout.micro_batch_size > 1:
            remedies.append("a smaller micro_batch_size")
        if shape and layout.context_parallel < plan.costs.options()["context_parallel"][-1]:
            remedies.append("more context_parallel in the place of ranks or replicas")
        remedies.append("fewer devices")
    if layout.chunks_per_rank == 1 and 2 * layout.chunks <= len(plan.costs.layer_names):
        remedies.append("an interleaved schedule")
    helps = "; ".join(remedies or ["fewer chunks or a faster link, as the ranks wait for transfers"])
    return [f"{result.bubble_rate:.0%} of this plan's step is bubble. What would help: {helps}."]


def memory_advice(plan: Plan, memory_gib: float | None) -> list[str]:
    costs, limit = plan.costs, memory_limit(plan.costs, memory_gib)
    if plan.peak_bytes <= limit * (1 + 1e-9):
        return []
    needs = size_text(plan.peak_bytes)
    if not isinstance(costs, ShapeCosts):
        return [f"This does not fit: it needs {needs}, of {size_text(limit)}."]
    whole = limit if memory_gib else limit / costs.usable_share
    if plan.peak_bytes <= whole:
        return [
            f"This is tight: it allocates {needs} of {size_text(whole)}, and PyTorch may reserve 3 to 9% more. "
            f"`plan` keeps under {size_text(limit)}."
        ]
    enough = [
        " ".join(f"--{name} {value}".removesuffix(" True") for name, value in saving.items() if value)
        for saving in _SAVINGS
        if not costs.objection(layout := replace(plan.layout, **saving))
        and replace(plan, layout=layout).cut().memory.peaks(plan.schedule).max() <= whole
    ]
    remedy = f" It would with {', or with '.join(enough)}." if enough else ""
    return [f"This does not fit: it needs {needs}, of {size_text(whole)}.{remedy}"]


def numerics_advice(plan: Plan) -> list[str]:
    """A search leaves 8-bit products alone unless asked, so say what they are worth."""
    layout = replace(plan.layout, precision="fp8")
    if plan.layout.precision == "fp8" or plan.costs.objection(layout):
        return []
    step = estimate(plan.costs, layout, schedule=plan.schedule).step_ms
    return [f"With --precision fp8, which changes the training's numbers, this layout would take {time_text(step)}."]
