"""Launching each micro-batch's all-gathers and reduce-scatters, in an order that all ranks share.

Every launch goes through one *round*. In a round this rank says which units it wants gathered and how many reductions
it is ready for, the `Negotiator` merges that with the other ranks' wishes, and all launch the result. A rank that waits
for the others keeps going through rounds, so that it takes part in whatever they need.

An evaluation has no reductions, so one round can do for a whole forward: the ranks *promise* the gathers that they all
expect. A rank that then wants something else first launches what it has promised, and asks again.

A module may have collectives of its own among data ranks. The ranks `meet` before each, and a rank that is waiting for
something else meanwhile *serves* the request through a callback.
"""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from gradloom.core import torch_compat
from gradloom.grads.ledger import BackwardPass, Ledger, UnitGrads
from gradloom.sharding.gathers import Gathers
from gradloom.sharding.negotiator import Negotiator, Vote
from gradloom.sharding.pool import Slot
from gradloom.sharding.reductions import Reductions
from gradloom.sharding.unit import Unit


class Schedule:
    """Decides when this rank launches each gather and each reduction of a step."""

    def __init__(
        self, units: Sequence[Unit], ledger: Ledger, gathers: Gathers, reductions: Reductions, negotiator: Negotiator
    ) -> None:
        self._units = units
        self._ledger = ledger
        self._gathers = gathers
        self._reductions = reductions
        self._negotiator = negotiator
        self._in_pass = False
        self._is_last = False
        """Whether this rank's latest backward pass is its last of the step."""
        self._is_last_everywhere = False
        self._promised: deque[int] = deque()
        self._subset: Collection[Unit] | None = None
        self._servers: dict[type, Callable[[Any], None]] = {}
        self._forget_served: list[Callable[[], None]] = []
        self._serving_depth = 0

    # Weights

    def gather(self, unit: Unit, backward: bool, training: bool) -> Slot:
        """Returns the unit's unsharded weights, and starts to prefetch those that come next."""
        if missing := self._gathers.visit(unit, backward, training):
            self._request(missing)
        return self._gathers.wait(unit.index)

    def prefetch(self, units: Sequence[Unit]) -> None:
        """Starts to gather these units, whatever the usual order is."""
        self._request(self._gathers.missing(unit.index for unit in units))

    def _request(self, wanted: Sequence[int]) -> None:
        for index in wanted:
            if not self._units[index].is_sharded:  # It only comes from the host, which needs no other rank.
                self._gathers.launch(index)
        wanted = [index for index in wanted if self._units[index].is_sharded]
        while wanted and self._promised and self._promised[0] == wanted[0]:
            self._gathers.launch(self._promised.popleft())
            wanted = wanted[1:]
        if wanted:
            self._round(wanted)

    @contextmanager
    def only(self, key: Hashable, units: Collection[Unit]) -> Iterator[None]:
        """Within it, no other unit is prefetched, nor reduced unless the pass is the step's last."""
        self._subset = units
        try:
            with self._gathers.only(key, units):
                yield
        finally:
            self._subset = None

    # The modules' own collectives

    def serve_with(self, kind: type, serve: Callable[[Any], None], forget: Callable[[], None] = lambda: None) -> None:
        """Registers `serve`, which does this rank's part of another's request of this kind. `forget` is called after
        each step. Requests of all kinds must be comparable."""
        self._servers[kind] = serve
        self._forget_served.append(forget)

    def meet(self, request: tuple[Any, ...]) -> None:
        """Returns once all ranks are here with this request."""
        # Selective recompute counts operators, and what other ranks ask for meanwhile is no part of this block.
        with torch_compat.no_dispatch_modes():
            while self._negotiator.active and not self._round(request=request).same_request:
                pass

    @contextmanager
    def serving_all(self) -> Iterator[None]:
        """Surrounds code in which each rank may call the model as it likes."""
        if not self._servers:
            yield
            return
        with self._negotiator.outside_training(negotiate=True):
            yield
            self.drain()

    def drain(self) -> None:
        """Takes part in the other ranks' collectives until all have come here."""
        while self._negotiator.active and not self._round(blocked=True, idle=True).idle:
            pass

    # Backward passes

    def begin_pass(self, last: bool, defer_wgrads: bool = False) -> BackwardPass:
        backward = BackwardPass(last, self._on_gradient, defer_wgrads)
        self._ledger.begin(backward)
        self._reductions.begin_pass(None if last else self._subset)
        self._gathers.begin_pass(last or self._subset is not None)
        self._in_pass = True
        self._is_last = last
        self._is_last_everywhere = last
        return backward

    def _on_gradient(self, grads: UnitGrads) -> None:
        unit = self._reductions.unit_of[grads]
        if unit.is_sharded:
            if ready := self._reductions.ready(unit):
                self._round(ready=ready)
        elif self._is_last and not self._negotiator.active:
            self._reductions.finish_replicated(unit)

    def end_pass(self) -> None:
        """Reduces all that is left.

        After its last micro-batch, a rank runs empty passes for as long as any other rank has more.
        """
        self._ledger.end()
        while True:
            while ready := self._reductions.ready(None):
                self._round(ready=ready, blocked=True)
            if self._is_last_everywhere or not self._is_last:
                break
            self.begin_pass(last=True)
            self._ledger.end()
        if self._is_last:
            # Frozen units have no reductions to wait for. NCCL needs their gathers and the buckets' reductions to be
            # launched in one order on all ranks, so the gathers come first.
            self.drain()
            self._reductions.finish_replicated(None)
        self._in_pass = False
        self._gathers.end_pass()

    def finish_passes(self) -> None:
        """Ends a step that has no further gradients on this rank, even from the middle of a pass that failed."""
        if self._in_pass:
            was_last = self._is_last
            self.end_pass()
            if was_last:
                return
        self.begin_pass(last=True)
        self.end_pass()

    # Steps

    def begin_step(self, unit_order: Sequence[int] = ()) -> None:
        for forget in self._forget_served:
            forget()
        self._ledger.begin_step()
        self._reductions.begin_step(unit_order)

    def resume_step(self, used: Iterable[Tensor]) -> None:
        """Reopens the step that has just closed, in which these parameters have a gradient, to add to it."""
        self._ledger.resume(used)
        self._reductions.resume()

    def forget(self) -> None:
        """Drops a step whose CUDA graph capture failed. Its collectives never ran, so none may be waited for."""
        self._in_pass = False
        self._reductions.forget()
        self._gathers.forget()

    def _round(
        self,
        wanted: Sequence[int] = (),
        *,
        ready: int = 0,
        blocked: bool = False,
        idle: bool = False,
        request: tuple[Any, ...] = (),
    ) -> Vote:
        """Agrees with the other ranks on what to launch, and launches it. `Vote` explains the arguments."""
        # 1. Keep the promises of the last round, on which the other ranks rely.
        while self._promised:
            self._gathers.launch(self._promised.popleft(), for_peer=True)

        # 2. Vote.
        negotiator = self._negotiator
        expected = self._gathers.expected() if negotiator.evaluating and not self._servers else ()
        promises = None if idle else tuple(index for index in expected if index not in wanted)
        # Offer any reductions that are ready too. But a request that is being served may yet add to a gradient.
        if negotiator.active and self._in_pass and not (ready or self._serving_depth) and self._ledger.reports_progress:
            ready = self._reductions.ready(None)
        agreed = Vote(tuple(wanted), ready, self._is_last, blocked, idle, promises, request)
        if negotiator.active:
            agreed = negotiator.vote(agreed, self._units[wanted[0]].name if wanted else None)

        # 3. Launch what was agreed.
        for index in agreed.gathers:
            self._gathers.launch(index, for_peer=index not in wanted)
        self._promised.extend(agreed.promises or ())
        if agreed.ready:
            self._is_last_everywhere = agreed.last
            self._reductions.reduce_scatter(agreed.ready, agreed.last)
        if self._servers and (blocked or request) and agreed.request != request:
            self._serving_depth += 1
            try:
                self._servers[type(agreed.request)](agreed.request)
            finally:
                self._serving_depth -= 1
        return agreed
