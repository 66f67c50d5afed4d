"""Starts ranks and watches them. Imports torch late, so that the fork server can be importing it meanwhile."""

import contextlib
import math
import multiprocessing
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING, Any

from gradloom.core.deadlines import in_background, within
from gradloom.core.errors import GradloomError, RankError, UsageError, name_ranks
from gradloom.train.config import TrainConfig, under_torchrun
from gradloom.train.signals import StopRequest, stop_requests

if TYPE_CHECKING:
    from gradloom.train.job import Job

_LOOPBACK = "127.0.0.1"
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd")
_GRACE_SECONDS = 10.0
"""How long the other ranks get to say what they were waiting for, once one has failed."""
_IMPORT_SECONDS = 300.0
"""The least that the fork server gets for its imports, however quick the steps are."""
_POLL_SECONDS = 0.2
_ENDED = object()


def _context(*, has_gpu: bool) -> Any:
    # If any import so much as counts the GPUs, CUDA is unusable in a forked child.
    if has_gpu:
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gradloom.train.preload"])
    return context


@contextlib.contextmanager
def rank_server(config: TrainConfig) -> Iterator[None]:
    """For a command: has the process that ranks are forked from do its imports while the input is checked."""
    if under_torchrun() or config.nproc == 1 or config.dry_run:
        yield
        return
    server: Any = forkserver._forkserver
    tracker: Any = resource_tracker._resource_tracker
    ours = server._forkserver_pid is None and tracker._pid is None
    if not any(map(os.path.exists, _GPU_DRIVERS)):
        _context(has_gpu=False)
        forkserver.ensure_running()
    try:
        yield
    finally:
        # Left alone, both helpers would outlive the command by a moment. The standard library has no public stop.
        if ours:
            with contextlib.suppress(OSError):
                if server._forkserver_pid is not None:
                    os.kill(server._forkserver_pid, signal.SIGKILL)
                    server._stop()
                tracker._stop()


def launch(function: Callable[..., Any], job: "Job", *args: Any) -> Any:
    """Runs `function(job, *args)` on every rank, with a default process group, and returns rank 0's result.

    Under torchrun this process is one of the ranks, and gets its own result.
    """
    import torch
    import torch.distributed as dist

    from gradloom.train.rendezvous import process_group, torchrun_store

    if under_torchrun():
        store, rank = torchrun_store(job.config.timeout)
        with process_group(job, store, rank, int(os.environ.get("LOCAL_RANK", 0))):
            return function(job, *args)
    if job.world_size == 1:
        with process_group(job, dist.HashStore(), 0, 0):
            return function(job, *args)
    # The store lives here so that it outlasts any rank. Given no socket, it would listen on every interface.
    listener = socket.create_server((_LOOPBACK, 0), backlog=1024)
    port = listener.getsockname()[1]
    store = dist.TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    ranks = _Ranks(_context(has_gpu=torch.cuda.is_available()), job.config.timeout)
    work = pickle.dumps((function, job, args))
    try:
        with stop_requests(ranks.terminate) as stop:
            for rank in range(job.world_size):
                ranks.start(rank, port, work)
            return ranks.result(stop)
    finally:
        ranks.kill()
        del store


@dataclass(frozen=True)
class _Failure:
    rank: int
    error: GradloomError | None
    """None if the rank died without a word."""
    is_echo: bool = False
    """It only follows from another rank's failure."""


@dataclass
class _Ranks:
    """The local ranks. A rank's pipe, not the fork server, tells that it has ended: a signal may end the server."""

    context: Any
    timeout: float
    processes: list[Any] = field(default_factory=list)
    running: set[int] = field(default_factory=set)
    messages: "queue.SimpleQueue[tuple[int, Any]]" = field(default_factory=queue.SimpleQueue)

    def start(self, rank: int, port: int, work: bytes) -> None:
        ours, theirs = self.context.Pipe()
        process = self.context.Process(
            target=_rank_main, args=(theirs, dict(os.environ), rank, port), name=f"rank {rank}"
        )
        seconds = max(self.timeout, _IMPORT_SECONDS)
        within(seconds, process.start, f"Rank {rank}'s process did not start within {seconds:g} s.")
        theirs.close()
        self.processes.append(process)
        self.running.add(rank)
        in_background(partial(self._talk, rank, ours, work))

    def _talk(self, rank: int, pipe: Connection, work: bytes) -> None:
        """In a thread, since a rank can stall in the middle of a message."""
        try:
            with pipe:
                pipe.send_bytes(work)
                while True:
                    self.messages.put((rank, pipe.recv()))
        finally:
            self.messages.put((rank, _ENDED))

    def terminate(self, number: int = signal.SIGTERM) -> None:
        for rank in list(self.running):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.processes[rank].pid, number)

    def kill(self) -> None:
        self.terminate(signal.SIGKILL)
        if self.running and sys.stdout.isatty():
            print("\x1b[?25h", flush=True)  # Rank 0's display had hidden the cursor.
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in self.processes:
            process.join(max(0.0, deadline - time.monotonic()))

    def result(self, stop: StopRequest) -> Any:
        results: dict[int, Any] = {}
        failures: list[_Failure] = []
        left = math.inf
        while self.running and left > 0:
            try:
                rank, message = self.messages.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                left -= _POLL_SECONDS  # Not by the clock, which also runs while this process is suspended.
                continue
            if message is _ENDED:
                self.running.remove(rank)
                if rank in results or any(failure.rank == rank for failure in failures):
                    continue
                message = _Failure(rank, None)
            if isinstance(message, _Failure):
                failures.append(message)
                # An echo can overtake its cause, but not by much.
                echo = min(1.0, self.timeout / 25) if message.is_echo else 0.0
                left = min(left, min(_GRACE_SECONDS, self.timeout) if message.error is None else echo)
            else:
                results[rank] = message
                left = min(left, 0.8 * self.timeout)  # No rank waits for the others any more.
        if failures:
            raise self._cause(failures, stop)
        if late := sorted(self.running - results.keys()):
            raise RankError(
                f"No answer from {name_ranks(late)}, which stalled after the others had finished. All the work was "
                "done by then, and whatever was to be saved is saved."
            )
        return results[0]

    def _cause(self, failures: list[_Failure], stop: StopRequest) -> BaseException:
        """The error that started it all, out of each rank's own account."""
        for failure in failures:
            if failure.error is not None and not failure.is_echo:
                return failure.error
        echoes = sorted((f.error for f in failures if f.error), key=lambda error: not isinstance(error, RankError))
        dead = next((failure.rank for failure in failures if failure.error is None), None)
        if dead is None:
            return echoes[0]
        self.processes[dead].join(1)
        code = self.processes[dead].exitcode
        if stop.signal and code in (-signal.SIGTERM, 255):
            return KeyboardInterrupt()  # It came before the first step, when there is nothing to save.
        how = f"was killed by {signal.Signals(-code).name}" if code and code < 0 else f"exited with code {code}"
        hint = " (the kernel does that when memory runs out)" if code == -signal.SIGKILL else ""
        return RankError(f"Rank {dead} {how}{hint}. {echoes[0] if echoes else ''}".strip())


def _rank_main(pipe: Connection, environ: dict[str, str], rank: int, port: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher hears Ctrl-C, and passes it on.
    threading.Thread(target=_die_with_launcher, daemon=True).start()
    os.environ.clear()
    os.environ.update(environ)
    try:
        work = pipe.recv_bytes()
        import torch

        from gradloom.train.rendezvous import local_store, process_group

        function, job, args = pickle.loads(work)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // job.world_size))
        with process_group(job, local_store(_LOOPBACK, port, job.config.timeout), rank, rank):
            result = function(job, *args)
        sys.stdout.flush()
        pipe.send(result if rank == 0 else None)
    except BaseException as error:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        pipe.send(_describe(rank, error))
        os._exit(1)  # A stuck collective's thread would never be joined.


def _describe(rank: int, error: BaseException) -> _Failure:
    if isinstance(error, GradloomError):
        kind = next(kind for kind in (UsageError, RankError, GradloomError) if isinstance(error, kind))
        return _Failure(rank, kind(str(error)), is_echo=kind is RankError)
    text = "".join(traceback.format_exception(error)).rstrip()
    if "out of memory" in str(error).lower() or "can't allocate memory" in str(error):
        text += "\nTry a smaller --micro-batch-size, --recompute, a higher --zero, or --offload-optimizer."
    is_echo = any(sign in str(error) for sign in ("closed by peer", "reset by peer", "Broken pipe"))
    return _Failure(rank, GradloomError(f"Rank {rank} failed.\n{text}"), is_echo=is_echo)


def _die_with_launcher() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    os._exit(1)
