"""Taking part in other ranks' trips without being in that call of the model.

Ranks may have different numbers of micro-batches, or skip blocks, but their tokens need everyone's experts. So while
the ranks negotiate, each move is first asked for. The most urgent request goes first, and every rank that didn't make
it serves it: with no tokens of its own, and outside of its own autograd graph.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from gradloom.core import torch_compat
from gradloom.core.errors import RankError
from gradloom.expert_parallel.dispatch import Move, Trip
from gradloom.grads.ledger import gradient_sink
from gradloom.model.using import using

NEW = -1
_BACKWARD, _FORWARD, _RESULTS, _REFUSED = range(4)


class Tokens(NamedTuple):
    """What a rank must know of the others' tokens to have none like them."""

    width: int
    k: int
    dtype: str
    weights_dtype: str

    @classmethod
    def like(cls, x: Tensor, weights: Tensor) -> "Tokens":
        return cls(x.shape[1], weights.shape[1], *(str(t.dtype).removeprefix("torch.") for t in (x, weights)))

    def none(self, device: torch.device) -> tuple[Tensor, Tensor]:
        sizes = (self.width, self.dtype), (self.k, self.weights_dtype)
        x, weights = (torch.empty(0, size, dtype=getattr(torch, dtype), device=device) for size, dtype in sizes)
        return x, weights


class Request(NamedTuple):
    """The greatest goes first. Ranks must go back through a trip together, so backward waits for all forwards, and then
    takes the latest trip first."""

    urgency: tuple[int, int]
    layer: int
    trip: int
    move: Move
    tokens: Tokens
    keep: bool = False
    """Whether backward will need the tokens that arrive."""
    trains: bool = False
    """In forward, whether a backward may follow. In backward, whether it adds to the weights' gradients."""

    @classmethod
    def new(cls, layer: int, tokens: Tokens, keep: bool, trains: bool, latest: int) -> "Request":
        """In backward, the model's own checkpointing is repeating this rank's `latest` trip through the layer."""
        urgency = (_FORWARD, -layer) if torch_compat.graph_task_id() == -1 else (_BACKWARD, latest)
        return cls(urgency, layer, NEW, Move.TOKENS, tokens, keep, trains)

    @classmethod
    def of(cls, trip: Trip, layer: int, move: Move, tokens: Tokens, trains: bool = False) -> "Request":
        urgency = _RESULTS if move is Move.RESULTS else _BACKWARD
        return cls((urgency, trip.number), layer, trip.number, move, tokens, trains=trains)


class Served(Protocol):
    """A layer, as the server needs it."""

    name: str

    def parameters(self) -> Sequence[Tensor]: ...
    def plan(self, index: Tensor) -> Trip: ...
    def compute(self, x: Tensor, weights: Tensor, trip: Trip) -> Tensor: ...


@dataclass
class _Visit:
    trip: Trip
    first: Request
    keep: bool = False
    arrived: Sequence[Tensor] = ()
    gradient: Tensor | None = None
    adds: bool = False
    results: Sequence[Tensor] = ()
    """The gradients of what has arrived."""


class Server:
    """`meet` returns once all ranks are about to make a request's move."""

    def __init__(self, layers: Sequence[Served], device: torch.device, meet: Callable[[Request], None]) -> None:
        self._layers, self._device, self._meet = layers, device, meet
        self._visits: dict[int, _Visit] = {}

    def forget(self) -> None:
        self._visits.clear()

    def serve(self, request: Request) -> None:
        layer = self._layers[request.layer]
        if request.urgency[0] == _REFUSED or not self._can_serve(request):
            self._meet(request._replace(urgency=(_REFUSED, request.urgency[1])))
            raise RankError(
                f"Several ranks ran {layer.name} together, but only some go back through that call. Under ep, its "
                "result must reach every such rank's loss, as often and in the same way. Or use ep=1."
            )
        with _apart(self._device):
            if request.move is Move.TOKENS:
                self._receive(layer, request)
            else:
                self._continue(layer, request, self._visits[request.trip])

    def _can_serve(self, request: Request) -> bool:
        if request.trip == NEW:
            return True
        if (visit := self._visits.get(request.trip)) is None:
            return False
        needed = {Move.RESULTS: visit.arrived, Move.TOKENS_GRADIENT: visit.results}
        return bool(needed.get(request.move, visit.arrived or not visit.first.keep))

    def _receive(self, layer: Served, request: Request) -> None:
        self._meet(request)
        x, weights = request.tokens.none(self._device)
        if request.trip == NEW:
            trip = layer.plan(weights.long())
            self._visits[trip.number] = visit = _Visit(trip, request, request.keep)
        else:
            visit = self._visits[request.trip]
            visit.keep = True
        visit.arrived = visit.trip.move(Move.TOKENS, [x, weights])
        self._go_back(layer, visit)

    def _continue(self, layer: Served, request: Request, visit: _Visit) -> None:
        if request.move is Move.RESULTS:
            x, weights = visit.arrived
            with using(*layer.parameters()):
                leaving: Sequence[Tensor] = [layer.compute(x, weights, visit.trip)]
        else:
            leaving = visit.results if request.move is Move.TOKENS_GRADIENT else request.tokens.none(self._device)[:1]
        self._meet(request)
        arrived = visit.trip.move(request.move, leaving)
        if request.move is Move.RESULTS_GRADIENT:
            visit.gradient, visit.adds = arrived[0], request.trains
            self._go_back(layer, visit)
        elif not visit.first.trains:
            del self._visits[request.trip]
        elif request.move is Move.TOKENS_GRADIENT or not visit.keep:
            visit.arrived = visit.results = ()

    def _go_back(self, layer: Served, visit: _Visit) -> None:
        """As soon as both the tokens and their results' gradient are here. Recomputation brings them in either
        order."""
        if visit.gradient is None or not visit.arrived:
            return
        x, weights = (tensor.detach().requires_grad_() for tensor in visit.arrived)
        with torch.enable_grad(), using(*layer.parameters()):
            params = [param for param in layer.parameters() if param.requires_grad and visit.adds]
            result = layer.compute(x, weights, visit.trip)
            found = torch.autograd.grad(result, [x, weights, *params], visit.gradient, allow_unused=True)
        visit.gradient, visit.results = None, found[:2]
        for param, gradient in zip(params, found[2:], strict=True):
            if gradient is not None:
                gradient_sink(param).add(gradient)


@contextmanager
def _apart(device: torch.device) -> Iterator[None]:
    """From whatever this rank is in the middle of, such as a checkpointed forward."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch_compat.no_dispatch_modes(),
        torch.autocast(device.type, enabled=False),
        saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield
