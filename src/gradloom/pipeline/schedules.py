"""The order in which each stage works. Pure arithmetic.

The blocks are cut into *chunks*, of which a stage has one or more. For each micro-batch, a chunk has a forward F and a
backward B. Under "zbv" B leaves out the weight gradients. They are a third action W, which no other stage waits for,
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


class Span(NamedTuple):
    start: float
    end: float


class Turn(NamedTuple):
    """An action, and what its stage does first. A transfer is known by the action that takes it."""

    action: Action
    expected: tuple[Action, ...]
    """Transfers that have been sent by now."""
    delivered: tuple[Action, ...]
    """This stage's own that have long been taken."""


Table = Sequence[Sequence[Action]]


@dataclass(frozen=True)
class Schedule:
    name: Name
    stages: int
    chunks: int
    """Of all stages together."""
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
        chunk = action.chunk + {"F": -1, "B": 1, "W": self.chunks}[action.kind]
        return action._replace(chunk=chunk) if 0 <= chunk < self.chunks else None

    def receiver(self, action: Action) -> Action | None:
        chunk = action.chunk + {"F": 1, "B": -1, "W": self.chunks}[action.kind]
        return action._replace(chunk=chunk) if 0 <= chunk < self.chunks else None

    def table(self, microbatches: int, training: bool = True) -> Table:
        """Each stage's actions. Those of a larger, regular number of micro-batches, without the surplus."""
        kinds = ("FBW" if self.defers else "FB") if training else "F"
        order = self._v if self.name == "zbv" else self._one_by_one
        return [
            [
                action
                for action in order(stage, microbatches)
                if action.microbatch < microbatches and action.kind in kinds
            ]
            for stage in range(self.stages)
        ]

    def _one_by_one(self, stage: int, microbatches: int) -> Iterator[Action]:
        """Forwards until the first backward can come, and then one of each. Micro-batches go round the stages in
        groups of as many as there are stages."""
        size, own = self.stages, self.chunks_of(stage)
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

    def _v(self, stage: int, microbatches: int) -> Iterator[Action]:
        """Qi et al., "Pipeline Parallelism with Controllable Memory". Capitals are the chunk on the way up."""
        rest, regular = self.stages - stage, max(microbatches, 2 * self.stages - 1)
        pattern = "f" * (2 * rest - 1) + "Ff" * stage + "FBW" * rest
        pattern += "fbwFBW" * (regular - pattern.count("f")) + "bwFBW" * (rest - 1)
        pattern += "bB" * stage + "bw" * rest + "W" * stage + "w" * stage
        numbers = {letter: count() for letter in "fbwFBW"}
        for letter in pattern:
            yield Action(letter.upper(), next(numbers[letter]), self.chunks - 1 - stage if letter.isupper() else stage)

    def timeline(self, table: Table, costs: Mapping[str, float] | None = None) -> dict[Action, Span]:
        """When each action runs, if transfers take no time. By default a forward takes as long as each half of a
        backward."""
        costs = costs or {"F": 1, "B": 1 if self.defers else 2, "W": 1}
        spans: dict[Action, Span] = {}
        waiting, clocks = [deque(actions) for actions in table], [0.0] * self.stages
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
def turns(schedule: Schedule, stage: int, microbatches: int, training: bool) -> list[Turn]:
    """A stage waits only for what comes earlier on one common timeline, so no stages can wait in a circle. That holds
    even if a send blocks until it is expected, as one on a GPU does whenever the host waits for the device."""
    table = schedule.table(microbatches, training)
    spans = schedule.timeline(table)
    senders = ((schedule.sender(action), action) for action in table[stage])
    coming = deque(sorted((spans[sender].end, action) for sender, action in senders if sender))
    receivers = filter(None, map(schedule.receiver, table[stage]))
    leaving = deque(sorted((spans[receiver].start + _SLACK, receiver) for receiver in receivers))

    def until(time: float, transfers: deque[tuple[float, Action]]) -> Iterator[Action]:
        while transfers and transfers[0][0] <= time:
            yield transfers.popleft()[1]

    return [Turn(a, tuple(until(spans[a].start, coming)), tuple(until(spans[a].start, leaving))) for a in table[stage]]
