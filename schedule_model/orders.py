"""The named schedules."""

from collections.abc import Callable

import numpy as np

from schedule_model.checks import MOST_ACTIONS, MOST_CHUNKS, MOST_RANKS, Integers, choice, count
from schedule_model.errors import UserError
from schedule_model.graph import Graph
from schedule_model.schedule import BACKWARD, FORWARD, INPUT, LETTERS, WEIGHT, Schedule, check_size

SCHEDULES = (
    "gpipe",
    "1f1b",
    "interleaved-1f1b",
    "looped-bfs",
    "zb-h1",
    "zb-h2",
    "interleaved-zb",
    "zb-v",
    "dualpipe-v",
)
# The other schedules take any number.
FIXED_CHUNKS_PER_RANK = {"gpipe": 1, "1f1b": 1, "zb-h1": 1, "zb-h2": 1, "zb-v": 2, "dualpipe-v": 2}
SPLIT = ("zb-h1", "zb-h2", "interleaved-zb", "zb-v", "dualpipe-v")
V_SHAPED = ("zb-v", "dualpipe-v")


def make_schedule(
    name: str, ranks: int, chunks_per_rank: int | None = None, *, microbatches: int, groups: str = "balanced"
) -> Schedule:
    """Return a named schedule, for any number of microbatches.

    Args:
        name: One of `SCHEDULES`.
        ranks: The pipeline's length.
        chunks_per_rank: By default 2 for the V-shaped schedules, and otherwise 1.
        microbatches: How many a step has.
        groups: How the interleaved schedules group microbatches. "balanced" groups differ by at most one, as
            PyTorch's do, and never deadlock. "fixed" ones hold `ranks` each, as MindSpeed's do, and the last may
            be short; if that order cannot run, `DeadlockError` is raised.
    """
    choice("schedule", name, SCHEDULES)
    choice("groups", groups, ("balanced", "fixed"))
    ranks = count("ranks", ranks, MOST_RANKS)
    microbatches = count("microbatches", microbatches, MOST_ACTIONS)
    local = checked_chunks_per_rank(name, ranks, chunks_per_rank)
    check_size(ranks * local, microbatches, name in SPLIT)
    if name in V_SHAPED:
        return _v_shaped(name, ranks, microbatches, _zb_v if name == "zb-v" else _dualpipe_v)
    sizes = group_sizes(name, ranks, microbatches, groups)
    lead = ranks if groups == "fixed" else sizes[0]
    trails = {"zb-h1": 1, "interleaved-zb": 1, "zb-h2": 2}
    delay = trails[name] * np.arange(ranks) if name in trails else None
    schedule = looped(name, local, sizes, warm_up(name, ranks, local, microbatches, lead), delay)
    if groups == "fixed":
        Graph(schedule).check()
    return schedule


def checked_chunks_per_rank(name: str, ranks: int, given: int | None) -> int:
    needed = FIXED_CHUNKS_PER_RANK.get(name)
    local = count("chunks_per_rank", (needed or 1) if given is None else given, MOST_CHUNKS // ranks)
    if needed not in (None, local):
        others = ", ".join(other for other in SCHEDULES if FIXED_CHUNKS_PER_RANK.get(other, local) == local)
        raise UserError(f"chunks_per_rank is {local}, but {name} has {needed}. These take {local}: {others}.")
    return local


def placement_of(ranks: int, chunks_per_rank: int, v_shaped: bool) -> Integers:
    chunk = np.arange(ranks * chunks_per_rank)
    return np.minimum(chunk, chunk[::-1]) if v_shaped else chunk % ranks


def group_sizes(name: str, ranks: int, microbatches: int, groups: str = "balanced") -> list[int]:
    if not name.startswith("interleaved"):
        return [microbatches]
    if groups == "fixed":
        whole, rest = divmod(microbatches, ranks)
        return [ranks] * whole + [rest] * (rest > 0)
    number = max(1, microbatches // ranks)
    size, larger = divmod(microbatches, number)
    return [size + 1] * larger + [size] * (number - larger)


def warm_up(name: str, ranks: int, local: int, microbatches: int, first_group: int) -> Integers:
    """Return how many forwards each rank of a looped schedule runs before it alternates with backwards."""
    if name in ("gpipe", "looped-bfs"):
        return np.full(ranks, local * microbatches)
    doubled = name == "zb-h2" or (name == "interleaved-1f1b" and local > 1)
    return (2 if doubled else 1) * np.arange(ranks - 1, -1, -1) + (local - 1) * first_group


def looped(name: str, local: int, sizes: list[int], warm: Integers, delay: Integers | None) -> Schedule:
    """Chunk s on rank s mod p. After `warm` forwards a rank alternates, and its W trails its I by `delay`."""
    ranks, microbatches = len(warm), sum(sizes)
    each = local * microbatches
    group = np.repeat(np.arange(len(sizes)), sizes)
    turn, number = np.divmod(
        np.argsort((group * local + np.arange(local)[:, None]).ravel(), kind="stable"), microbatches
    )
    rank, step, warm = np.arange(ranks)[:, None], np.arange(each), warm[:, None]
    rising, falling = turn * ranks + rank, (local - 1 - turn) * ranks + rank

    # An action's position is the number of forwards, backwards and weight steps before it.
    forwards = step + np.maximum(step - warm, 0)
    backwards = step + np.minimum(step + warm + 1, each)
    streams: list[tuple[int, Integers, Integers, Integers, Integers | int]]
    if delay is None:
        streams = [
            (FORWARD, forwards, rising, number, 0),
            (BACKWARD, backwards, falling, number[::-1] if name == "looped-bfs" else number, warm),
        ]
    else:
        late = delay[:, None]
        weights = step + np.minimum(step + late + 1, each) + np.minimum(step + late + warm + 1, each)
        streams = [
            (FORWARD, forwards + np.maximum(step - warm - late, 0), rising, number, 0),
            (INPUT, backwards + np.maximum(step - late, 0), falling, number, warm),
            (WEIGHT, weights, falling, number, warm + late),
        ]
    period = len(streams)
    bounds = np.arange(ranks + 1) * each * period
    # Later ranks warm up for less long. Half of that lead lets forwards travel, and the other half backwards.
    beat = period * step + period * (warm[0] - warm) // 2
    kind, chunk, microbatch, waves = np.empty((4, bounds[-1]), np.intp)
    for phase, (letter, position, chunks, numbers, behind) in enumerate(streams):
        position += bounds[:-1, None]
        kind[position], chunk[position], microbatch[position] = letter, chunks, numbers
        waves[position] = beat + (period * behind + phase)
    placement = placement_of(ranks, local, v_shaped=False)
    return Schedule(name, microbatches, placement, bounds, kind, chunk, microbatch, np.empty(0, np.intp), waves)


# A V-shaped rank is written as letters: lower case for its chunk on the way down, upper case for its chunk on the way
# back. "&" joins a pair. Each letter takes its chunk's next microbatch.
def _zb_v(rank: int, ranks: int, microbatches: int) -> str:
    below = ranks - rank
    return (
        "f" * (2 * below - 1)
        + "Ff" * rank
        + "FIW" * below
        + "fiwFIW" * (microbatches - 2 * below + 1 - rank)
        + "iwFIW" * (below - 1)
        + "iI" * rank
        + "iw" * below
        + "W" * rank
        + "w" * rank
    )


def _dualpipe_v(rank: int, ranks: int, microbatches: int) -> str:
    below = ranks - rank - 1
    steady = "f&BF&b" * (microbatches - 2 * ranks + rank + 1)
    if below == 0:
        steady = steady.replace("&", "", 1)
    # The second half of the closing backwards are split, and their weight steps fill the drain in the same order.
    whole, split = ("Bb" * (rank + 1))[: rank + 1], ("Ii" * (rank + 1))[rank + 1 :]
    weights = (split + "i" * below).replace("I", "W").replace("i", "w")
    drain = "".join(f"{weight}i" for weight in weights[:below]) + weights[below:]
    return "ff" * below + "fF" * (rank + 1) + "IWF" * below + steady + "BF&b" * below + whole + split + drain


def _v_shaped(name: str, ranks: int, microbatches: int, letters: Callable[[int, int, int], str]) -> Schedule:
    # With too few microbatches to fill the pipeline, leave the surplus out of the shortest full order.
    enough = max(microbatches, 2 * ranks - (name == "zb-v"))
    kind_of = np.zeros(128, np.intp)
    kind_of[[ord(letter) for letter in LETTERS + LETTERS.lower()]] = [*range(4)] * 2
    rows = []
    for rank in range(ranks):
        text = np.frombuffer(f"{letters(rank, ranks, enough)} ".encode("ascii"), np.uint8)
        is_action = text[:-1] != ord("&")
        codes, paired = text[:-1][is_action], (text[1:] == ord("&"))[is_action]
        kind, down = kind_of[codes], codes >= ord("a")
        number = np.empty_like(kind)
        for leg in (down, ~down):
            # A whole backward counts as an I and as a W, which always agree on its microbatch.
            for stream in (
                kind == FORWARD,
                (kind == BACKWARD) | (kind == INPUT),
                (kind == BACKWARD) | (kind == WEIGHT),
            ):
                number[leg & stream] = np.arange(enough)
        kept = number < microbatches
        paired &= np.roll(kept, -1)
        rows.append(np.stack([kind, np.where(down, rank, 2 * ranks - 1 - rank), number, paired])[:, kept])
    kind, chunk, number, paired = np.concatenate(rows, axis=1)
    bounds = np.cumsum([0, *(row.shape[1] for row in rows)])
    placement = placement_of(ranks, 2, v_shaped=True)
    return Schedule(name, microbatches, placement, bounds, kind, chunk, number, np.flatnonzero(paired))
