"""The state machine of a training step: its backward passes, and closing it on all ranks together."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Protocol
from weakref import WeakSet

import torch
from torch import Tensor

from gradloom.comm.mesh import Mesh
from gradloom.core.axis_runtime import AxisRuntime
from gradloom.core.errors import GradloomError, RankError
from gradloom.core.param_state import ParamState
from gradloom.engine.metadata import StepMetadata, exchange_metadata
from gradloom.engine.totals import Metrics, Number, StepResult, Totals, read_totals
from gradloom.grads.ledger import BackwardPass, gradient_sink
from gradloom.optim.grad_view import ParamGrads, Phase
from gradloom.optim.gradient import Gradient, GradientLayout
from gradloom.optim.masters import Masters
from gradloom.optim.optimizer import ShardedOptimizer, updater_of
from gradloom.sharding.serving import States
from gradloom.sharding.sharder import Sharder


class Observer(Protocol):
    def backward_started(self) -> None: ...
    def backward_finished(self) -> None: ...
    def step_closed(self) -> None: ...


class Tally(Protocol):
    """Counts that the ranks add up with a step's loss, and that take effect with its update."""

    def begin(self) -> None: ...
    def sums(self) -> Tensor: ...
    def update(self, sums: Tensor, count: Tensor, skipped: Tensor) -> None: ...


class Step:
    """Goes IDLE -> BACKWARD <-> ACCUMULATING -> CLOSED -> IDLE.

    Each micro-batch is one `backward_pass`. After the last, `close` waits for the reductions and sums the loss, the
    count and the norms over the ranks. Once every optimizer's gradients have been cleared, the next step may begin.
    An error on the way leaves the step FAILED, until `zero_grad` brings the ranks together again.

    A `plain` step is one of `loss.backward()` calls, of which none is known to be the last. So it closes when its
    gradient is needed, if it hasn't yet, and opens again if another pass comes.

    Between the engine's calls, the user sees the step through each parameter's `.grad`. `grads` has the rules for that.
    """

    def __init__(self, sharder: Sharder, mesh: Mesh, axes: Sequence[AxisRuntime], tally: Tally | None) -> None:
        self.phase = Phase.IDLE
        self.plain = False
        self.latest: Gradient | None = None
        """The gradient of the last step that closed, kept past zero_grad."""
        self.starts_from_grad = False
        """Whether the user has set some `.grad` for this step to add to."""
        self.axes = axes
        self.observers: list[Observer] = []
        self.optimizers: WeakSet[ShardedOptimizer] = WeakSet()
        accumulators = [bucket.accumulator[bucket.master_range] for bucket in sharder.buckets if bucket.trainable]
        self.layout = GradientLayout(sharder.entries, accumulators, mesh)
        self._sharder = sharder
        self._schedule = sharder.schedule
        self._mesh = mesh
        self._tally = tally
        self._trainable = [entry for entry in sharder.entries if entry.trainable]
        self._sinks = [gradient_sink(entry.param) for entry in self._trainable]
        self._totals = Totals(mesh)
        self._detached = False
        self._optimizer_steps = 0
        self.grads = ParamGrads(self, self._trainable)
        sharder.server.optimizer_states = self._optimizer_states

    @property
    def is_open(self) -> bool:
        return self.phase not in (Phase.IDLE, Phase.CLOSED)

    def masters(self) -> list[Masters]:
        return [updater_of(optimizer).masters for optimizer in self.optimizers]

    def _optimizer_states(self) -> dict[int, States]:
        adopted = [(updater_of(one), one) for one in self.optimizers if not updater_of(one).built_by_engine]
        return {updater.number: updater.local_states(optimizer) for updater, optimizer in adopted}

    # Passes

    def prepare(self, plain: bool = False) -> None:
        """Starts, continues or reopens a step, before a call that runs passes. Raises if none may run now."""
        self.grads.before_passes()
        if self.phase is not Phase.IDLE and plain != self.plain:
            raise GradloomError(
                "loss.backward() and the engine's own backward divide by different counts, so one step can't have "
                "both. Use engine.backward(loss) throughout, or call model.zero_grad() between them."
            )
        if self.latest is not None and self.phase is Phase.CLOSED:
            if not plain:
                raise GradloomError(
                    "The gradient is closed: a backward with last=True has run. Call zero_grad() on every optimizer or "
                    "on the model before the next step; to accumulate, pass last=False on all but the final backward."
                )
            with torch.no_grad():
                self.latest.reopen()
                self._schedule.resume_step(entry.param for entry in self.latest.used)
            self.phase = Phase.ACCUMULATING
        self.grads.hide_views()
        if self.phase is Phase.IDLE:
            self.plain = plain
            assigned = self.grads.begin_step()
            self.starts_from_grad = bool(assigned)
            for entry in assigned:
                self._sharder.ledger.start_from_grad(entry.param)
            self._sharder.apply_master_edits()
            for axis in self.axes:
                axis.before_step()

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
        """Surrounds any autograd call that starts from `roots`, and opens the sinks for it.

        `seed` is the gradient of 1 that the call starts with. The call is `selective` if it has `inputs=`. With
        `defer_wgrads`, the GEMMs for weight gradients run when the block ends.
        """
        self._enter(Phase.BACKWARD)
        try:
            for observer in self.observers:
                observer.backward_started()
            backward = self._schedule.begin_pass(last, defer_wgrads)
            with ExitStack() as hooks:
                for root in roots:
                    if root.requires_grad:
                        hooks.callback(root.register_hook(lambda _: backward.enter(seed, selective)).remove)
                yield backward
            with torch.no_grad():
                self._schedule.end_pass()
        except BaseException:
            self.phase = Phase.FAILED
            self._sharder.ledger.stop()
            raise
        self.phase = Phase.ACCUMULATING
        for observer in self.observers:
            observer.backward_finished()
        if last:
            self.after_passes()

    @torch.no_grad()
    def finish_passes(self) -> None:
        """Ends the passes on a rank whose last micro-batch ran with last=False, or failed, or that has none."""
        self._enter(Phase.FAILED)
        self._schedule.finish_passes()
        self.phase = Phase.ACCUMULATING

    def after_passes(self) -> None:
        for axis in self.axes:
            axis.after_passes()

    def fail(self) -> None:
        """Notes an error on another rank, after which this one's gradient is incomplete too."""
        self._enter(Phase.FAILED)

    def _enter(self, phase: Phase) -> None:
        if self._tally is not None and self.phase is Phase.IDLE:
            self._tally.begin()
        self.phase = phase

    # Closing. A CUDA graph captures `reduce`, and runs `sync_metadata` and `accept` outside.

    def close(self) -> StepResult:
        if self.plain:  # Each data rank counts once.
            self._totals.add(0.0, 1, {})
        metadata = self.sync_metadata()
        return self.accept(metadata, self.reduce(metadata.names))

    def close_late(self) -> None:
        """Closes a plain step whose last backward was inside `no_sync`."""
        self.finish_passes()
        self.after_passes()
        self.close()

    def sync_metadata(self, abandoned: bool = False) -> StepMetadata:
        """Checks that the ranks ran the same collectives, and returns what any of them used."""
        self.phase = Phase.FAILED  # Until `accept` or `reset`.
        sharder = self._sharder
        metadata = exchange_metadata(
            self._mesh,
            "the end of a step",
            unused=frozenset(i for i, sink in enumerate(self._sinks) if sink not in sharder.ledger.used),
            names=self._totals.names,
            unit_orders={self._mesh.stage: sharder.reductions.arrival_order()} if sharder.negotiator.leads else {},
            disagreed=sharder.negotiator.disagreed,
            detached=self._detached,
            abandoned=frozenset([abandoned]),
            optimizer_steps=frozenset([self._optimizer_steps] if self.plain else []),
        )
        if len(metadata.optimizer_steps) > 1:
            raise RankError(
                "Some ranks have called optimizer.step() while others were still in loss.backward(). For the ranks to "
                "run different numbers of micro-batches, put all but each one's last inside engine.no_sync()."
            )
        if len(metadata.abandoned) > 1:
            raise RankError("Some ranks abandoned this step with zero_grad() while others finished it.")
        if metadata.detached and len(metadata.unused) == len(self._sinks) and not abandoned:
            raise GradloomError("The loss depends on no trainable parameter. Was it detached, or made under no_grad?")
        return metadata

    def _used(self, metadata: StepMetadata) -> set[ParamState]:
        return {entry for i, entry in enumerate(self._trainable) if i not in metadata.unused}

    def reduce(self, metric_names: Iterable[str]) -> Tensor:
        """Does the device's part of closing a step.

        Returns one vector of global sums: those of `Totals.reduce`, each gradient's squared norm, and the tally.
        """
        self._sharder.reductions.wait_all()
        for axis in self.axes:
            axis.after_reductions()
        self.layout.sum_partial()
        squares = self.layout.squares()
        extra = torch.cat([squares, self._tally.sums()]) if self._tally else squares
        return self._totals.reduce(sorted(metric_names), extra)

    def accept(self, metadata: StepMetadata, sums: Tensor) -> StepResult:
        """Makes the result of `reduce` the closed step."""
        result = read_totals(sums, sorted(metadata.names), self.layout.dtype)
        totals_size = 2 * (1 + len(metadata.names))  # A sum and a count, for the loss and for each metric.
        squares, tally = sums[totals_size:].tensor_split([len(self.layout.entries)])
        used = self._used(metadata) | self.grads.take_zeros()
        self.latest = Gradient(self.layout, used, sums[0], result.count, squares, tally)
        self._sharder.negotiator.end_step(metadata.disagreed)
        self._sharder.server.note_gradient()
        self.reset(metadata.unit_orders.get(self._mesh.stage, ()))
        self.phase = Phase.CLOSED
        self.grads.show_views(used)
        for observer in self.observers:
            observer.step_closed()
        return result

    def abandon(self) -> set[ParamState]:
        """Drops an open step on all ranks. Returns the parameters that had a gradient in it."""
        # Ranks may have stopped at different points. Going on to the end brings their collectives in step again.
        self.grads.hide_views()
        self.finish_passes()
        self._sharder.reductions.wait_all()
        try:
            return self._used(self.sync_metadata(abandoned=True))
        finally:
            self.reset()

    def reset(self, unit_order: Sequence[int] = ()) -> None:
        self.grads.reset()
        self._schedule.begin_step(unit_order)
        self._totals = Totals(self._mesh)
        self._detached = False
        self.phase = Phase.IDLE

    def gradient_for_update(self) -> Gradient | None:
        """Returns the closed gradient to an optimizer. The step's first optimizer also makes the tally take effect."""
        gradient = self.grads.gradient("optimizer.step()")
        if self.plain:
            self._optimizer_steps += 1
        if gradient is not None and gradient.first_update():
            if self._tally is not None:
                gradient.check_finite(None)
                self._tally.update(gradient.tally, gradient.count, gradient.skipped)
            for axis in self.axes:
                axis.before_update()
        return gradient

    @contextmanager
    def dry_running(self) -> Iterator[None]:
        """Steps in here don't count. The first is negotiated, so that a rank that fails in it can serve the others."""
        latest = self.latest
        with self.grads.set_aside() as assigned:
            try:
                with self._sharder.negotiator.outside_training(negotiate=True):
                    yield
            finally:
                self.latest = latest
                for entry in assigned:
                    self._sharder.ledger.start_from_grad(entry.param)
