"""Keeping the ranks' per-micro-batch collectives in step, whatever each rank's model does.

A gather needs every rank of its group, but only the rank that wants the weights knows. So before such collectives the
ranks *negotiate* on the host: each says which gathers it wants and how many reductions it is ready for. All then launch
every gather that anyone wants, and the reductions that everyone is ready for. Ranks may thus skip, repeat or reorder
modules, and run different numbers of micro-batches.

Without negotiation a rank launches what it would have asked for. That is the same when the ranks run alike, and when
they don't, their hashes differ at the end of the step, or the watchdog fires.

An evaluation has no reductions, so one round can do for a whole forward: the ranks *promise* the gathers that they all
expect. A rank that then wants something else first makes good its promises, and asks again.

Experts that are spread over ranks have collectives of their own. Ranks *meet* for each, with a request that means
nothing here but for its order: the greatest goes first, and a rank that waits for something else serves it meanwhile.
"""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from gradloom.comm.mesh import Mesh
from gradloom.core import torch_compat
from gradloom.core.axes import STAGE
from gradloom.core.errors import RankError
from gradloom.grads.ledger import BackwardPass, Ledger, Sink, UnitGrads
from gradloom.sharding.gathers import Gathers
from gradloom.sharding.pool import Slot
from gradloom.sharding.reductions import Reductions
from gradloom.sharding.unit import Unit

P = TypeVar("P", bound=Hashable)

# On a GPU, ranks that agreed for this many steps stop negotiating.
_TRIAL_STEPS = 2


class Vote(NamedTuple):
    gathers: tuple[int, ...]
    ready: int
    last: bool
    blocked: bool
    """This rank can't go on until the others catch up."""
    idle: bool
    """This rank waits outside of any micro-batch."""
    promises: tuple[int, ...] | None
    """The gathers that should follow. None from an idle rank, which serves any."""
    request: tuple[Any, ...] = ()
    met: bool = True
    """Whether all ranks have this same request."""
    unanimous: bool = True


def _merge(a: Vote, b: Vote) -> Vote:
    return Vote(
        gathers=tuple(dict.fromkeys(a.gathers + b.gathers)),
        ready=min(a.ready, b.ready),
        last=a.last and b.last,
        blocked=a.blocked and b.blocked,
        idle=a.idle and b.idle,
        promises=b.promises if a.promises is None else a.promises if b.promises in (None, a.promises) else (),
        request=max(a.request, b.request),
        met=a.met and b.met and a.request == b.request,
        unanimous=a.unanimous and a == b,
    )


class Schedule:
    """Launches a step's gathers and reductions, and decides when the ranks must first agree on them."""

    def __init__(
        self,
        units: Sequence[Unit],
        ledger: Ledger,
        gathers: Gathers,
        reductions: Reductions,
        mesh: Mesh,
        negotiate: bool | None,
    ) -> None:
        self._units, self._ledger, self._gathers, self._reductions = units, ledger, gathers, reductions
        # One vote for all units, whatever their own axes: a rank that waits in one vote could answer no other.
        axes = tuple(axis for axis in STAGE if any(axis in unit.plan.axes for unit in units))
        axes = STAGE if mesh.layout.ep > 1 else axes
        self._mesh, self._peers = mesh, mesh.host_group(axes, "schedule")
        self._stage = mesh.host_group(STAGE)
        self._able = bool(axes) and not mesh.simulated and negotiate is not False
        self._may_stop = negotiate is None and mesh.runs_ahead
        self.always_negotiates = self._able and negotiate is True
        self.negotiating = self._able
        self.disagreed = False
        """Whether the ranks have ever asked for different things."""
        self._steps = 0
        self._uneven = self._in_pass = self._last = self._all_last = self._evaluating = False
        self._promised: deque[int] = deque()
        self._serve: Callable[[Any], None] | None = None
        self._forget_served: Callable[[], None] = lambda: None
        self._serving = 0
        self._only: Collection[Unit] | None = None

    # Weights

    def need(self, unit: Unit, backward: bool, training: bool) -> Slot:
        """The unit's whole weights. Also starts on those that come next."""
        if missing := self._gathers.visit(unit, backward, training):
            self._request(missing)
        return self._gathers.wait(unit.index)

    def fetch(self, units: Sequence[Unit]) -> None:
        """Start to gather these, outside of any order."""
        self._request(self._gathers.missing(unit.index for unit in units))

    def _request(self, wanted: Sequence[int]) -> None:
        while wanted and self._promised and self._promised[0] == wanted[0]:
            self._gathers.launch(self._promised.popleft())
            wanted = wanted[1:]
        if wanted:
            self._round(wanted)

    @contextmanager
    def only(self, key: Hashable, units: Collection[Unit]) -> Iterator[None]:
        """No other unit is gathered ahead in here, nor reduced unless the pass is the step's last."""
        self._only = units
        try:
            with self._gathers.only(key, units):
                yield
        finally:
            self._only = None

    # Other collectives

    def serve_with(self, serve: Callable[[Any], None], forget: Callable[[], None]) -> None:
        """`serve` does this rank's part for another's request. `forget` is called after each step."""
        self._serve, self._forget_served = serve, forget

    def meet(self, request: tuple[Any, ...]) -> None:
        """Return once all ranks are here with this request."""
        # Selective recompute counts operators, and what other ranks ask for meanwhile is no part of this block.
        with torch_compat.no_dispatch_modes():
            while self.negotiating and not self._round(request=request).met:
                pass

    @contextmanager
    def serving_all(self) -> Iterator[None]:
        """Around code in which each rank may call the model as it likes."""
        if self._serve is None:
            yield
            return
        with self.apart(negotiate=True):
            yield
            self.drain()

    # Steps

    def announce(self, microbatches: int, last: bool, plan: P | None = None) -> set[P | None] | None:
        """Before a call's passes. Ranks that no longer negotiate do so again for a step in which their numbers of
        micro-batches differ, such as an epoch's last. Returns the ranks' distinct `plan`s, or None for such a step."""
        stopped = self._able and not self.negotiating
        if plan is None and not stopped:
            return {None}
        found = self._stage.combine({((microbatches, last), plan)}, set.union, "the start of a step")
        if self._able and len({call for call, _ in found}) > 1:
            self._uneven, self.negotiating = stopped, True
            return None
        return {plan for _, plan in found}

    def begin_pass(self, last: bool, defer: bool = False) -> BackwardPass:
        backward = BackwardPass(last, self._progress, defer)
        self._ledger.begin(backward)
        self._reductions.begin_pass(None if last else self._only)
        self._gathers.begin_pass(last or self._only is not None)
        self._in_pass, self._last, self._all_last = True, last, last
        return backward

    def _progress(self, grads: UnitGrads) -> None:
        unit = self._reductions.unit_of[grads]
        if unit.split:
            if ready := self._reductions.ready(unit):
                self._round(ready=ready)
        elif self._last and not self.negotiating:
            self._reductions.seal_plain(unit)

    def end_pass(self) -> None:
        """Reduce all that is left. After its last micro-batch, a rank stays to serve those that have more."""
        self._ledger.end()
        while True:
            while ready := self._reductions.ready(None):
                self._round(ready=ready, blocked=True)
            if self._all_last or not self._last:
                break
            self.begin_pass(last=True)
            self._ledger.end()
        if self._last:
            # Frozen units have no reductions to wait for. NCCL needs their gathers and the buckets' reductions to be
            # launched in one order on all ranks, so the gathers come first.
            self.drain()
            self._reductions.seal_plain(None)
        self._in_pass = False
        self._gathers.end_pass()

    def fail_pass(self) -> None:
        self._ledger.stop()

    def finish(self) -> None:
        """End a step that has no further gradients here, even from the middle of a pass that failed."""
        if self._in_pass:
            was_last = self._last
            self.end_pass()
            if was_last:
                return
        self.begin_pass(last=True)
        self.end_pass()

    def wait_reductions(self) -> None:
        self._reductions.wait_all()

    def seen(self) -> tuple[set[Sink], dict[int, tuple[int, ...]]]:
        """The sinks that this rank has written in this step; and from the first rank of a stage, the order in which
        its units were finished."""
        orders = {self._mesh.stage: self._reductions.arrival_order()} if self._stage.rank == 0 else {}
        return self._ledger.used, orders

    def count_step(self, disagreed: bool) -> None:
        """A step has closed, in which some ranks may have `disagreed`."""
        self._steps += 1
        self.disagreed, self._uneven = disagreed and not self._uneven, False
        self.negotiating = self._able and (self.disagreed or not self._may_stop or self._steps < _TRIAL_STEPS)

    def begin_step(self, order: Sequence[int] = ()) -> None:
        self._forget_served()
        self._ledger.begin_step()
        self._reductions.begin_step(order)

    def resume_step(self, used: Iterable[Tensor]) -> None:
        """Add to the gradient of the step that has just closed, in which these parameters have one."""
        self._ledger.resume(used)
        self._reductions.resume()

    def forget(self) -> None:
        """Drop a step whose capture failed. Its collectives never ran, so none may be waited for."""
        self._in_pass = False
        self._reductions.forget()
        self._gathers.forget()

    def drain(self) -> None:
        """Serve the other ranks' gathers until all have come here."""
        if self.negotiating:
            while not self._round(blocked=True, idle=True, ready=0).idle:
                pass

    # Negotiation

    @contextmanager
    def apart(self, negotiate: bool, evaluating: bool = False) -> Iterator[None]:
        """Work that says nothing of how the ranks behave in training. Its first step is negotiated, or isn't."""
        before = self._steps, self.negotiating, self.disagreed, self._evaluating
        self._steps, self.negotiating = _TRIAL_STEPS - 1, negotiate and self._able
        self._evaluating = evaluating and self.negotiating
        try:
            yield
        finally:
            self._steps, self.negotiating, self.disagreed, self._evaluating = before

    def _round(
        self,
        wanted: Sequence[int] = (),
        *,
        ready: int = 0,
        blocked: bool = False,
        idle: bool = False,
        request: tuple[Any, ...] = (),
    ) -> Vote:
        while self._promised:
            self._gathers.launch(self._promised.popleft(), for_peer=True)
        expected = self._gathers.expected() if self._evaluating and self._serve is None else ()
        promises = None if idle else tuple(index for index in expected if index not in wanted)
        agreed = mine = Vote(tuple(wanted), ready, self._last, blocked, idle, promises, request)
        if self.negotiating:
            agreed = self._negotiate(mine)
        for index in agreed.gathers:
            self._gathers.launch(index, for_peer=index not in mine.gathers)
        self._promised.extend(agreed.promises or ())
        if agreed.ready:
            self._all_last = agreed.last
            self._reductions.scatter(agreed.ready, agreed.last)
        if self._serve is not None and (blocked or request) and agreed.request != request:
            self._serving += 1
            try:
                self._serve(agreed.request)
            finally:
                self._serving -= 1
        return agreed

    def _negotiate(self, mine: Vote) -> Vote:
        # What is being served may yet add to a gradient.
        if self._in_pass and not (mine.ready or self._serving) and self._ledger.reports_progress:
            mine = mine._replace(ready=self._reductions.ready(None))
        about = self._units[mine.gathers[0]].name if mine.gathers else None
        agreed = self._peers.combine(mine, _merge, "a micro-batch", f"the gather of {about}" if about else None)
        self.disagreed |= not agreed.unanimous
        if agreed.blocked and not (agreed.idle or agreed.ready or agreed.gathers):
            raise RankError(
                "Some ranks are in a backward pass while others have gone on to something else. Every rank must end "
                "each step with last=True, and then make the same collective calls."
            )
        return agreed
