"""Taking over an optimizer that the user made on the model's parameters, as in `AdamW(model.parameters())`.

It stays the same object, with the same groups, whose parameters become masters. Schedulers and other wrappers already
hold its class's own `step`, so that keeps running, and the engine's update happens around it, in step hooks.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, optim

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError, UsageError
from gradloom.core.fast_paths import FastPaths
from gradloom.core.param_state import COUNTERS, ParamState, stays_on_host
from gradloom.model.patches import ours
from gradloom.optim.optimizer import ADAMS, ShardedOptimizer, Step, Updater, mixed_class
from gradloom.optim.tables import attributes_of, check_no_lists_by_position, family_of, find_references
from gradloom.sharding.sharder import Sharder


class _StepHooks:
    def __init__(self, optimizer: optim.Optimizer, updater: Updater) -> None:
        self._updater, self._update = updater, ExitStack()
        self._depth = 0
        """A subclass's `step` may call its base's, which runs the hooks again."""
        self._before = optimizer.register_step_pre_hook(ours(self._enter))
        self._after = optimizer.register_step_post_hook(ours(self._exit))

    def go_innermost(self) -> None:
        """The user's hooks must not see a shard of a gradient as if it were whole."""
        torch_compat.run_hook_last(self._before)
        torch_compat.run_hook_first(self._after)

    def _enter(self, optimizer: optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._depth:
            if callable(closure := args[1] if args[1:] else kwargs.get("closure")):
                with torch.enable_grad():
                    given = _once(closure())
                if args[1:]:
                    args = (args[0], given, *args[2:])
                else:
                    kwargs = kwargs | {"closure": given}
            if not self._update.enter_context(self._updater.update(optimizer)):
                self._update.enter_context(self._updater.masters.stepping(set(), self._updater.known))
        self._depth += 1
        return args, kwargs

    def _exit(self, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._update.close()

    def recover(self) -> None:
        """No hook runs after a `step` that raised."""
        self._depth = 0
        self._update.close()


def _once(loss: Any) -> Any:
    losses = [loss]

    def closure() -> Any:
        if not losses:
            raise GradloomError("This optimizer evaluates the loss again within a step, which the engine can't do.")
        return losses.pop()

    return closure


class _State(defaultdict[Any, Any]):
    """It also takes the model's parameters as keys, for their masters."""

    def __init__(self, masters: Mapping[Tensor, ParamState], states: Mapping[Any, Any]) -> None:
        super().__init__(dict, states)
        self._masters = {id(entry.param): master for master, entry in masters.items()}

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


class AdoptedOptimizer(ShardedOptimizer):
    _gradloom_hooks: _StepHooks
    _gradloom_groups: list[tuple[list[Tensor], list[str] | None]]
    """The parameters and names that the groups had, frozen ones too, by which a plain state dict counts."""
    _gradloom_frozen: dict[Tensor, Any]
    """The state of frozen parameters. Only a state dict shows it, as all else expects masters in `state`."""

    def before_step(self) -> None:
        self._gradloom_hooks.go_innermost()
        # Loading replaces the state. A wrapper's may be a property that returns the inner optimizer's.
        if "state" in vars(self) and not isinstance(self.state, _State):
            self.state = _State(self._gradloom.masters.entries, self.state)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._gradloom_hooks.recover()
        super().zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        with self._as_given():
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self._as_given(), self._gradloom.masters.lent_to_params():
            super().load_state_dict(state_dict)

    @contextmanager
    def _as_given(self) -> Iterator[None]:
        if _is_sharded(self):
            raise GradloomError(
                "Each rank has only a part of this optimizer's state, so it has no state dict. On all ranks, call "
                "engine.save(path, optimizer) and engine.load(path, optimizer)."
            )
        trained = [_members(group) for group in self.param_groups]
        _set_members(self.param_groups, self._gradloom_groups)
        self.state.update(self._gradloom_frozen)
        try:
            yield
        finally:
            _set_members(self.param_groups, trained)
            _set_frozen_aside(self)


def _is_sharded(optimizer: AdoptedOptimizer) -> bool:
    return any(entry.is_sharded for entry in optimizer._gradloom.masters.entries.values())


def _set_frozen_aside(optimizer: AdoptedOptimizer) -> None:
    state, masters = optimizer.state, optimizer._gradloom.masters.entries
    given = [param for members, _ in optimizer._gradloom_groups for param in members]
    frozen = {param: state.pop(param) for param in given if param not in masters and param in state}
    optimizer._gradloom_frozen = {} if _is_sharded(optimizer) else frozen  # Without a state dict, nothing reads it.


def _members(group: dict[str, Any]) -> tuple[list[Tensor], list[str] | None]:
    return group["params"], group.get("param_names")


def _set_members(groups: list[dict[str, Any]], members: list[tuple[list[Tensor], list[str] | None]]) -> None:
    for group, (params, names) in zip(groups, members, strict=False):
        group |= {"params": params} if names is None else {"params": params, "param_names": names}


def adopt(optimizer: Any, sharder: Sharder, step: Step, fast: FastPaths) -> AdoptedOptimizer:
    """If it raises, the optimizer is unchanged."""
    groups = optimizer.param_groups
    family = family_of(optimizer)
    attributes = attributes_of(family)
    ignored = [optimizer.state, *family, *(group["params"] for group in groups)]
    references = find_references(attributes, ignored, {id(entry.param) for entry in sharder.entries})
    updater = Updater(type(optimizer), sharder, step, fast, references, adopted=True)
    entries = [entry for _, entry in updater.trainable([param for group in groups for param in group["params"]])]
    for group in groups:
        updater.check_group(group, group["params"])
    for entry in entries:
        _check_state(entry, optimizer.state.get(entry.param, {}))
    check_no_lists_by_position(attributes, groups, {id(entry.param) for entry in entries})
    masters = {id(entry.param): updater.masters.add(entry) for entry in entries}
    whole = []
    for group in groups:
        params, names = _members(group)
        whole.append(([masters.get(id(param), param) for param in params], names))
        kept = [i for i, param in enumerate(params) if id(param) in masters]
        _set_members([group], [([masters[id(params[i])] for i in kept], names and [names[i] for i in kept])])
        unchosen = not group.get("differentiable") and group.get("fused") is group.get("foreach") is None
        if updater.base in ADAMS and unchosen:
            group["fused"] = True
        for i in kept:
            master = masters[id(params[i])]
            if state := optimizer.state.pop(params[i], None):
                entry = updater.masters.entries[master]
                optimizer.state[master] = {key: _moved(key, old, entry, master, group) for key, old in state.items()}
    old_state, new_state = optimizer.state, _State(updater.masters.entries, optimizer.state)
    for member in family:  # A wrapper may share its state with the optimizer inside it.
        vars(member).update({name: new_state for name, value in vars(member).items() if value is old_state})
    optimizer.__class__ = mixed_class(AdoptedOptimizer, updater.base)
    optimizer._gradloom, optimizer._gradloom_groups = updater, whole
    _set_frozen_aside(optimizer)
    optimizer._gradloom_hooks = _StepHooks(optimizer, updater)
    return optimizer


def _check_state(entry: ParamState, state: dict[str, Any]) -> None:
    if any(isinstance(value, Tensor) and value.dtype == torch.bfloat16 and value.any() for value in state.values()):
        warnings.warn(
            "The optimizer's state is in bf16, as load_state_dict leaves it for bf16 parameters. To resume exactly, "
            "load it before parallelize, or use engine.save and engine.load.",
            stacklevel=1,
        )
    for key, value in state.items():
        shapes = ((), entry.spec.shape, entry.spec.local_shape)
        if entry.is_sharded and isinstance(value, Tensor) and value.shape not in shapes:
            raise UsageError(
                f"The optimizer's {key} for {entry.spec.name} has the shape {tuple(value.shape)}, so it is not of the "
                "whole parameter. Use engine.save and engine.load."
            )


def _moved(key: str, value: Any, entry: ParamState, master: Tensor, group: dict[str, Any]) -> Any:
    """A parameter's state, as its master's."""
    if not isinstance(value, Tensor):
        return value
    if not value.ndim and (key in COUNTERS or entry.spec.shape):
        return value if stays_on_host(key, group) else value.to(master.device)
    dtype = entry.master.dtype if value.is_floating_point() else value.dtype
    if not entry.is_sharded:
        return value.to(master.device, dtype).contiguous()
    if value.shape != entry.spec.shape:  # It was made after tensor parallelism had cut the parameter.
        return value.flatten()[slice(*entry.spec.span)].to(master.device, dtype, copy=True)
    shard = torch.zeros(master.shape, dtype=dtype, device=master.device)
    for piece in entry.spec.pieces(shard):
        piece.tensor.copy_(value[piece.box.slices])
    return shard
