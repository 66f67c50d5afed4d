"""Capturing a whole step's micro-batches, with their collectives, as one CUDA graph.

Warm-up is the first two real steps of each kind, and capture runs nothing, so neither leaves a trace. Clipping and the
optimizer stay outside the graph: they are a few launches, and the learning rate may change freely.
"""

import random
import traceback
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from gradloom.core.errors import GradloomError
from gradloom.core.mesh import Mesh
from gradloom.engine.options import Options
from gradloom.engine.signature import signature
from gradloom.engine.step import Report, Steps
from gradloom.engine.totals import StepResult
from gradloom.engine.trees import map_leaves
from gradloom.sharding.sharder import Sharder

Passes = Callable[[Any, Sequence[Any]], None]

_WARM_UP_STEPS = 2
_MAX_GRAPHS = 4
_MAX_KINDS_SEEN = 64
_PATIENCE_STEPS = 32


class Recorder(Protocol):
    def capture(self, fn: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """The function that replays `fn`, and the tensor that each replay fills with its result."""


class CudaRecorder:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        # Graphs run one at a time and their results are copied out at once, so they can share their memory.
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, fn: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        graph = torch.cuda.CUDAGraph()
        # thread_local lets the watchdog and a background save go on meanwhile.
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"), _host_reads_raise():
            result = fn()

        def replay() -> None:
            graph.replay()
            self._mesh.watchdog.watch(torch.cuda.current_stream().record_event(), "a step in a CUDA graph")

        return replay, result


@contextmanager
def _host_reads_raise() -> Iterator[None]:
    """So that a host read is a Python error that names its line, before it can spoil the stream."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def make_recorder(mesh: Mesh) -> Recorder | None:
    return CudaRecorder(mesh) if mesh.device.type == "cuda" else None


@dataclass(frozen=True, kw_only=True)
class _Graph:
    serial: int
    replay: Callable[[], None]
    inputs: list[Tensor]
    result: Tensor
    report: Report
    keep_alive: list[object]
    """All memory from outside the graph's pool that it refers to, and the objects whose ids are in its key."""


class Graphs:
    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        sharder: Sharder,
        steps: Steps,
        options: Options,
        model_blocker: Callable[[], str | None],
    ) -> None:
        self._model, self._mesh, self._sharder, self._steps = model, mesh, sharder, steps
        self._optional = options.cuda_graph == "auto"
        self._recorder = make_recorder(mesh)
        self._model_blocker = model_blocker
        self._blocker: str | None = None
        if options.negotiate and steps.can_negotiate:
            self._blocker = "negotiate=True lets ranks differ from step to step"
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        self._warm: OrderedDict[Hashable, tuple[int, Report]] = OrderedDict()
        self._serials = count()
        self._eager_run = 0
        if self._recorder is None and not self._optional:
            warnings.warn("cuda_graph=True needs a GPU. Steps run without graphs.", stacklevel=4)

    def run(self, loss_fn: Any, batches: Sequence[Any], passes: Passes) -> StepResult:
        if self._recorder is None:
            passes(loss_fn, batches)
            return self._steps.close()
        key, referenced = signature(self._model, loss_fn, batches)
        graph = self._graphs.get(key)
        warm = self._warm.get(key, (0,))[0] >= _WARM_UP_STEPS
        if self._sharder.schedule.disagreed:
            self._blocker = "the ranks run different modules or numbers of micro-batches"
        # A graph holds collectives, so all ranks replay the same one, or none does.
        plan = (graph.serial if graph else "capture" if warm else None, self._blocker or self._model_blocker())
        action, blocker = self._mesh.host.combine(plan, _common, "the start of a step")
        if blocker is None and action == "capture":
            blocker = self._capture(key, referenced, loss_fn, batches, passes)
        if blocker is not None:
            self._give_up(blocker)
        if blocker is None and action is not None:
            return self._replay(key, batches)
        return self._warm_up(key, loss_fn, batches, passes)

    def _warm_up(self, key: Hashable, loss_fn: Any, batches: Sequence[Any], passes: Passes) -> StepResult:
        before = self._host_randomness()
        passes(loss_fn, batches)
        seen = self._warm.pop(key, (0,))[0]
        # A first call may draw numbers only to compile or to probe.
        if seen and before != self._host_randomness():
            self._blocker = "it draws random numbers on the host (as layer drop does), which a replay would repeat"
        self._steps.failed = True
        report = self._steps.confer()
        self._warm[key] = seen + 1, report
        if len(self._warm) > _MAX_KINDS_SEEN:
            self._warm.popitem(last=False)
        self._eager_run += 1
        if self._eager_run == _PATIENCE_STEPS and self._recorder is not None:
            warnings.warn(
                f"{_PATIENCE_STEPS} steps in a row ran without a CUDA graph: their shapes keep changing, or a Python "
                "value in the batch, the model or the loss function does. Keep such values in device tensors.",
                stacklevel=4,
            )
        return self._steps.accept(report, self._steps.reduce(report.names))

    def _host_randomness(self) -> tuple[Any, ...]:
        cpu = torch.get_rng_state().numpy().tobytes() if self._mesh.device.type != "cpu" else None
        _, words, position, *_ = np.random.get_state()
        return random.getstate(), np.asarray(words).tobytes(), position, cpu

    def _capture(
        self, key: Hashable, referenced: list[object], loss_fn: Any, batches: Sequence[Any], passes: Passes
    ) -> str | None:
        """Returns why it can't be done."""
        assert self._recorder is not None
        sharder, steps, names = self._sharder, self._steps, self._warm[key][1].names
        static = map_leaves(
            list(batches), lambda x: x.detach().to(self._mesh.device, copy=True) if _is_tensor(x) else x
        )

        def step() -> Tensor:
            passes(loss_fn, static)
            return steps.reduce(names)

        self._quiesce()
        marks, failure = self._mesh.marks(), None
        with sharder.capturing():
            self._mesh.in_graph = True
            try:
                replay, result = self._recorder.capture(step)
            except Exception as error:
                failure = _describe(error)
            finally:
                self._mesh.in_graph = False
        failure = self._mesh.host.combine(failure, lambda a, b: a or b, "a graph's capture")
        if failure is not None:
            self._mesh.rewind(marks)
            sharder.forget_step()
            steps.reset()
            return failure
        report = steps.confer()
        steps.reset()
        slots = [*sharder.weight_pool.slots.values(), *sharder.staging_pool.slots.values()]
        self._graphs[key] = _Graph(
            serial=next(self._serials),
            replay=replay,
            inputs=_tensors(static),
            result=result,
            report=report,
            keep_alive=[*slots, *referenced],
        )
        if len(self._graphs) > _MAX_GRAPHS:
            evicted, _ = self._graphs.popitem(last=False)
            self._warm.pop(evicted, None)
        return None

    def _quiesce(self) -> None:
        """A graph starts with all weights arrived and none gathered."""
        self._sharder.settle()
        self._sharder.gathers.release_all()

    def _replay(self, key: Hashable, batches: Sequence[Any]) -> StepResult:
        self._graphs.move_to_end(key)
        graph, self._eager_run = self._graphs[key], 0
        self._quiesce()
        for static, given in zip(graph.inputs, _tensors(batches), strict=True):
            static.copy_(given, non_blocking=True)
        graph.replay()
        return self._steps.accept(graph.report, graph.result.clone())

    def _give_up(self, cause: str) -> None:
        message = f"This step can't be captured as a CUDA graph: {cause}."
        if not self._optional:
            raise GradloomError(f'{message} Fix that, or pass cuda_graph=False or "auto".')
        warnings.warn(f"{message} Going on without graphs.", stacklevel=4)
        self._recorder = None
        self._graphs.clear()


def _common(a: tuple[Any, str | None], b: tuple[Any, str | None]) -> tuple[Any, str | None]:
    return a[0] if a[0] == b[0] else None, a[1] or b[1]


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def _tensors(batches: Sequence[Any]) -> list[Tensor]:
    found: list[Tensor] = []

    def note(value: Any) -> Any:
        if isinstance(value, Tensor):
            found.append(value)
        return value

    map_leaves(list(batches), note)
    return found


def _describe(error: BaseException) -> str:
    # Ending a spoilt capture raises too. The first error is the cause.
    while error.__context__ is not None:
        error = error.__context__
    ours = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    frames = list(takewhile(lambda frame: frame.name != "__torch_dispatch__", frames))
    where = f" at {frames[-1].filename}:{frames[-1].lineno} (`{frames[-1].line}`)" if frames else ""
    return f"{(str(error).splitlines() or [type(error).__name__])[0]}{where}"
