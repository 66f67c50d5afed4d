"""Runs one function on all of a command's ranks, and reports the first cause if any of them fails."""

import math
import os
import signal
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gradloom.core.errors import GradloomError, RankError, name_ranks
from gradloom.launch.environment import StopRequest, stop_requests, under_torchrun
from gradloom.launch.rendezvous import (
    World,
    connect_to_store,
    process_group,
    share_threads,
    start_local_store,
    torchrun_store,
)
from gradloom.launch.workers import (
    COMMAND_PRELOAD,
    JobRaised,
    JobReturned,
    WorkerExited,
    WorkerPool,
    describe_exit,
)

T = TypeVar("T")

_GRACE_SECONDS = 10.0
"""How long the other ranks get to say what they were waiting for, once one has died."""
_POLL_SECONDS = 0.2
_LOST_PEER = ("closed by peer", "reset by peer", "Broken pipe")
"""Words by which gloo and the store say that another rank has gone."""


def run_on_ranks(world: World, function: Callable[[], T]) -> T:
    """Calls `function` on every rank, with a default process group, and returns rank 0's result.

    Under torchrun this process is one of the ranks, and gets its own result.
    """
    if under_torchrun():
        store, rank = torchrun_store(world.timeout)
        with process_group(world, store, rank, int(os.environ.get("LOCAL_RANK", 0))):
            return function()
    if world.size == 1:
        with process_group(world, dist.HashStore(), 0, 0):
            return function()
    store = start_local_store()  # It lives in this process, so that it outlasts any rank.
    workers = WorkerPool(COMMAND_PRELOAD, spawn=torch.cuda.is_available(), start_timeout=world.timeout)
    try:
        with stop_requests(partial(workers.signal, signal.SIGTERM)) as stop:
            for rank in range(world.size):
                workers.start(rank, partial(nullcontext, rank))
            job = partial(_rank_main, world, store.port, dict(os.environ), function)
            workers.submit(range(world.size), job, last=True)
            return _await_result(workers, world.timeout, stop)
    finally:
        interrupted = bool(workers.running)
        workers.kill()
        if interrupted and sys.stdout.isatty():
            print("\x1b[?25h", flush=True)  # Rank 0's display had hidden the cursor.


def _rank_main(world: World, port: int, environ: dict[str, str], function: Callable[[], T], rank: int) -> T | None:
    # A forked worker has the environment that the fork server began with.
    os.environ.clear()
    os.environ.update(environ)
    share_threads(world.size)
    with process_group(world, connect_to_store(port, world.timeout), rank, rank):
        result = function()
    return result if rank == 0 else None


def _await_result(workers: WorkerPool, timeout: float, stop: StopRequest) -> Any:
    """Waits without a limit while all ranks work, since they time each other. The first to end starts a countdown."""
    results: dict[int, Any] = {}
    errors: dict[int, JobRaised] = {}
    dead: list[int] = []
    seconds_left = math.inf
    while workers.running and seconds_left > 0:
        match event := workers.next_event(_POLL_SECONDS):
            case None:
                seconds_left -= _POLL_SECONDS  # Not by the clock, which also runs while this process is suspended.
            case JobReturned():
                results[event.rank] = event.value
                seconds_left = min(seconds_left, 0.8 * timeout)  # No rank waits for the others any more.
            case JobRaised() if not _is_secondary(event.error):
                raise _as_gradloom_error(event)
            case JobRaised():
                errors[event.rank] = event
                seconds_left = min(seconds_left, 1.0, timeout / 25)  # It can overtake its cause, but not by much.
            case WorkerExited() if event.rank not in results and event.rank not in errors:
                dead.append(event.rank)
                seconds_left = min(seconds_left, _GRACE_SECONDS, timeout)

    # A RankError says what its rank was waiting for, which a closed connection doesn't.
    secondary = sorted(map(_as_gradloom_error, errors.values()), key=lambda error: not isinstance(error, RankError))
    if dead:
        code = workers.exit_code(dead[0], timeout=1.0)
        if stop.signal and code in (-signal.SIGTERM, 255):
            raise KeyboardInterrupt  # The signal came before the first step, when there is nothing to save.
        raise RankError(f"Rank {dead[0]} {describe_exit(code)}. {secondary[0] if secondary else ''}".strip())
    if secondary:
        raise secondary[0]
    if late := sorted(workers.running - results.keys()):
        raise RankError(
            f"No answer from {name_ranks(late)}, which stalled after the others had finished. All the work was "
            "done by then, and whatever was to be saved is saved."
        )
    return results[0]


def _is_secondary(error: BaseException) -> bool:
    """Whether the error only follows from another rank's failure."""
    if isinstance(error, GradloomError):
        return isinstance(error, RankError)
    return any(words in str(error) for words in _LOST_PEER)


def _as_gradloom_error(event: JobRaised) -> GradloomError:
    """gradloom's own errors say all there is to say. Any other needs its rank and its traceback."""
    if isinstance(event.error, GradloomError):
        return event.error
    message = f"Rank {event.rank} failed.\n{event.traceback.rstrip()}"
    if "out of memory" in str(event.error).lower() or "can't allocate memory" in str(event.error):
        message += "\nTry a smaller --micro-batch-size, --recompute, a higher --zero, or --offload-optimizer."
    return GradloomError(message)
