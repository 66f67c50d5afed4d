"""Following a schedule through one call's micro-batches.

The engine runs each forward and each backward pass as it always does. This only chooses which comes next, and passes
the results along. After a failure a stage computes nothing more, and sends the error in place of each result.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from threading import Timer
from typing import Generic, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor

from gradloom.core.errors import RankError, printable
from gradloom.core.seeds import default_generators, derive_seed
from gradloom.core.trees import map_tensors, tensors_in
from gradloom.pipeline import randomness
from gradloom.pipeline.chunk import ChunkForward, StopAtSplitPoint
from gradloom.pipeline.handover import Failure, Handover
from gradloom.pipeline.links import Links
from gradloom.pipeline.schedules import Action, PipelineSchedule, Turn

Deferred = list[Callable[[], None]]
Header = Handover | list[bool] | Failure | None
"""What comes with tensors: with activations a `Handover`, and with gradients which activations have one."""
Message = tuple[Header, Sequence[Tensor]]
Conclude = Callable[[Message | None], None]
Result = TypeVar("Result")

_log = logging.getLogger("gradloom")
_SECONDS_TO_RAISE = 5.0


@runtime_checkable
class Shrinkable(Protocol):
    def shrink(self) -> None: ...


class Passes(Protocol[Result]):
    """The engine's side of a call."""

    @property
    def training(self) -> bool: ...
    def forward(self, batch: object) -> Result:
        """Call the loss function."""

    def scored(self, result: Result) -> list[Tensor]:
        """Count what the loss function returned. Returns what backward starts from."""

    def check(self, roots: Sequence[Tensor]) -> None:
        """Make the checks that `scored` makes of a loss."""

    def backward(self, roots: Sequence[Tensor], *, last: bool, defer: bool, then: Callable[[], None]) -> Deferred:
        """Run one pass, and call `then` before it ends. Return the weight-gradient GEMMs that it has deferred."""

    def write(self, deferred: Deferred) -> None: ...
    def serve(self) -> None:
        """Do this rank's part in the forwards of the stage's other data ranks, until all have ended."""

    def finish(self) -> None:
        """End a step in which no pass was the last."""

    def fail(self) -> None: ...


@dataclass(kw_only=True)
class StageRun(Generic[Result]):
    """Runs one call of the engine on one stage.

    It may have fewer `batches` than other data ranks. For their further micro-batches it only serves their gathers.
    """

    schedule: PipelineSchedule
    stage: int
    links: Links
    passes: Passes[Result]
    batches: Sequence[object]
    last: bool
    device: torch.device
    to_device: Callable[[object], object]
    new_chunk: Callable[[int, object], AbstractContextManager[ChunkForward]]
    around: Callable[[Action], AbstractContextManager[object]]
    sends_may_block: bool
    """Whether transfers keep to the stages' common order. gloo's sends block nothing, so there a stage waits only for
    what it needs."""
    agree: Callable[[Failure | None], Failure | None]
    """Returns the first of all stages' failures."""
    failure: Failure | None = None
    error: Exception | None = None
    """The error that this stage itself has raised."""
    _alarm: Timer | None = None
    _receiving: bool = False
    _seed: int = 0
    _forwards: dict[tuple[int, int], tuple[ChunkForward, Result | None]] = field(default_factory=dict)
    """The forwards that wait for their backward, by micro-batch and chunk."""
    _deferred: dict[tuple[int, int], Deferred] = field(default_factory=dict)

    def follow(self, turns: Sequence[Turn]) -> None:
        """If any stage fails, all raise its error."""
        try:
            self._take_turns(turns)
            self.failure = self.agree(self.failure)
        except RankError:
            if self.error is None:  # Otherwise the stall has only followed from that.
                raise
        finally:
            if self._alarm is not None:
                self._alarm.cancel()
        if self.failure is not None:
            self.passes.fail()
            raise self.error or self.failure.error()

    def _take_turns(self, turns: Sequence[Turn]) -> None:
        final = turns[-1].action if turns and self.last and not self.schedule.defers else None
        before = None
        self.links.listen(turn.action for turn in turns if turn.action.microbatch < len(self.batches))
        with self._own_random_state():
            for turn in turns:
                self._shrink(before, turn.action)
                before = turn.action
                self._post_receives(turn.expected)
                self.links.finish(turn.delivered)
                self._act(turn, turn.action == final)
        if self.last and final is None and self.failure is None:
            with self._catching():
                self.passes.finish()
        self.links.finish()

    def _shrink(self, before: Action | None, action: Action) -> None:
        """Weight gradients whose W doesn't follow at once keep as little as they can."""
        if self.schedule.defers and before and before.kind == "B" and action != before._replace(kind="W"):
            for write in self._deferred.get(before.key, ()):
                if isinstance(write, Shrinkable):
                    write.shrink()

    def _post_receives(self, transfers: Sequence[Action]) -> None:
        for transfer in transfers:
            if self.sends_may_block and transfer.microbatch < len(self.batches):
                self.links.expect(transfer)

    def _act(self, turn: Turn, last: bool) -> None:
        """Receive an action's input, run it, and send its result. After a failure, send that instead."""
        action = turn.action
        real = action.microbatch < len(self.batches)
        header, tensors = self.links.take(action) if real and self.schedule.sender(action) else (None, [])
        if isinstance(header, Failure):
            self.failure = self.failure or header
        receiver = self.schedule.receiver(action) if real else None
        transferred = False

        def transfer(message: Message | None) -> None:
            nonlocal transferred
            if transferred:
                return
            self._receiving = True
            self._post_receives(turn.before_send)
            self._receiving = False
            if receiver is not None:
                assert message is not None
                self.links.send(receiver, *message)
            transferred = True

        def conclude(message: Message | None) -> None:
            if self.sends_may_block:
                # A rank that waits for another stage could not serve the gathers that its own stage still needs.
                self.passes.serve()
                transfer(message)
            else:
                transfer(message)
                self.passes.serve()

        if self.failure is None:
            with self._catching(), self.around(action):
                if action.kind == "F":
                    conclude(self._forward(action, header, tensors) if real else None)
                elif action.kind == "B":
                    self._backward(action, header, tensors, conclude, last)
                elif action.kind == "W":
                    self.passes.write(self._deferred.pop(action.key))
        if self.failure is not None:
            self._forwards.clear()
            self._deferred.clear()
            transfer((self.failure, []))

    def _forward(self, action: Action, header: Header, tensors: list[Tensor]) -> Message | None:
        """Returns what the next chunk gets, unless this is the last."""
        batch = self.batches[action.microbatch]
        result = None
        if action.chunk != self.schedule.chunks_of(self.stage)[-1]:  # A loss function may change its batch.
            # A tensor that it has under two keys stays one tensor.
            copies = {id(tensor): tensor.clone() for tensor in tensors_in(batch) if tensor.device == self.device}
            batch = map_tensors(batch, lambda tensor: copies.get(id(tensor), tensor))
        batch = self.to_device(batch)  # Now, so that the chunk knows the very tensors that the loss function gets.
        with self.new_chunk(action.chunk, batch) as chunk:
            if isinstance(header, Handover):
                chunk.receive(header, tensors)
                tensors.clear()
            else:
                chunk.begin(derive_seed(self._seed, action.microbatch))
            with suppress(StopAtSplitPoint):
                result = self.passes.forward(batch)
            outgoing = chunk.end(result)
        if outgoing is not None:
            result = None
        if self.passes.training:
            self._forwards[action.key] = chunk, result
        elif result is not None:
            self.passes.scored(result)
        return outgoing

    def _backward(self, action: Action, header: Header, tensors: list[Tensor], conclude: Conclude, last: bool) -> None:
        chunk, result = self._forwards.pop(action.key, (None, None))
        roots = [] if result is None else self.passes.scored(result)
        if chunk is not None and result is None:
            assert isinstance(header, list)
            roots = chunk.roots(header, tensors)
            self.passes.check(roots)
        tensors.clear()

        def then() -> None:
            grads = [] if chunk is None else chunk.gradients
            conclude(([grad is not None for grad in grads], [grad for grad in grads if grad is not None]))

        with nullcontext() if chunk is None else chunk.as_in_forward():
            deferred = self.passes.backward(roots, last=last, defer=self.schedule.defers, then=then)
        if self.schedule.defers:
            self._deferred[action.key] = deferred

    @contextmanager
    def _catching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._receiving:  # A message is lost, so the stages can't go on to agree on the error.
                raise
            self.failure = Failure.of(error, self.stage)
            self.error = error
            # If the stage's other ranks go on and wait for this one, it may never get to raise.
            self._alarm = Timer(
                _SECONDS_TO_RAISE, _log.error, ["Stage %d: %s", self.stage, printable(self.failure.text)]
            )
            self._alarm.start()

    @contextmanager
    def _own_random_state(self) -> Iterator[None]:
        """Each micro-batch has a stream of its own, which passes from stage to stage. The user's moves on by one."""
        self._seed = derive_seed(*(generator.get_state() for generator in default_generators(self.device)))
        states = randomness.random_state(self.device)
        try:
            yield
        finally:
            randomness.set_random_state(self.device, states)
            if self.passes.training:  # How often a run evaluates must not change it.
                torch.rand(1, device="cpu")
