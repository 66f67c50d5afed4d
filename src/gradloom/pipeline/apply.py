"""A model's pipeline, as the engine sees it."""

import zlib
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradloom.comm.device_errors import DeviceErrorFlags
from gradloom.comm.mesh import Mesh
from gradloom.comm.same_data import SameData
from gradloom.core.axis_runtime import AxisRuntime
from gradloom.core.clock import Mark
from gradloom.core.param_state import ParamState
from gradloom.core.ranges import named_range
from gradloom.core.remote import pipelined
from gradloom.core.trees import map_leaves
from gradloom.model.patches import Patches
from gradloom.pipeline.attributes import OwnCopies
from gradloom.pipeline.chunk import ChunkContext, ChunkForward
from gradloom.pipeline.escapes import OUTER, EarlyChanges, Snapshots
from gradloom.pipeline.gates import Gates
from gradloom.pipeline.handover import Failure
from gradloom.pipeline.inputs import InputCheck
from gradloom.pipeline.links import Links
from gradloom.pipeline.lockstep import Lockstep
from gradloom.pipeline.runner import Passes, Result, StageRun
from gradloom.pipeline.schedules import Action, turns
from gradloom.pipeline.shared import StageBuffers, TiedGradients
from gradloom.pipeline.stages import PP, PipelinePlan

Only = Callable[[Hashable, Collection[Tensor]], AbstractContextManager[object]]
"""A context for a forward or a pass that uses only these parameters, and that is like all others with its key."""

_CAREFUL_FORWARDS = 2
"""So many of each chunk's first forwards also make the checks that are slow."""


class Timed(NamedTuple):
    action: Action
    start: Mark
    end: Mark


class Pipeline(AxisRuntime):
    """This is `engine.pipeline`. Making one is collective."""

    def __init__(
        self,
        model: nn.Module,
        plan: PipelinePlan,
        mesh: Mesh,
        patches: Patches,
        entries: Sequence[ParamState],
        inner_axis: AxisRuntime,
        only: Only,
        to_device: Callable[[object], object],
    ) -> None:
        self.plan = plan
        self.stage = mesh.index(PP)
        self.position: tuple[int, int] | None = None
        """The micro-batch that is running, counted over all calls, and its chunk."""
        self.timeline: list[Timed] | None = None
        """If this is set, each action is appended to it."""
        self._model = model
        self._mesh = mesh
        self._inner_axis = inner_axis
        self._only = only
        self._to_device = to_device
        self._host = mesh.host_group(PP)
        self._errors = DeviceErrorFlags(mesh.device)
        self._same_data = SameData(mesh, PP, self._errors)
        self._links = Links(mesh, plan.schedule)
        self._gates = Gates(plan, Lockstep(mesh, plan.schedule, inner_axis, self._same_data), patches)
        self.tied = TiedGradients(plan, entries, mesh)
        self.buffers = StageBuffers(model, plan, mesh)
        self._has_state = False
        self._chunks = plan.schedule.chunks_of(self.stage)
        self._params = {
            chunk: [param for param, chunks in plan.chunks_of.items() if chunk in chunks] for chunk in self._chunks
        }
        self._snapshots = Snapshots(model, plan.parts)
        self._contexts = {chunk: self._context_of(chunk) for chunk in self._chunks}
        self._forwards = Counter[tuple[int, bool]]()
        """The number of forwards so far, by chunk and by whether they trained."""
        self._earlier_microbatches = 0
        pipelined.add(model)

    def run(self, passes: Passes[Result], batches: Sequence[object], last: bool) -> None:
        """Run all forwards of these micro-batches, and in training all backwards. Collective."""
        mesh = self._mesh
        schedule = self.plan.schedule
        training = passes.training
        call = f"forward_backward(last={last})" if training else "evaluate"
        count = mesh.host.combine(len(batches), max, call)
        self.check_same("micro-batch", {"micro-batch": list(batches), "their other values": _digest(batches)})
        copies = self._own_copies()
        early = EarlyChanges(self._snapshots, several_chunks=len(self._chunks) > 1)
        self._same_data.compare_on_device()
        run = StageRun(
            schedule=schedule,
            stage=self.stage,
            links=self._links,
            passes=passes,
            batches=batches,
            last=last,
            device=mesh.device,
            to_device=self._to_device,
            new_chunk=lambda number, batch: self._new_chunk(number, batch, training, copies[number], early),
            around=self._around,
            sends_may_block=mesh.runs_ahead,
            agree=partial(self._agree, f"the end of {call}"),
        )
        try:
            run.follow(turns(schedule, self.stage, count, training))
        finally:
            self._earlier_microbatches += count
        if self._has_state:  # So that any rank can take a state dict alone.
            self.buffers.share()

    def _agree(self, tag: str, failure: Failure | None) -> Failure | None:
        """Return the first of all stages' failures. The same message says whether a forward has set a first buffer."""
        own = failure, self._has_state or self.buffers.has_state()
        failure, self._has_state = self._host.combine(own, lambda a, b: (a[0] or b[0], a[1] or b[1]), tag)
        return failure

    def _context_of(self, chunk: int) -> ChunkContext:
        return ChunkContext(
            model=self._model,
            number=chunk,
            is_last=chunk == self.plan.schedule.chunks - 1,
            device=self._mesh.device,
            inner_axis=self._inner_axis,
            modules={module for part in self.plan.parts if chunk in part.chunks for _, module in part.modules},
            snapshots=self._snapshots,
        )

    def _own_copies(self) -> dict[int, OwnCopies]:
        """A module's real state belongs to the chunk that runs most of it. That is the rank's last chunk for the outer
        modules, and its first for the shared ones."""
        outer = [module for _, module in self._snapshots.modules[OUTER]]
        shared = [module for part in self.plan.parts if part.shared for _, module in part.modules]
        copies = {}
        for chunk in self._chunks:
            modules = [] if chunk == self._chunks[-1] else list(outer)
            if chunk != self._chunks[0]:
                modules += shared
            copies[chunk] = OwnCopies(modules)
        return copies

    @contextmanager
    def _new_chunk(
        self, number: int, batch: object, training: bool, copies: OwnCopies, early: EarlyChanges
    ) -> Iterator[ChunkForward]:
        careful = self._forwards[number, training] < _CAREFUL_FORWARDS
        input_check = InputCheck(batch, self._mesh.device, self._errors)
        with copies.in_place(), ExitStack() as stack:
            chunk = ChunkForward(self._contexts[number], early, input_check, careful, stack)
            stack.enter_context(self._gates.running(chunk))
            yield chunk
        if training:
            self.tied.refuse_hooks(number)
        self._forwards[number, training] += 1
        self.buffers.have_run(chunk.computed)

    @contextmanager
    def _around(self, action: Action) -> Iterator[None]:
        start = None if self.timeline is None else Mark(self._mesh.device)
        self.position = self._earlier_microbatches + action.microbatch, action.chunk
        try:
            with (
                named_range(f"{action.kind}{action.microbatch} of chunk {action.chunk}"),
                self._only((action.kind, action.chunk), self._params[action.chunk]),
            ):
                yield
        finally:
            self.position = None
        if start is not None and self.timeline is not None:
            self.timeline.append(Timed(action, start, Mark(self._mesh.device)))

    # In a step

    def before_step(self) -> None:
        self._errors.check()

    def after_reductions(self) -> None:
        self.tied.add_up()

    def check_same(self, name: str, value: Any) -> None:
        """Inside a call, the stages are at different micro-batches, and have compared them all."""
        if self.position is None:
            self._same_data.check(name, value, None)


def _digest(batches: Sequence[Any]) -> Tensor:
    """Return a checksum of the batches' texts and numbers."""
    plain: list[object] = []

    def note(leaf: object) -> object:
        if isinstance(leaf, str | bytes | int | float):
            plain.append(leaf)
        return leaf

    map_leaves(list(batches), note)
    return torch.tensor(zlib.crc32(repr(plain).encode()), device="cpu")
