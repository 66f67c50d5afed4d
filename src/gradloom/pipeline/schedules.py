"""The order in which each stage works. Pure arithmetic.

The blocks are split into *chunks*, of which a stage has one or more. For each micro-batch, a chunk has a forward F and
a backward B. Under "zbv" B leaves out the weight gradients. They are a third action W, which no other stage waits for,
and so can fill the gaps.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Literal, NamedTuple

Name = Literal["1f1b", "interleaved", "zbv"]
NAMES: tuple[Name, ...] = ("1f1b", "interleaved", "zbv")

# A sender gives its receiver this long, in forwards, before it waits for the transfer.
_SLACK = 3


class Action(NamedTuple):
    kind: str
    microbatch: int
    chunk: int

    @property
    def key(self) -> tuple[int, int]:
        """What the F, the B and the W of one piece of work have in common."""
        return self.microbatch, self.chunk


class Span(NamedTuple):
    start: float
    end: float


class Turn(NamedTuple):
    """An action, and the transfers around it. A transfer is known by the action that takes it."""

    action: Action
    expected: tuple[Action, ...]
    """The receives to post before the action: those that have been sent by its start."""
    delivered: tuple[Action, ...]
    """The sends to wait for before the action: those that have long been taken."""
    before_send: tuple[Action, ...]
    """The receives to post after the action and before its send: the others that come earlier in the common order."""


Table = Sequence[Sequence[Action]]
_Place = tuple[float, int]
"""A time and a stage."""


@dataclass(frozen=True)
class PipelineSchedule:
    name: Name
    stages: int
    chunks: int
    """The number of chunks on all stages together."""
    defers: bool = False
    """Whether W is an action of its own."""

    def stage_of(self, chunk: int) -> int:
        if self.name == "zbv":  # Down the stages and up again, so the first also has the head.
            return min(chunk, self.chunks - 1 - chunk)
        return chunk % self.stages

    def chunks_of(self, stage: int) -> list[int]:
        return [chunk for chunk in range(self.chunks) if self.stage_of(chunk) == stage]

    def routes(self) -> list[tuple[int, int]]:
        """Each pair of a stage that sends and another that receives."""
        pairs = {(self.stage_of(chunk - 1), self.stage_of(chunk)) for chunk in range(1, self.chunks)}
        return sorted({route for a, b in pairs if a != b for route in ((a, b), (b, a))})

    def sender(self, action: Action) -> Action | None:
        """The action whose result this one starts from, if that is another chunk's."""
        return self._neighbour(action, -1)

    def receiver(self, action: Action) -> Action | None:
        """The action that starts from this one's result, if that is another chunk's."""
        return self._neighbour(action, 1)

    def _neighbour(self, action: Action, step: int) -> Action | None:
        chunk = action.chunk + (step if action.kind == "F" else -step)
        return action._replace(chunk=chunk) if action.kind != "W" and 0 <= chunk < self.chunks else None

    def table(self, microbatches: int, training: bool = True) -> Table:
        """Return each stage's actions: the order for a larger, regular number of micro-batches, without the surplus."""
        kinds = ("FBW" if self.defers else "FB") if training else "F"
        order = self._zero_bubble_v if self.name == "zbv" else self._one_forward_one_backward
        return [
            [
                action
                for action in order(stage, microbatches)
                if action.microbatch < microbatches and action.kind in kinds
            ]
            for stage in range(self.stages)
        ]

    def _one_forward_one_backward(self, stage: int, microbatches: int) -> Iterator[Action]:
        """Forwards until the first backward can come, and then one of each. Micro-batches go round the stages in
        groups of as many as there are stages."""
        size = self.stages
        own = self.chunks_of(stage)
        groups = [range(first, first + size) for first in range(0, microbatches, size)]
        forwards = deque(Action("F", index, chunk) for group in groups for chunk in own for index in group)
        backwards = [Action("B", index, chunk) for group in groups for chunk in own[::-1] for index in group]
        later = size - stage - 1
        ahead = later if len(own) == 1 else 2 * later + (len(own) - 1) * size
        for _ in range(min(ahead, len(forwards))):
            yield forwards.popleft()
        for backward in backwards:
            if forwards:
                yield forwards.popleft()
            yield backward

    def _zero_bubble_v(self, stage: int, microbatches: int) -> Iterator[Action]:
        """The ZB-V order of Qi et al., "Pipeline Parallelism with Controllable Memory".

        In the pattern, small letters are the actions of the chunk on the way down, and capitals of that on the way up.
        """
        rest = self.stages - stage
        regular = max(microbatches, 2 * self.stages - 1)
        pattern = "f" * (2 * rest - 1) + "Ff" * stage + "FBW" * rest  # Warm-up.
        pattern += "fbwFBW" * (regular - pattern.count("f")) + "bwFBW" * (rest - 1)  # Steady state.
        pattern += "bB" * stage + "bw" * rest + "W" * stage + "w" * stage  # Cool-down.
        numbers = {letter: count() for letter in "fbwFBW"}
        for letter in pattern:
            yield Action(letter.upper(), next(numbers[letter]), self.chunks - 1 - stage if letter.isupper() else stage)

    def timeline(self, table: Table, costs: Mapping[str, float] | None = None) -> dict[Action, Span]:
        """When each action runs, if transfers take no time. By default a forward takes as long as each half of a
        backward."""
        costs = costs or {"F": 1, "B": 1 if self.defers else 2, "W": 1}
        spans: dict[Action, Span] = {}
        waiting = [deque(actions) for actions in table]
        clocks = [0.0] * self.stages
        while any(waiting):
            known = len(spans)
            for stage, actions in enumerate(waiting):
                while actions and ((sender := self.sender(actions[0])) is None or sender in spans):
                    start = max(clocks[stage], spans[sender].end if sender else 0)
                    clocks[stage] = start + costs[actions[0].kind]
                    spans[actions.popleft()] = Span(start, clocks[stage])
            if len(spans) == known:
                raise ValueError(f"The stages of {self} wait for each other.")
        return spans


@lru_cache(maxsize=32)
def turns(schedule: PipelineSchedule, stage: int, microbatches: int, training: bool) -> list[Turn]:
    """A stage's actions, with its sends and receives in an order that all stages share.

    Transfers are ordered by the time at which their sender ends, and then by its stage. Each stage launches its own in
    that order, and an action needs only transfers that come before its send. So both ends of the first unfinished
    transfer always reach it, even if every send and receive blocks until the other has been launched.

    On a GPU they may: NCCL's kernels wait for their peers, and the host waits for running kernels whenever it reads a
    value or CUDA loads a kernel.
    """
    table = schedule.table(microbatches, training)
    spans = schedule.timeline(table)

    def place(sender: Action) -> _Place:
        return spans[sender].end, schedule.stage_of(sender.chunk)

    def pop_before(limit: _Place, transfers: deque[tuple[_Place, Action]]) -> tuple[Action, ...]:
        popped = []
        while transfers and transfers[0][0] < limit:
            popped.append(transfers.popleft()[1])
        return tuple(popped)

    receives = deque(sorted((place(sender), action) for action in table[stage] if (sender := schedule.sender(action))))
    receivers = filter(None, map(schedule.receiver, table[stage]))
    sends = deque(sorted(((spans[receiver].start + _SLACK, stage), receiver) for receiver in receivers))
    result = []
    for action in table[stage]:
        start = spans[action].start, schedule.stages  # After every stage's transfers of that time.
        expected = pop_before(start, receives)
        receiver = schedule.receiver(action)
        leaves_stage = receiver is not None and schedule.stage_of(receiver.chunk) != stage
        before_send = pop_before(place(action), receives) if leaves_stage else ()
        result.append(Turn(action, expected, pop_before(start, sends), before_send))
    return result
