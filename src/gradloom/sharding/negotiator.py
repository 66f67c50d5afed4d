"""Agreeing with the other ranks on the next collectives, whatever each rank's model does.

An all-gather needs every rank of its group, but only the rank that wants the weights knows. So before such collectives
the ranks *negotiate* on the host: each casts a `Vote`, and all then act on the merged one. Ranks may thus skip, repeat
or reorder modules, and run different numbers of micro-batches.

Without negotiation a rank acts on its own vote. That is the same when the ranks run alike. When they don't, the hashes
of their collectives differ at the end of the step, or the watchdog fires.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from gradloom.comm.mesh import Mesh
from gradloom.core.axes import STAGE, Axes
from gradloom.core.errors import RankError

P = TypeVar("P", bound=Hashable)

# On a GPU, ranks that agreed for this many steps stop negotiating.
_TRIAL_STEPS = 2


class Vote(NamedTuple):
    """What one rank wants next. After merging, it is what all ranks are to do."""

    gathers: tuple[int, ...]
    """The units to all-gather now. Merged, those that any rank wants."""
    ready: int
    """How many reduce-scatters can start. Merged, as many as all ranks are ready for."""
    last: bool
    """Whether this is the step's last micro-batch."""
    blocked: bool
    """Whether this rank can't go on until the others catch up."""
    idle: bool
    """Whether this rank waits outside of any micro-batch."""
    promises: tuple[int, ...] | None
    """The all-gathers that follow without another vote, if all ranks name the same. An idle rank accepts any: None."""
    request: tuple[Any, ...] = ()
    """Names a collective of a module's own. Merged, the greatest, which goes first."""
    same_request: bool = True
    unanimous: bool = True


def _merge(a: Vote, b: Vote) -> Vote:
    if a.promises is None:
        promises = b.promises
    elif b.promises is None or b.promises == a.promises:
        promises = a.promises
    else:
        promises = ()
    return Vote(
        gathers=tuple(dict.fromkeys(a.gathers + b.gathers)),
        ready=min(a.ready, b.ready),
        last=a.last and b.last,
        blocked=a.blocked and b.blocked,
        idle=a.idle and b.idle,
        promises=promises,
        request=max(a.request, b.request),
        same_request=a.same_request and b.same_request and a.request == b.request,
        unanimous=a.unanimous and a == b,
    )


class Negotiator:
    """Exchanges votes among the ranks along `axes`, and decides in which steps they need to.

    `negotiate` is the user's option: always, never, or with None until the ranks have shown that they run alike.
    """

    def __init__(self, mesh: Mesh, axes: Axes, negotiate: bool | None) -> None:
        self._voters = mesh.host_group(axes, "schedule")
        # Ranks that are at different calls are told so at once only if those calls use the same group.
        self._stage = mesh.host if mesh.stages == 1 else mesh.host_group(STAGE)
        self.leads = self._stage.rank == 0
        """Whether the stage's other ranks take their order of reductions from this one."""
        self._enabled = bool(axes) and not mesh.simulated and negotiate is not False
        self._may_stop = negotiate is None and mesh.runs_ahead
        self.always_active = self._enabled and negotiate is True
        self.active = self._enabled
        """Whether the ranks negotiate now."""
        self.evaluating = False
        """Whether they negotiate an evaluation, in which one vote can cover a whole forward."""
        self.disagreed = False
        """Whether the ranks have ever asked for different things."""
        self.may_differ = False
        """Set on any rank whose data can make it run other modules than its peers, as images do. From the next
        `announce` on, all ranks negotiate for good, since each learns its own order of prefetching."""
        self._steps = 0
        self._resumed_for_one_step = False

    def vote(self, mine: Vote, gather_name: str | None) -> Vote:
        """Returns the merged vote of all ranks. `gather_name` is for the error if one of them never answers."""
        about = f"the gather of {gather_name}" if gather_name else None
        agreed = self._voters.combine(mine, _merge, "a micro-batch", about)
        self.disagreed |= not agreed.unanimous
        if agreed.blocked and not (agreed.idle or agreed.ready or agreed.gathers):
            raise RankError(
                "Some ranks are in a backward pass while others have gone on to something else. Every rank must end "
                "each step with last=True, and then make the same collective calls."
            )
        return agreed

    def announce(self, microbatches: int, last: bool, plan: P | None = None) -> set[P | None] | None:
        """Tells the stage's other ranks what a call is about to run, and returns the distinct `plan`s of all.

        Ranks that no longer negotiate do so again for a step in which their numbers of micro-batches differ, such as an
        epoch's last. For such a step this returns None, as it does once the ranks `may_differ`.
        """
        has_stopped = self._enabled and not self.active
        if plan is None and not has_stopped:
            return {None}
        mine = (microbatches, last), plan, self.may_differ
        announced = self._stage.combine({mine}, set.union, "the start of a step")
        if any(may_differ for _, _, may_differ in announced):
            self.may_differ = True
            self.never_stop()
            self.active = self._enabled
            return None
        if self._enabled and len({call for call, _, _ in announced}) > 1:
            self._resumed_for_one_step = has_stopped
            self.active = True
            return None
        return {plan for _, plan, _ in announced}

    def never_stop(self) -> None:
        """Every rank must call this in the same step."""
        self._may_stop = False

    def end_step(self, disagreed: bool) -> None:
        """Decides whether to negotiate the next step, given whether any ranks `disagreed` up to this one."""
        self._steps += 1
        self.disagreed = disagreed and not self._resumed_for_one_step
        self._resumed_for_one_step = False
        self.active = self._enabled and (self.disagreed or not self._may_stop or self._steps < _TRIAL_STEPS)

    @contextmanager
    def outside_training(self, negotiate: bool, evaluating: bool = False) -> Iterator[None]:
        """Surrounds work that says nothing of how the ranks behave in training. `negotiate` is for its first step."""
        before = self._steps, self.active, self.disagreed, self.evaluating
        self._steps = _TRIAL_STEPS - 1
        self.active = negotiate and self._enabled
        self.evaluating = evaluating and self.active
        try:
            yield
        finally:
            self._steps, self.active, self.disagreed, self.evaluating = before
