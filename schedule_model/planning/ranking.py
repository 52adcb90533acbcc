"""The outcome of a search, and why each loser lost."""

import math
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from schedule_model.planning.advice import bubble_advice
from schedule_model.planning.layout import Layout
from schedule_model.planning.plans import Plan
from schedule_model.wording import size_text, table, time_text, wrapped

# A column that would say only this is left out.
_USUAL = {"context": 1, "expert": 1, "precision": "bf16", "gradients": "fp32", "FSDP": "no"}
_MOST_TEMPTING = 3


class Overflow(NamedTuple):
    """A layout that does not fit. Its step and its bytes are at least these, and `examined` ones are near them."""

    layout: Layout
    step_ms: float
    needs: float
    examined: bool


@dataclass(frozen=True, eq=False, repr=False)
class Ranking:
    """Print it for the table.

    Attributes:
        plans: Those that fit, fastest first.
        overflows: Of the layouts found not to fit in `limit` bytes, those examined, and the smallest of each schedule.
        considered, simulated, too_large: Counts of layouts.
        unsettled: The layouts that no bound rules out, but that were expected to be slower or too large.
        refused: Why other layouts were impossible, and how many for each reason.
    """

    plans: list[Plan]
    overflows: list[Overflow]
    limit: float
    considered: int
    simulated: int
    too_large: int
    unsettled: int
    refused: dict[str, int]

    @property
    def best(self) -> Plan:
        return self.plans[0]

    def verdict(self, plan: Plan) -> str:
        """Say how much slower than the best a plan is, and name the part of its step that grew most."""
        if plan is self.best:
            return "fastest"
        if (behind := plan.step_ms / (self.best.step_ms or 1) - 1) < 5e-4:
            return "as fast"
        own, best = _parts(plan), _parts(self.best)
        cause = max(own, key=lambda name: own[name] - best[name])
        return f"+{behind:.1%}: {time_text(own[cause] - best[cause])} more {cause}"

    def __str__(self) -> str:
        limit = "no memory limit" if math.isinf(self.limit) else f"a limit of {size_text(self.limit)} a device"
        slower = self.considered - self.simulated - self.too_large - self.unsettled
        counts = {
            "simulated": self.simulated,
            "too large": self.too_large,
            "ruled out by a bound on their time": slower,
            "unpromising and left untried": self.unsettled,
        }
        tally = ", ".join(f"{number:,} {fate}" for fate, number in counts.items() if number)
        lines = [f"Of {self.considered:,} layouts under {limit}: {tally}."]
        commonest = sorted(self.refused, key=self.refused.__getitem__, reverse=True)
        lines += [f"Left out where {reason}." for reason in commonest[:4]]
        return "\n".join([self._table(), "", wrapped(lines + bubble_advice(self.best))])

    def _table(self) -> str:
        rows = []
        for place, plan in enumerate(self.plans, 1):
            figures = {"step": time_text(plan.step_ms)}
            if plan.mfu is not None:
                figures |= {"tokens/s": f"{plan.tokens_per_second:,.0f}", "MFU": f"{plan.mfu:.1%}"}
            figures["bubble"] = f"{plan.result.bubble_rate:.1%}"
            figures["memory"] = size_text(plan.peak_bytes) if plan.costs.knows_memory else "unknown"
            rows.append({"#": place, **_cells(plan.layout), **figures, "": self.verdict(plan)})
        for layout, step, needs, _ in self._telling_overflows():
            figures = {"step": f">{time_text(step)}", "memory": f">{size_text(needs)}", "": "does not fit"}
            rows.append({"#": "-", **_cells(layout), **figures})
        header = [name for name in rows[0] if name not in _USUAL or any(row[name] != _USUAL[name] for row in rows)]
        left = [at for at, name in enumerate(header) if isinstance(_cells(self.best.layout).get(name), str) or not name]
        return table(header, [[row.get(name, "") for name in header] for row in rows], left)

    def _telling_overflows(self) -> list[Overflow]:
        """The nearest misses that might have won, and the smallest layout of each schedule that never fits."""
        ranked = {plan.layout.schedule for plan in self.plans}
        tempting: dict[tuple[int, ...], Overflow] = {}
        absent: dict[str, Overflow] = {}
        for overflow in sorted(self.overflows, key=lambda overflow: overflow.needs):
            if overflow.layout.schedule not in ranked:
                absent.setdefault(overflow.layout.schedule, overflow)
            elif overflow.examined and overflow.step_ms < self.best.step_ms:
                tempting.setdefault(overflow.layout.grid, overflow)
        return [*list(tempting.values())[:_MOST_TEMPTING], *absent.values()]

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{escape(str(self))}</pre>{self.best._repr_html_()}"


def _cells(layout: Layout) -> dict[str, object]:
    return {
        "schedule": layout.schedule,
        **dict(zip(("ranks", "data", "tensor", "context"), layout.grid, strict=True)),
        "expert": layout.expert_parallel,
        "chunks": layout.chunks_per_rank,
        "micro": layout.micro_batch_size,
        "recompute": f"{layout.recompute_layers}/chunk" if layout.recompute_layers else layout.recompute,
        "precision": layout.precision,
        "gradients": layout.gradients,
        "FSDP": "yes" if layout.shard_weights else "no",
    }


def _parts(plan: Plan) -> dict[str, float]:
    """Divide the step into parts that add up to it."""
    layout, result, times = plan.layout, plan.result, plan.cut().times
    share, busy = layout.microbatches / layout.ranks, sum(result.busy) / layout.ranks
    plain, again = share * (times["forward"] + times["backward"]).sum(), share * times["recompute"].sum()
    return {
        "compute and traffic" if plan.costs.has_ends else "compute": plain,
        "recomputation": again,
        "for splitting the backward": busy - plain - again,
        "on the busiest rank": max(result.busy) - busy,
        "waiting": result.makespan - max(result.busy),
        "gradient reduction": result.optimizer_start - result.makespan,
        "in the optimizer": result.step_time - result.optimizer_start,
    }
