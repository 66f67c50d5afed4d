"""Which rank transforms each matrix, and in which round. Pure arithmetic, the same on all ranks."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

from gradloom.core.boxes import Box

ROUND_ELEMENTS = 1 << 27
"""The most that a rank transforms in one round, unless a single matrix is larger."""
_SLABS_A_RANK = 16
_SLACK = 1.03


class Holding(NamedTuple):
    """One rank's boxes of a parameter."""

    held: Sequence[Box]
    owned: Sequence[Box]
    """The held boxes for which this rank answers. Over all ranks, these tile the parameter."""


class Matrices(NamedTuple):
    """A parameter: one matrix, or a stack of them."""

    name: str
    shape: tuple[int, ...]
    parts: Sequence[tuple[int, int]]
    """The shapes into which each matrix is split."""
    holders: Mapping[int, Holding]


@dataclass(eq=False)
class Task:
    """A matrix, or some neighbours in a stack."""

    of: Matrices
    box: Box
    flops: float
    owner: int = -1

    @property
    def name(self) -> str:
        return f"{self.of.name}[{self.box.offset[0]}]"

    def targets(self) -> dict[int, list[Box]]:
        """Returns the boxes of this task that each rank holds, and to which its result must go."""
        held = {rank: _inside(holding.held, self.box) for rank, holding in self.of.holders.items()}
        return {rank: boxes for rank, boxes in held.items() if boxes}

    def sources(self) -> dict[int, list[Box]]:
        """Returns the boxes that each rank sends. Each element comes from the replica that is nearest to the owner."""
        copies = defaultdict(list)
        for rank, boxes in self.targets().items():
            for box in boxes:
                copies[box].append(rank)
        senders = defaultdict(list)
        for holding in self.of.holders.values():
            for box in _inside(holding.owned, self.box):
                senders[min(copies[box], key=lambda rank: abs(rank - self.owner))].append(box)
        return dict(senders)


def _inside(boxes: Sequence[Box], outer: Box) -> list[Box]:
    return [shared for box in boxes if (shared := box.overlap(outer)).numel]


def flops(parts: Sequence[tuple[int, int]]) -> float:
    """Returns the cost of five Newton-Schulz iterations."""
    return sum(20.0 * min(part) ** 2 * max(part) + 10.0 * min(part) ** 3 for part in parts)


def plan(params: Sequence[Matrices], ranks: int) -> list[list[Task]]:
    """Gives each task an owner, and returns the tasks of each round.

    This is greedy longest-first scheduling, which also gives the ranks like work within each round. `idlest` is a heap
    of (load, rank), whose outdated items are dropped when they come to the top.
    """
    mean = sum(math.prod(param.shape[:-2]) * flops(param.parts) for param in params) / ranks
    tasks = sorted((task for param in params for task in _tasks(param, mean)), key=lambda task: -task.flops)
    loads = [0.0] * ranks
    idlest = [(0.0, rank) for rank in range(ranks)]
    assigned_flops = 0.0
    for cost, equals in groupby(tasks, lambda task: task.flops):
        alike = list(equals)
        assigned_flops += cost * len(alike)
        for task in alike:
            while idlest[0][0] != loads[idlest[0][1]]:
                heapq.heappop(idlest)
            # It stays with a rank that holds much of it, unless that would put the rank ahead of the others.
            limit = max(_SLACK * assigned_flops / ranks, idlest[0][0] + cost)
            shares = Counter({rank: sum(box.numel for box in boxes) for rank, boxes in task.targets().items()})
            fitting = [rank for rank in shares if loads[rank] + cost <= limit]
            task.owner = min(fitting, key=lambda rank: (-shares[rank], loads[rank]), default=idlest[0][1])
            loads[task.owner] += cost
            heapq.heappush(idlest, (loads[task.owner], task.owner))
    return _rounds(tasks)


def _tasks(param: Matrices, mean: float) -> list[Task]:
    """Returns one task for a matrix. A stack of experts is divided into slabs that are small beside the `mean` load."""
    full = Box.full(param.shape)
    cost = flops(param.parts)
    if not full.numel:
        return []
    if len(param.shape) == 2:
        return [Task(param, full, cost)]
    most = max(1, int(min(ROUND_ELEMENTS // math.prod(param.shape[1:]), mean / _SLABS_A_RANK / cost)))
    boxes = (box for holding in param.holders.values() for box in holding.owned)
    edges = sorted({0, param.shape[0], *(box.offset[0] for box in boxes)})
    slabs = ((at, min(most, stop - at)) for start, stop in pairwise(edges) for at in range(start, stop, most))
    return [Task(param, full.along(0, at, count), count * cost) for at, count in slabs]


def _rounds(tasks: Sequence[Task]) -> list[list[Task]]:
    """Fills each owner's rounds in order, with at most `ROUND_ELEMENTS` in each."""
    rounds: list[list[Task]] = []
    current_round = Counter[int]()
    elements = Counter[int]()
    for task in tasks:
        owner = task.owner
        if elements[owner] and elements[owner] + task.box.numel > ROUND_ELEMENTS:
            current_round[owner] += 1
            elements[owner] = 0
        elements[owner] += task.box.numel
        if current_round[owner] == len(rounds):
            rounds.append([])
        rounds[current_round[owner]].append(task)
    return rounds
