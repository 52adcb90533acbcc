"""Runs the two sides of a case in a process each, so that they share no memory or setting, and lets them take turns."""

import contextlib
import multiprocessing
import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


class CaseError(Exception):
    """Why a case gave no figure, such as a missing input. It is shown without a traceback."""


@dataclass(frozen=True)
class Case:
    """Its functions are sent to other processes, so each is a module's own function or a `partial` of one.

    Attributes:
        peer: What `theirs` is, in a few words.
        ours: Sets itself up, and then does its work once in each of the clock's turns.
        theirs: Likewise.
        target: The ratio that we hold ourselves to.
        prepare: Writes the inputs that both sides read to the folder that it is given.
        packages: The modules that it imports beyond the project's dependencies.
        rounds: How many rounds are timed.
        warm_up: How many untimed rounds come first.
        weights: A round has a turn for each, and its time is their weighted sum.
        counts_flops: Count the operations of the first round, which must be an untimed one.
        by_memory: The ratio is of peak memory, not of time.
        tolerance: How far, as a share of their size, the `results` that both sides name may differ.
        on_request: It runs only when it is named.
    """

    name: str
    peer: str
    ours: Callable[["Clock"], None]
    theirs: Callable[["Clock"], None]
    target: float | None = None
    prepare: Callable[[Path], None] | None = None
    packages: Sequence[str] = ()
    rounds: int = 5
    warm_up: int = 1
    weights: Sequence[float] = (1.0,)
    counts_flops: bool = False
    by_memory: bool = False
    tolerance: float = 1e-4
    on_request: bool = False

    @property
    def turns(self) -> int:
        return (self.warm_up + self.rounds) * len(self.weights)


@dataclass
class Record:
    """What one side measured: each turn's seconds, the first round's operations, and its peak in bytes."""

    seconds: list[float] = field(default_factory=list)
    flops: list[int] = field(default_factory=list)
    peak: int = 0
    results: dict[str, float] = field(default_factory=dict)


class Clock:
    """A side's view of the run. Loop over it, or call `start` and `stop` from a callback, `turns` times.

    Attributes:
        device: "cpu" or "cuda".
        folder: Where `prepare` wrote. Both sides may write there too.
        results: Figures of the side's work, such as its first loss, which go into the JSON.
    """

    def __init__(self, case: Case, device: str, folder: Path, line: Any) -> None:
        self.device, self.folder, self.turns = device, folder, case.turns
        self.record = Record()
        self.results = self.record.results
        self._line, self._counted = line, len(case.weights) * case.counts_flops
        self._counting = contextlib.ExitStack()

    def __iter__(self) -> Iterator[int]:
        for turn in range(self.turns):
            self.start()
            yield turn
            self.stop()

    def wait(self) -> None:
        """Let the other side have the machine, until it waits too."""
        self._line.send(None)
        self._line.recv()

    def start(self) -> None:
        self.wait()
        if len(self.record.seconds) < self._counted:
            from benchmarks.flops import Counter

            self._counter = self._counting.enter_context(Counter())
        self._began = self._now()

    def stop(self) -> None:
        self.record.seconds.append(self._now() - self._began)
        self._counting.close()
        if len(self.record.seconds) <= self._counted:
            self.record.flops.append(self._counter.flops)

    def _now(self) -> float:
        if self.device == "cuda" and "torch" in sys.modules:
            sys.modules["torch"].cuda.synchronize()
        return time.perf_counter()


def measure(case: Case, device: str, folder: Path) -> list[Record]:
    """Return our record and the peer's."""
    if case.prepare is not None:
        apart(case.prepare, folder)
    with contextlib.ExitStack() as stack:
        sides = (case.ours, case.theirs)
        lines = [stack.enter_context(_process(_side, side, case, device, folder)) for side in sides]
        answers = [_answer(line) for line in lines]
        while None in answers:
            for place, line in enumerate(lines):
                if answers[place] is None:
                    line.send(None)
                    answers[place] = _answer(line)
    return answers


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a process of its own."""
    with _process(_plain, function, *arguments) as line:
        return _answer(line)


@contextlib.contextmanager
def _process(work: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    process = context.Process(target=_serve, args=(far, work, *arguments))
    process.start()
    far.close()
    try:
        yield near
        process.join()
    finally:
        process.kill()
        process.join()


def _serve(line: Any, work: Callable[..., Any], *arguments: Any) -> None:
    multiprocessing.set_start_method(None, force=True)  # or a loader's workers would be spawned, unlike a user's
    os.dup2(2, 1)  # stdout is for the table
    try:
        line.send(work(line, *arguments))
    except CaseError as error:
        line.send(error)
    except Exception:
        line.send(CaseError(traceback.format_exc()))


def _answer(line: Any) -> Any:
    try:
        answer = line.recv()
    except EOFError:
        raise CaseError("One of its processes died. It may have run out of memory.") from None
    if isinstance(answer, CaseError):
        raise answer
    return answer


def _plain(line: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _side(line: Any, work: Callable[[Clock], None], case: Case, device: str, folder: Path) -> Record:
    clock = Clock(case, device, folder, line)
    work(clock)
    if len(clock.record.seconds) != case.turns:
        raise CaseError(f"A side took {len(clock.record.seconds)} turns of its {case.turns}.")
    clock.record.peak = _peak_bytes(device)
    clock.wait()  # exiting takes time too, which must not fall in the other side's last turn
    return clock.record


def _peak_bytes(device: str) -> int:
    if device == "cuda" and "torch" in sys.modules and (peak := sys.modules["torch"].cuda.max_memory_allocated()):
        return peak
    if sys.platform == "linux":  # where getrusage would start from the parent's peak
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text(encoding="utf-8"))[0])
    elif sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
