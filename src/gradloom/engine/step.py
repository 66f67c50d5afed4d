"""The one owner of a step's state."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import Tensor

from gradloom.comm.mesh import Mesh
from gradloom.core.axis_runtime import AxisRuntime
from gradloom.core.errors import GradloomError, RankError
from gradloom.core.param_state import ParamState
from gradloom.engine.totals import Metrics, Number, StepResult, Totals, read_totals
from gradloom.grads.ledger import BackwardPass, gradient_sink
from gradloom.optim.grad_view import GradView, ShownGrads
from gradloom.optim.gradient import Gradient, GradientLayout
from gradloom.optim.masters import Masters
from gradloom.optim.optimizer import ShardedOptimizer, updater_of
from gradloom.sharding.sharder import Sharder


class Phase(Enum):
    IDLE = auto()
    BACKWARD = auto()
    ACCUMULATING = auto()
    CLOSED = auto()
    FAILED = auto()


class Observer(Protocol):
    def backward_started(self) -> None: ...
    def backward_finished(self) -> None: ...
    def step_closed(self) -> None: ...


class Tally(Protocol):
    """Counts that the ranks add up with a step's loss, and that take effect with its update."""

    def begin(self) -> None: ...
    def sums(self) -> Tensor: ...
    def update(self, sums: Tensor, count: Tensor, skipped: Tensor) -> None: ...


@dataclass(frozen=True, kw_only=True)
class StepMetadata:
    """What the ranks tell each other once a step, on the host."""

    unused: frozenset[int] = frozenset()
    """The trainable entries that got no gradient."""
    names: frozenset[str] = frozenset()
    orders: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """For each stage, that in which its units' gradients came."""
    balance: int
    """See `Mesh.balance`."""
    disagreed: bool = False
    detached: bool = False
    abandoned: frozenset[bool] = frozenset()
    updates: frozenset[int] = frozenset()
    """In a plain loop, how often `optimizer.step()` has been called."""

    def merge(self, other: "StepMetadata") -> "StepMetadata":
        return StepMetadata(
            unused=self.unused & other.unused,
            names=self.names | other.names,
            orders=self.orders | other.orders,
            balance=self.balance + other.balance,
            disagreed=self.disagreed or other.disagreed,
            detached=self.detached or other.detached,
            abandoned=self.abandoned | other.abandoned,
            updates=self.updates | other.updates,
        )


class Step:
    """IDLE -> BACKWARD <-> ACCUMULATING -> CLOSED -> IDLE.

    Each micro-batch is one `backward_pass`. After the last, `close` waits for the reductions and sums the loss, the
    count and the norms over the ranks. Once every optimizer's gradients have been cleared, the next step may begin.
    An error on the way leaves the step FAILED, until `zero_grad` brings the ranks together again.

    A `plain` step is one of `loss.backward()` calls, of which none is known to be the last. So it closes when its
    gradient is needed, if it hasn't yet, and opens again if another pass comes.

    Whenever the user has control, parameters have a `GradView` as their `.grad`. What has become of those is read
    when the gradient is next needed.
    """

    def __init__(self, sharder: Sharder, mesh: Mesh, axes: Sequence[AxisRuntime], tally: Tally | None) -> None:
        self._tally = tally
        self.phase, self.plain, self._updates = Phase.IDLE, False, 0
        self.observers: list[Observer] = []
        self.optimizers: WeakSet[ShardedOptimizer] = WeakSet()
        self.latest: Gradient | None = None
        """The gradient of the last step that closed, kept past zero_grad."""
        self.starts_from_grad = False
        """Whether the user has set some `.grad` for this step to add to."""
        self.axes, self._sharder, self._schedule, self._mesh = axes, sharder, sharder.schedule, mesh
        accumulators = [bucket.accumulator[bucket.own] for bucket in sharder.buckets if bucket.trainable]
        self.layout = GradientLayout(sharder.entries, accumulators, mesh)
        self._trainable = [entry for entry in sharder.entries if entry.trainable]
        self._sinks = [gradient_sink(entry.param) for entry in self._trainable]
        self._totals, self._detached, self._watching = Totals(mesh), False, True
        self._shown = ShownGrads(self)
        self._zeros: set[ParamState] = set()
        """Those left with zeros by the last step, which have a gradient in this one even if unused."""
        self._discarded: set[ParamState] = set()
        """Those cleared in the middle of this step."""

    @property
    def is_open(self) -> bool:
        return self.phase not in (Phase.IDLE, Phase.CLOSED)

    # Passes

    def prepare(self, plain: bool = False) -> None:
        """Before a call that runs passes."""
        latest = self.latest
        if latest and self.phase is Phase.CLOSED and latest.zeroed and self._owed() & latest.used <= latest.zeroed:
            # What has been assigned since `zero_grad(set_to_none=False)` is for the next step.
            self._zeros, self.phase = latest.zeroed.difference(self._shown.changed(self._trainable)), Phase.IDLE
        self._read_grads()
        if self.phase in (Phase.FAILED, Phase.BACKWARD):
            raise GradloomError("The last backward pass failed, so its gradient is incomplete. Call zero_grad() first.")
        if self._discarded:
            raise GradloomError(
                f"The gradient of {min(entry.spec.name for entry in self._discarded)} was cleared or replaced in the "
                "middle of a step, when a part of it is already on other ranks. Do that after the last backward, or "
                "start the whole step again with model.zero_grad()."
            )
        latest = self.latest  # Reading may have closed a plain step.
        if latest and self.phase is Phase.CLOSED and self._owed() & latest.used <= latest.zeroed:
            self._zeros, self.phase = latest.zeroed, Phase.IDLE
        if self.phase is not Phase.IDLE and plain != self.plain:
            raise GradloomError(
                "loss.backward() and the engine's own backward divide by different counts, so one step can't have "
                "both. Use engine.backward(loss) throughout, or call model.zero_grad() between them."
            )
        if latest and self.phase is Phase.CLOSED:
            if not plain:
                raise GradloomError(
                    "The gradient is closed: a backward with last=True has run. Call zero_grad() on every optimizer or "
                    "on the model before the next step; to accumulate, pass last=False on all but the final backward."
                )
            with torch.no_grad():
                latest.reopen()
                self._schedule.resume_step(entry.param for entry in latest.used)
            self.phase = Phase.ACCUMULATING
        self._show(())
        if self.phase is Phase.IDLE:
            self.plain, self._shown = plain, ShownGrads(self)
            self._start_from_grads()
            self._sharder.publish_edits()
            for axis in self.axes:
                axis.before_step()

    def _start_from_grads(self) -> None:
        given = self._shown.changed(self._trainable)
        self.starts_from_grad = bool(given)
        for entry, grad in given.items():
            _check_assigned(entry, grad)
            self._sharder.ledger.start_from_grad(entry.param)

    def add_loss(self, loss: Tensor, count: Number, metrics: Metrics) -> None:
        for axis in self.axes:
            axis.before_backward(loss)
        self._totals.add(loss, count, metrics)
        self._detached |= not loss.requires_grad and not isinstance(count, Tensor) and count > 0

    @contextmanager
    def backward_pass(
        self,
        roots: Sequence[Tensor],
        *,
        last: bool,
        seed: Tensor | None = None,
        selective: bool = False,
        defer_wgrads: bool = False,
    ) -> Iterator[BackwardPass]:
        """Any autograd call that starts from `roots` may run inside. `seed` is a 1 that it starts with, and it is
        `selective` if it has `inputs=`. With `defer_wgrads`, the GEMMs for weight gradients run when the block ends."""
        self._begin_tally()
        self.phase = Phase.BACKWARD
        try:
            for observer in self.observers:
                observer.backward_started()
            backward = self._schedule.begin_pass(last, defer_wgrads)
            with ExitStack() as hooks:
                for root in (root for root in roots if root.requires_grad):
                    hooks.callback(root.register_hook(lambda _: backward.enter(seed, selective)).remove)
                yield backward
            with torch.no_grad():
                self._schedule.end_pass()
        except BaseException:
            self.phase = Phase.FAILED
            self._schedule.fail_pass()
            raise
        self.phase = Phase.ACCUMULATING
        for observer in self.observers:
            observer.backward_finished()
        for axis in self.axes if last else ():
            axis.after_passes()

    @torch.no_grad()
    def finish_passes(self) -> None:
        """For a rank whose last micro-batch has already run with last=False, or has failed, or that has none."""
        self._begin_tally()
        self.phase = Phase.FAILED
        self._schedule.finish()
        self.phase = Phase.ACCUMULATING

    def fail(self) -> None:
        """For an error on another rank, after which this one's gradient is incomplete too."""
        self._begin_tally()
        self.phase = Phase.FAILED

    def _begin_tally(self) -> None:
        if self._tally is not None and self.phase is Phase.IDLE:
            self._tally.begin()

    def pause(self) -> None:
        """Before the user gets control, also by an exception."""
        if self.phase in (Phase.ACCUMULATING, Phase.FAILED):
            own = self._shown.changed(self._trainable)
            self._show([entry for entry in self._trainable if entry not in own])

    # Closing

    def close(self) -> StepResult:
        if self.plain:  # Each data rank counts once.
            self._totals.add(0.0, 1, {})
        metadata = self.sync_metadata()
        return self.accept(metadata, self.reduce(metadata.names))

    def sync_metadata(self, abandoned: bool = False) -> StepMetadata:
        """Check that the ranks ran the same collectives, and learn what any of them used."""
        self.phase = Phase.FAILED  # Until `accept` or `reset`.
        used, orders = self._schedule.seen()
        metadata = self._exchange(
            "the end of a step",
            unused=frozenset(i for i, sink in enumerate(self._sinks) if sink not in used),
            names=self._totals.names,
            orders=orders,
            disagreed=self._schedule.disagreed,
            detached=self._detached,
            abandoned=frozenset([abandoned]),
            updates=frozenset([self._updates] * self.plain),
        )
        if len(metadata.updates) > 1:
            raise RankError(
                "Some ranks have called optimizer.step() while others were still in loss.backward(). For the ranks to "
                "run different numbers of micro-batches, put all but each one's last inside engine.no_sync()."
            )
        if len(metadata.abandoned) > 1:
            raise RankError("Some ranks abandoned this step with zero_grad() while others finished it.")
        if metadata.detached and len(metadata.unused) == len(self._sinks) and not abandoned:
            raise GradloomError("The loss depends on no trainable parameter. Was it detached, or made under no_grad?")
        return metadata

    def _exchange(self, tag: str, **fields: Any) -> StepMetadata:
        mesh = self._mesh
        metadata = mesh.host.combine(StepMetadata(balance=mesh.balance(), **fields), StepMetadata.merge, tag)
        if metadata.balance:
            mesh.check_digests()
        return metadata

    def _used(self, metadata: StepMetadata) -> set[ParamState]:
        return {entry for i, entry in enumerate(self._trainable) if i not in metadata.unused}

    def reduce(self, names: Iterable[str]) -> Tensor:
        """The device's part of closing a step. Returns the global totals, each gradient's squared norm, and the
        tally."""
        self._schedule.wait_reductions()
        for axis in self.axes:
            axis.after_reductions()
        self.layout.sum_partial()
        squares = self.layout.squares()
        return self._totals.reduce(sorted(names), torch.cat([squares, self._tally.sums()]) if self._tally else squares)

    def accept(self, metadata: StepMetadata, vector: Tensor) -> StepResult:
        result = read_totals(vector, sorted(metadata.names), self.layout.dtype)
        used, self._zeros = self._used(metadata) | self._zeros, set()
        squares, tally = vector[2 + 2 * len(metadata.names) :].tensor_split([len(self.layout.entries)])
        self.latest = Gradient(self.layout, used, vector[0], result.count, squares, tally)
        self._schedule.count_step(metadata.disagreed)
        self.reset(metadata.orders.get(self._mesh.stage, ()))
        self.phase = Phase.CLOSED
        self._show(used)
        for observer in self.observers:
            observer.step_closed()
        return result

    def reset(self, order: Sequence[int] = ()) -> None:
        self._show(())
        self._schedule.begin_step(order)
        self._totals, self._detached, self._discarded, self.phase = Totals(self._mesh), False, set(), Phase.IDLE

    # The closed gradient

    def closed_gradient(self, action: str) -> Gradient | None:
        self._close_late()
        if self.is_open:
            how = "outside of no_sync()" if self.plain else "with last=True"
            remedy = {
                Phase.FAILED: "A backward failed: call zero_grad().",
                Phase.BACKWARD: "Call it after backward, not from a hook.",
            }.get(self.phase, f"Run the final backward {how}.")
            raise GradloomError(f"{action} needs the whole gradient, but the step is still open. {remedy}")
        return self.latest if self.phase is Phase.CLOSED else None

    def _close_late(self) -> None:
        """Close a plain step whose last backward was inside `no_sync`, and keep what has been done to `.grad` since."""
        if not self.plain or self.phase is not Phase.ACCUMULATING or self._discarded:
            return
        changed = self._shown.changed(self._trainable)
        # An ordinary `.grad` is this rank's own, and the user may have taken it for the whole one.
        if changed.keys() <= self._shown.views.keys():
            self._shown.hide(self._trainable)
            self.finish_passes()
            for axis in self.axes:
                axis.after_passes()
            self.close()
            for entry, grad in changed.items():
                entry.param.grad = grad

    def for_update(self) -> Gradient | None:
        gradient = self.gradient("optimizer.step()")
        self._updates += self.plain
        if gradient is not None and gradient.first_update():
            if self._tally is not None:
                gradient.judge(None)
                self._tally.update(gradient.tally, gradient.count, gradient.skipped)
            for axis in self.axes:
                axis.before_update()
        return gradient

    def gradient(self, action: str) -> Gradient | None:
        """The same, with all that the user has done to `.grad`."""
        self._close_late()
        self._read_grads()
        if not self._watching and self._shown.changed(self._trainable):
            raise GradloomError(
                f"{action} belongs to an engine that is closed. For the plain model, use a plain optimizer."
            )
        if self.phase is Phase.IDLE and (given := self._shown.changed(self._trainable)):
            raise GradloomError(
                f"{action} found a .grad on {next(iter(given)).spec.name} and no step of the engine's. Assign it after "
                "the backward; if there is no loss to go back through, use the loss (p * gradient).sum()."
            )
        if (gradient := self.closed_gradient(action)) is not None:
            gradient.settle()
        return gradient

    def _show(self, entries: Iterable[ParamState]) -> None:
        self._shown.withdraw()
        self._shown.show(entries)

    def _masters(self) -> list[Masters]:
        return [updater_of(optimizer).masters for optimizer in self.optimizers]

    def _owed(self) -> set[ParamState]:
        """The gradients that must be cleared before the next step."""
        updated = () if self.plain else self._masters()
        return {entry for masters in updated for entry in masters.entries.values()} or set(self._trainable)

    def _read_grads(self) -> None:
        cleared = [entry for masters in self._masters() for entry in masters.without_grad()]
        if self.plain and self.phase is Phase.ACCUMULATING and (cleared or self._shown.changed(self._shown.views)):
            self._close_late()
        if self.phase in (Phase.ACCUMULATING, Phase.FAILED):
            for entry, grad in self._shown.changed(self._shown.views).items():
                self._discarded.add(entry)
                cleared += [entry] * (grad is None)
        elif self.phase is Phase.CLOSED and self.latest is not None and self._watching:
            for entry, grad in self._shown.changed(self._trainable).items():
                if grad is None:
                    cleared.append(entry)
                else:
                    _check_assigned(entry, grad)
                    self.latest.assign(entry, grad)
                    self._shown.show([entry])
        if cleared:
            self._clear(cleared, set_to_none=True)

    def clear(self, entries: Iterable[ParamState], set_to_none: bool = True) -> None:
        self._close_late()
        if not set_to_none:
            self._read_grads()
        self._clear([entry for entry in entries if entry.trainable], set_to_none)

    def _clear(self, entries: Sequence[ParamState], set_to_none: bool) -> None:
        if set_to_none:
            self._zeros = self._zeros.difference(entries)
        if self.is_open:
            self._discarded.update(entries)
            self._shown.hide(entries)
            replaced = any(grad is not None for grad in self._shown.changed(self._discarded).values())
            if self.phase is not Phase.ACCUMULATING or (self._discarded >= self._owed() and not replaced):
                self._abandon(set_to_none)
        elif self.latest is not None and self.phase is Phase.CLOSED and not set_to_none:
            for entry in self.latest.used.intersection(entries):
                self.latest.zero(entry)
        elif self.latest is not None and self.phase is Phase.CLOSED:
            self._shown.hide(entries)
            self.latest.drop(entries)
            if self._owed().isdisjoint(self.latest.used):
                self._show(())
                self.phase, self._shown = Phase.IDLE, ShownGrads(self)
        else:
            self._shown.hide(entries)

    def _abandon(self, set_to_none: bool) -> None:
        # Ranks may have stopped at different points. Going on to the end brings their collectives in step again.
        self._show(())
        self.finish_passes()
        self._schedule.wait_reductions()
        try:
            metadata = self.sync_metadata(abandoned=True)
        finally:
            self.reset()
        self._zeros = set() if set_to_none else self._zeros | self._used(metadata)

    def stop_watching(self) -> None:
        """Leave `.grad` to plain PyTorch."""
        self._show(())
        self._watching = False

    # Outside of steps

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Steps in here don't count. The first is negotiated, so that a rank that fails in it can serve the others."""
        before, given = (self.latest, self._zeros), self._shown.changed(self._trainable)
        self._shown.hide(given)
        try:
            with self._schedule.apart(negotiate=True):
                yield
        finally:
            self.latest, self._zeros = before
            for entry, grad in given.items():
                entry.param.grad = grad
                self._sharder.ledger.start_from_grad(entry.param)

    def close_evaluation(self, totals: Totals) -> StepResult:
        for axis in self.axes:
            axis.after_passes()
        self._schedule.drain()
        names = sorted(self._exchange("the end of an evaluation", names=totals.names).names)
        return read_totals(totals.reduce(names), names, self.layout.dtype)

    def check_in_step(self, tag: str) -> None:
        """Before a collective outside of a step: let slower ranks finish, and see that all ran the same."""
        self._schedule.drain()
        self._exchange(tag)


def _check_assigned(entry: ParamState, grad: Tensor | None) -> None:
    if isinstance(grad, GradView):
        raise GradloomError(
            f"{entry.spec.name} was given a .grad that is gone, or is another parameter's. To keep or move a gradient, "
            "take it from engine.full_gradients()."
        )
