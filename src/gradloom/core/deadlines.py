"""Putting a deadline on a call that can't be interrupted."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from gradloom.core.errors import RankError

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Future[T]:
    """In a daemon thread. The process would wait at exit for one of a ThreadPoolExecutor."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="gradloom wait", daemon=True).start()
    return future


def within(seconds: float, work: Callable[[], T], late: str) -> T:
    """Raises RankError(late) if `work` takes longer, and leaves it behind."""
    if not wait([running := in_background(work)], seconds).done:
        raise RankError(late)
    return running.result()
