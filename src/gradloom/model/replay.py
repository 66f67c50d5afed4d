"""What a forward leaves for its own recomputation, so that the second run needn't work it out again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_running: ContextVar["Replay | None"] = ContextVar("replay", default=None)


class Replay:
    """The results of `once` in one checkpointed call, in order."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.remaining: Iterator[Any] | None = None
        """In a recomputation, the values that it has yet to ask for. It is None in the first run."""

    @contextmanager
    def running(self, again: bool) -> Iterator[None]:
        """Surround the call's first run, or with `again` its recomputation."""
        self.remaining = iter(self.values) if again else None
        token = _running.set(self)
        try:
            yield
        finally:
            _running.reset(token)


def will_repeat() -> bool:
    """Return whether this is the first run of a call that will be recomputed."""
    return (replay := _running.get()) is not None and replay.remaining is None


def once(compute: Callable[[], T]) -> T:
    """Return `compute()`, or in a recomputation what that gave the first time."""
    if (replay := _running.get()) is None:
        return compute()
    if replay.remaining is not None:
        return next(replay.remaining)
    replay.values.append(value := compute())
    return value
