"""Running a function on several ranks without paying for their start each time."""

import gc
import multiprocessing
import pickle
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import count
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from gradloom.comm.network import loopback_only
from gradloom.comm.shared_gpu import share_gpus
from gradloom.core import torch_compat

T = TypeVar("T")

_GROUPS_PER_RUN = 1_000_000


class RemoteTraceback(Exception):
    """The cause attached to an error that a rank raised."""


class RankPool:
    """Warm processes, one thread each, that are reused until one of them fails.

    With `backend="nccl"`, ranks take the GPUs in turn, and share them if there are too few.
    """

    def __init__(self, *, backend: str = "gloo", preload: Sequence[str] = (), timeout: float = 300.0) -> None:
        self._backend, self._timeout = backend, timeout
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["torch", "torch._dynamo", "gradloom.testing", *preload])
        self._workers: list[tuple[BaseProcess, Connection]] = []
        self._folder = tempfile.TemporaryDirectory(prefix="gradloom-ranks-")
        self._runs = count()

    def run(self, size: int, fn: Callable[..., T], *args: Any, **kwargs: Any) -> list[T]:
        """Call a module-level function on `size` ranks that have a default process group. Returns all results."""
        while len(self._workers) < size:
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(theirs, len(self._workers), self._backend))
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        job = pickle.dumps((self._folder.name, next(self._runs), size, fn, args, kwargs))
        pipes = [pipe for _, pipe in self._workers[:size]]
        try:
            for pipe in pipes:
                pipe.send_bytes(job)
            return self._collect(pipes)
        except BaseException:
            self._stop()
            raise

    def _collect(self, pipes: list[Connection]) -> list[Any]:
        results: dict[int, Any] = {}
        deadline = time.monotonic() + self._timeout
        while waiting := [rank for rank in range(len(pipes)) if rank not in results]:
            ready = wait([pipes[rank] for rank in waiting], deadline - time.monotonic())
            if not ready:
                raise TimeoutError(f"Ranks {waiting} did not finish within {self._timeout:g} s.")
            for rank in (rank for rank in waiting if pipes[rank] in ready):
                try:
                    results[rank], trace = pickle.loads(pipes[rank].recv_bytes())
                except (EOFError, ConnectionError):
                    raise RuntimeError(f"Rank {rank} died.") from None
                if trace is not None:
                    raise results[rank] from RemoteTraceback(f"on rank {rank}\n{trace}")
        return [results[rank] for rank in range(len(pipes))]

    def _stop(self) -> None:
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        self._workers = []

    def close(self) -> None:
        self._stop()
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _serve(pipe: Connection, rank: int, backend: str) -> None:
    torch.set_num_threads(1)
    # So that collecting after each job only looks at what the jobs made.
    gc.freeze()
    imported = len(sys.modules)
    if backend == "nccl":
        torch.cuda.set_device(share_gpus(rank))
    with loopback_only(), suppress(EOFError):
        while True:
            job = pipe.recv_bytes()
            try:
                folder, number, size, fn, args, kwargs = pickle.loads(job)
                store = dist.FileStore(f"{folder}/{number}", size)
                dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(minutes=5))
                # Symmetric memory remembers a group's peers by its name, also after the group has ended.
                torch_compat.number_groups_from(1 + number * _GROUPS_PER_RUN)
                # No rank may tear its group down while another still connects to it.
                _meet(store, "started", size)
                reply = pickle.dumps((fn(*args, **kwargs), None))
                _meet(store, "finished", size)
                dist.destroy_process_group()
            except BaseException as error:
                reply = pickle.dumps((_portable(error), traceback.format_exc()))
            pipe.send_bytes(reply)
            # Engines are cycles, and hold sockets.
            gc.collect()
            if len(sys.modules) > imported:
                imported = len(sys.modules)
                gc.freeze()


def _meet(store: dist.Store, key: str, size: int) -> None:
    arrived = store.add(key, 1)
    while arrived < size:
        time.sleep(0.002)
        arrived = store.add(key, 0)


def _portable(error: BaseException) -> BaseException:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
