"""A step's timeline, and the figures that follow from it."""

from schedule_model import pictures
from schedule_model.atomic import PathLike
from schedule_model.step import Step


class Result(Step):
    """A simulated step, which can be saved and shown."""

    def save(self, path: PathLike) -> None:
        """Write a timeline (.svg, .html), a Perfetto trace (.trace.json) or the figures (.json)."""
        pictures.save(path, {self.schedule.name: self})

    def _repr_html_(self) -> str:
        return pictures.inline({self.schedule.name: self})

    def __repr__(self) -> str:
        return f"<Result of {self.schedule.name}: step time {self.step_time:.6g}, bubble {self.bubble_rate:.1%}>"
