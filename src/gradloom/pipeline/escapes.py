"""Finding state that one chunk changes and another reads. Each stage has its own copy, so the reader would be wrong.

One rule decides. Whatever a module's call can reach is compared before and after the call. A change to the module's own
attributes travels with the micro-batch. Any other change is refused if the code of a later chunk can reach it too.
"""

import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.packages import package_of
from gradloom.core.trees import autograd_nodes, tensors_in
from gradloom.model.patches import foreign_hooks, innermost, is_ours
from gradloom.pipeline.attributes import Named, Place
from gradloom.pipeline.reach import Change, Reach

_RUNNER = "gradloom.pipeline.runner"


@dataclass(frozen=True)
class Root:
    """Where a walk began: at a module's "attributes", its "code" or its "hooks", or at an "argument"."""

    kind: str
    name: Any


@dataclass(frozen=True, kw_only=True)
class Modules:
    """A model's modules, as one chunk sees them."""

    names: dict[nn.Module, str]
    finished: Collection[nn.Module]
    """Those that no later chunk runs."""
    in_blocks: Collection[nn.Module]
    earlier_classes: dict[type, str]
    """The classes of the modules that earlier chunks run, each with the name of one."""
    packages: set[str]
    """Those that the model's classes and hooks come from."""

    def reach(self, by_name: bool = False) -> Reach:
        return Reach(self.packages, self.names, by_name)


def call_without_changing(name: str, call: Callable[[], Any], given: dict[int | str, Any], reach: Reach) -> Any:
    """Raise if the call changes an argument, but for a tensor that it returns."""
    for key, value in given.items():
        reach.add(value, Root("argument", key))
    result = call()
    for change in reach.changes():
        key = change.path[0].name
        if not any(given[key] is tensor for tensor in tensors_in(result)):
            raise _refusal(f"{name} changes its argument {key!r}")
    return result


class Effects:
    """What the modules of one chunk's forward have done besides returning."""

    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self._changes: list[tuple[str, Change]] = []

    def call(
        self, name: str, own: Named, call: Callable[[], Any], given: dict[int | str, Any]
    ) -> tuple[Any, set[Place]]:
        """Returns the call's result, and the attributes of its `own` modules in which something has changed."""
        reach = Reach(self._modules.packages, {module for _, module in own})
        for inner, module in own:
            reach.add_module(module, Root("attributes", inner))
        for inner, module in own:
            reach.add(type(module), Root("code", inner))
            for hook in _hooks_of(module):
                self._modules.packages.add(package_of(getattr(innermost(hook), "__module__", None)))
                reach.add(hook, Root("hooks", inner))
        reach.add(_global_hooks(), Root("hooks", name))
        result = call_without_changing(name, call, given, self._modules.reach())
        changes = list(reach.changes())
        self._changes += ((name, change) for change in changes)
        return result, changed_attributes(changes)

    def check(self, carried: Collection[Place]) -> list[str]:
        """Where the chunk stops, raise if later code can reach a change that isn't `carried` to it.

        Hooks often share a log, to which they only write. So of the later hooks that can reach a change without a
        gradient, this returns the modules' names, for `forbid_acting`.
        """
        modules = self._modules
        changes = [
            (name, change)
            for name, change in self._changes
            if not (isinstance(change.holder, nn.Module) and change.holder in modules.finished)
            or (modules.names[change.holder], change.key) not in carried
        ]
        self._changes = []
        if not changes:
            return []
        blocks, outside = self._later_code(carried)
        for name, change in changes:
            if outside.sees(change) or (blocks.sees(change) and not _fills_a_cache(change)):
                raise _refusal(_describe(name, change))
        suspects = []
        for module, inner in modules.names.items():
            if module not in modules.finished and (hooks := _hooks_of(module)):
                reach = modules.reach(by_name=True)
                reach.add(hooks, None)
                seen = [(name, change) for name, change in changes if reach.sees(change)]
                for name, change in seen:
                    if _has_gradient(change):
                        raise _refusal(_describe(name, change))
                suspects += [inner] if seen else []
        return suspects

    def _later_code(self, carried: Collection[Place]) -> tuple[Reach, Reach]:
        """What the blocks can reach, and what the loss function and the rest of the model can."""
        modules = self._modules
        blocks, outside = modules.reach(by_name=True), modules.reach(by_name=True)
        for module, name in modules.names.items():
            reach = blocks if module in modules.in_blocks else outside
            if module in modules.finished:
                reach.add_module(module, None, skipped=[key for inner, key in carried if inner == name])
            else:
                reach.add_module(module, None)
                reach.add(type(module), None)
        for frame in _frames_of_loss_function():
            outside.add_code(frame.f_code, frame.f_globals, None)
            outside.add(list(frame.f_locals.values()), None)
        return blocks, outside


class LateChanges:
    """What a chunk changes after the point at which the chunk before it stops. The earlier stages never do that."""

    def __init__(self, modules: Modules, outer: Named) -> None:
        self._modules, self._outer = modules, outer
        self._watches = [self._watch()]

    def _watch(self) -> tuple[Reach, Reach]:
        attributes, code = self._modules.reach(), self._modules.reach(by_name=True)
        for name, module in self._outer:
            attributes.add_module(module, Root("attributes", name))
        for kind, name in self._modules.earlier_classes.items():
            code.add(kind, Root("code", name))
        return attributes, code

    def begin(self) -> None:
        """At that point."""
        self._watches.append(self._watch())

    def end(self) -> set[Place]:
        """Returns the outer modules' attributes that have changed, and raises for state of the earlier modules' code.
        What is back to its value at the forward's start, as after a context manager, doesn't count."""
        (attributes_at_start, code_at_start), (attributes, code) = self._watches
        self._watches = []
        lasting = {(id(change.holder), change.key) for change in code_at_start.changes()}
        for change in code.changes():
            if (id(change.holder), change.key) in lasting and code.sees(change) and not _fills_a_cache(change):
                root, *keys = change.path
                raise GradloomError(
                    f"{'.'.join(map(str, keys))} changes after the first stage's blocks, and {root.name} can read it. "
                    "Under pp the earlier stages would keep its old value. Change it before the blocks, or use pp=1."
                )
        return changed_attributes(attributes.changes()) & changed_attributes(attributes_at_start.changes())


def _fills_a_cache(change: Change) -> bool:
    """Another stage's blocks fill their own copy. If they were meant to read this one, the next forward replaces the
    entry, and that is refused."""
    if not change.is_new_key or not isinstance(change.holder, dict) or "__builtins__" in change.holder:
        return False
    return bool(tensors_in(change.holder.get(change.key))) and not _has_gradient(change)


def _has_gradient(change: Change) -> bool:
    holder = change.holder
    table = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    reach = Reach(())
    reach.add(table.get(change.key, holder), None)
    return any(tensor.requires_grad for tensor in reach.tensors())


def changed_attributes(changes: Iterable[Change]) -> set[Place]:
    return {(change.path[0].name, change.path[1]) for change in changes if change.path[0].kind == "attributes"}


def _hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    return foreign_hooks(module) if any(torch_compat.hook_tables(module)[:2]) else []


def _global_hooks() -> list[Callable[..., Any]]:
    return [hook for hook in torch_compat.global_forward_hooks() if not is_ours(hook)]


def _frames_of_loss_function() -> Iterator[FrameType]:
    """A later chunk goes on with these."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and (home := frame.f_globals.get("__name__", "")) != _RUNNER:
        if not home.startswith(("gradloom.", "torch.")):
            yield frame
        frame = frame.f_back


def _describe(name: str, change: Change) -> str:
    root, *keys = change.path
    where = ".".join(map(str, [root.name, *keys] if root.kind == "attributes" else keys)) or "an object that it holds"
    return f"A hook on {root.name} changes {where}" if root.kind == "hooks" else f"{name} changes {where}"


def _refusal(what: str) -> GradloomError:
    return GradloomError(
        f"{what}, which the later stages of the pipeline would not see. Under pp, a block may hand on only what it "
        "returns. To log a value, detach() it in a hook, and keep it where the model and the loss function don't look. "
        "Otherwise use pp=1."
    )


def forbid_acting(name: str, module: nn.Module, stack: ExitStack) -> None:
    """Until `stack` closes, raise if one of the user's hooks on this module changes its input or its output."""
    hooks = _hooks_of(module)
    for table in torch_compat.hook_tables(module)[:2]:
        for key, hook in table.items():
            if any(hook is other for other in hooks):
                table[key] = watched = _WatchedHook(hook)
                watched.name = name
                stack.callback(_restore_hook, table, key, hook)


def _restore_hook(table: dict[int, Any], key: int, hook: Any) -> None:
    if key in table:
        table[key] = hook


class _WatchedHook(partial[Any]):
    """A partial, so that it is still known for the user's."""

    name: str

    def __call__(self, module: nn.Module, *call: Any) -> Any:
        tensors = tensors_in(call)
        versions = list(map(torch_compat.any_version, tensors))
        result = super().__call__(module, *call)
        if (result is not None and result is not call[-1]) or versions != list(map(torch_compat.any_version, tensors)):
            raise GradloomError(
                f"A hook on {self.name} changes the model's result, and has access to state that changes on an earlier "
                "stage of the pipeline, which this stage doesn't see. Give it state of its own, or use pp=1."
            )
        return result


def check_trained(
    loss: Tensor, model: nn.Module, leaves: dict[int, tuple[weakref.ref[Tensor], object]], forward: object
) -> None:
    """Raise if backward from here would reach a parameter of which only this stage would then have the gradient. A
    plain tensor counts as one if it is among the `leaves` of another `forward` too."""
    known = set(map(id, model.parameters()))
    for node in autograd_nodes([loss]):
        leaf, lasts = getattr(node, "variable", None), False
        if leaf is not None and id(leaf) not in known:
            earlier = leaves.get(id(leaf))
            lasts = isinstance(leaf, nn.Parameter) or bool(earlier and earlier[0]() is leaf and earlier[1] != forward)
            leaves[id(leaf)] = weakref.ref(leaf), forward
        if leaf is not None and lasts:
            raise GradloomError(
                f"The loss depends on a parameter of shape {tuple(leaf.shape)} that is not the model's, and under pp "
                "only one stage would get its gradient. Add it to the model before parallelize."
            )
