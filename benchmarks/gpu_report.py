"""Run the GPU tests and the benchmarks' CUDA cases within eight minutes, and write one JSON file.

It needs no data and no download. What the time does not reach is listed as unfinished.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import psutil

from schedule_model.atomic import write_text

_REPOSITORY = Path(__file__).resolve().parents[1]
# One of each workload first, in case the time runs out.
_CASES = ["codec-step", "voice-step-equal", "image-finetune"]
_CASES += ["codec-inference", "codec-warmup-step", "voice-step-mixed", "voice-memory"]
_NOT_PASSED = ("failure", "error", "skipped")
_SECONDS, _TEST_SECONDS, _LAST_TEST_SECONDS = 460, 230, 40


def _run(arguments: Sequence[object], seconds: float) -> str:
    """Run Python until it ends or the time is up, and return the end of what it printed."""
    command, offline = [sys.executable, *map(str, arguments)], os.environ | {"HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, cwd=_REPOSITORY, env=offline, stdout=log, stderr=log)
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            for each in [process, *psutil.Process(process.pid).children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()
        log.seek(0)
        return log.read().decode("utf-8", "replace")[-4000:]


def run_tests(selection: Sequence[str], seconds: float) -> dict[str, Any]:
    """pytest stops starting tests early enough to write its results."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "tests.xml"
        limits = [f"--session-timeout={max(seconds - _LAST_TEST_SECONDS, 1)}", f"--junitxml={results}"]
        output = _run(["-m", "pytest", *selection, "--quiet", "--tb=short", *limits], seconds)
        cases = ElementTree.parse(results).iter("testcase") if results.exists() else ()
        outcomes = {
            f"{case.get('classname')}::{case.get('name')}": {
                "outcome": next((each.tag for each in case if each.tag in _NOT_PASSED), "passed"),
                "seconds": float(case.get("time", 0)),
                "message": next((each.text for each in case if each.tag in _NOT_PASSED), None),
            }
            for case in cases
        }
    return {"finished": bool(outcomes) and "session-timeout" not in output, "outcomes": outcomes, "output": output}


def run_cases(names: Sequence[str], device: str, seconds: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "cases.json"
        output = _run(["benchmarks/run.py", "--device", device, "--json", results, *names], seconds)
        entries = json.loads(results.read_text(encoding="utf-8")) if results.exists() else []
    unfinished = [name for name in names if name not in {entry["case"] for entry in entries}]
    return {"cases": entries, "unfinished": unfinished, "output": output}


def main() -> int:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the JSON file")
    output = parser.parse_args().output

    import torch

    from lit_tasks.installation import unusable_card

    if (problem := unusable_card()) or not torch.cuda.is_available():
        parser.error(problem or "this needs an NVIDIA GPU, and torch finds none.")
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    report: dict[str, Any] = {"gpus": gpus, "torch": torch.__version__, "python": sys.version.split()[0]}
    report["tests"] = tests = run_tests(["-m", "gpu", "--numprocesses=auto", "--maxprocesses=8"], _TEST_SECONDS)
    report["benchmarks"] = cases = run_cases(_CASES, "cuda", _SECONDS - (time.monotonic() - began))
    write_text(output, json.dumps(report | {"seconds": time.monotonic() - began}, indent=2) + "\n")
    failed = [name for name, test in tests["outcomes"].items() if test["outcome"] != "passed"]
    unfinished = "" if tests["finished"] else " The rest did not finish."
    print(f"Tests: {len(tests['outcomes']) - len(failed)} passed, and {len(failed)} did not.{unfinished}")
    print(f"Benchmarks: {len(cases['cases'])} of {len(_CASES)} gave a figure. All is in {output}.")
    return int(bool(failed or cases["unfinished"] or not tests["finished"]))


if __name__ == "__main__":
    sys.exit(main())
