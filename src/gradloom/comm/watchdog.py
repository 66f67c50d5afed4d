"""Turning a stall into a message that names the rank and what the others were waiting for."""

import ctypes
import os
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from gradloom.core.clock import Mark
from gradloom.core.deadlines import in_background
from gradloom.core.errors import GradloomError, RankError, name_ranks, printable

T = TypeVar("T")

BACKGROUND_THREAD = "gradloom-save"
"""No step waits for what this thread waits for."""

_PATIENCE = 0.8
_LEAST_START_S = 60.0
_MAX_GRACE_S = 5.0
_MAX_CAUSES_NAMED = 8
_ROLL = "gradloom/waiting"


class Watchdog:
    """A rank that gives up on a wait hangs up, so that those who wait for it give up too. Each says in the store what
    it waited for, then reads what the others say.

    Whoever says nothing is dead or stuck elsewhere. On gloo the wait itself fails and raises. A stuck NCCL collective
    can't be interrupted, so a thread watches its event and ends the process.
    """

    def __init__(self, store: dist.Store | None, rank: int, size: int, timeout: float, device: torch.device) -> None:
        self._store, self._rank, self._size, self._device = store, rank, size, device
        self.patience = timeout * _PATIENCE
        """How long one wait may last. The rest of the timeout is for finding out why."""
        start = 0.0 if store is None else min(_LEAST_START_S, cast(Any, store).timeout.total_seconds())
        self.start_patience = max(timeout, start) * _PATIENCE
        """The same for connecting. Ranks start far apart, however quick their steps, if their store allows for it."""
        self.alarms: list[Callable[[], None]] = []
        """Called when this rank gives up."""
        self._grace = min(_MAX_GRACE_S, timeout * (1 - _PATIENCE) / 2)
        self._watched: deque[tuple[float, torch.cuda.Event, str]] = deque()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._blocked = False
        self._waits: list[tuple[Mark, Mark]] | None = None
        # A store outlives engines, and restarts of the job too.
        self._stale = 0
        if store is not None:
            self._stale = self.within("the job's store", lambda: len(store.get(_ROLL)) if store.check([_ROLL]) else 0)

    def within(self, what: str, work: Callable[[], T]) -> T:
        """For calls that may ignore their own timeout: those of a store whose server has stalled, and NCCL's first."""
        if self._store is None:
            return work()

        def on_device() -> T:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            return work()

        running: Future[T] = in_background(on_device)
        if not wait([running], self.start_patience).done:
            self._blocked = True
            raise RankError(self.explain(what, self.start_patience))
        try:
            return running.result()
        except RuntimeError as error:
            # NCCL's own refusals, such as of two ranks on one GPU, are no sign of a late rank.
            if isinstance(error, dist.DistBackendError) or (failure := self.failure(what, error)) is error:
                raise
            raise RankError(f"{failure} The back end said: {str(error).partition(chr(10))[0]}") from error

    @contextmanager
    def working_time(self) -> Iterator[Callable[[], float]]:
        """Yields a function for afterwards: the device's seconds in the block, less its waits for other ranks."""
        marks, waits = [Mark(self._device)], list[tuple[Mark, Mark]]()

        def seconds() -> float:
            marks[-1].wait()
            return marks[-1].seconds_since(marks[0]) - sum(end.seconds_since(start) for start, end in waits)

        outer, self._waits = self._waits, waits
        try:
            yield seconds
        finally:
            self._waits = outer
            if outer is not None:
                outer += waits
            marks.append(Mark(self._device))

    def timed(self, waiting: Callable[[], T]) -> T:
        if (waits := self._waits) is None or threading.current_thread().name == BACKGROUND_THREAD:
            return waiting()
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return waiting()
        start, result = Mark(self._device), waiting()
        waits.append((start, Mark(self._device)))
        return result

    def failure(self, what: str, error: RuntimeError) -> RuntimeError:
        """The error to raise for one that the back end raised."""
        signs = ("gloo", "timed out", "timeout", "connection")
        lost = isinstance(error, dist.DistError) or any(sign in str(error).lower() for sign in signs)
        return RankError(self.explain(what)) if lost and not isinstance(error, GradloomError) else error

    def explain(self, waiting_for: str, seconds: float | None = None) -> str:
        """Say what this rank waits for, and describe the whole job."""
        with self._lock:
            # The host runs ahead of the device: the oldest unfinished collective is the one that is stuck.
            stuck = next((what for _, event, what in self._watched if not event.query()), waiting_for)
        waiting, heard = {self._rank: stuck}, threading.Event()
        # In a thread, because the store may live in the very process that stalled.
        asking = in_background(lambda: self._ask(waiting, heard))
        wait([asking, *map(in_background, self.alarms)], self._grace * 1.5)
        if not heard.is_set():
            return (
                "The job's store doesn't answer, so the process that holds it is dead or stalled: the launcher, or "
                f"else rank 0. Meanwhile rank {self._rank} waited for {stuck}. Look at that log first."
            )
        return describe(dict(waiting), self._size, seconds or self.patience)

    def _ask(self, waiting: dict[int, str], heard: threading.Event) -> None:
        if self._store is None:
            heard.set()
            return
        deadline = time.monotonic() + self._grace
        with suppress(RuntimeError):
            # A client serves one call at a time.
            store: Any = self._store.clone() if self._blocked else self._store  # type: ignore[attr-defined]
            store.append(_ROLL, f"{self._rank} {waiting[self._rank]}\n")
            while True:
                lines = store.get(_ROLL)[self._stale :].decode().splitlines()
                heard.set()
                for rank, _, what in (line.partition(" ") for line in lines):
                    waiting.setdefault(int(rank), what)
                if len(waiting) == self._size or time.monotonic() > deadline:
                    return
                time.sleep(self._grace / 20)

    def watch(self, event: torch.cuda.Event, what: str) -> None:
        """End the process if the device has not passed `event` in time."""
        if self._store is None or torch.cuda.is_current_stream_capturing():
            return
        with self._lock:
            self._watched.append((time.monotonic(), event, what))
            if self._thread is None:
                self._thread = threading.Thread(target=self._patrol, name="gradloom watchdog", daemon=True)
                self._thread.start()

    def _patrol(self) -> None:
        # A new thread is on device 0, where each rank's queries would otherwise open a context of their own.
        torch.cuda.set_device(self._device)
        _ignore_other_threads_captures()
        progress = 0.0
        while True:
            time.sleep(min(1.0, self._grace))
            with self._lock:
                while self._watched and self._watched[0][1].query():
                    self._watched.popleft()
                    progress = time.monotonic()
                if not self._watched:
                    self._thread = None
                    return
                since, _, what = self._watched[0]
            if time.monotonic() - max(since, progress) > self.patience:
                print(f"gradloom: {printable(self.explain(what))}", file=sys.stderr, flush=True)
                os._exit(1)


def _ignore_other_threads_captures() -> None:
    """Or this thread's queries would spoil a CUDA graph that the user captures in the default, global mode."""
    thread_local = ctypes.c_int(1)
    with suppress(OSError):  # ROCm
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(thread_local))


def describe(waiting: dict[int, str], size: int, patience: float) -> str:
    by_cause = defaultdict(list)
    for rank, what in sorted(waiting.items()):
        by_cause[what].append(rank)
    causes = list(by_cause.items())
    waits = "; ".join(f"{name_ranks(ranks)} waited for {what}" for what, ranks in causes[:_MAX_CAUSES_NAMED])
    waits += "; and so on" * (len(causes) > _MAX_CAUSES_NAMED)
    silent = [rank for rank in range(size) if rank not in waiting]
    if silent:
        return (
            f"No answer from {name_ranks(silent)}: dead, stalled for over {patience:.3g} s, or not making the same "
            f"calls as the others. Meanwhile {waits}. Look at that log first; if the rank is only slow, raise "
            "`timeout`."
        )
    return f"The ranks wait for different things: {waits}. {DIVERGED}"


DIVERGED = (
    "They ran different modules, shapes or numbers of micro-batches. Give the ranks of tp, cp and pp the same data. "
    "If data ranks are meant to differ, pass negotiate=True to parallelize, or name the modules that may be skipped "
    "in conditional=."
)
