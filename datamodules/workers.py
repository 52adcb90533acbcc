"""How many loader processes there are, and how they take signals."""

import gc
import multiprocessing
import os
import signal
import sys
import threading


def default_workers(on_cuda: bool, devices: int) -> int:
    """On a CPU, workers take cores from training. Spawned ones would rerun a script that has no main guard."""
    forks = (multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]) == "fork"
    # A cluster gives a job only some of a node's cores.
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(8, max(min(usable, (os.cpu_count() or 1) // devices) - 1, 0)) if on_cuda and forks else 0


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
