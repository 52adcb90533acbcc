"""What the planner needs from a source of costs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from schedule_model.checks import Floats, Integers

if TYPE_CHECKING:
    from schedule_model.planning.layout import Layout

GIB = 2**30


@dataclass(frozen=True)
class LayerCost:
    """One layer and one microbatch on one device.

    Attributes:
        activation_bytes: Held from the forward until the backward.
        kept_bytes: Held between the input backward and the weight backward.
        workspace_bytes: Held besides while the backward runs.
        output_bytes: Sent to the next layer.
        resident_bytes: Weights, gradients and optimizer state.
        reduce_ms: The time that its gradients take to reach the replicas, once a step.
        hidden_ms: What its forward, and equally its backward, is shorter beside another microbatch's work.
        spared_bytes: What it would hold besides `activation_bytes` if it were not recomputed.
        accumulating_bytes: Held, by all the layers of a chunk at once, while the chunk's backward runs.
    """

    forward_ms: float
    backward_ms: float
    backward_input_ms: float = 0.0
    backward_weight_ms: float = 0.0
    recompute_ms: float = 0.0
    optimizer_ms: float = 0.0
    activation_bytes: float = 0.0
    kept_bytes: float = 0.0
    workspace_bytes: float = 0.0
    output_bytes: float = 0.0
    gradient_bytes: float = 0.0
    resident_bytes: float = 0.0
    reduce_ms: float = 0.0
    hidden_ms: float = 0.0
    spared_bytes: float = 0.0
    accumulating_bytes: float = 0.0


def columns(layers: Sequence[LayerCost]) -> dict[str, Floats]:
    # A shape repeats one object for all the layers of a kind.
    runs = [list(same) for _, same in groupby(layers, id)]
    values = np.repeat([list(vars(run[0]).values()) for run in runs], [len(run) for run in runs], axis=0)
    return dict(zip((part.name for part in fields(LayerCost)), values.T.astype(float, order="C"), strict=True))


class Costs(ABC):
    """A model on some hardware.

    Attributes:
        description: One line that names both.
        layer_names: The model's layers, between any two of which the pipeline may be cut.
        gap_ms: The runtime's time between two actions of a rank.
        memory_bytes: A device's memory, if known.
        usable_share: What of that a plan may allocate. The rest is for the runtime's buffers and for fragmentation.
        knows_memory: Whether the layers' sizes are known.
        has_ends: Whether the first and last layers are an embedding and a head, around transformer layers.
        buffers_transfers: Whether the runtime holds every microbatch's transfers until the step ends, as PyTorch does.
    """

    description: str
    layer_names: list[str]
    gap_ms: float = 0.0
    memory_bytes: float | None = None
    usable_share: float = 0.95
    knows_memory: bool = True
    has_ends: bool = False
    buffers_transfers: bool = False

    @abstractmethod
    def options(self) -> dict[str, list[Any]]:
        """Return what to search of `micro_batch_size`, `recompute`, and the tensor, context and expert sizes."""

    @abstractmethod
    def objection(self, layout: "Layout") -> str | None:
        """Say why these costs cannot describe a layout, if they cannot."""

    def split_objection(self, layout: "Layout") -> str | None:
        """Say why the layout's backwards could not be split, whatever its schedule."""
        return None

    @abstractmethod
    def layers(self, layout: "Layout") -> list[LayerCost]:
        """Return each layer's costs, which depend on neither the schedule nor its chunks."""

    @abstractmethod
    def transfer_ms(self, size: Floats, placement: Integers, layout: "Layout") -> Floats:
        """Return the time to send these bytes over each boundary between chunks."""

    @abstractmethod
    def reduction_ms(self, sending: Any, beside: Any, layout: "Layout") -> Any:
        """Return what a rank's `reduce_ms` add to its step, if they could run `beside` so much of its work."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]: ...


def ring_share(members: int) -> float:
    """Return how many times its size a ring all-reduce sends from each member."""
    return 2 * (members - 1) / members
