"""One layer whose experts are spread over the `ep` ranks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gradloom.core import torch_compat
from gradloom.core.overrides import overridden
from gradloom.core.spec import Slicing
from gradloom.expert_parallel.dispatch import Homes, Move, Transfer, Trip
from gradloom.expert_parallel.local import LocalExperts
from gradloom.expert_parallel.serving import Request, Tokens
from gradloom.model import replay
from gradloom.model.adapters import DELTA_METHODS
from gradloom.model.experts import MoELayer
from gradloom.model.patches import Patches


class Started(NamedTuple):
    """A call whose tokens are on their way."""

    trip: Trip
    tokens: Tokens
    transfer: Transfer


class SpreadLayer:
    """`meet` returns once all ranks are about to make a request's move. `trips` numbers those of all layers."""

    def __init__(
        self,
        layer: MoELayer,
        number: int,
        homes: Homes,
        local: LocalExperts,
        trips: Iterator[int],
        meet: Callable[[Request], None],
    ) -> None:
        self.name, self._layer, self._number = layer.name, layer, number
        self._homes, self._local, self._trips, self._meet = homes, local, trips, meet
        self._params, self._latest = list(layer.called.parameters()), 0

    def start(self, x: Tensor, index: Tensor, weights: Tensor) -> Started:
        tokens = Tokens.like(x, weights)
        trip = replay.once(partial(self._new_trip, index, tokens))
        if trip.work is not None:
            self._meet(Request.of(trip, self._number, Move.TOKENS, tokens))
        leaving = [trip.route.leaving.spread(tensor) for tensor in (x, weights)]
        return Started(trip, tokens, Transfer(trip, Move.TOKENS, leaving, partial(self._ask, trip, tokens)))

    def finish(self, started: Started) -> Tensor:
        trip, tokens, transfer = started
        x, weights = transfer.arrive()
        assert trip.work is not None
        result = self._local(x, weights, trip.work)
        self._meet(Request.of(trip, self._number, Move.RESULTS, tokens))
        (returned,) = Transfer(trip, Move.RESULTS, [result], partial(self._ask, trip, tokens)).arrive()
        return trip.route.leaving.collect(returned)

    def _new_trip(self, index: Tensor, tokens: Tokens) -> Trip:
        trains = torch.is_grad_enabled()
        self._meet(Request.new(self._number, tokens, trains and not replay.will_repeat(), trains, self._latest))
        trip = self.plan(index)
        self._latest = trip.number
        return trip

    def _ask(self, trip: Trip, tokens: Tokens, move: Move) -> None:
        adds = move is Move.RESULTS_GRADIENT and any(
            torch_compat.fate_of_gradient(param) == "accumulated" for param in self._params
        )
        self._meet(Request.of(trip, self._number, move, tokens, adds))

    # For the server

    def parameters(self) -> Sequence[Tensor]:
        return self._params

    def plan(self, index: Tensor) -> Trip:
        return Trip(number=next(self._trips), name=self.name, group=self._homes.group, route=self._homes.plan(index))

    def compute(self, x: Tensor, weights: Tensor, trip: Trip) -> Tensor:
        """Through any adapters, which change the weights for the length of their call."""
        with overridden(self._layer.experts, "forward", partial(self._local, may_compile=False)):
            return self._layer.called.forward(x, weights, trip.work)


def cut_adapters(layer: MoELayer, slicing: Slicing, patches: Patches) -> None:
    """LoRA's factors stay whole on every rank, like a dense layer's. Each rank adds its own experts' part of them."""

    def own(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(own, value))
        if not isinstance(value, Tensor):
            return value
        first, length = (slicing.strips[0].whole, slicing.strips[0].length) if slicing.strips else (0, 0)
        return F.pad(value.narrow(0, first, length), (0, 0, 0, 0, 0, slicing.size - length))

    for adapter in layer.adapters:
        for name in DELTA_METHODS:
            if (whole := getattr(adapter, name, None)) is not None:
                patches.set(adapter, name, lambda *args, whole=whole, **kwargs: own(whole(*args, **kwargs)))
