"""CUDA's part of capturing and replaying a step. `graphs.py` decides when."""

import atexit
import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Protocol
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from gradloom.comm.mesh import Mesh
from gradloom.core import distributed_compat, torch_compat


class Gate(Protocol):
    """Where a graph waits for work that was started before its replay, such as the gather of new weights."""

    def wait(self) -> None:
        """In a capture: each replay stops here until the gate is open."""

    def opening(self) -> AbstractContextManager[None]:
        """Before a replay: the gate opens when all that is waited for in this block has ended."""


class Recorder(Protocol):
    def warming_up(self) -> AbstractContextManager[None]:
        """Surrounds the ordinary steps before a capture."""

    def gate(self) -> Gate: ...

    def capture(self, fn: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Returns the function that replays `fn`, and the tensor that each replay fills with its result."""


def make_recorder(mesh: Mesh, forget: Callable[[], None]) -> Recorder | None:
    """`forget` drops all replay functions, and with them the graphs."""
    return CudaRecorder(mesh, forget) if mesh.device.type == "cuda" else None


class CudaGate:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._event = stream.record_event(torch.cuda.Event(external=True))

    def wait(self) -> None:
        self._event.wait()

    @contextmanager
    def opening(self) -> Iterator[None]:
        with torch.cuda.stream(self._stream):
            yield
            self._event.record()


class CudaRecorder:
    def __init__(self, mesh: Mesh, forget: Callable[[], None]) -> None:
        self.mesh = mesh
        self._forget = forget
        self._stream = _unshared_stream(mesh.device)
        self._gate_stream = torch.cuda.Stream(mesh.device)
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        _release_graphs_before_groups()
        _recorders.add(self)

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Autograd ties a parameter to the stream of its first use for as long as any graph of it lives, so a loss
        that the user has kept would tie the capture to another stream."""
        caller = torch.cuda.current_stream(self.mesh.device)
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            caller.wait_stream(self._stream)

    def gate(self) -> Gate:
        return CudaGate(self._gate_stream)

    def capture(self, fn: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        # Graphs run one at a time and their results are copied out at once, so they can share their memory.
        pool = next((graph.pool() for graph in self._graphs), None) or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        with _without_collector(), self.warming_up():
            torch.cuda.synchronize(self.mesh.device)
            torch.cuda.empty_cache()
            # thread_local lets a background save go on meanwhile.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                with _host_reads_raise():
                    result = fn()
            finally:
                self._end(graph, pool)
        self._graphs.add(graph)

        def replay() -> None:
            graph.replay()
            self.mesh.watchdog.watch(torch.cuda.current_stream().record_event(), "a step in a CUDA graph")

        return replay, result

    def _end(self, graph: torch.cuda.CUDAGraph, pool: object) -> None:
        """Leaves the process as it was, also after an error with transfers in flight, or one of CUDA's own."""
        try:
            for stream in self.mesh.streams:
                with torch.cuda.stream(stream):
                    forked = torch.cuda.is_current_stream_capturing()
                if forked:
                    self._stream.wait_stream(stream)
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                torch_compat.end_failed_capture(self.mesh.device, pool)
                # Only a capture that ends well takes the random generators out of their capture mode.
                with warnings.catch_warnings(action="ignore"), torch.cuda.graph(torch.cuda.CUDAGraph()):
                    pass
                raise

    def release(self) -> None:
        for graph in list(self._graphs):
            graph.reset()
        self._graphs.clear()
        self._forget()


_recorders: WeakSet[CudaRecorder] = WeakSet()


def _unshared_stream(device: torch.device) -> torch.cuda.Stream:
    """torch hands out a few streams in turn, and a graph that dies frees the workspaces of all on its stream."""
    taken = {recorder._stream for recorder in _recorders}
    streams = (torch.cuda.Stream(device) for _ in range(len(taken) + 1))
    return next((stream for stream in streams if stream not in taken), None) or torch.cuda.Stream(device)


@cache
def _release_graphs_before_groups() -> None:
    """NCCL waits for ever to end a communicator that a live graph uses, and few scripts close their engine first."""

    def release(group: dist.ProcessGroup | None = None) -> None:
        for recorder in list(_recorders):
            if group is None or recorder.mesh.uses(group):
                recorder.release()

    distributed_compat.before_group_shutdown(release)
    atexit.register(release)


@contextmanager
def _without_collector() -> Iterator[None]:
    """What dies during a capture may free device memory or another graph, which CUDA forbids just then."""
    enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def _host_reads_raise() -> Iterator[None]:
    """Makes a host read a Python error that names its line, before it can spoil the stream."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
