"""The times and the memory of one simulated step."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from schedule_model.checks import Floats, amount
from schedule_model.errors import UserError
from schedule_model.memory import Memory
from schedule_model.schedule import Schedule


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """One step, in the unit of the times that made it.

    Attributes:
        start, duration: Of each action, in the order of the schedule's arrays.
        grad_reduce, optimizer: What each rank spends after its last action.
        samples: The noisy step times, if noise was asked for.
        physical: Whether times are known to be milliseconds and sizes bytes.
        caption: Lines that name the model and the layout.
    """

    schedule: Schedule
    start: Floats
    duration: Floats
    grad_reduce: Floats
    optimizer: Floats
    memory: Memory = field(default_factory=Memory)
    samples: Floats | None = None
    physical: bool = False
    caption: tuple[str, ...] = ()

    @property
    def starts(self) -> list[list[float]]:
        """Each rank's start times, in its order of execution."""
        return [times.tolist() for times in self.schedule.by_rank(self.start)]

    @cached_property
    def rank_ends(self) -> Floats:
        last = self.schedule.bounds[1:] - 1
        return self.start[last] + self.duration[last]

    @property
    def makespan(self) -> float:
        """From the first start to the last end of an action, on any rank."""
        return float(self.rank_ends.max())

    @property
    def longest_span(self) -> float:
        """The longest that one rank takes from its first start to its last end: the pace if steps overlap."""
        return float((self.rank_ends - self.start[self.schedule.bounds[:-1]]).max())

    @property
    def optimizer_start(self) -> float:
        """Ranks reduce their gradients as they finish, then meet, as clipping by the global norm needs."""
        return float((self.rank_ends + self.grad_reduce).max())

    @property
    def step_time(self) -> float:
        """The makespan with gradient reduction and the optimizer."""
        return self.optimizer_start + float(self.optimizer.max())

    @cached_property
    def busy(self) -> list[float]:
        """The time that each rank computes."""
        return np.add.reduceat(self.duration, self.schedule.bounds[:-1]).tolist()

    @property
    def bubble(self) -> float:
        """The part of the makespan that the average rank does not compute."""
        idle = self.makespan - float(np.mean(self.busy))
        return idle if idle > 1e-10 * self.makespan else 0.0  # less is rounding

    @property
    def bubble_rate(self) -> float:
        return self.bubble / self.makespan if self.bubble else 0.0

    @property
    def span_bubble_rate(self) -> float:
        """The bubble rate over the longest span, as the Zero Bubble paper defines it."""
        return max(0.0, 1 - float(np.mean(self.busy)) / self.longest_span) if self.longest_span else 0.0

    @cached_property
    def peak_in_flight(self) -> list[int]:
        """For each rank, the most chunk-microbatches whose forward has run and whose B or W has not."""
        return [round(peak) for peak in Memory().peaks(self.schedule)]

    @cached_property
    def peak_memory(self) -> list[float]:
        return self.memory.peaks(self.schedule).tolist()

    def quantile(self, share: float) -> float:
        """Return the step time that this share of the noisy steps stays within."""
        if self.samples is None:
            raise UserError("Quantiles need samples: give `simulate` a `noise=Noise(...)`.")
        return float(np.quantile(self.samples, amount("share", share, most=1)))

    def to_dict(self) -> dict[str, Any]:
        figures = ("step_time", "makespan", "longest_span", "bubble", "bubble_rate", "span_bubble_rate")
        by_rank = ("busy", "peak_in_flight", "peak_memory", "starts")
        values = {"format": "schedule-result", "version": 1, "schedule": self.schedule.name}
        values |= {"units": {"time": "ms", "memory": "bytes"} if self.physical else None}
        values |= {name: getattr(self, name) for name in figures + by_rank} | {"orders": self.schedule.rows()}
        if self.samples is not None:
            values["quantiles"] = {str(share): self.quantile(share) for share in (0.05, 0.5, 0.95, 0.99)}
        return values
