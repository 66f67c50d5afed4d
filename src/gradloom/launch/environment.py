"""What a command's process is told from outside: torchrun's variables, and signals to stop. Imports no torch."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gradloom.core.errors import UsageError


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def is_main_process() -> bool:
    """Whether this process speaks for the command. Under torchrun, only rank 0 does."""
    return not under_torchrun() or os.environ["RANK"] == "0"


def torchrun_world_size(nproc: int | None) -> int:
    """The number of ranks that torchrun has started, which --nproc may repeat but not contradict."""
    size = int(os.environ["WORLD_SIZE"])
    if nproc not in (None, size, int(os.environ.get("LOCAL_WORLD_SIZE", size))):
        raise UsageError(f"torchrun has started {size} ranks, not --nproc {nproc}. Leave --nproc out.")
    return size


def torchrun_job_id() -> str | None:
    """The job's id, if it has one. torchrun calls a job "none" if it was given a port and no --rdzv-id."""
    job = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    return job if under_torchrun() and job != "none" else None


@dataclass
class StopRequest:
    """SIGTERM or Ctrl-C, noted so that a loop can stop between its steps."""

    signal: int = 0
    """The first signal that came, or 0."""


@contextmanager
def stop_requests(on_request: Callable[[], None] | None = None) -> Iterator[StopRequest]:
    """Notes the first signal instead of dying of it. A second Ctrl-C raises KeyboardInterrupt."""
    request = StopRequest()
    first = 0.0

    def handle(number: int, _frame: object) -> None:
        nonlocal first
        if not request.signal:
            request.signal = number
            first = time.monotonic()
        # Wrappers such as `timeout` and `make` deliver one signal twice.
        elif number == signal.SIGINT and time.monotonic() - first > 0.5:
            raise KeyboardInterrupt
        if on_request is not None:
            on_request()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
