"""The all-to-alls that dispatch tokens to their experts' ranks, and combine the results.

For each call of a layer, the ranks first all-gather how many tokens each will send to each. That is all that the host
reads of the device. A token then goes once to each rank that has some of its experts, and comes back as one weighted
sum from each. Backward makes the same two all-to-alls in the other direction.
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
from gradloom.core.spec import Slicing, Strip, ceil_div
from gradloom.expert_parallel.local import Permutation
from gradloom.grads.grouped import Copies, start_reading


class DispatchPhase(IntEnum):
    """The four all-to-alls of a layer's call, in the order in which they run."""

    DISPATCH = 0
    COMBINE = 1
    COMBINE_BACKWARD = 2
    DISPATCH_BACKWARD = 3


_BACKWARD_OF = {
    DispatchPhase.DISPATCH: DispatchPhase.DISPATCH_BACKWARD,
    DispatchPhase.COMBINE: DispatchPhase.COMBINE_BACKWARD,
}
_TOWARDS_EXPERTS = (DispatchPhase.DISPATCH, DispatchPhase.COMBINE_BACKWARD)
_LABELS = ("dispatch", "combine", "combine's backward", "dispatch's backward")


def local_experts(num_experts: int, ranks: int, rank: int) -> range:
    """Return the experts that a rank holds. They are consecutive, and shared out as evenly as can be."""
    return range(num_experts * rank // ranks, num_experts * (rank + 1) // ranks)


def expert_slicing(num_experts: int, ranks: int, rank: int) -> Slicing:
    """Return a rank's shard of a weight that holds all experts. A rank with fewer experts pads its shard."""
    own = local_experts(num_experts, ranks, rank)
    strips = (Strip(local=0, full=own.start, length=len(own)),) if own else ()
    return Slicing(dim=0, size=ceil_div(num_experts, ranks), strips=strips)


class DispatchPlan(NamedTuple):
    """Where one call's tokens go."""

    input_splits: list[int]
    """The number of tokens that this rank sends to each rank."""
    output_splits: list[int]
    """The number that it receives from each."""
    tokens_per_expert: list[int]
    """For each of this rank's experts, the number of received tokens that have chosen it."""
    sent_tokens: Copies
    """Which token each sent row is a copy of."""
    local_expert_ids: Tensor
    """[sent rows, k]: each row's experts, as the receiving rank numbers them."""


class DispatchPlanner:
    """Every rank has the same number of *slots* for experts, and expert slots are numbered rank by rank.

    An index past the last expert means no expert. It gets the slot after the last, which belongs to no rank.
    """

    def __init__(self, num_experts: int, group: Group, device: torch.device) -> None:
        self.group = group
        self._num_experts = num_experts
        self._slots_per_rank = ceil_div(num_experts, group.size)
        slots = [
            rank * self._slots_per_rank + slot
            for rank in range(group.size)
            for slot in range(len(local_experts(num_experts, group.size, rank)))
        ]
        self._slot_of_expert = torch.tensor([*slots, group.size * self._slots_per_rank], device=device)

    def plan(self, expert_ids: Tensor) -> DispatchPlan:
        """Plan the dispatch of tokens that have chosen these [tokens, k] experts. Collective; waits for the device."""
        ranks = self.group.size
        per_rank = self._slots_per_rank
        tokens, k = expert_ids.shape
        slots = self._slot_of_expert[expert_ids.clamp(max=self._num_experts)]

        # 1. Find which tokens go to each rank, and how many choose each slot. The extra last entry is for no expert.
        goes_to = torch.zeros(ranks + 1, tokens, dtype=torch.bool, device=expert_ids.device)
        goes_to = goes_to.scatter_(0, (slots // per_rank).t(), True)[:-1]
        per_slot = slots.new_zeros(ranks * per_rank + 1).index_add_(0, slots.flatten(), slots.new_ones(tokens * k))

        # 2. Tell all ranks. Meanwhile, list the (rank, token) pairs, with those that are sent first and in rank order.
        own_counts = torch.cat([goes_to.sum(1, keepdim=True), per_slot[:-1].view(ranks, per_rank)], dim=1)
        counts = own_counts.new_empty(ranks, *own_counts.shape)
        gathering = self.group.all_gather(counts, own_counts, "the experts' numbers of tokens")
        pairs = (~goes_to).flatten().to(torch.uint8).argsort(stable=True)
        gathering.wait()
        input_splits, output_splits, tokens_per_expert = read_counts(counts, self.group.rank, expert_ids)
        pairs = pairs[: sum(input_splits)]

        # 3. Renumber each sent row's choices for its receiver. A choice of another rank's expert becomes no expert.
        sent_tokens = Copies.of(pairs % max(tokens, 1), tokens)
        receivers = pairs // max(tokens, 1)
        local_ids = slots[sent_tokens.source] - (receivers * per_rank)[:, None]
        local_ids = local_ids.masked_fill_((local_ids < 0) | (local_ids >= per_rank), per_rank).int()
        return DispatchPlan(input_splits, output_splits, tokens_per_expert, sent_tokens, local_ids)


def read_counts(counts: Tensor, rank: int, expert_ids: Tensor) -> tuple[list[int], list[int], list[int]]:
    """Read this rank's input splits, output splits and tokens per expert, in one copy to the host.

    `counts[sender, receiver]` holds the number of tokens that are sent, and then the number for each of the slots.
    """
    ranks = len(counts)
    values = start_reading(torch.cat([counts[rank, :, 0], counts[:, rank, 0], counts[:, rank, 1:].sum(0)]))()
    return values[:ranks], values[ranks : 2 * ranks], values[2 * ranks :]


class _InFlight(NamedTuple):
    received: list[Tensor]
    wait: Callable[[], None]


@dataclass(eq=False, kw_only=True)
class TokenDispatcher:
    """The all-to-alls of one call of one layer. A recomputation of that call uses the same dispatcher again."""

    number: int
    """All ranks count the calls of all layers alike."""
    name: str
    group: Group
    plan: DispatchPlan
    permutation: Permutation | None = None
    """The received tokens, sorted by expert. It is known once the first dispatch has finished."""

    def start(self, phase: DispatchPhase, tensors: Sequence[Tensor]) -> _InFlight:
        input_splits, output_splits = self._splits(phase)
        is_first = self.permutation is None
        if is_first:  # The first dispatch also carries each token's local expert ids.
            tensors = [*tensors, self.plan.local_expert_ids]
        sent = [tensor.detach().contiguous() for tensor in tensors]
        received = [tensor.new_empty(sum(output_splits), tensor.shape[1]) for tensor in sent]
        tag = f"the {_LABELS[phase]} of {self.name}"
        handle = self.group.all_to_all(received, sent, output_splits, input_splits, tag)
        expert_ids = received.pop() if is_first else None

        def wait() -> None:
            handle.wait()
            if expert_ids is not None:
                sizes = self.plan.tokens_per_expert
                self.permutation = Permutation.of(expert_ids, len(sizes), sizes)

        return _InFlight(received, wait)

    def run(self, phase: DispatchPhase, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Make one all-to-all, outside of autograd."""
        received, wait = self.start(phase, tensors)
        wait()
        return received

    def _splits(self, phase: DispatchPhase) -> tuple[list[int], list[int]]:
        if phase in _TOWARDS_EXPERTS:
            return self.plan.input_splits, self.plan.output_splits
        return self.plan.output_splits, self.plan.input_splits


class AsyncAllToAll:
    """A differentiable all-to-all, which starts when it is made. Whatever runs before `wait` overlaps with it.

    It is two autograd nodes, which swap roles in backward: the one that waited starts the reverse all-to-all, and the
    one that started waits for it. So the same work overlaps in backward too. `before_backward` is called with the phase
    that backward is about to start.
    """

    def __init__(
        self,
        dispatcher: TokenDispatcher,
        phase: DispatchPhase,
        tensors: Sequence[Tensor],
        before_backward: Callable[[DispatchPhase], None],
    ) -> None:
        self._state = _SharedByNodes(dispatcher, phase, before_backward)
        self._unfinished = _start(self._state, *tensors)

    def wait(self) -> tuple[Tensor, ...]:
        return _wait(self._state, *self._unfinished)


@dataclass
class _SharedByNodes:
    """This is apart from `AsyncAllToAll`, which holds the graph and so would be in a reference cycle with it."""

    dispatcher: TokenDispatcher
    phase: DispatchPhase
    before_backward: Callable[[DispatchPhase], None]
    in_flight: _InFlight | None = None

    def finish(self) -> tuple[Tensor, ...]:
        assert self.in_flight is not None
        received, wait = self.in_flight
        self.in_flight = None
        wait()
        return tuple(received)


class _StartAllToAll(torch.autograd.Function):
    """Start the all-to-all in forward, and wait for the reverse one in backward."""

    @staticmethod
    def forward(ctx: Any, state: _SharedByNodes, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.state = state
        state.in_flight = state.dispatcher.start(state.phase, tensors)
        return tuple(tensor.detach() for tensor in state.in_flight.received)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.state.finish()


class _WaitAllToAll(torch.autograd.Function):
    """Wait for the all-to-all in forward, and start the reverse one in backward."""

    @staticmethod
    def forward(ctx: Any, state: _SharedByNodes, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.state = state
        return state.finish()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        state = ctx.state
        if torch.is_grad_enabled():
            raise GradloomError(f"Under ep, {state.dispatcher.name} has no second derivative. Use ep=1.")
        phase = _BACKWARD_OF[state.phase]
        state.before_backward(phase)
        state.in_flight = state.dispatcher.start(phase, grads)
        return None, *grads  # These only make `_StartAllToAll.backward` run.


_start = torch_compat.lean_apply(_StartAllToAll)
_wait = torch_compat.lean_apply(_WaitAllToAll)
