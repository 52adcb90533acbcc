"""Time each case beside its peer, in turns. A ratio above 1 means that we are better.

Each benchmarks/*_cases.py has a function `cases`, which yields a workload's. docs/benchmarks.md gives the methods.
"""

import argparse
import importlib
import importlib.util
import json
import math
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.harness import Case, CaseError, Record, apart, measure

_ROW = "{:26} {:>7} {:>15} {:>6} {:>22} {:>22} {:>11} {:>9}  {}"


def all_cases() -> dict[str, Case]:
    files = sorted(Path(__file__).parent.glob("*_cases.py"))
    return {case.name: case for file in files for case in importlib.import_module(f"benchmarks.{file.stem}").cases()}


def compare(case: Case, device: str, rate: float) -> dict[str, Any]:
    """Run a case and return its entry in the JSON. `rate` is the machine's FLOP/s."""
    if missing := [name for name in case.packages if importlib.util.find_spec(name) is None]:
        raise CaseError(f"It needs {', '.join(missing)}. Install the peers with: pip install -e '.[benchmarks]'")
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = (_figures(case, record, rate) for record in measure(case, device, Path(folder)))
    for name in ours["results"].keys() & theirs["results"].keys():
        mine, other = ours["results"][name], theirs["results"][name]
        if not math.isclose(mine, other, rel_tol=case.tolerance):
            raise CaseError(f"The two sides did different work: our {name} is {mine}, and the peer's is {other}.")
    ratios = [slow / fast for fast, slow in zip(ours["seconds"], theirs["seconds"], strict=True)]
    if case.by_memory:
        ratios = [theirs["peak_bytes"] / ours["peak_bytes"]]
    head = {"case": case.name, "peer": case.peer, "ratio": median(ratios), "spread": [min(ratios), max(ratios)]}
    return head | {"target": case.target, "ours": ours, "theirs": theirs}


def _figures(case: Case, record: Record, rate: float) -> dict[str, Any]:
    def by_round(turns: Sequence[float]) -> list[float]:
        starts = range(0, len(turns), len(case.weights))
        return [sum(weight * turns[start + at] for at, weight in enumerate(case.weights)) for start in starts]

    seconds, flops = by_round(record.seconds)[case.warm_up :], sum(by_round(record.flops)) or None
    return {
        "median_seconds": median(seconds),
        "seconds": seconds,
        "peak_bytes": record.peak,
        "flops": flops,
        "share_of_matrix_rate": flops and flops / median(seconds) / rate,
        "results": record.results,
    }


def _row(entry: dict[str, Any]) -> str:
    sides = entry["ours"], entry["theirs"]
    times = [f"{side['median_seconds']:.3g} ({min(side['seconds']):.3g}-{max(side['seconds']):.3g})" for side in sides]
    peaks = ", ".join(f"{side['peak_bytes'] / 1e6:.0f}" for side in sides)
    shares = ", ".join(f"{side['share_of_matrix_rate']:.0%}" if side["flops"] else "-" for side in sides)
    ratio, spread = f"{entry['ratio']:.2f}", "{:.2f}-{:.2f}".format(*entry["spread"])
    return _ROW.format(entry["case"], ratio, spread, entry["target"] or "-", *times, peaks, shares, entry["peer"])


def _machine(device: str) -> tuple[float, str]:
    import torch

    from benchmarks.flops import matrix_rate

    if device == "cuda" and not torch.cuda.is_available():
        raise CaseError("--device cuda needs a GPU, and torch finds none.")
    return matrix_rate(device)


def main(arguments: Sequence[str] | None = None) -> int:
    known = all_cases()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(known)}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    given = parser.parse_intermixed_args(arguments)
    if unknown := [name for name in given.cases if name not in known]:
        parser.error(f"there is no case {unknown[0]}. The cases are {', '.join(known)}.")
    if given.json and (given.json.is_dir() or not given.json.parent.is_dir()):
        parser.error(f"--json {given.json} must be a file in a folder that exists.")
    try:
        rate, hardware = apart(_machine, given.device)
    except CaseError as error:
        parser.error(str(error))
    print(f"{hardware}: matrix products at {rate / 1e9:.0f} GFLOP/s. Pairs are ours, then the peer's.")
    print(_ROW.format("case", "ratio", "spread", "target", "ours, s", "peer, s", "peak MB", "of rate", "peer"))
    chosen = [known[name] for name in given.cases] or [case for case in known.values() if not case.on_request]
    entries = []
    for case in chosen:
        try:
            entries.append(compare(case, given.device, rate) | {"hardware": hardware, "matrix_rate": rate})
            print(_row(entries[-1]), flush=True)
        except CaseError as error:
            print(f"{case.name} gave no figure. {error}", file=sys.stderr)
        if given.json:
            given.json.write_text(json.dumps(entries, indent=2) + "\n", encoding="utf-8")
    return int(len(entries) < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
