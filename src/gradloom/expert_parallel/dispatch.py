"""Sending tokens to their experts' ranks, and the results back.

A call of a layer is a *trip*. The ranks swap how many rows each will send, which is all that the host reads of the
device. A token then goes once to each rank that has some of its experts, and comes back as one sum from each. Backward
makes the same two moves the other way.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradloom.comm.group import Group
from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.spec import Slicing, Strip
from gradloom.expert_parallel.local import Work
from gradloom.grads.grouped import start_reading
from gradloom.grads.rows import Copies


class Move(IntEnum):
    TOKENS = 0
    RESULTS = 1
    RESULTS_GRADIENT = 2
    TOKENS_GRADIENT = 3

    @property
    def outward(self) -> bool:
        return self in (Move.TOKENS, Move.RESULTS_GRADIENT)


def slicing_of(count: int, ranks: int, rank: int) -> Slicing:
    """Consecutive experts, as evenly as can be. Ranks with fewer pad theirs."""
    first, end = count * rank // ranks, count * (rank + 1) // ranks
    strips = (Strip(local=0, whole=first, length=end - first),) if end > first else ()
    return Slicing(dim=0, size=-(-count // ranks), strips=strips)


class Homes:
    """Where each of a layer's experts is. Any index past the last expert stands for none."""

    def __init__(self, count: int, group: Group, device: torch.device) -> None:
        self.count, self.group, self.slots = count, group, -(-count // group.size)
        places = [
            rank * self.slots + slot
            for rank in range(group.size)
            for strip in slicing_of(count, group.size, rank).strips
            for slot in range(strip.length)
        ]
        self._places = torch.tensor([*places, group.size * self.slots], device=device)

    def plan(self, index: Tensor) -> "Route":
        """Collective, and waits for the device."""
        group, slots, (tokens, k) = self.group, self.slots, index.shape
        places = self._places[index.clamp(max=self.count)]
        ranks = places // slots
        needed = torch.zeros(group.size + 1, tokens, dtype=torch.bool, device=index.device)
        needed = needed.scatter_(0, ranks.t(), True)[:-1]
        pairs = places.new_zeros(group.size * slots + 1).index_add_(0, places.flatten(), places.new_ones(tokens * k))
        mine = torch.cat([needed.sum(1, keepdim=True), pairs[:-1].view(group.size, slots)], dim=1)
        counts = mine.new_empty(group.size, *mine.shape)
        gathered = group.all_gather(counts, mine, "the experts' numbers of tokens")
        order = (~needed).flatten().to(torch.uint8).argsort(stable=True)
        gathered.wait()
        sent, received, sizes = read_counts(counts, group.rank, index)
        order = order[: sum(sent)]
        leaving = Copies.of(order % max(tokens, 1), tokens)
        choices = places[leaving.source] - (order // max(tokens, 1) * slots)[:, None]
        choices = choices.masked_fill_((choices < 0) | (choices >= slots), slots).int()
        return Route(sent, received, sizes, leaving, choices)


def read_counts(counts: Tensor, rank: int, index: Tensor) -> tuple[list[int], list[int], list[int]]:
    """From [sender, receiver, rows and each expert's pairs], the first three fields of this rank's route."""
    size = len(counts)
    values = torch.cat([counts[rank, :, 0], counts[:, rank, 0], counts[:, rank, 1:].sum(0)])
    found = start_reading(values)()
    return found[:size], found[size : 2 * size], found[2 * size :]


class Route(NamedTuple):
    sent: list[int]
    """Rows, for each rank."""
    received: list[int]
    sizes: list[int]
    """The rows of each of this rank's experts."""
    leaving: Copies
    choices: Tensor
    """For each row that leaves, its experts as the rank that gets it numbers them."""


@dataclass(eq=False, kw_only=True)
class Trip:
    number: int
    """The same on all ranks."""
    name: str
    group: Group
    route: Route
    work: Work | None = None
    """Known once the tokens have first arrived."""

    def start(self, move: Move, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Callable[[], None]]:
        """Returns what will arrive, and the function that waits for it."""
        route, what = self.route, move.name.lower().replace("_", "' ")
        leaving, coming = (route.sent, route.received) if move.outward else (route.received, route.sent)
        tensors = [tensor.detach().contiguous() for tensor in (*tensors, *[route.choices] * (self.work is None))]
        arriving = [tensor.new_empty(sum(coming), tensor.shape[1]) for tensor in tensors]
        handle = self.group.all_to_all(arriving, tensors, coming, leaving, f"the {what} of {self.name}")
        choices = arriving.pop() if self.work is None else None

        def wait() -> None:
            handle.wait()
            if choices is not None:
                self.work = Work.of(choices, len(route.sizes), route.sizes)

        return arriving, wait

    def move(self, move: Move, tensors: Sequence[Tensor]) -> list[Tensor]:
        arriving, wait = self.start(move, tensors)
        wait()
        return arriving


class Transfer:
    """A differentiable move. Whatever runs between making this and `arrive` hides it, in backward too.

    `before_backward` is called with the move that backward is about to make.
    """

    def __init__(
        self, trip: Trip, move: Move, tensors: Sequence[Tensor], before_backward: Callable[[Move], None]
    ) -> None:
        self._leg = _Leg(trip, move, before_backward)
        self._arriving = _start(self._leg, *tensors)

    def arrive(self) -> tuple[Tensor, ...]:
        return _arrive(self._leg, *self._arriving)


@dataclass
class _Leg:
    trip: Trip
    move: Move
    before_backward: Callable[[Move], None]
    in_flight: tuple[list[Tensor], Callable[[], None]] | None = None

    def finish(self) -> tuple[Tensor, ...]:
        assert self.in_flight is not None
        (arriving, wait), self.in_flight = self.in_flight, None
        wait()
        return tuple(arriving)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leg: _Leg, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.leg, leg.in_flight = leg, leg.trip.start(leg.move, tensors)
        return tuple(tensor.detach() for tensor in leg.in_flight[0])

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.leg.finish()


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leg: _Leg, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.leg = leg
        return leg.finish()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        leg = ctx.leg
        if torch.is_grad_enabled():
            raise GradloomError(f"Under ep, {leg.trip.name} has no second derivative. Use ep=1.")
        back = Move(Move.TOKENS_GRADIENT - leg.move)
        leg.before_backward(back)
        leg.in_flight = leg.trip.start(back, grads)
        return None, *grads  # Only so that `_Start.backward` runs.


_start, _arrive = torch_compat.lean_apply(_Start), torch_compat.lean_apply(_Arrive)
