"""Making an ordinary optimizer one of the engine's.

`adopt` takes one that the user made on the model's parameters, as in `AdamW(model.parameters())`. It stays the same
object, with the same groups, whose parameters become masters. `build` makes one on the masters to begin with, so that a
constructor which allocates state allocates only shards. Both end in `_attach`, and give the same kind of object.
"""

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor, optim

from gradloom.core import torch_compat
from gradloom.core.errors import UsageError
from gradloom.core.fast_paths import FastPaths
from gradloom.core.param_state import ParamState
from gradloom.optim.masters import StateByMaster
from gradloom.optim.matrices.rule import MatrixOptimizer
from gradloom.optim.optimizer import (
    ADAMS,
    GradientSource,
    GroupMembers,
    ShardedOptimizer,
    StepHooks,
    Updater,
    check_optimizer,
    members_of,
    set_frozen_state_aside,
    set_members,
    steps_as,
)
from gradloom.optim.state_dicts import check_shapes, sharded_state
from gradloom.optim.tables import (
    attributes_of,
    check_no_lists_by_position,
    check_single_state,
    family_of,
    find_in_attributes,
    find_references,
)
from gradloom.sharding.sharder import Sharder

# Settings that gradloom's Muon takes from a group, and that torch's constructor would refuse.
_MUON_SETTINGS = ("ns_dtype", "split", "split_dim")


def build(
    cls: type[optim.Optimizer],
    params: Sequence[Any],
    settings: dict[str, Any],
    sharder: Sharder,
    step: GradientSource,
    fast: FastPaths,
    elementwise: bool,
) -> ShardedOptimizer:
    """Returns `cls(params, **settings)`, with masters in place of the parameters."""
    if not (isinstance(cls, type) and issubclass(cls, optim.Optimizer)):
        raise UsageError(f"engine.optimizer takes an optimizer class, such as torch.optim.AdamW, not {cls!r}.")
    check_optimizer(cls, ())
    groups = list(params) if all(isinstance(item, dict) for item in params) else [{"params": params}]
    implementation_settings = {"fused", "foreach", "differentiable"}
    if cls in ADAMS and all(implementation_settings.isdisjoint(chosen) for chosen in (settings, *groups)):
        settings = settings | {"fused": True}
    roots = {cls.__name__: cls, "A parameter group": groups, **settings}
    references = find_references(roots, [group["params"] for group in groups], _param_ids(sharder))
    updater = Updater(cls, sharder, step, fast, references, elementwise=elementwise, built_by_engine=True)
    groups = [updater.with_masters(group, settings) for group in groups]
    if not updater.masters.entries:
        raise UsageError("The optimizer got no trainable parameter.")
    with updater.masters.lent_to_params():
        optimizer = _new_muon(cls, groups, settings) if steps_as(cls, optim.Muon) else cls(groups, **settings)
    return _attach(optimizer, updater, [optimizer], [])


def _new_muon(cls: type[optim.Optimizer], groups: list[dict[str, Any]], settings: dict[str, Any]) -> optim.Optimizer:
    """torch's constructor refuses flat shards, so the groups are added afterwards."""
    optimizer = cls([{"params": []}], **{name: value for name, value in settings.items() if name not in _MUON_SETTINGS})
    optimizer.param_groups.clear()
    optimizer.defaults |= {name: value for name, value in settings.items() if name in _MUON_SETTINGS}
    for group in groups:
        optimizer.add_param_group(group)
    return optimizer


def adopt(optimizer: optim.Optimizer, sharder: Sharder, step: GradientSource, fast: FastPaths) -> ShardedOptimizer:
    """Turns the user's optimizer into one of the engine's. If this raises, the optimizer is unchanged."""
    groups = optimizer.param_groups

    # 1. Check everything.
    family = family_of(optimizer)
    attributes = attributes_of(family)
    ignored = [optimizer.state, *family, *(group["params"] for group in groups)]
    references = find_in_attributes(attributes, ignored, _param_ids(sharder))
    updater = Updater(type(optimizer), sharder, step, fast, references, elementwise=False, built_by_engine=False)
    entries = updater.checked_entries(groups)
    for entry in entries:
        _check_state(entry, optimizer.state.get(entry.param, {}))
    check_no_lists_by_position(attributes, groups, {id(entry.param) for entry in entries})

    # 2. Put masters in the trainable parameters' place, and take the frozen ones out.
    for entry in entries:
        updater.masters.add(entry)
    masters = updater.masters.by_param_id
    original_members: list[GroupMembers] = []
    for group in groups:
        params, names = members_of(group)
        original_members.append(([masters.get(id(param), param) for param in params], names))
        trained = [i for i, param in enumerate(params) if id(param) in masters]
        set_members(group, ([masters[id(params[i])] for i in trained], names and [names[i] for i in trained]))
        is_unchosen = not group.get("differentiable") and group.get("fused") is None and group.get("foreach") is None
        if updater.base in ADAMS and is_unchosen:
            group["fused"] = True

    # 3. Shard any state that it already has.
    for group in groups:
        for master in group["params"]:
            entry = updater.masters.entries[master]
            if state := optimizer.state.pop(entry.param, None):
                optimizer.state[master] = {key: sharded_state(key, old, entry, group) for key, old in state.items()}
    return _attach(optimizer, updater, family, original_members)


def unwrapped(optimizer: optim.Optimizer) -> optim.Optimizer:
    """Returns the optimizer inside any wrappers, such as accelerate's. Raises if a wrapper has state of its own."""
    innermost = optimizer
    while not isinstance(innermost, ShardedOptimizer):
        wrapped = getattr(innermost, "optimizer", None)
        if not isinstance(wrapped, optim.Optimizer):
            break
        innermost = wrapped
    check_single_state(optimizer, innermost)
    return innermost


def _param_ids(sharder: Sharder) -> set[int]:
    return {id(entry.param) for entry in sharder.entries}


def _attach(
    optimizer: Any, updater: Updater, family: Sequence[Any], original_members: list[GroupMembers]
) -> ShardedOptimizer:
    """Gives an optimizer whose groups hold masters the engine's class and hooks."""
    old_state = optimizer.state
    new_state = StateByMaster(updater.masters.by_param_id, old_state)
    for member in family:  # A wrapper may share its state with the optimizer inside it.
        vars(member).update({name: new_state for name, value in vars(member).items() if value is old_state})
    optimizer.__class__ = _mixed_class(updater.base)
    torch_compat.add_step_hooks(optimizer)
    optimizer._gradloom = updater
    optimizer._gradloom_original_members = original_members
    optimizer._gradloom_hooks = StepHooks(optimizer, updater)
    set_frozen_state_aside(optimizer)
    return optimizer


def _mixed_class(cls: type[optim.Optimizer]) -> type:
    """Returns a subclass of `ShardedOptimizer` and `cls`, in which the methods that `cls` adds to torch's, such as a
    schedule-free optimizer's `eval`, run inside `Updater.editing`."""
    root = MatrixOptimizer if issubclass(cls, MatrixOptimizer) else optim.Optimizer
    added = {
        name: inspect.getattr_static(cls, name) for name in dir(cls) if not (name[0] == "_" or hasattr(root, name))
    }
    methods = {name: _editing(member) for name, member in added.items() if inspect.isfunction(member)}
    # Python takes a class's memory layout from its first base, and lets an instance change its class only if the layout
    # stays. That of `(ABC, Optimizer)` is not the mixin's, so an empty subclass of `cls` goes first.
    same_layout = type(cls.__name__, (cls,), {})
    return type(cls.__name__, (same_layout, ShardedOptimizer, cls), methods)


def _editing(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(self: ShardedOptimizer, *args: Any, **kwargs: Any) -> Any:
        with self._gradloom.editing():
            return method(self, *args, **kwargs)

    return call


def _check_state(entry: ParamState, state: dict[str, Any]) -> None:
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    if any(value.dtype == torch.bfloat16 and value.any() for value in tensors.values()):
        warnings.warn(
            "The optimizer's state is in bf16, as load_state_dict leaves it for bf16 parameters. To resume exactly, "
            "load it after parallelize.",
            stacklevel=1,
        )
    check_shapes(entry, state)
