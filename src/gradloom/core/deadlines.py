"""Putting a deadline on a call that can't be interrupted."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from gradloom.core.errors import RankError

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Future[T]:
    """Run `work` in a daemon thread. A ThreadPoolExecutor's thread would keep the process from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="gradloom wait", daemon=True).start()
    return future


def within(seconds: float, work: Callable[[], T], message: str) -> T:
    """Run `work`. If it takes longer than `seconds`, leave it running and raise `RankError(message)`."""
    future = in_background(work)
    if not wait([future], seconds).done:
        raise RankError(message)
    return future.result()
