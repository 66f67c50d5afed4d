"""SIGTERM and Ctrl-C as a request to stop, which the training loop honours between steps."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class StopRequest:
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
            request.signal, first = number, time.monotonic()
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
