"""Run a function on several ranks, and return what rank 0 returns."""

import ctypes
import multiprocessing
import os
import pickle
import platform
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from schedule_model.errors import UserError, first_line
from schedule_model.running.layered import Setting

Outcome = TypeVar("Outcome")
MOST_LOCAL_RANKS = 64
_PATIENCE = timedelta(minutes=20)


def launched_ranks() -> int | None:
    """Return the number of ranks, if a launcher such as torchrun has started them."""
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys() else None


def run_ranks(work: Callable[[torch.device], Outcome], ranks: int, setting: Setting) -> Outcome:
    if (launched := launched_ranks()) is not None:
        if launched != ranks:
            raise UserError(f"This needs {ranks} processes, but the launcher started {launched}.")
        return _in_group(work, setting, int(os.environ.get("LOCAL_RANK", 0)))
    most = torch.cuda.device_count() if setting.device == "cuda" else MOST_LOCAL_RANKS
    if ranks > most:
        raise UserError(
            f"This needs {ranks} ranks, and this machine can run {most} on {setting.device}. "
            "To use several machines, start the command with torchrun."
        )
    with tempfile.TemporaryDirectory() as folder:
        store = str(Path(folder) / "store")
        if ranks == 1:
            return _in_group(work, setting, 0, store=dist.FileStore(store, 1), rank=0, world_size=1)
        return _supervise(_pickled(work), ranks, setting, store)


def gathered(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _in_group(work: Callable[[torch.device], Outcome], setting: Setting, local_rank: int, **group: Any) -> Outcome:
    device = torch.device("cuda", local_rank) if setting.device == "cuda" else torch.device("cpu")
    threads, ours = torch.get_num_threads(), not dist.is_initialized()
    torch.set_num_threads(setting.threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if ours:
        dist.init_process_group(
            "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo", timeout=_PATIENCE, **group
        )
    try:
        return work(device)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"Rank {dist.get_rank()} failed: {_described(error)}") from error
    finally:
        torch.set_num_threads(threads)
        if ours:
            dist.destroy_process_group()


def _described(error: BaseException) -> str:
    """Name the root cause, and the last line of the user's own code that it passed."""
    while error.__cause__ is not None:
        error = error.__cause__
    libraries = (str(Path(torch.__file__).parents[1]), str(Path(__file__).parents[1]), sys.base_prefix, "<")
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {first_line(error)[:400]}{place}"


def _pickled(work: Callable[..., Any]) -> bytes:
    advice = "Other processes must be able to import the model's function. Define it at the top level of a .py file."
    try:
        data = pickle.dumps(work)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(f"{advice} ({first_line(error)})") from error
    if b"__main__" in data and not hasattr(sys.modules["__main__"], "__file__"):
        raise UserError(advice)
    return data


def _supervise(work: bytes, ranks: int, setting: Setting, store: str) -> Any:
    context = multiprocessing.get_context("spawn")
    pipes, processes = [], []
    try:
        for rank in range(ranks):
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_serve, args=(work, rank, ranks, setting, store, sender), daemon=True)
            process.start()
            sender.close()
            pipes.append(receiver)
            processes.append(process)
        outcomes: dict[int, Any] = {}
        failures: list[tuple[float, str, str]] = []
        # One rank's failure makes the others fail too, so listen a little longer and report the earliest.
        while ready := wait(left, 2 if failures else None) if (left := [p for p in pipes if not p.closed]) else []:
            for rank in (rank for rank, pipe in enumerate(pipes) if pipe in ready):
                try:
                    outcomes[rank], failure = pipes[rank].recv()
                except EOFError:
                    processes[rank].join()
                    failure = (0.0, _death(rank, processes[rank].exitcode), "")
                pipes[rank].close()
                failures += [failure] if failure else []
        if failures:
            _, message, details = min(failures)
            raise UserError(message) from RuntimeError(details)
        return outcomes[0]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _death(rank: int, code: int | None) -> str:
    return (
        f"Rank {rank} ended with status {code} and no message. The machine may have run out of memory; or, "
        'in a script, the call may lack an `if __name__ == "__main__":` above it.'
    )


def _serve(work: bytes, rank: int, ranks: int, setting: Setting, store: str, pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C by ending every rank
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    _keep_freed_memory()
    failed_at = []

    def timed(device: torch.device) -> Any:
        try:
            return pickle.loads(work)(device)
        finally:
            failed_at.append(monotonic())

    try:
        outcome = _in_group(timed, setting, rank, store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
        pipe.send((outcome if rank == 0 else None, None))
    except Exception as error:
        message = str(error) if isinstance(error, UserError) else f"Rank {rank} failed: {_described(error)}"
        pipe.send((None, (min(failed_at, default=0.0), message, traceback.format_exc())))


def _keep_freed_memory() -> None:
    """As CUDA's allocator does. glibc would return a step's activations to the system, and fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
