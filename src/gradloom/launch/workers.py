"""A pool of local processes, one for each rank, that run the jobs that they are sent.

The parent never blocks on a worker, which can stall at any moment, even in the middle of a message. A thread for each
worker does the talking and puts what it hears into one queue. The parent only waits for that queue, with a time limit.
A worker ends as soon as its parent does.

This file imports no torch, so that a command can start the fork server first and check its input meanwhile.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection, wait
from queue import Empty, SimpleQueue
from typing import Any

from gradloom.core.deadlines import in_background, within

COMMAND_PRELOAD = ("gradloom.launch.preload",)
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd")
_START_SECONDS = 300.0
"""The least time that the fork server gets for its imports."""


@dataclass(frozen=True)
class JobReturned:
    rank: int
    value: Any


@dataclass(frozen=True)
class JobRaised:
    rank: int
    error: BaseException
    traceback: str


@dataclass(frozen=True)
class WorkerExited:
    """A worker's pipe has closed. The fork server could tell that too, but a signal may have ended it."""

    rank: int


WorkerEvent = JobReturned | JobRaised | WorkerExited
_Jobs = SimpleQueue[tuple[bytes, bool] | None]
_Replies = SimpleQueue[tuple[int, bytes | None]]


class WorkerPool:
    """Workers are forked from a server that has imported the modules `preload`, or with `spawn` started afresh.

    CUDA is unusable in a forked process if any of those imports has so much as counted the GPUs.
    """

    def __init__(self, preload: Sequence[str], *, spawn: bool = False, start_timeout: float = 0.0) -> None:
        self._context: Any = multiprocessing.get_context("spawn" if spawn else "forkserver")
        self._context.set_forkserver_preload(list(preload))
        self._start_timeout = max(start_timeout, _START_SECONDS)
        self._processes: dict[int, Any] = {}
        self._jobs: dict[int, _Jobs] = {}
        self._replies = _Replies()
        self.running: set[int] = set()
        """The ranks whose workers have started, and whose exit `next_event` has not yet reported."""

    def start(self, rank: int, setup: Callable[[], AbstractContextManager[Any]] = nullcontext) -> None:
        """Starts a worker that runs all its jobs inside `with setup() as state`."""
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=_serve, args=(theirs, rank, pickle.dumps(setup)), name=f"rank {rank}")
        late = f"Rank {rank}'s process did not start within {self._start_timeout:g} s."
        within(self._start_timeout, process.start, late)
        theirs.close()
        self._processes[rank] = process
        self._jobs[rank] = _Jobs()
        self.running.add(rank)
        in_background(partial(_relay, rank, ours, self._jobs[rank], self._replies))

    def submit(self, ranks: Iterable[int], job: Callable[[Any], Any], *, last: bool = False) -> None:
        """Has each of these workers call `job(state)`, and exit afterwards if it is the `last`."""
        pickled = pickle.dumps(job)
        for rank in ranks:
            self._jobs[rank].put((pickled, last))

    def next_event(self, timeout: float) -> WorkerEvent | None:
        """The next thing that happens to any worker, or None if nothing does within `timeout` seconds."""
        try:
            rank, reply = self._replies.get(timeout=max(timeout, 0.0))
        except Empty:
            return None
        if reply is None:
            self.running.discard(rank)
            return WorkerExited(rank)
        return pickle.loads(reply)

    def exit_code(self, rank: int, timeout: float) -> int | None:
        """The code with which a worker exits within `timeout` seconds. A signal gives its negative number."""
        self._processes[rank].join(timeout)
        return self._processes[rank].exitcode

    def signal(self, number: int, ranks: Iterable[int] | None = None) -> None:
        """Sends a signal to these workers, or to all that are running."""
        for rank in list(self.running if ranks is None else ranks):
            with suppress(ProcessLookupError):
                os.kill(self._processes[rank].pid, number)

    def kill(self, timeout: float = 10.0) -> None:
        """Ends all workers, after which new ones may be started. One that is stuck in a driver is left behind."""
        self.signal(signal.SIGKILL)
        deadline = time.monotonic() + timeout
        for rank, process in self._processes.items():
            self._jobs[rank].put(None)
            # A worker that leads a process group takes its children along.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join(max(0.0, deadline - time.monotonic()))
        self._processes.clear()
        self._jobs.clear()
        self.running.clear()
        self._replies = _Replies()


def describe_exit(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exited with code {code}"
    hint = " (the kernel does that when memory runs out)" if code == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"


@contextmanager
def fork_server(*, needed: bool) -> Iterator[None]:
    """Wraps a whole command. The server that its ranks are forked from does its imports while the input is checked."""
    if not needed:
        yield
        return
    server: Any = forkserver._forkserver
    tracker: Any = resource_tracker._resource_tracker
    started_here = server._forkserver_pid is None and tracker._pid is None
    if not any(map(os.path.exists, _GPU_DRIVERS)):
        forkserver.set_forkserver_preload(list(COMMAND_PRELOAD))
        forkserver.ensure_running()
    try:
        yield
    finally:
        # Left alone, both helpers would outlive the command by a moment. The standard library has no public stop.
        if started_here:
            with suppress(OSError):
                if server._forkserver_pid is not None:
                    os.kill(server._forkserver_pid, signal.SIGKILL)
                    server._stop()
                tracker._stop()


def _relay(rank: int, pipe: Connection, jobs: _Jobs, replies: _Replies) -> None:
    """Runs in a thread of the parent: passes on one worker's jobs and replies, and then None for its exit."""
    with pipe, suppress(EOFError, OSError):
        while (job := jobs.get()) is not None:
            pipe.send(job)
            replies.put((rank, pipe.recv_bytes()))
            _, last = job
            if last:
                wait([pipe])
                break
    replies.put((rank, None))


def _serve(pipe: Connection, rank: int, setup: bytes) -> None:
    """A worker's main function. What it is sent stays pickled until it can answer for a failed import."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C, and decides what follows.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with pickle.loads(setup)() as state, suppress(EOFError):
        modules = 0
        last = False
        while not last:
            # Engines are reference cycles and hold sockets, so each job's garbage is collected. Freezing what has
            # been imported makes that quick.
            if modules:
                gc.collect()
            if len(sys.modules) > modules:
                modules = len(sys.modules)
                gc.freeze()
            job, last = pipe.recv()
            reply, failed = _run(rank, job, state)
            with suppress(OSError):
                sys.stdout.flush()
            pipe.send_bytes(reply)
            if last and failed:
                os._exit(1)  # A stuck collective's thread would never be joined.


def _run(rank: int, job: bytes, state: Any) -> tuple[bytes, bool]:
    """Returns the pickled event, and whether the job raised an error."""
    try:
        return pickle.dumps(JobReturned(rank, pickle.loads(job)(state))), False
    except BaseException as error:
        return pickle.dumps(JobRaised(rank, _picklable(error), traceback.format_exc())), True


def _picklable(error: BaseException) -> BaseException:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
