"""The outcome of a search, and why each loser lost."""

import math
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from schedule_model.planning.layout import Layout
from schedule_model.planning.plans import Plan
from schedule_model.wording import size_text, table, time_text

_HEADER = ("#", "schedule", "ranks", "data", "tensor", "chunks", "micro", "recompute", "step", "bubble", "memory", "")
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
        overflows: The layouts found not to fit in `limit` bytes.
        considered, simulated: Counts of layouts.
        unsettled: The layouts that no bound rules out, but no effort was left for. Most want a searched order.
        refused: Why other layouts were impossible, and how many for each reason.
    """

    plans: list[Plan]
    overflows: list[Overflow]
    limit: float
    considered: int
    simulated: int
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
        rows = []
        for place, plan in enumerate(self.plans, 1):
            peak = size_text(plan.peak_bytes) if plan.costs.knows_memory else "unknown"
            figures = [time_text(plan.step_ms), f"{plan.result.bubble_rate:.1%}", peak]
            rows.append([place, *_cells(plan.layout), *figures, self.verdict(plan)])
        for layout, step, needs, _ in self._telling_overflows():
            rows.append(["-", *_cells(layout), f">{time_text(step)}", "", f">{size_text(needs)}", "does not fit"])
        limit = "no memory limit" if math.isinf(self.limit) else f"a limit of {size_text(self.limit)} a device"
        slower = self.considered - self.simulated - len(self.overflows) - self.unsettled
        counts = {
            "simulated": self.simulated,
            "too large": len(self.overflows),
            "ruled out by a bound on their time": slower,
            "left untried": self.unsettled,
        }
        tally = ", ".join(f"{number:,} {fate}" for fate, number in counts.items() if number)
        lines = [table(_HEADER, rows, left=(1, 7, 11)), "", f"Of {self.considered:,} layouts under {limit}: {tally}."]
        commonest = sorted(self.refused, key=self.refused.__getitem__, reverse=True)
        return "\n".join(lines + [f"Left out where {reason}." for reason in commonest[:4]])

    def _telling_overflows(self) -> list[Overflow]:
        """The nearest misses that might have won, and the smallest layout of each schedule that never fits."""
        ranked = {plan.layout.schedule for plan in self.plans}
        tempting: dict[tuple[int, int, int], Overflow] = {}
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


def _cells(layout: Layout) -> list[object]:
    return [layout.schedule, *layout.grid, layout.chunks_per_rank, layout.micro_batch_size, layout.recompute]


def _parts(plan: Plan) -> dict[str, float]:
    """Divide the step into parts that add up to it."""
    layout, result, layers = plan.layout, plan.result, plan.costs.layers(plan.layout)
    share, busy = layout.microbatches / layout.ranks, sum(result.busy) / layout.ranks
    plain = share * sum(layer.forward_ms + layer.backward_ms for layer in layers)
    again = share * sum(layer.recompute_ms for layer in layers)
    return {
        "compute and tensor traffic" if plan.costs.has_ends else "compute": plain,
        "recomputation": again,
        "for splitting the backward": busy - plain - again,
        "on the busiest rank": max(result.busy) - busy,
        "waiting": result.makespan - max(result.busy),
        "gradient reduction": result.optimizer_start - result.makespan,
        "in the optimizer": result.step_time - result.optimizer_start,
    }
