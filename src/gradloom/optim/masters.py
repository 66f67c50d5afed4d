"""The tensors in an optimizer's `param_groups`, which are also the keys of its `state`.

Each is normally a *master*: this rank's fp32 part of one parameter. If the optimizer's code knows the parameters by
identity (see `tables`), an unsharded parameter stays in the group itself. Its `.data` then points at its master
whenever the optimizer runs.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.param_state import ParamState
from gradloom.core.trees import tensors_in
from gradloom.optim.grad_view import ClosedGradients, GradView

_REDUCTIONS = frozenset("norm linalg_norm linalg_vector_norm _foreach_norm sum mean std var max min amax amin".split())  # noqa: SIM905
_STILL_A_SHARD = frozenset("detach clone float double to flatten view reshape abs square pow __pow__ mul".split())  # noqa: SIM905
_IN_PLACE = re.compile(r"\w*[^_]_|__i(add|sub|mul|truediv|div|pow)__|__setitem__")


class _Master(Tensor):
    """A master, whose `requires_grad` is that of its parameter."""

    __slots__ = ()
    __torch_function__ = torch_compat.NO_TORCH_FUNCTION
    _param: Tensor

    @property
    def requires_grad(self) -> bool:
        return self._param.requires_grad

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        self._param.requires_grad_(mode)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        self.requires_grad = mode
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone()


class _WatchedMaster(_Master):
    """A master outside of `step`. Its version counter misses no change, not even one through `.data`.

    It calls `_before_edit` before an operation changes it in place, and when one returns a view of it.
    """

    __slots__ = ()
    _before_edit: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        with torch_compat.no_torch_function():
            if name in ("__get__", "__set__"):
                return func(*args, **kwargs)
            masters = [x for x in tensors_in([args[:1], kwargs.get("out")]) if isinstance(x, _WatchedMaster)]
            if "out" in kwargs or _IN_PLACE.fullmatch(name):
                for master in masters:
                    master._before_edit()
            result = func(*args, **kwargs)
            storages = set(map(torch_compat.storage_id, tensors_in(result)))
            for master in masters:
                if torch_compat.storage_id(master) in storages:
                    master._before_edit()
            return result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.data_ptr() != self.data_ptr():  # They are equal after `p.data += 1`.
            raise GradloomError("Outside of step(), an optimizer's parameter can't get other memory. Use p.copy_().")


class _MasterShard(Tensor):
    """A shard of a parameter, in the hands of a loop that was written for full ones. It refuses norms and sums."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _REDUCTIONS:
            raise GradloomError(
                f"After its first step an optimizer holds only this rank's part of each parameter, so `{name}` would "
                "miss the rest. Use the model's parameters, inside engine.gathered() if they are sharded too."
            )
        result = _WatchedMaster.__torch_function__(func, types, args, kwargs)
        with torch_compat.no_torch_function():
            return result.as_subclass(_MasterShard) if name in _STILL_A_SHARD and result is not args[0] else result


class _WatchedShard(_MasterShard, _WatchedMaster):
    __slots__ = ()


class Masters:
    """One optimizer's tensors. Every rank has one for each parameter: flat, and perhaps empty, if that is sharded.

    With `keeps_params`, unsharded parameters stand for themselves. With `guards_shards`, shards refuse reductions.
    """

    def __init__(self, gradients: ClosedGradients, *, keeps_params: bool, guards_shards: bool) -> None:
        self.entries: dict[Tensor, ParamState] = {}
        """The parameter that each tensor in the groups stands for."""
        self.by_param_id: dict[int, Tensor] = {}
        self.in_step = False
        self._gradients = gradients
        self._keeps_params = keeps_params
        self._guards_shards = guards_shards
        self.kept: list[ParamState] = []
        """The parameters that stay in the groups."""
        self.is_lent = False
        """Whether the optimizer is running, in an update or in one of its own methods."""
        # These three have one item for each master that took its parameter's place.
        self._masters: dict[Tensor, ParamState] = {}
        self._grad_views: list[GradView] = []
        self._versions: list[int] = []
        self._rounded: dict[ParamState, Tensor] = {}
        """Each master that is being edited by hand, as it was before, in the dtype of its weight."""

    def keeps(self, entry: ParamState) -> bool:
        return self._keeps_params and not (entry.is_sharded or entry.offloaded)

    def add(self, entry: ParamState) -> Tensor:
        """Returns the tensor that is to stand for this parameter in its group."""
        key: Tensor = entry.param
        if self.keeps(entry):
            self.kept.append(entry)
        else:
            key = self._new_master(entry)
        self.entries[key] = entry
        self.by_param_id[id(entry.param)] = key
        return key

    def _new_master(self, entry: ParamState) -> Tensor:
        # `.data` has a version counter of its own, which only the user and the optimizer move.
        master = _shaped(entry).data
        grad_view = GradView.of(master, entry, self._gradients)
        master.grad = grad_view
        master.__class__ = self._class_outside_step(entry)
        # Some optimizers read marks, such as `param.use_muon`.
        vars(master).update({name: value for name, value in vars(entry.param).items() if not name.startswith("_")})
        vars(master).update(_param=entry.param, _before_edit=partial(_keep_rounded, self._rounded, entry))
        self._masters[master] = entry
        self._grad_views.append(grad_view)
        self._versions.append(torch_compat.version(master))
        return master

    def _class_outside_step(self, entry: ParamState) -> type[Tensor]:
        return _WatchedShard if self._guards_shards and entry.is_sharded else _WatchedMaster

    def edited(self, forget: bool = True) -> list[ParamState]:
        """Returns the parameters whose masters were changed outside of `step`."""
        if self.in_step:
            return []
        before = self._versions
        with torch_compat.no_torch_function():
            now = list(map(torch_compat.version, self._masters))
        edited = []
        if before != now:
            edited = [entry for entry, old, new in zip(self._masters.values(), before, now, strict=True) if old != new]
        if forget:
            self._check_weights_unchanged(edited)
            self._versions = now
            self._rounded.clear()
        return edited

    def _check_weights_unchanged(self, edited: list[ParamState]) -> None:
        """An edited master is about to overwrite its weight, so an edit of that weight would be lost."""
        for entry in edited:
            rounded = self._rounded.pop(entry, None)
            if rounded is not None and not torch.allclose(entry.weight, rounded, 0, 0, equal_nan=True):
                raise GradloomError(
                    f"Since the last step, {entry.spec.name} was changed both in the model and in an optimizer's "
                    "param_groups, which hold its fp32 master. One change would be lost. Make both in the same place."
                )

    def take_cleared(self) -> list[ParamState]:
        """Returns the parameters whose master's `.grad` the user has set to None since the last call."""
        if self.in_step:
            raise GradloomError(
                "An optimizer's step() is still running. If it failed, call its zero_grad() first. If it only steps "
                "other optimizers, step those instead."
            )
        cleared = []
        with torch_compat.no_torch_function():
            grads = [master.grad for master in self._masters]
        for (master, entry), grad_view, grad in zip(self._masters.items(), self._grad_views, grads, strict=True):
            if grad is not grad_view:
                master.grad = grad_view
                if grad is not None:
                    raise GradloomError(f"Assign the .grad of the model's {entry.spec.name}, not of the optimizer's.")
                cleared.append(entry)
        return cleared

    @contextmanager
    def stepping(self, used: Container[ParamState], by_torch: bool) -> Iterator[None]:
        """Gives the tensors of the `used` parameters ordinary gradients, and the others none.

        For an optimizer that is `by_torch` they also become plain tensors, since it is only fast on those.
        """
        self.in_step = True
        for master, entry in self._masters.items():
            master.__class__ = Tensor if by_torch else _Master
            master.grad = entry.grad.view(master.shape) if entry in used else None
        try:
            with self.lent_to_params(used):
                yield
        finally:
            for (master, entry), grad_view in zip(self._masters.items(), self._grad_views, strict=True):
                _point_at_master(master, entry)
                master.grad = grad_view
                master.__class__ = self._class_outside_step(entry)
            self.in_step = False
            self.edited()

    @contextmanager
    def lent_to_params(self, used: Container[ParamState] | None = None) -> Iterator[None]:
        """Points the `.data` of the parameters that stay in the groups at their masters.

        Each gets an ordinary gradient if it is `used`. Without `used`, it gets a view of the engine's, as masters have.
        """
        before = [(entry, entry.param.data, entry.param.grad) for entry in ([] if self.is_lent else self.kept)]
        was_lent = self.is_lent
        self.is_lent = True
        for entry, _, grad in before:
            param = entry.param
            param.grad = None
            param.data = _shaped(entry)
            if used is None and grad is not None:
                param.grad = GradView.of(param, entry, self._gradients)
            elif used is not None and entry in used:
                param.grad = entry.grad.view(param.shape)
        had_grad = [entry.param.grad is not None for entry, _, _ in before]
        try:
            yield
        finally:
            self.is_lent = was_lent
            for (entry, weight, grad), had in zip(before, had_grad, strict=True):
                param = entry.param
                was_cleared = had and param.grad is None
                param.grad = None
                _point_at_master(param, entry)
                param.data = weight
                param.grad = None if was_cleared else grad


class StateByMaster(defaultdict[Any, Any]):
    """An optimizer's `state`. Its keys are masters, and it also takes the model's parameters for them."""

    def __init__(self, masters_by_param_id: Mapping[int, Tensor], states: Mapping[Any, Any]) -> None:
        super().__init__(dict, states)
        self._masters = masters_by_param_id

    def _key(self, key: Any) -> Any:
        return self._masters.get(id(key), key)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self._key(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(self._key(key), value)

    def __delitem__(self, key: Any) -> None:
        super().__delitem__(self._key(key))

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(self._key(key))

    def get(self, key: Any, *default: Any) -> Any:
        return super().get(self._key(key), *default)

    def pop(self, key: Any, *default: Any) -> Any:
        return super().pop(self._key(key), *default)

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())


def _keep_rounded(rounded: dict[ParamState, Tensor], entry: ParamState) -> None:
    if entry not in rounded and entry.master.data_ptr() != entry.weight.data_ptr():
        rounded[entry] = entry.master.to(entry.weight.device, entry.weight.dtype, copy=True)


def _point_at_master(tensor: Tensor, entry: ParamState) -> None:
    """Some optimizers assign `.data`. This copies the new values into the master, and points the tensor back at it."""
    if tensor.data_ptr() != entry.master.data_ptr():
        tensor.data = _shaped(entry).copy_(tensor.detach())


def _shaped(entry: ParamState) -> Tensor:
    return entry.master if entry.is_sharded or not entry.master.numel() else entry.master.view(entry.spec.shape)
