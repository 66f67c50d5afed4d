"""Parameters hold their weights only inside a *scope*: their module's call, or else one operation on them.

What autograd saves of a gathered weight inside a scope is replaced by a note of where it was, and backward gathers it
again when it reads the note. So no use can be missed, however a module passes its results on.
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
GATHER_ADVICE = (
    "On all ranks, enter `with engine.gathered():` or `with engine.using(weight):` first, or call "
    "engine.full_state_dict() or engine.export()."
)


@dataclass(slots=True)
class _Note:
    unit: Unit
    updates: int
    place: int | tuple[torch.dtype, torch.Size, tuple[int, ...], int]
    """Which of the unit's parameters it is, or else how it views the unit."""


class _Passed(NamedTuple):
    packed: Any
    unpack: Callable[[Any], Tensor]


class Scopes:
    """Opens and closes the scopes of one engine's units. `Sharder` chooses the modules whose calls are scopes."""

    def __init__(self, units: Sequence[Unit], schedule: Schedule, pool: Pool, on_outermost: Callable[[], None]) -> None:
        self.unit_of = {id(param): unit for unit in units for param in unit.params}
        self._depth = 0
        """How many scopes are open. Inside one, all ranks are known to be running the model."""
        self._calls = self._open_calls = 0
        self._schedule, self._pool, self._on_outermost = schedule, pool, on_outermost
        self._own_hooks = torch_compat.unseen_hooks(self._pack, self._unpack)

    @property
    def running_call(self) -> int | None:
        """The number of the outermost call of a module that is a scope, while it runs."""
        return self._calls if self._open_calls else None

    def need(self, unit: Unit) -> Slot:
        """Gathered for one operation, and without a part for the parameters."""
        return self._schedule.need(unit, _in_backward(), _training())

    def _enter(self, units: Sequence[Unit], training: bool, one_op: bool = False) -> saved_tensors_hooks | None:
        if not self._depth and not _in_backward():
            self._on_outermost()
        hooks, held = None, []
        try:
            for unit in units:
                if unit.plan.transient:
                    # Selective recompute counts operations, and forward and recomputation gather differently.
                    with torch_compat.no_dispatch_modes():
                        unit.hold(None if unit.holds else self._schedule.need(unit, _in_backward(), training))
                    held.append(unit)
                else:
                    unit.bucket.await_weights()
        except BaseException:
            _let_go(held)
            raise
        if held and torch.is_grad_enabled() and (hooks := self._hooks(one_op)):
            hooks.__enter__()
        self._depth += 1
        return hooks

    def _exit(self, units: Sequence[Unit], hooks: saved_tensors_hooks | None) -> None:
        self._depth -= 1
        if hooks is not None:
            hooks.__exit__()
        _let_go(units)

    @contextmanager
    def holding(self, units: Sequence[Unit], one_op: bool = False, inspecting: bool = False) -> Iterator[None]:
        hooks = self._enter(units, _training() and not inspecting, one_op)
        try:
            yield
        finally:
            self._exit(units, hooks)

    def holding_param(self, param: Tensor) -> AbstractContextManager[None]:
        return self.holding([self.unit_of[id(param)]])

    def on_use(self, params: list[nn.Parameter], operation: str) -> AbstractContextManager[None]:
        """The guard's callback: an operation has met a weight outside of its module's call."""
        units = list(dict.fromkeys(self.unit_of[id(param)] for param in params))
        absent = [param for param in params if self.unit_of[id(param)].plan.transient]
        in_model = self._depth > 0 or in_loss.get() or _in_backward()
        if absent and (operation == "data=" or (not in_model and (operation in _READS_OUT or not _training()))):
            unit = self.unit_of[id(absent[0])]
            name = next(entry.spec.name for entry in unit.entries if entry.param is absent[0])
            raise GradloomError(f"{name} is sharded, so `{operation}` can't use it outside the model. {GATHER_ADVICE}")
        return self.holding(units, one_op=True)

    def attach(self, module: nn.Module, name: str, units: Sequence[Unit], patches: Patches) -> None:
        """Make each call of `module` a scope."""
        calls: list[tuple[saved_tensors_hooks | None, named_range] | None] = []

        def before(module: nn.Module, args: Any) -> None:
            calls.append(None)
            hooks, label = self._enter(units, _training()), named_range(f"forward {name}")
            label.start()
            calls[-1] = hooks, label
            self._calls, self._open_calls = self._calls + (not self._open_calls), self._open_calls + 1

        def after(module: nn.Module, args: Any, output: Any) -> None:
            # This also runs if `before` failed, or a hook ahead of it.
            if calls and (call := calls.pop()):
                self._open_calls -= 1
                call[1].stop()
                self._exit(units, call[0])

        patches.before(module, compiler_compat.never_compiled(before))
        patches.after(module, compiler_compat.never_compiled(after), always_call=True)

    def _hooks(self, one_op: bool) -> saved_tensors_hooks | None:
        outer = torch_compat.saved_tensor_hooks()
        if outer is None:
            return self._own_hooks
        if getattr(outer[0], "scopes", None) is self or outer[0] is self._own_hooks.pack_hook:
            return None
        outer_pack, outer_unpack = outer

        def pack(tensor: Tensor) -> Any:
            # Checkpointing counts what is saved, and only its recomputation may have met a guard: hide nothing from it.
            note = None if one_op else self._note(tensor)
            return note or _Passed(outer_pack(_plain(tensor) if one_op else tensor), outer_unpack)

        if not one_op:
            pack.scopes = self  # type: ignore[attr-defined]
        return torch_compat.unseen_hooks(compiler_compat.never_compiled(pack), self._unpack, outer)

    def _note(self, tensor: Tensor) -> _Note | None:
        slot = self._pool.slots.get(torch_compat.storage_id(tensor))
        if slot is None or not isinstance(slot.holder, Unit):
            return None
        place = tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset())
        return _Note(slot.holder, slot.holder.bucket.updates, place)

    def _pack(self, tensor: Tensor) -> Any:
        # This runs for every tensor that a block saves, so it does as little as it can.
        if type(tensor) is not Tensor and (unit := self.unit_of.get(id(tensor))) and unit.plan.transient:
            return _Note(unit, unit.bucket.updates, unit.members[id(tensor)])
        if torch_compat.storage_id(tensor) in self._pool.slots:
            return self._note(tensor)
        # Detached if it has a graph, whose node would otherwise keep itself alive.
        return tensor.detach() if tensor.requires_grad else tensor, torch_compat.version(tensor)

    def _unpack(self, saved: Any) -> Tensor:
        if type(saved) is tuple:
            # Autograd leaves this check to whoever hooks saved tensors.
            if torch_compat.version(saved[0]) != saved[1]:
                raise RuntimeError(_modified(f"a tensor of shape {tuple(saved[0].shape)}"))
            return saved[0]
        if type(saved) is _Passed:
            return saved.unpack(saved.packed)
        unit = saved.unit
        if unit.bucket.updates != saved.updates:
            raise RuntimeError(_modified(f"a weight of {unit.name}"))
        slot = self._schedule.need(unit, _in_backward(), training=True)
        if type(saved.place) is int:
            # A new alias, by which the pool knows that the slot is in use.
            return unit.views.of(slot)[saved.place].detach()
        return slot.tensor.view(saved.place[0]).as_strided(*saved.place[1:])


def _let_go(units: Sequence[Unit]) -> None:
    for unit in units:
        if unit.plan.transient:
            unit.let_go()


def _training() -> bool:
    return torch.is_grad_enabled() or torch_compat.in_function_forward()


def _in_backward() -> bool:
    return torch_compat.graph_task_id() != -1


def _plain(tensor: Tensor) -> Tensor:
    """An alias that makes no reference cycle, and that stays with the memory when a parameter is pointed elsewhere."""
    return tensor.detach()


def _modified(what: str) -> str:
    return f"one of the variables needed for gradient computation has been modified by an inplace operation: {what}"
