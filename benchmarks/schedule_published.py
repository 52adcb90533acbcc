"""Compare with published bubble rates and iteration times, and fit the device's three efficiencies again.

python -m benchmarks.schedule_published
"""

from dataclasses import replace
from time import process_time

import numpy as np

from schedule_model import Device
from tests.reference.schedule import papers

EFFICIENCIES = ("matmul_efficiency", "memory_efficiency", "link_efficiency")


def bubble_rates() -> None:
    searches = [(row, 1, "zb-search", {"ZB-1p": 1, "ZB-2p": 2}) for row in papers.ZERO_BUBBLE]
    searches += [(row, 2, "zb-v-search", {"ZB-V": 2}) for row in papers.ZERO_BUBBLE_V]
    for row, chunks, name, limits in searches:
        line = f"p={row.ranks:<2} m={row.microbatches:<3} named rates equal: {row.named_rates(chunks) == row.named}"
        for (title, in_flight), published in zip(limits.items(), row.searched, strict=True):
            started = process_time()
            rate = row.search(name, in_flight)[0].span_bubble_rate
            line += f"; {title} {rate:.4f} against {published:.4f} ({process_time() - started:.2f} s)"
        print(line)


def fit() -> None:
    """A step is close to linear in the inverse of each efficiency, so least squares on one linearisation does."""
    device = Device.load("a100-80gb")
    inverse = np.array([1 / getattr(device, name) for name in EFFICIENCIES])
    errors = np.array([run.error() for run in papers.FITTED])
    nudged = [replace(device, **{name: 1 / (value + 0.05)}) for name, value in zip(EFFICIENCIES, inverse, strict=True)]
    slopes = (np.array([[run.error(other) for other in nudged] for run in papers.FITTED]) - errors[:, None]) / 0.05

    def change(rows: np.ndarray) -> np.ndarray:
        return np.linalg.lstsq(slopes[rows], -errors[rows], rcond=None)[0]

    rows = np.arange(len(errors))
    print("least squares:", dict(zip(EFFICIENCIES, np.round(1 / (inverse + change(rows)), 3).tolist(), strict=True)))
    print("each row left out of its own fit:", summary([errors[at] + slopes[at] @ change(rows != at) for at in rows]))


def summary(errors: list[float]) -> str:
    return f"mean {np.abs(errors).mean():.1%}, worst {np.abs(errors).max():.1%}"


def iteration_times(title: str, runs: list[papers.Run]) -> None:
    for run in runs:
        print(f"{run.name:11} {run.recompute:10} measured {run.measured_seconds:7.3f} s, error {run.error():+.1%}")
    print(f"{title}: {summary([run.error() for run in runs])}")


if __name__ == "__main__":
    bubble_rates()
    fit()
    iteration_times("fitted rows", papers.FITTED)
    iteration_times("other rows", papers.HELD_OUT)
