"""Capturing a whole step's micro-batches, with their collectives, as one CUDA graph.

Warm-up is the first two real steps of each kind, and capture runs nothing, so neither leaves a trace. Clipping and the
optimizer stay outside the graph: they are a few launches, and the learning rate may change freely.
"""

import gc
import random
import traceback
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradloom.comm.mesh import Mesh
from gradloom.core.errors import GradloomError
from gradloom.core.trees import tensors_in
from gradloom.engine.batches import graph_inputs, has_restarts
from gradloom.engine.cuda_graph.recorder import Gate, make_recorder
from gradloom.engine.cuda_graph.signature import PythonState, signature
from gradloom.engine.dry_runs import DryRuns
from gradloom.engine.metadata import StepMetadata
from gradloom.engine.options import Options
from gradloom.engine.step import Step
from gradloom.engine.totals import LossFn, StepResult
from gradloom.model.layers import find_decoder, language_model
from gradloom.model.mixing import sequence_layers
from gradloom.sharding.sharder import Sharder
from gradloom.sharding.unit import Bucket, copy_assigned_data
from gradloom.skipping.apply import Skipping
from gradloom.skipping.graphs import GraphPlan, StepSkipping, plan_tensors

Passes = Callable[[LossFn, Sequence[Any]], None]

WARM_UP_STEPS = 2
_MAX_GRAPHS = 4
_STALE_STEPS = 8
"""At the limit, the graphs make room for new ones once none has been replayed for this long."""
_MAX_KINDS_SEEN = 64
_PATIENCE_STEPS = 32


@dataclass(frozen=True, kw_only=True)
class _Graph:
    serial: int
    replay: Callable[[], None]
    inputs: list[Tensor]
    result: Tensor
    metadata: StepMetadata
    keep_alive: list[object]
    """All memory from outside the graph's pool that it refers to, and the objects whose ids are in its key."""


@dataclass(frozen=True)
class _StepInputs:
    batches: Sequence[Any]
    plans: Sequence[GraphPlan]

    def tensors(self) -> list[Tensor]:
        return [*tensors_in(list(self.batches)), *plan_tensors(self.plans)]

    def copied(self, device: torch.device) -> "_StepInputs":
        """Returns static buffers with these values, and with all that a capture will know about them."""
        plans = [plan.on_device(device) for plan in self.plans]
        return _StepInputs(graph_inputs(self.batches, plans, device), plans)


class Graphs:
    """Runs each step by replaying the graph of its kind, or as an ordinary step until there is one.

    Graphs are only ever dropped all together. They share cuBLAS's workspaces, which torch frees with any one of them.

    With `dry_runs`, a new graph's first replay must give the gradient of an ordinary step before it counts.
    """

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        sharder: Sharder,
        step: Step,
        options: Options,
        dry_runs: DryRuns | None,
        state: Callable[[], Hashable],
        skipping: Skipping | None,
    ) -> None:
        """`state` is whatever else on the host decides what a step launches."""
        self._state = state
        self._skipping = skipping
        self._model = model
        self._has_state = bool(sequence_layers(find_decoder(language_model(model))))
        self._mesh = mesh
        self._sharder = sharder
        self._step = step
        self._optional = options.cuda_graph is not True
        self._dry_runs = dry_runs
        self._negotiator = sharder.negotiator
        self._ruled_out = options.graph_blocker(mesh.layout)
        self._graphs: dict[Hashable, _Graph] = {}
        self._warm: OrderedDict[Hashable, tuple[int, StepMetadata]] = OrderedDict()
        """For each kind of step, how many warm-up steps it has had, and the metadata of the last."""
        self._python_states: dict[Hashable, PythonState] = {}
        """For each kind of step, from the start of its last warm-up step."""
        self._serials = count()
        self._recorder = make_recorder(mesh, self.forget)
        self.available = self._recorder is not None
        self._gates: dict[Bucket, Gate] = {}
        self.forget()
        if not self.available and not self._optional:
            warnings.warn("cuda_graph=True needs a GPU. Steps run without graphs.", stacklevel=5)

    def forget(self) -> None:
        """Starts afresh, as after a change of what a step launches."""
        self._graphs.clear()
        self._warm.clear()
        self._python_states.clear()
        self._eager_run = 0
        """How many steps in a row have run without a graph."""
        self._draws_on_host = False
        self.given_up: str | None = None
        """Why steps run without graphs from now on."""

    def blocker(self) -> str | None:
        """Returns what is known to rule out a graph, without trying."""
        if self._ruled_out:
            return self._ruled_out
        if self._negotiator.always_active:
            return "negotiate=True lets ranks differ from step to step"
        if self._negotiator.disagreed:
            return "the ranks run different modules or numbers of micro-batches"
        if self._draws_on_host:
            return "it draws random numbers on the host (as layer drop does), which a replay would repeat"
        return next(filter(None, (axis.graph_blocker() for axis in self._step.axes)), None)

    def run(self, loss_fn: LossFn, batches: Sequence[Any], passes: Passes) -> StepResult:
        if not self.available or self.given_up:
            self._negotiator.announce(len(batches), True)
            return self._eager(loss_fn, batches, passes)
        kind, referenced = signature(self._model, loss_fn, batches)
        skipping = StepSkipping(self._skipping, batches, only_in_head=self._has_state)
        keys = {size: (kind, self._state(), size) for size in skipping.sizes()}
        for key in keys.values():
            if key in self._python_states and self._python_states[key].has_changed():
                self._start_kind_afresh(key)
        own_actions = tuple((size, self._next_action(key)) for size, key in keys.items())
        if self._has_state and any(map(has_restarts, batches)):  # Its documents' lengths choose the kernels' grids.
            own_actions = ()
        announced = self._negotiator.announce(len(batches), True, (own_actions, self.blocker()))
        votes = [vote for vote in announced or () if vote is not None]
        if announced is None or not all(actions for actions, _ in votes):
            return self._eager(loss_fn, batches, passes)
        actions_by_rank = [dict(actions) for actions, _ in votes]
        size = min(size for size in keys if all(size in actions for actions in actions_by_rank))
        # A graph holds collectives, so all ranks replay the same one, or none does.
        wanted = {actions[size] for actions in actions_by_rank}
        action = wanted.pop() if len(wanted) == 1 else None
        blocker = min((reason for _, reason in votes if reason), default=None)
        key = keys[size]
        inputs = _StepInputs(batches, skipping.plans(size))
        if blocker is None and action == "capture":
            blocker = self._capture_and_check(key, referenced, loss_fn, inputs, passes)
        if blocker is not None:
            self._give_up(blocker)
            return self._eager(loss_fn, batches, passes)
        if action is None:
            return self._warm_up(key, loss_fn, inputs, passes)
        skipping.count_replay(size)
        return self._replay(key, inputs)

    def _start_kind_afresh(self, key: Hashable) -> None:
        self._python_states.pop(key, None)
        self._warm.pop(key, None)
        if key in self._graphs:
            self._graphs.clear()

    def _next_action(self, key: Hashable) -> int | str | None:
        """Returns the number of the graph to replay, "capture", or None for an ordinary step."""
        if key in self._graphs:
            return self._graphs[key].serial
        warm = self._warm.get(key, (0,))[0] >= WARM_UP_STEPS
        return "capture" if warm and len(self._graphs) < _MAX_GRAPHS else None

    def _eager(self, loss_fn: LossFn, batches: Sequence[Any], passes: Passes) -> StepResult:
        passes(loss_fn, batches)
        return self._step.close()

    def _warm_up(self, key: Hashable, loss_fn: LossFn, inputs: _StepInputs, passes: Passes) -> StepResult:
        assert self._recorder is not None
        if len(self._graphs) == _MAX_GRAPHS and self._eager_run >= _STALE_STEPS:
            self._graphs.clear()
        # A first step may change state only to compile or to probe.
        if key in self._warm and key not in self._python_states:
            self._python_states[key] = PythonState(self._model, loss_fn, self._mesh.device)
        if self._warm.get(key, (0,))[0] == WARM_UP_STEPS - 1:
            gc.collect()  # Freeing what tuning left behind can drop a compiled graph, which a capture can't compile.
        before = self._host_randomness()
        # With what a capture will know of the batches, so that it meets no kernel that must still be compiled.
        with self._recorder.warming_up():
            passes(loss_fn, inputs.copied(self._mesh.device).batches)
        seen = self._warm.pop(key, (0,))[0]
        # A first call may draw numbers only to compile or to probe.
        self._draws_on_host |= bool(seen) and before != self._host_randomness()
        metadata = self._step.sync_metadata()
        self._warm[key] = seen + 1, metadata
        if len(self._warm) > _MAX_KINDS_SEEN:
            self._start_kind_afresh(next(kind for kind in self._warm if kind not in self._graphs))
        self._eager_run += 1
        if self._eager_run == _PATIENCE_STEPS:
            warnings.warn(
                f"{_PATIENCE_STEPS} steps in a row ran without a CUDA graph: their shapes keep changing, or a Python "
                "value in the batch, the model or the loss function does. Keep such values in device tensors.",
                stacklevel=4,
            )
        return self._step.accept(metadata, self._step.reduce(metadata.names))

    def _host_randomness(self) -> tuple[Any, ...]:
        cpu = torch.get_rng_state().numpy().tobytes() if self._mesh.device.type != "cpu" else None
        _, words, position, *_ = np.random.get_state()
        return random.getstate(), np.asarray(words).tobytes(), position, cpu

    def _capture_and_check(
        self, key: Hashable, referenced: list[object], loss_fn: LossFn, inputs: _StepInputs, passes: Passes
    ) -> str | None:
        """Captures a graph, and checks it if `dry_runs` was given. Returns None, or the reason why that failed."""
        assert self._recorder is not None
        dry_runs = self._dry_runs
        if dry_runs is None:
            return self._capture(key, referenced, loss_fn, inputs, passes)
        # Before the capture, which frees this step's memory for the graph's.
        with self._recorder.warming_up():
            copies = (inputs.copied(self._mesh.device).batches for _ in range(2))
            steps = (partial(self._eager, loss_fn, batches, passes) for batches in copies)
            first, second = (dry_runs.run(step, loss_fn) for step in steps)
        # A replay runs the same kernels, so it may differ only as two ordinary steps do, by the order of atomic sums.
        expected = dry_runs.reference(first, [second])
        if failure := self._capture(key, referenced, loss_fn, inputs, passes):
            return failure
        replayed = dry_runs.run(partial(self._replay, key, inputs), loss_fn)
        difference = dry_runs.difference(replayed, expected)
        return difference and f"its first replay differs from an ordinary step, in that {difference}"

    def _capture(
        self, key: Hashable, referenced: list[object], loss_fn: LossFn, inputs: _StepInputs, passes: Passes
    ) -> str | None:
        assert self._recorder is not None
        sharder = self._sharder
        step = self._step
        _, warm_up_metadata = self._warm[key]
        static = inputs.copied(self._mesh.device)
        static_tensors = static.tensors()
        self._gates = self._gates or {
            bucket: self._recorder.gate() for bucket in sharder.buckets if bucket.gathers_after_update
        }

        def run() -> Tensor:
            # In a replay the new weights may still be arriving, as they are in an ordinary step.
            for bucket, gate in self._gates.items():
                bucket.guard_until(gate)
            passes(loss_fn, static.batches)
            sharder.synchronize()  # In the graph, which must itself copy any `.data` that a hook assigns.
            return step.reduce(warm_up_metadata.names)

        sharder.synchronize()
        sharder.free_gathered()
        self._mesh.mark()
        failure = None
        with sharder.capturing(), self._mesh.in_graph():
            try:
                replay, result = self._recorder.capture(run)
            except Exception as error:
                failure = describe_error(error)
        failure = self._mesh.host.combine(failure, lambda a, b: a or b, "a graph's capture")
        if failure is not None:
            self._mesh.rewind()
            sharder.forget_capture()
            step.reset()
            return failure
        metadata = step.sync_metadata()
        step.reset()
        slots = [slot for pool in sharder.pools for slot in pool.slots.values()]
        self._graphs[key] = _Graph(
            serial=next(self._serials),
            replay=replay,
            inputs=static_tensors,
            result=result,
            metadata=metadata,
            keep_alive=[*slots, *referenced],
        )
        return None

    def _replay(self, key: Hashable, inputs: _StepInputs) -> StepResult:
        graph = self._graphs[key]
        self._eager_run = 0
        # A bucket that is still being gathered has guarded parameters, whose `.data` can't have been assigned.
        copy_assigned_data(unit for unit in self._sharder.units if unit.bucket.pending_gather is None)
        self._sharder.free_gathered()
        for bucket, gate in self._gates.items():
            if bucket.pending_gather is not None:
                with gate.opening():
                    bucket.wait_for_weights()
        for static, tensor in zip(graph.inputs, inputs.tensors(), strict=True):
            static.copy_(tensor, non_blocking=True)
        graph.replay()
        return self._step.accept(graph.metadata, graph.result.clone())

    def _give_up(self, cause: str) -> None:
        message = f"This step can't be captured as a CUDA graph: {cause}."
        self._graphs.clear()  # A capture that has failed takes their workspaces with it.
        if not self._optional:
            raise GradloomError(f'{message} Fix that, or pass cuda_graph=False or "auto".')
        warnings.warn(f"{message} Going on without graphs.", stacklevel=4)
        self.forget()
        self.given_up = cause


def describe_error(error: BaseException) -> str:
    """Returns an error's first line, and where the user's code raised it."""
    # Ending a spoilt capture raises too. The first error is the cause.
    while error.__context__ is not None:
        error = error.__context__
    ours = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    frames = list(takewhile(lambda frame: frame.name != "__torch_dispatch__", frames))
    where = f" at {frames[-1].filename}:{frames[-1].lineno} (`{frames[-1].line}`)" if frames else ""
    return f"{(str(error).splitlines() or [type(error).__name__])[0]}{where}"
