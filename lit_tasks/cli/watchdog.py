"""End every rank, with the reason, when one of them fails or dies.

Left alone, the others wait in a collective for half an hour (NCCL), or print a traceback about a socket (gloo).
"""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import lightning
import torch
import torch.distributed as dist

from lit_tasks.errors import StoppedOnRequest, UserError, first_line, plain_message
from lit_tasks.training import private

_MESSAGE_BYTES = 1 << 14
# How long the main thread gets to finish a save and to notice by itself.
_GRACE_SECONDS = 15
# A broken collective can be felt before the news of its cause has come round.
_NEWS_SECONDS = 3
_ALL_WELL = ""
# How the ranks that Lightning starts know which process started them.
_PARENT = "LIT_TASKS_FIRST_PROCESS"


@contextlib.contextmanager
def watching(trainer: lightning.Trainer) -> Iterator[None]:
    """Wrap a call of the Trainer. It does nothing in one process, or where torch itself watches forked ranks."""
    if trainer.world_size == 1 or private.forks_ranks(trainer):
        yield
        return
    ring = _Ring(trainer)
    private.after_connecting(trainer, ring.join)
    if "LOCAL_RANK" not in os.environ:
        os.environ[_PARENT] = str(os.getpid())
    elif _PARENT in os.environ and os.name == "posix":
        threading.Thread(target=ring.follow_parent, args=[int(os.environ[_PARENT])], daemon=True).start()
    try:
        yield
    except StoppedOnRequest:
        ring.leave()
        raise
    except BaseException as error:
        ring.fail(error)
        raise
    ring.leave()


class _Ring:
    """Each rank hears one message from the rank before it and passes one on: that all is well, or what went wrong.

    A rank that dies closes its connection, which the next one notices at once.
    """

    def __init__(self, trainer: lightning.Trainer) -> None:
        self._trainer = trainer
        self._group: Any = None
        self._children: list[subprocess.Popen[bytes]] = []
        self._news, self._heard = _ALL_WELL, threading.Event()
        self._sending, self._sent = threading.Lock(), False
        self._speaks, self._telling = trainer.local_rank == 0, threading.Lock()

    def follow_parent(self, parent: int) -> None:
        """Until the ranks have connected, nothing else would tell this one that it waits in vain."""
        while self._group is None:
            if os.getppid() != parent:
                print("error: The first rank ended before the ranks had connected.", file=sys.stderr, flush=True)
                os._exit(1)
            time.sleep(0.5)

    def join(self) -> None:
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._group = dist.new_group(backend="gloo", timeout=timedelta(days=10_000))
        self._children = private.take_child_processes(self._trainer)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        before, message = (self._rank - 1) % self._ranks, torch.zeros(_MESSAGE_BYTES, dtype=torch.uint8)
        try:
            dist.recv(message, before, self._group)
            self._news = bytes(message.tolist()).rstrip(b"\0").decode(errors="replace")
        except RuntimeError:
            self._speaks = True  # the dead rank may be the one that would have
            self._news = (
                f"Rank {before} has died: it was killed, ran out of memory, or lost its connection. "
                "The other ranks have stopped, and any checkpoint is intact."
            )
        if self._news:
            self._tell(self._news)
            self._pass_on(self._news)
        self._heard.set()
        if self._news:
            time.sleep(_GRACE_SECONDS)
            os._exit(1)

    def _tell(self, reason: str) -> None:
        """One rank of each node gives the reason, before any exits: a launcher would then end it in mid-sentence."""
        if self._speaks and self._telling.acquire(blocking=False):
            print(f"\nerror: {reason}", file=sys.stderr, flush=True)

    def _pass_on(self, text: str) -> None:
        data = bytearray(text.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0"))
        with self._sending, contextlib.suppress(RuntimeError):
            if not self._sent:
                self._sent = True
                dist.send(torch.frombuffer(data, dtype=torch.uint8), (self._rank + 1) % self._ranks, self._group)

    def leave(self) -> None:
        """Wait for the first rank, which writes the files: launchers end a job at the first exit that is not 0."""
        if self._group is None:
            return
        if self._rank == 0:
            self._pass_on(_ALL_WELL)
        self._heard.wait()
        self._pass_on(_ALL_WELL)
        self._wait_for_children()
        if self._news:
            raise SystemExit(1)

    def fail(self, error: BaseException) -> None:
        """Tell the others. An error that has been explained ends this rank without a traceback."""
        if self._group is None:
            for child in private.take_child_processes(self._trainer):
                child.kill()
            return
        felt = isinstance(error, RuntimeError) and self._heard.wait(_NEWS_SECONDS) and self._news
        if explained := isinstance(error, UserError | OSError):
            self._tell(plain_message(error))
            self._pass_on(f"{plain_message(error)}\n(Reported by rank {self._rank}.)")
        elif isinstance(error, Exception):
            self._pass_on(f"Rank {self._rank} stopped. {type(error).__name__}: {first_line(error)}")
        else:
            self._pass_on(f"Rank {self._rank} was interrupted.")
        self._heard.wait(_GRACE_SECONDS)
        if (felt or explained) and not os.environ.get("LIT_TASKS_TRACEBACK"):
            raise SystemExit(1) from error

    def _wait_for_children(self) -> None:
        for child in self._children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_GRACE_SECONDS)
