"""What a rank holds as it works through its order."""

from dataclasses import dataclass

import numpy as np

from schedule_model.checks import Floats
from schedule_model.schedule import BACKWARD, FORWARD, INPUT, WEIGHT, Schedule


@dataclass(frozen=True, eq=False)
class Memory:
    """Sizes in any one unit. The defaults count chunk-microbatches in flight.

    Attributes:
        activation: What a chunk's forward adds, and its backward frees.
        kept: What stays between I and W.
        workspace: What a chunk needs besides while its B or I runs, such as recomputed activations.
        resident: What a rank always holds: weights, gradients and optimizer state.
    """

    activation: Floats | float = 1.0
    kept: Floats | float = 1.0
    workspace: Floats | float = 0.0
    resident: Floats | float = 0.0

    def changes(self, chunks: int) -> tuple[Floats, Floats]:
        """Return, by kind and chunk, what an action leaves behind, and how far above that it goes while it runs."""
        left, above = np.zeros((2, 4, chunks))
        left[FORWARD], left[BACKWARD] = self.activation, -self.activation
        left[INPUT], left[WEIGHT] = self.kept - self.activation, -self.kept
        above[BACKWARD] = above[INPUT] = self.workspace
        return left, above + np.maximum(-left, 0)

    def levels(self, schedule: Schedule) -> tuple[Floats, Floats]:
        """Return the rank's memory during each action, and after it."""
        left, above = self.changes(schedule.chunks)
        # Every rank frees all that it takes, so one running sum serves them all.
        after = np.cumsum(left.take(schedule.cell))
        after += np.repeat(np.broadcast_to(self.resident, schedule.ranks), np.diff(schedule.bounds))
        return after + above.take(schedule.cell), after

    def peaks(self, schedule: Schedule) -> Floats:
        return np.maximum.reduceat(self.levels(schedule)[0], schedule.bounds[:-1])
