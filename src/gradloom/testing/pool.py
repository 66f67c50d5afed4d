"""Running a function on several ranks without paying for their start each time."""

import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import count
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from gradloom.comm.network import loopback_only
from gradloom.comm.start import share_gpus
from gradloom.core import distributed_compat
from gradloom.launch.workers import JobRaised, JobReturned, WorkerExited, WorkerPool

T = TypeVar("T")

_GROUPS_PER_RUN = 1_000_000


class RemoteTraceback(Exception):
    """The cause attached to an error that a rank raised."""


class RankPool:
    """Warm processes, one thread each, that are reused until one of them fails.

    With `backend="nccl"`, ranks take the GPUs in turn, and share them if there are too few.
    """

    def __init__(self, *, backend: str = "gloo", preload: Sequence[str] = (), timeout: float = 300.0) -> None:
        self._backend = backend
        self._timeout = timeout
        self._workers = WorkerPool(["torch", "torch._dynamo", "gradloom.testing", *preload])
        self._folder = tempfile.TemporaryDirectory(prefix="gradloom-ranks-")
        self._runs = count()
        weakref.finalize(self, self._workers.kill)

    def run(self, size: int, fn: Callable[..., T], *args: Any, **kwargs: Any) -> list[T]:
        """Call a module-level function on `size` ranks that have a default process group. Returns all results."""
        for rank in range(len(self._workers.running), size):
            self._workers.start(rank, partial(_as_rank, rank, self._backend))
        call = partial(fn, *args, **kwargs)
        self._workers.submit(range(size), partial(_run, self._backend, self._folder.name, next(self._runs), size, call))
        try:
            return self._collect(size)
        except BaseException:
            self._workers.kill()
            raise

    def _collect(self, size: int) -> list[Any]:
        results: dict[int, Any] = {}
        deadline = time.monotonic() + self._timeout
        while waiting := [rank for rank in range(size) if rank not in results]:
            match event := self._workers.next_event(deadline - time.monotonic()):
                case None:
                    raise TimeoutError(f"Ranks {waiting} did not finish within {self._timeout:g} s.")
                case WorkerExited():
                    raise RuntimeError(f"Rank {event.rank} died.")
                case JobRaised():
                    raise event.error from RemoteTraceback(f"on rank {event.rank}\n{event.traceback}")
                case JobReturned():
                    results[event.rank] = event.value
        return [results[rank] for rank in range(size)]

    def close(self) -> None:
        self._workers.kill()
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def _as_rank(rank: int, backend: str) -> Iterator[int]:
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(share_gpus(rank))
    with loopback_only():
        yield rank


def _run(backend: str, folder: str, number: int, size: int, call: Callable[[], T], rank: int) -> T:
    store = dist.FileStore(f"{folder}/{number}", size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(minutes=5))
    # Symmetric memory remembers a group's peers by its name, also after the group has ended.
    distributed_compat.number_groups_from(1 + number * _GROUPS_PER_RUN)
    # No rank may tear its group down while another still connects to it.
    _meet(store, "started", size)
    result = call()
    _meet(store, "finished", size)
    dist.destroy_process_group()
    return result


def _meet(store: dist.Store, key: str, size: int) -> None:
    arrived = store.add(key, 1)
    while arrived < size:
        time.sleep(0.002)
        arrived = store.add(key, 0)
