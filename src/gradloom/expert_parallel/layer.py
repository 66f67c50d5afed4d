"""One MoE layer whose experts are sharded over the `ep` ranks."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gradloom.core import torch_compat
from gradloom.core.overrides import overridden
from gradloom.expert_parallel.dispatch import AsyncAllToAll, DispatchPhase, DispatchPlanner, TokenDispatcher
from gradloom.expert_parallel.local import LocalExperts
from gradloom.expert_parallel.serving import AllToAllRequest, TokenSpec
from gradloom.model import replay
from gradloom.model.adapters import transform_deltas
from gradloom.model.experts import MoELayer
from gradloom.model.patches import Patches


class PendingDispatch(NamedTuple):
    """A call whose tokens are on their way."""

    dispatcher: TokenDispatcher
    spec: TokenSpec
    all_to_all: AsyncAllToAll


class ShardedExperts:
    """A call is `combine(dispatch(...))`. Work between the two overlaps with the dispatch.

    Args:
        index: The layer's position among the model's MoE layers.
        call_numbers: The counter that all layers share.
        meet: Returns once all ranks are about to make the all-to-all that a request asks for.
    """

    def __init__(
        self,
        layer: MoELayer,
        index: int,
        planner: DispatchPlanner,
        local: LocalExperts,
        call_numbers: Iterator[int],
        meet: Callable[[AllToAllRequest], None],
    ) -> None:
        self.name = layer.name
        self.parameters: list[Tensor] = list(layer.called.parameters())
        self._layer = layer
        self._index = index
        self._planner = planner
        self._local = local
        self._call_numbers = call_numbers
        self._meet = meet
        self._latest_call = 0

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> PendingDispatch:
        """Start to send each token, with its routing weights, to the ranks that hold its experts."""
        spec = TokenSpec.of(x, weights)
        dispatcher = replay.once(partial(self._request_dispatcher, expert_ids, spec))
        if dispatcher.permutation is not None:  # This is a recomputation, so nothing has been requested yet.
            self._meet(AllToAllRequest.of(dispatcher, self._index, DispatchPhase.DISPATCH, spec))
        sent = [dispatcher.plan.sent_tokens.permute(tensor) for tensor in (x, weights)]
        before_backward = partial(self._request_backward, dispatcher, spec)
        return PendingDispatch(
            dispatcher, spec, AsyncAllToAll(dispatcher, DispatchPhase.DISPATCH, sent, before_backward)
        )

    def combine(self, pending: PendingDispatch) -> Tensor:
        """Run this rank's experts on the tokens that arrive, send the results back, and sum them for each token."""
        dispatcher, spec, all_to_all = pending
        x, weights = all_to_all.wait()
        assert dispatcher.permutation is not None
        results = self._local(x, weights, dispatcher.permutation)
        self._meet(AllToAllRequest.of(dispatcher, self._index, DispatchPhase.COMBINE, spec))
        before_backward = partial(self._request_backward, dispatcher, spec)
        (returned,) = AsyncAllToAll(dispatcher, DispatchPhase.COMBINE, [results], before_backward).wait()
        return dispatcher.plan.sent_tokens.unpermute(returned)

    def _request_dispatcher(self, expert_ids: Tensor, spec: TokenSpec) -> TokenDispatcher:
        trains = torch.is_grad_enabled()
        keep_tokens = trains and not replay.will_repeat()
        self._meet(AllToAllRequest.new(self._index, spec, keep_tokens, trains, self._latest_call))
        dispatcher = self.new_dispatcher(expert_ids)
        self._latest_call = dispatcher.number
        return dispatcher

    def _request_backward(self, dispatcher: TokenDispatcher, spec: TokenSpec, phase: DispatchPhase) -> None:
        accumulates = phase is DispatchPhase.COMBINE_BACKWARD and any(
            torch_compat.gradient_destination(param) == "accumulated" for param in self.parameters
        )
        self._meet(AllToAllRequest.of(dispatcher, self._index, phase, spec, accumulates))

    # The server calls these too.

    def new_dispatcher(self, expert_ids: Tensor) -> TokenDispatcher:
        number = next(self._call_numbers)
        plan = self._planner.plan(expert_ids)
        return TokenDispatcher(number=number, name=self.name, group=self._planner.group, plan=plan)

    def compute(self, x: Tensor, weights: Tensor, dispatcher: TokenDispatcher) -> Tensor:
        """Run the local experts through any adapters, which change the weights for the length of their call."""
        with overridden(self._layer.experts, "forward", partial(self._local, may_compile=False)):
            return self._layer.called.forward(x, weights, dispatcher.permutation)


def shard_adapters(layer: MoELayer, own_experts: range, slots: int, patches: Patches) -> None:
    """LoRA's factors stay replicated, like a dense layer's. Have each rank add only its own experts' part of them."""

    def shard(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(shard, value))
        if not isinstance(value, Tensor):
            return value
        return F.pad(value.narrow(0, own_experts.start, len(own_experts)), (0, 0, 0, 0, 0, slots - len(own_experts)))

    for adapter in layer.adapters:
        transform_deltas(adapter, shard, patches)
