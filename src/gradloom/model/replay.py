"""What a forward leaves for its own recomputation, so that the second run needn't find it out again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_running: ContextVar["Replay | None"] = ContextVar("replay", default=None)


class Replay:
    """Of one call that will be recomputed."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.again: Iterator[Any] | None = None

    @contextmanager
    def running(self, again: bool) -> Iterator[None]:
        self.again = iter(self.values) if again else None
        token = _running.set(self)
        try:
            yield
        finally:
            _running.reset(token)


def will_repeat() -> bool:
    return (replay := _running.get()) is not None and replay.again is None


def once(find: Callable[[], T]) -> T:
    """`find()`, or in a recomputation what it gave the first time."""
    if (replay := _running.get()) is None:
        return find()
    if replay.again is not None:
        return next(replay.again)
    replay.values.append(value := find())
    return value
