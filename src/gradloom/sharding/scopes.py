"""Unsharding weights for as long as they are used, in forward and again in backward.

A transient unit's parameters hold their weights only inside a *scope*: their module's call, or else one operation on
them. Where autograd would save an unsharded weight, a saved-tensor hook stores only the weight's place in its unit.
Backward gathers the unit again when it unpacks that. So no use can be missed, however a module passes its results on.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from gradloom.core import compiler_compat, torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.ranges import named_range
from gradloom.model.patches import Patches
from gradloom.model.using import in_loss
from gradloom.sharding.pool import Pool, Slot
from gradloom.sharding.schedule import Schedule
from gradloom.sharding.unit import Unit

# Reading a weight out is often done on one rank alone, which a gather would hang.
_READS_OUT = frozenset(
    "data data= detach cpu to numpy tolist item untyped_storage data_ptr __repr__ __format__ __reduce_ex__ "  # noqa: SIM905
    "__deepcopy__ __array__".split()
)
_NEEDS_OWN_MEMORY = frozenset(("data=", "untyped_storage", "data_ptr", "__reduce_ex__", "__deepcopy__"))
GATHER_ADVICE = (
    "On all ranks, enter `with engine.gathered():` or `with engine.using(weight):` first, or call "
    "engine.full_state_dict() or engine.export()."
)


@dataclass(slots=True)
class _SavedWeight:
    """What autograd keeps in place of an unsharded weight, or of any view of one."""

    unit: Unit
    version: int
    place: int | tuple[torch.dtype, torch.Size, tuple[int, ...], int]
    """The parameter's index in the unit, or else the view's dtype, shape, strides and offset."""


class _SavedByOuterHook(NamedTuple):
    packed: Any
    unpack: Callable[[Any], Tensor]


class Scopes:
    """Opens and closes the scopes of one engine's units. `Sharder` chooses the modules whose calls are scopes."""

    def __init__(self, units: Sequence[Unit], schedule: Schedule, pool: Pool, on_outermost: Callable[[], None]) -> None:
        self.unit_of = {id(param): unit for unit in units for param in unit.params}
        self._schedule = schedule
        self._pool = pool
        self._on_outermost = on_outermost
        self._depth = 0
        """How many scopes are open. Inside one, all ranks are known to be running the model."""
        self._open_calls = 0
        """How many of them are calls of modules."""
        self._call_number = 0
        self._own_hooks = torch_compat.internal_saved_tensor_hooks(self._pack, self._unpack)

    @property
    def running_call(self) -> int | None:
        """The number of the outermost call of a module that is a scope, while it runs."""
        return self._call_number if self._open_calls else None

    def gather(self, unit: Unit) -> Slot:
        """Returns the gathered buffer for one operation, without pointing any parameter at it."""
        return self._schedule.gather(unit, _in_backward(), _training())

    def _enter(self, units: Sequence[Unit], training: bool, one_op: bool = False) -> saved_tensors_hooks | None:
        if not self._depth and not _in_backward():
            self._on_outermost()
        unsharded = []
        try:
            for unit in units:
                if unit.plan.transient:
                    # Selective recompute counts operations, and forward and recomputation gather differently.
                    with torch_compat.no_dispatch_modes():
                        gathered = None if unit.open_scopes else self._schedule.gather(unit, _in_backward(), training)
                        unit.unshard(gathered)
                    unsharded.append(unit)
                else:
                    unit.bucket.wait_for_weights()
        except BaseException:
            _reshard(unsharded)
            raise
        hooks = self._hooks(one_op) if unsharded and torch.is_grad_enabled() else None
        if hooks is not None:
            hooks.__enter__()
        self._depth += 1
        return hooks

    def _exit(self, units: Sequence[Unit], hooks: saved_tensors_hooks | None) -> None:
        self._depth -= 1
        if hooks is not None:
            hooks.__exit__()
        _reshard(units)

    @contextmanager
    def unsharded(
        self, units: Sequence[Unit], one_op: bool = False, inspecting: bool = False, is_call: bool = False
    ) -> Iterator[None]:
        """A scope for these units. A use that is only `inspecting` teaches the prefetcher nothing.

        With `is_call`, only the module that owns the units runs inside.
        """
        hooks = self._enter(units, _training() and not inspecting, one_op)
        for unit in () if is_call else units:
            unit.may_be_changed = True
        try:
            yield
        finally:
            self._exit(units, hooks)

    def unsharded_param(self, param: Tensor) -> AbstractContextManager[None]:
        return self.unsharded([self.unit_of[id(param)]])

    def _may_be_alone(self, operation: str) -> bool:
        """Whether the other ranks can't be expected to join an all-gather for this operation."""
        in_model = self._depth > 0 or in_loss.get() or _in_backward()
        return not in_model and (operation in _READS_OUT or not _training())

    def used_alone(self, params: list[nn.Parameter], operation: str) -> list[nn.Parameter]:
        """Returns the sharded weights that no all-gather can bring, if copies of them will do for the operation."""
        needs_graph = operation in ("cpu", "to") and _training() and any(param.requires_grad for param in params)
        if needs_graph or operation in _NEEDS_OWN_MEMORY or not self._may_be_alone(operation):
            return []
        return [param for param in params if self.unit_of[id(param)].plan.transient]

    def on_guarded_use(self, params: list[nn.Parameter], operation: str) -> AbstractContextManager[None]:
        """The guard's callback. Returns a scope for an operation that has met weights outside of their modules' calls.

        Raises if the other ranks can't be expected to join the all-gather.
        """
        sharded = [param for param in params if self.unit_of[id(param)].plan.transient]
        if sharded and (operation == "data=" or self._may_be_alone(operation)):
            unit = self.unit_of[id(sharded[0])]
            name = unit.entries[unit.members[id(sharded[0])]].spec.name
            raise GradloomError(f"{name} is sharded, so `{operation}` can't use it outside the model. {GATHER_ADVICE}")
        return self.unsharded(list(dict.fromkeys(self.unit_of[id(param)] for param in params)), one_op=True)

    def attach(self, module: nn.Module, name: str, units: Sequence[Unit], patches: Patches) -> None:
        """Makes each call of `module` a scope."""
        calls: list[tuple[saved_tensors_hooks | None, named_range] | None] = []

        def before(module: nn.Module, args: Any) -> None:
            calls.append(None)
            hooks = self._enter(units, _training())
            profiler_range = named_range(f"forward {name}")
            profiler_range.start()
            calls[-1] = hooks, profiler_range
            if not self._open_calls:
                self._call_number += 1
            self._open_calls += 1

        def after(module: nn.Module, args: Any, output: Any) -> None:
            # This also runs if `before` failed, or a hook ahead of it.
            if calls and (call := calls.pop()):
                hooks, profiler_range = call
                self._open_calls -= 1
                profiler_range.stop()
                self._exit(units, hooks)

        patches.before(module, compiler_compat.never_compiled(before))
        patches.after(module, compiler_compat.never_compiled(after), always_call=True)

    # Saved tensors

    def _hooks(self, one_op: bool) -> saved_tensors_hooks | None:
        """Returns the hooks that a new scope must install, if any.

        Only the innermost hooks run. So under someone else's, such as a checkpoint's, ours pass on all but the weights.
        """
        outer = torch_compat.saved_tensor_hooks()
        if outer is None:
            return self._own_hooks
        outer_pack, outer_unpack = outer
        if getattr(outer_pack, "scopes", None) is self or outer_pack is self._own_hooks.pack_hook:
            return None

        def pack(tensor: Tensor) -> Any:
            if one_op:
                # A checkpoint counts what is saved, and only its recomputation may have met a guard, so it must see
                # everything. The alias stays with the memory when the parameter is pointed elsewhere.
                return _SavedByOuterHook(outer_pack(tensor.detach()), outer_unpack)
            return self._saved_view(tensor) or _SavedByOuterHook(outer_pack(tensor), outer_unpack)

        if not one_op:
            pack.scopes = self  # type: ignore[attr-defined]
        return torch_compat.internal_saved_tensor_hooks(compiler_compat.never_compiled(pack), self._unpack, outer)

    def _saved_view(self, tensor: Tensor) -> _SavedWeight | None:
        slot = self._pool.slots.get(torch_compat.storage_id(tensor))
        if slot is None or not isinstance(slot.holder, Unit):
            return None
        place = tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset())
        return _SavedWeight(slot.holder, slot.holder.bucket.version, place)

    def _pack(self, tensor: Tensor) -> Any:
        # This runs for every tensor that a block saves, so it does as little as it can.
        if type(tensor) is not Tensor and (unit := self.unit_of.get(id(tensor))) and unit.plan.transient:
            return _SavedWeight(unit, unit.bucket.version, unit.members[id(tensor)])
        if torch_compat.storage_id(tensor) in self._pool.slots:
            return self._saved_view(tensor)
        # Detached if it has a graph, whose node would otherwise keep itself alive.
        return tensor.detach() if tensor.requires_grad else tensor, torch_compat.version(tensor)

    def _unpack(self, saved: Any) -> Tensor:
        if type(saved) is tuple:
            tensor, version = saved
            # Autograd leaves this check to whoever hooks saved tensors.
            if torch_compat.version(tensor) != version:
                raise modified_error(f"a tensor of shape {tuple(tensor.shape)}")
            return tensor
        if type(saved) is _SavedByOuterHook:
            return saved.unpack(saved.packed)
        unit = saved.unit
        if unit.bucket.version != saved.version:
            raise modified_error(f"a weight of {unit.name}")
        slot = self._schedule.gather(unit, _in_backward(), training=True)
        if type(saved.place) is int:
            # A new alias, by which the pool knows that the slot is in use.
            return unit.views.of(slot)[saved.place].detach()
        dtype, shape, strides, offset = saved.place
        return slot.tensor.view(dtype).as_strided(shape, strides, offset)


def _reshard(units: Sequence[Unit]) -> None:
    for unit in units:
        if unit.plan.transient:
            unit.reshard()


def _training() -> bool:
    return torch.is_grad_enabled() or torch_compat.in_function_forward()


def _in_backward() -> bool:
    return torch_compat.graph_task_id() != -1


def modified_error(what: str) -> RuntimeError:
    """Returns the error that autograd itself raises in plain PyTorch."""
    return RuntimeError(
        f"one of the variables needed for gradient computation has been modified by an inplace operation: {what}"
    )
