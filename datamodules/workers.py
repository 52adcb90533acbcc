"""How many loader processes there are, how they start, and how they take signals."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import warnings
from linecache import getlines
from pathlib import Path

# A spawned worker imports torch for itself, which takes seconds and much memory.
_MOST_WORKERS = {"fork": 8, "spawn": 4}


def start_method() -> str:
    """Python 3.14 no longer forks by default, but forked workers start at once and share a cache."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return "fork" if chosen == "fork" or (sys.platform == "linux" and chosen != "spawn") else "spawn"


def default_workers(devices: int, sent: object) -> int:
    """Return the number for each GPU. `sent` is what each worker needs."""
    if start_method() == "spawn" and not _can_spawn(sent):
        return 0
    # A cluster gives a job only some of a node's cores.
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(_MOST_WORKERS[start_method()], max(min(usable, (os.cpu_count() or 1) // devices) - 1, 0))


def _can_spawn(sent: object) -> bool:
    """A spawned worker runs the main script again, and cannot import what a notebook defines."""
    script = getattr(sys.modules["__main__"], "__file__", "")
    try:
        pickled = pickle.dumps(sent)
    except (pickle.PicklingError, TypeError, AttributeError):
        pickled = None
    if pickled is None or (not script and b"__main__" in pickled):
        remedy = "define the dataset and its functions at the top level of a module"
    elif script and Path(script).stem != "__main__" and not any("__main__" in line for line in getlines(script)):
        remedy = 'put the script\'s work under `if __name__ == "__main__":`'
    else:
        return True
    warnings.warn(f"Data is loaded without worker processes, which leaves the GPU waiting: {remedy}.", stacklevel=1)
    return False


def leave_signals_to_the_trainer(worker: int) -> None:
    """Terminals and schedulers signal every process, and the trainer needs its workers until it has saved."""
    gc.freeze()  # or a collection would write to, and so copy, every object that a forked worker shares
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    if sys.platform == "linux" and parent is not None:

        def obey_only_the_parent() -> None:
            while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
                pass
            os._exit(0)

        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=obey_only_the_parent, daemon=True).start()
