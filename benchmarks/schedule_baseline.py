"""The procedure of MindSpeed's `TimeCostBlack`, written anew, with its end time corrected.

Jobs have names in a dictionary, and passes over the ranks each try one more job.
"""

FORWARD, BACKWARD, COMM = 1000.0, 2000.0, 300.0


def _orders(ranks: int, local: int, microbatches: int) -> list[list[str]]:
    orders = []
    for rank in range(ranks):
        own = range(rank, ranks * local, ranks)
        groups = [range(first, min(first + ranks, microbatches)) for first in range(0, microbatches, ranks)]
        forwards = [f"{chunk}F:{number}" for group in groups for chunk in own for number in group]
        backwards = [f"{chunk}B:{number}" for group in groups for chunk in own[::-1] for number in group]
        warm = min(len(forwards), ranks - 1 - rank if local == 1 else 2 * (ranks - 1 - rank) + (local - 1) * ranks)
        steady = [job for pair in zip(forwards[warm:], backwards, strict=False) for job in pair]
        orders.append(forwards[:warm] + steady + backwards[len(forwards) - warm :])
    return orders


def makespan(ranks: int, local: int, microbatches: int) -> float:
    orders, chunks = _orders(ranks, local, microbatches), range(ranks * local)
    chain = [f"{chunk}F" for chunk in chunks] + [f"{chunk}B" for chunk in chunks[::-1]]
    places = {link: place for place, link in enumerate(chain)}
    home = {link: int(link[:-1]) % ranks for link in chain}
    matrix = [[COMM * (sender != receiver) for receiver in range(ranks)] for sender in range(ranks)]
    length = {
        f"{link}:{number}": FORWARD if "F" in link else BACKWARD for link in chain for number in range(microbatches)
    }
    start: dict[str, float | None] = dict.fromkeys(length)

    def delivered(job: str) -> float | None:
        link = job.split(":")[0]
        onward = chain[min(chain.index(link) + 1, len(chain) - 1)]
        began = start[job]
        return None if began is None else began + length[job] + matrix[home[link]][home[onward]]

    done = [0] * ranks
    while done != [len(order) for order in orders]:
        for rank, order in enumerate(orders):
            if done[rank] < len(order):
                link, number = order[done[rank]].split(":")
                place = places[link]
                free = delivered(order[done[rank] - 1]) if done[rank] else 0.0
                ready = delivered(f"{chain[place - 1]}:{number}") if place else 0.0
                if free is not None and ready is not None:
                    start[order[done[rank]]] = max(free, ready)
                    done[rank] += 1
    return max((start[order[-1]] or 0.0) + length[order[-1]] for order in orders)
