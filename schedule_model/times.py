"""The times of a step's actions and transfers, checked and laid out by kind and chunk."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from schedule_model.checks import Floats, Integers, amount, amounts, choice
from schedule_model.errors import UserError
from schedule_model.memory import Memory
from schedule_model.schedule import BACKWARD, FORWARD, INPUT

Values = float | Sequence[float] | Floats
Matrix = float | Sequence[Sequence[float]] | Floats
SENDS = ("overlapped", "blocking")


@dataclass(frozen=True, eq=False)
class Times:
    """Tables of [kind, chunk].

    Attributes:
        compute: The action itself.
        arrival: The transfer of its input.
        pause: From its end until its rank is free: the gap, and a blocking send.
    """

    compute: Floats
    arrival: Floats
    pause: Floats


def checked_times(
    placement: Integers,
    split: bool,
    *,
    forward: Values,
    backward: Values | None = None,
    backward_input: Values | None = None,
    backward_weight: Values | None = None,
    recompute: Values = 0.0,
    comm: Matrix = 0.0,
    transfer: Values = 0.0,
    send: str = "overlapped",
    gap: float = 0.0,
    slowdown: Values = 1.0,
) -> Times:
    chunks, ranks = len(placement), int(placement.max()) + 1
    compute, arrival, pause = np.zeros((3, 4, chunks))
    compute[FORWARD] = amounts("forward", forward, (chunks,), "chunk")
    halves = {"backward_input": backward_input, "backward_weight": backward_weight}
    if lacking := [name for name, value in halves.items() if value is None]:
        if split or len(lacking) == 1:
            raise UserError(
                f"{' and '.join(lacking)} must be given for a split backward. Measure them if you can: "
                "together they usually take longer than the whole backward."
            )
        if backward is None:
            raise UserError("backward is missing. Give it, or backward_input and backward_weight.")
    else:
        compute[INPUT:] = [amounts(name, value, (chunks,), "chunk") for name, value in halves.items()]
    compute[BACKWARD] = (
        compute[INPUT:].sum(0) if backward is None else amounts("backward", backward, (chunks,), "chunk")
    )
    compute[BACKWARD : INPUT + 1] += amounts("recompute", recompute, (chunks,), "chunk")
    compute *= amounts("slowdown", slowdown, (ranks,), "rank")[placement]

    links = amounts("comm", comm, (ranks, ranks), "sender and receiver")
    sizes = amounts("transfer", transfer, (chunks - 1,), "boundary between chunks")
    lower, upper = placement[:-1], placement[1:]
    up, down = (links[lower, upper] + sizes) * (lower != upper), (links[upper, lower] + sizes) * (lower != upper)
    arrival[FORWARD, 1:], arrival[BACKWARD : INPUT + 1, :-1] = up, down
    if choice("send", send, SENDS) == "blocking":
        pause[FORWARD, :-1], pause[BACKWARD : INPUT + 1, 1:] = up, down
    return Times(compute, arrival, pause + amount("gap", gap))


def checked_memory(
    placement: Integers, activation: Values, activation_kept: Values | None, workspace: Values, resident: Values
) -> Memory:
    chunks, ranks = (len(placement),), (int(placement.max()) + 1,)
    held = amounts("activation", activation, chunks, "chunk")
    kept = held if activation_kept is None else amounts("activation_kept", activation_kept, chunks, "chunk")
    return Memory(
        held, kept, amounts("workspace", workspace, chunks, "chunk"), amounts("resident", resident, ranks, "rank")
    )
