"""The watchdog, which turns a hang into an error that names the missing rank and what the others waited for."""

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
"""The name of the thread that saves checkpoints. Its waits don't count as a step's."""

_WAIT_FRACTION = 0.8
_MIN_START_S = 60.0
_MAX_GRACE_S = 5.0
_MAX_CAUSES_NAMED = 8
_WAITING_KEY = "gradloom/waiting"


class Watchdog:
    """Puts a time limit on this rank's waits for other ranks, and explains a wait that fails.

    1. A rank whose wait times out closes its sockets, so that the ranks that wait for it fail at once too.
    2. Each of these ranks appends what it waited for to one key in the job's store, and reads the others' lines.
    3. A rank with no line is dead or stuck elsewhere, and the error names it.

    On gloo the wait itself fails and raises. A stuck NCCL collective can't be interrupted, so a thread polls its CUDA
    event, prints the explanation and ends the process.
    """

    def __init__(self, store: dist.Store | None, rank: int, size: int, timeout: float, device: torch.device) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._device = device
        self.patience = timeout * _WAIT_FRACTION
        """How long one wait may last. The rest of the timeout is for finding out why."""
        start = 0.0 if store is None else min(_MIN_START_S, cast(Any, store).timeout.total_seconds())
        self.start_patience = max(timeout, start) * _WAIT_FRACTION
        """How long connecting may last. Ranks can start far apart, even if their steps are quick."""
        self.alarms: list[Callable[[], None]] = []
        """The functions to call when this rank gives up on a wait."""
        self._grace = min(_MAX_GRACE_S, timeout * (1 - _WAIT_FRACTION) / 2)
        self._watched: deque[tuple[float, torch.cuda.Event, str]] = deque()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._store_is_busy = False
        self._waits: list[tuple[Mark, Mark]] | None = None
        # A store outlives engines and restarts of the job, so the lines that it already has are skipped.
        self._stale_bytes = 0
        if store is not None:
            self._stale_bytes = self.within(
                "the job's store", lambda: len(store.get(_WAITING_KEY)) if store.check([_WAITING_KEY]) else 0
            )

    def within(self, what: str, work: Callable[[], T]) -> T:
        """Run `work` in a thread, and raise if it takes longer than `start_patience`.

        This is for calls that may ignore their own timeout: those to a store whose server has stalled, and NCCL's
        first.
        """
        if self._store is None:
            return work()

        def on_device() -> T:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            return work()

        running: Future[T] = in_background(on_device)
        if not wait([running], self.start_patience).done:
            self._store_is_busy = True
            raise RankError(self.explain(what, self.start_patience))
        try:
            return running.result()
        except RuntimeError as error:
            # NCCL's own refusals, such as of two ranks on one GPU, are no sign of a late rank.
            if isinstance(error, dist.DistBackendError):
                raise
            failure = self.failure(what, error)
            if failure is error:
                raise
            first_line = str(error).partition("\n")[0]
            raise RankError(f"{failure} The back end said: {first_line}") from error

    @contextmanager
    def working_time(self) -> Iterator[Callable[[], float]]:
        """Time a block on the device, less its waits for other ranks. Call the yielded function after the block."""
        marks = [Mark(self._device)]
        waits: list[tuple[Mark, Mark]] = []

        def seconds() -> float:
            marks[-1].wait()
            return marks[-1].seconds_since(marks[0]) - sum(end.seconds_since(start) for start, end in waits)

        outer = self._waits
        self._waits = waits
        try:
            yield seconds
        finally:
            self._waits = outer
            if outer is not None:
                outer += waits
            marks.append(Mark(self._device))

    def timed(self, waiting: Callable[[], T]) -> T:
        """Call `waiting`, and record its duration if `working_time` is measuring."""
        waits = self._waits
        if waits is None or threading.current_thread().name == BACKGROUND_THREAD:
            return waiting()
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return waiting()
        start = Mark(self._device)
        result = waiting()
        waits.append((start, Mark(self._device)))
        return result

    def failure(self, what: str, error: RuntimeError) -> RuntimeError:
        """Return a `RankError` that explains `error` if it means that a peer was lost, and else `error` itself."""
        signs = ("gloo", "timed out", "timeout", "connection")
        peer_is_lost = isinstance(error, dist.DistError) or any(sign in str(error).lower() for sign in signs)
        return RankError(self.explain(what)) if peer_is_lost and not isinstance(error, GradloomError) else error

    def explain(self, waiting_for: str, seconds: float | None = None) -> str:
        """Give up on a wait, and return a message that says what every rank was waiting for."""
        with self._lock:
            # The host runs ahead of the device: the oldest unfinished collective is the one that is stuck.
            stuck = next((what for _, event, what in self._watched if not event.query()), waiting_for)
        waiting = {self._rank: stuck}
        store_answered = threading.Event()
        # This runs in a thread, because the store may live in the very process that stalled.
        asking = in_background(lambda: self._exchange_reports(waiting, store_answered))
        wait([asking, *map(in_background, self.alarms)], self._grace * 1.5)
        if not store_answered.is_set():
            return (
                "The job's store doesn't answer, so the process that holds it is dead or stalled: the launcher, or "
                f"else rank 0. Meanwhile rank {self._rank} waited for {stuck}. Look at that log first."
            )
        return describe(dict(waiting), self._size, seconds or self.patience)

    def _exchange_reports(self, waiting: dict[int, str], store_answered: threading.Event) -> None:
        """Write this rank's entry of `waiting` to the store, and fill in the other ranks' as they appear."""
        if self._store is None:
            store_answered.set()
            return
        deadline = time.monotonic() + self._grace
        with suppress(RuntimeError):
            # A client serves one call at a time.
            store: Any = self._store.clone() if self._store_is_busy else self._store  # type: ignore[attr-defined]
            store.append(_WAITING_KEY, f"{self._rank} {waiting[self._rank]}\n")
            while True:
                lines = store.get(_WAITING_KEY)[self._stale_bytes :].decode().splitlines()
                store_answered.set()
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
                self._thread = threading.Thread(target=self._poll_events, name="gradloom watchdog", daemon=True)
                self._thread.start()

    def _poll_events(self) -> None:
        # A new thread is on device 0, where each rank's queries would otherwise open a context of their own.
        torch.cuda.set_device(self._device)
        _ignore_other_threads_captures()
        last_progress = 0.0
        while True:
            time.sleep(min(1.0, self._grace))
            with self._lock:
                while self._watched and self._watched[0][1].query():
                    self._watched.popleft()
                    last_progress = time.monotonic()
                if not self._watched:
                    self._thread = None
                    return
                launched_at, _, what = self._watched[0]
            if time.monotonic() - max(launched_at, last_progress) > self.patience:
                print(f"gradloom: {printable(self.explain(what))}", file=sys.stderr, flush=True)
                os._exit(1)


def _ignore_other_threads_captures() -> None:
    """Keep this thread's event queries from invalidating a CUDA graph that the user captures in the global mode."""
    thread_local = ctypes.c_int(1)
    with suppress(OSError):  # ROCm
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(thread_local))


def describe(waiting: dict[int, str], size: int, patience: float) -> str:
    """Word the error for a hang, given what each rank that answered was waiting for."""
    by_cause = defaultdict(list)
    for rank, what in sorted(waiting.items()):
        by_cause[what].append(rank)
    causes = list(by_cause.items())
    waits = "; ".join(f"{name_ranks(ranks)} waited for {what}" for what, ranks in causes[:_MAX_CAUSES_NAMED])
    if len(causes) > _MAX_CAUSES_NAMED:
        waits += "; and so on"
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
