"""What a parameter's `.grad` is under the engine, and what happens when the user changes it.

The gradient itself is sharded, and lies in the engine's accumulators. So between a backward and `zero_grad`, `.grad` is
a `GradView`: a tensor without memory. Whatever is done to it is done to the gradient, on all its shards, or raises.

Assigning `.grad` can't be intercepted. `ParamGrads` therefore looks at what has become of each view whenever the
gradient is next needed, and gives that the meaning which it has in plain PyTorch.
"""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, Protocol

import torch
from torch import Tensor

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.param_state import ParamState
from gradloom.core.trees import map_tensors, tensors_in
from gradloom.grads.ledger import FOREIGN_BACKWARD, cast
from gradloom.optim.gradient import Gradient

aten = torch.ops.aten

_ELEMENTWISE = {
    *(aten.mul_, aten.div_, aten.add_, aten.sub_, aten.copy_, aten.fill_, aten.masked_fill_, aten.nan_to_num_),
    *(aten.clamp_, aten.clamp_min_, aten.clamp_max_, aten.neg_, aten.sign_),
}
_FOREACH = {aten._foreach_norm: aten.linalg_vector_norm} | {
    getattr(aten, f"_foreach_{name}_"): getattr(aten, f"{name}_")
    for name in ("mul", "div", "add", "sub", "zero", "clamp_min", "clamp_max")
}


class ClosedGradients(Protocol):
    def closed_gradient(self, action: str) -> Gradient | None: ...


class GradView(Tensor):
    """Stands for one parameter's gradient, for as long as its source lives."""

    # Weak, because the garbage collector can't see a cycle that runs through `.grad`.
    _source: "weakref.ref[ClosedGradients]"
    _entry: "weakref.ref[ParamState]"

    __torch_function__ = torch_compat.NO_TORCH_FUNCTION

    @staticmethod
    def of(like: Tensor, entry: ParamState, source: ClosedGradients) -> "GradView":
        view = torch_compat.wrapper_tensor(GradView, like)
        view._source = weakref.ref(source)
        view._entry = weakref.ref(entry)
        return view

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not (isinstance(value, GradView) and value._entry() is self._entry()):  # As after `grad.data /= 2`.
            self.copy_(value)

    def stands_for(self, entry: ParamState, source: ClosedGradients) -> bool:
        return self._entry() is entry and self._source() is source

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GradView(shape={tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        op = _FOREACH.get(func.overloadpacket)
        if op is None:
            return _apply(func.overloadpacket, args, kwargs)
        # A foreach op runs as one call for each tensor of its first list.
        calls = zip(*(arg if isinstance(arg, list) else [arg] * len(args[0]) for arg in args), strict=True)
        results = [_apply(op, call, kwargs) if isinstance(call[0], GradView) else op(*call, **kwargs) for call in calls]
        return results if op is aten.linalg_vector_norm else None


def _apply(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator of which some operand is a `GradView`."""
    view = args[0]
    if not isinstance(view, GradView):
        view = next(tensor for tensor in tensors_in([args, kwargs]) if isinstance(tensor, GradView))
    source = view._source()
    entry = view._entry()
    if source is None or entry is None:
        raise GradloomError("This .grad is of an earlier step, and is gone. To keep one, use engine.full_gradients().")
    if op in (aten.detach, aten.alias):
        return GradView.of(view, entry, source)
    if torch_compat.graph_task_id() != -1:
        raise GradloomError(FOREIGN_BACKWARD.format(entry.spec.name))
    if op is aten._amp_foreach_non_finite_check_and_unscale_:
        raise GradloomError("The engine has no fp16, and needs no GradScaler. Remove it, and use bf16.")
    gradient = source.closed_gradient(f"`{op.__name__}` on the .grad of {entry.spec.name}")
    if op is aten.linalg_vector_norm and not any([*args[2:], kwargs.get("dim"), kwargs.get("keepdim")]):
        order = args[1] if len(args) > 1 else 2
        norm = gradient.norm(order, entry) if gradient else entry.grad.new_zeros(())
        return cast(norm, kwargs.get("dtype") or entry.grad.dtype)
    # Any other operand must be a scalar, or broadcast to the full parameter's shape.
    operands = (value for value in (*args[1:], *kwargs.values()) if isinstance(value, Tensor))
    operands_fit = all(not isinstance(t, GradView) and (not t.ndim or view.shape == entry.spec.shape) for t in operands)
    if not (operands_fit and view is args[0] and (op in _ELEMENTWISE or op is aten.zero_)):
        raise GradloomError(
            f"The gradient of {entry.spec.name} is in the engine's buffers, where `{op.__name__}` can't reach it. "
            ".grad has a norm, and can be scaled, clamped, masked in place, zeroed, assigned or set to None. "
            "Read it with engine.full_gradients()."
        )
    if gradient is not None and entry in gradient.used:
        _change_in_place(gradient, entry, op, args[1:], kwargs)
    return view


def _change_in_place(gradient: Gradient, entry: ParamState, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if op is aten.zero_:
        gradient.zero(entry, may_repair=True)
    elif op in (aten.mul_, aten.div_) and not kwargs and not getattr(args[0], "ndim", 0):
        gradient.multiply(entry, args[0] if op is aten.mul_ else 1 / args[0])
    else:

        def change(piece: Tensor, place: tuple[slice, ...]) -> None:
            sliced = map_tensors((args, kwargs), lambda t: t.expand(entry.spec.shape)[place] if t.ndim else t)
            op(piece, *sliced[0], **sliced[1])

        gradient.edit(entry, change)


class _GradViews:
    """The views that parameters have as their `.grad` in one step. They stop working when this object is dropped."""

    def __init__(self, source: ClosedGradients) -> None:
        self.closed_gradient = source.closed_gradient
        self.shown: dict[ParamState, Tensor] = {}
        self._made: dict[ParamState, Tensor] = {}

    def show(self, entries: Iterable[ParamState]) -> None:
        with torch_compat.no_torch_function():
            for entry in entries:
                if entry not in self._made:
                    self._made[entry] = GradView.of(entry.param, entry, self)
                self.shown[entry] = self._made[entry]
                entry.param.grad = self._made[entry]

    def assigned(self, entries: Iterable[ParamState]) -> dict[ParamState, Tensor | None]:
        """Returns each `.grad` of these parameters that is no longer what the engine left there."""
        with torch_compat.no_torch_function():
            grads = {entry: entry.param.grad for entry in entries if entry.param.grad is not self.shown.get(entry)}
        return {entry: grad for entry, grad in grads.items() if not self._is_alias(grad, entry)}

    def _is_alias(self, grad: Tensor | None, entry: ParamState) -> bool:
        return isinstance(grad, GradView) and entry in self.shown and grad.stands_for(entry, self)

    def withdraw(self) -> None:
        """Takes all views away, and leaves what the user has assigned."""
        with torch_compat.no_torch_function():
            self.set_to_none([entry for entry in self.shown if isinstance(entry.param.grad, GradView)])
        self.shown.clear()

    def set_to_none(self, entries: Iterable[ParamState]) -> None:
        with torch_compat.no_torch_function():
            for entry in entries:
                entry.param.grad = None
                self.shown.pop(entry, None)


class Phase(Enum):
    """Where a step is. `engine.step.Step` explains the order."""

    IDLE = auto()
    BACKWARD = auto()
    ACCUMULATING = auto()
    CLOSED = auto()
    FAILED = auto()


class OptimizerParams(Protocol):
    """What `ParamGrads` needs of an optimizer's `Masters`."""

    @property
    def entries(self) -> Mapping[Tensor, ParamState]: ...
    def take_cleared(self) -> list[ParamState]: ...


class StepControl(Protocol):
    """What `ParamGrads` needs of the engine's `Step`."""

    phase: Phase
    plain: bool
    latest: Gradient | None

    @property
    def is_open(self) -> bool: ...
    def masters(self) -> Sequence[OptimizerParams]: ...
    def close_late(self) -> None: ...
    def abandon(self) -> set[ParamState]: ...


class ParamGrads:
    """The `.grad` of all trainable parameters. What a change means depends on the step's phase:

    | Phase  | Setting to None, or `zero_grad()`              | Assigning a tensor                     |
    |--------|------------------------------------------------|----------------------------------------|
    | idle   | Nothing                                        | The next step adds to it               |
    | open   | Of all, abandons the step; of some, is refused | Is refused                             |
    | closed | Drops that gradient; of all, ends the step     | Its values are copied to the gradient  |

    An open plain step is closed first, since any of its backward calls may turn out to have been the last.
    """

    def __init__(self, step: StepControl, trainable: Sequence[ParamState]) -> None:
        self._step = step
        self._trainable = trainable
        self._views = _GradViews(self)
        self._zeros: set[ParamState] = set()
        """The parameters that `zero_grad(set_to_none=False)` left with zeros: they have a gradient even if unused."""
        self._discarded: set[ParamState] = set()
        """The parameters whose gradient was cleared or replaced in the middle of this step."""
        self._engine_is_closed = False

    # The step calls these as it goes.

    def before_passes(self) -> None:
        """Ends a closed step whose gradients have all been zeroed, and raises if an open one can't go on."""
        step = self._step
        if zeroed := self._all_zeroed():
            # What has been assigned since `zero_grad(set_to_none=False)` is for the next step.
            self._zeros = zeroed.difference(self._views.assigned(self._trainable))
            step.phase = Phase.IDLE
        self._read_changes()
        if step.phase in (Phase.FAILED, Phase.BACKWARD):
            raise GradloomError("The last backward pass failed, so its gradient is incomplete. Call zero_grad() first.")
        if self._discarded:
            raise GradloomError(
                f"The gradient of {min(entry.spec.name for entry in self._discarded)} was cleared or replaced in the "
                "middle of a step, when a part of it is already on other ranks. Do that after the last backward, or "
                "start the whole step again with model.zero_grad()."
            )
        # Reading may have closed a plain step, or dropped the gradients that weren't zero.
        if (zeroed := self._all_zeroed()) is not None:
            self._zeros = zeroed
            step.phase = Phase.IDLE

    def _all_zeroed(self) -> set[ParamState] | None:
        """Returns a closed step's zeroed gradients, unless some other gradient still waits to be cleared."""
        latest = self._step.latest
        if latest is None or self._step.phase is not Phase.CLOSED:
            return None
        return latest.zeroed if self._to_clear() & latest.used <= latest.zeroed else None

    def begin_step(self) -> list[ParamState]:
        """Invalidates the last step's views. Returns the parameters whose `.grad` the user has set for this step."""
        self._views = _GradViews(self)
        assigned = self._views.assigned(self._trainable)
        for entry, grad in assigned.items():
            _check_assigned(entry, grad)
        return list(assigned)

    def after_passes(self) -> None:
        """Shows the views of an open step before the user gets control, also by an exception."""
        if self._step.phase in (Phase.ACCUMULATING, Phase.FAILED):
            ordinary = self._views.assigned(self._trainable)
            self.show_views([entry for entry in self._trainable if entry not in ordinary])

    def show_views(self, entries: Iterable[ParamState]) -> None:
        self._views.withdraw()
        self._views.show(entries)

    def hide_views(self) -> None:
        self._views.withdraw()

    def take_zeros(self) -> set[ParamState]:
        zeros = self._zeros
        self._zeros = set()
        return zeros

    def reset(self) -> None:
        self._views.withdraw()
        self._discarded = set()

    @contextmanager
    def set_aside(self) -> Iterator[Iterable[ParamState]]:
        """Keeps what the next real step is to start from. Yields the parameters whose `.grad` the user has set."""
        zeros = self._zeros
        assigned = self._views.assigned(self._trainable)
        self._views.set_to_none(assigned)
        try:
            yield assigned
        finally:
            self._zeros = zeros
            for entry, grad in assigned.items():
                entry.param.grad = grad

    def return_to_pytorch(self) -> None:
        self._views.withdraw()
        self._engine_is_closed = True

    # The user's calls reach these. `action` names the call in errors.

    def gradient(self, action: str) -> Gradient | None:
        """Returns the closed gradient with all that the user has done to `.grad`, or None if there is none."""
        self._close_plain_step()
        self._read_changes()
        if self._engine_is_closed and self._views.assigned(self._trainable):
            raise GradloomError(
                f"{action} belongs to an engine that is closed. For the plain model, use a plain optimizer."
            )
        if self._step.phase is Phase.IDLE and (assigned := self._views.assigned(self._trainable)):
            raise GradloomError(
                f"{action} found a .grad on {next(iter(assigned)).spec.name} and no step of the engine's. Assign it "
                "after the backward; if there is no loss to go back through, use the loss (p * gradient).sum()."
            )
        gradient = self.closed_gradient(action)
        if gradient is not None:
            gradient.flush_scaling()
        return gradient

    def closed_gradient(self, action: str) -> Gradient | None:
        """Returns the closed gradient without looking at any `.grad`, for an operation on one view."""
        self._close_plain_step()
        step = self._step
        if step.is_open:
            if step.phase is Phase.FAILED:
                remedy = "A backward failed: call zero_grad()."
            elif step.phase is Phase.BACKWARD:
                remedy = "Call it after backward, not from a hook."
            else:
                remedy = f"Run the final backward {'outside of no_sync()' if step.plain else 'with last=True'}."
            raise GradloomError(f"{action} needs the complete gradient, but the step is still open. {remedy}")
        return step.latest if step.phase is Phase.CLOSED else None

    def clear(self, entries: Iterable[ParamState], set_to_none: bool = True) -> None:
        """Does what `zero_grad` does to these parameters."""
        self._close_plain_step()
        if not set_to_none:
            self._read_changes()
        self._clear([entry for entry in entries if entry.trainable], set_to_none)

    def _close_plain_step(self) -> None:
        """Closes a plain step whose last backward was inside `no_sync`, and keeps what was assigned since."""
        if not self._step.plain or self._step.phase is not Phase.ACCUMULATING or self._discarded:
            return
        assigned = self._views.assigned(self._trainable)
        # A parameter without a view has this rank's own gradient, which the user may have taken for the global one.
        if assigned.keys() <= self._views.shown.keys():
            self._views.set_to_none(self._trainable)
            self._step.close_late()
            for entry, grad in assigned.items():
                entry.param.grad = grad

    def _to_clear(self) -> set[ParamState]:
        """Returns the parameters whose gradients must be cleared before the next step: those that get updated."""
        optimizers = () if self._step.plain else self._step.masters()
        return {entry for masters in optimizers for entry in masters.entries.values()} or set(self._trainable)

    def _read_changes(self) -> None:
        """Acts on each `.grad` that has been assigned, of the parameters and of the optimizers' masters."""
        step = self._step
        cleared = [entry for masters in step.masters() for entry in masters.take_cleared()]
        if step.plain and step.phase is Phase.ACCUMULATING and (cleared or self._views.assigned(self._views.shown)):
            self._close_plain_step()
        if step.phase in (Phase.ACCUMULATING, Phase.FAILED):
            for entry, grad in self._views.assigned(self._views.shown).items():
                self._discarded.add(entry)
                if grad is None:
                    cleared.append(entry)
        elif step.phase is Phase.CLOSED and step.latest is not None and not self._engine_is_closed:
            for entry, grad in self._views.assigned(self._trainable).items():
                if grad is None:
                    cleared.append(entry)
                else:
                    _check_assigned(entry, grad)
                    step.latest.assign(entry, grad)
                    self._views.show([entry])
        if cleared:
            self._clear(cleared, set_to_none=True)

    def _clear(self, entries: Sequence[ParamState], set_to_none: bool) -> None:
        step = self._step
        if set_to_none:
            self._zeros = self._zeros.difference(entries)
        if step.is_open:
            self._discarded.update(entries)
            self._views.set_to_none(entries)
            replaced = any(grad is not None for grad in self._views.assigned(self._discarded).values())
            if step.phase is not Phase.ACCUMULATING or (self._discarded >= self._to_clear() and not replaced):
                used = step.abandon()
                self._zeros = set() if set_to_none else self._zeros | used
        elif step.latest is None or step.phase is not Phase.CLOSED:
            self._views.set_to_none(entries)
        elif set_to_none:
            self._views.set_to_none(entries)
            step.latest.drop(entries)
            if self._to_clear().isdisjoint(step.latest.used):
                self._views.withdraw()
                self._views = _GradViews(self)
                step.phase = Phase.IDLE
        else:
            for entry in step.latest.used.intersection(entries):
                step.latest.zero(entry)


def _check_assigned(entry: ParamState, grad: Tensor | None) -> None:
    if isinstance(grad, GradView):
        raise GradloomError(
            f"{entry.spec.name} was given a .grad that is gone, or is another parameter's. To keep or move a gradient, "
            "take it from engine.full_gradients()."
        )
