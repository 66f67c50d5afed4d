"""Finding what a block hands on other than by returning it. A later stage would never see that."""

import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CellType, ModuleType
from typing import Any

from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.trees import autograd_nodes, members, tensors_in
from gradloom.modules.patches import foreign_hooks
from gradloom.pipeline.forms import is_cache

State = dict[tuple[Any, ...], tuple[Any, int]]
"""By path, a tensor and its version, or a plain value."""

_DEPTH = 4
_EVERY_MODULES = frozenset(vars(nn.Module())) - {"_buffers"}


def _walk(value: Any, path: tuple[Any, ...], state: State, in_functions: bool) -> None:
    kind = type(value)
    if in_functions and callable(value) and not isinstance(value, nn.Module | type):
        cells = (cell for cell in getattr(value, "__closure__", None) or () if _is_filled(cell))
        bound = [getattr(value, name, None) for name in ("__self__", "func", "args", "keywords")]
        value = [each for each in (*bound, *(cell.cell_contents for cell in cells)) if not isinstance(each, ModuleType)]
    if isinstance(value, Tensor):
        state[path] = value, torch_compat.any_version(value)
    elif isinstance(value, bool | int | float | str):
        state[path] = value, 0
    elif (
        value is None
        or callable(value)
        or is_cache(value)
        or "Config" in kind.__name__
        or kind.__module__.startswith("gradloom.")
    ):
        return
    elif len(path) <= _DEPTH:
        inner = members(list(value) if isinstance(value, deque) else value) or getattr(value, "__dict__", {})
        for key, item in inner.items():
            _walk(item, (*path, key), state, in_functions)


def _is_filled(cell: CellType) -> bool:
    return cell != CellType()


def _state(roots: dict[Any, Any], in_functions: bool = False) -> State:
    state: State = {}
    for key, value in roots.items():
        _walk(value, (key,), state, in_functions)
    return state


def _changes(before: State, after: State) -> list[tuple[Any, ...]]:
    def same(a: tuple[Any, int], b: tuple[Any, int]) -> bool:
        return a[1] == b[1] and (a[0] is b[0] or (not tensors_in([a[0], b[0]]) and a[0] == b[0]))

    return [
        path
        for path in after | before
        if path not in before or path not in after or not same(before[path], after[path])
    ]


def _refusal(name: str, what: str) -> GradloomError:
    return GradloomError(
        f"{name} {what}, which the later stages of the pipeline would not see. Under pp, a block may hand on only what "
        "it returns. Change that, or use pp=1."
    )


def call_without_changing(name: str, call: Callable[[], Any], given: dict[int | str, Any]) -> Any:
    """Raise if the call changes an argument, but for a tensor that it returns."""
    before = _state(given, in_functions=True)
    result = call()
    for key, *_ in _changes(before, _state(given, in_functions=True)):
        if not any(given[key] is tensor for tensor in tensors_in(result)):
            raise _refusal(name, f"changes its argument {key!r}")
    return result


@contextmanager
def leaving_others_alone(name: str, block: nn.Module, model: nn.Module) -> Iterator[None]:
    """Raise if, in here, the block changes what other modules hold."""
    own = set(block.modules())

    def attributes() -> State:
        others = ((prefix, module) for prefix, module in model.named_modules() if module not in own)
        return _state({at: {k: v for k, v in vars(module).items() if k not in _EVERY_MODULES} for at, module in others})

    before = attributes()
    yield
    for path in _changes(before, attributes()):
        raise _refusal(name, f"changes {'.'.join(str(key) for key in path if key not in ('', '_buffers'))}")


def watch_hooks(name: str, module: nn.Module, stack: ExitStack) -> None:
    """Until `stack` closes, raise if a hook keeps a tensor that the loss may be meant to use."""
    tables = torch_compat.hook_tables(module)[:2]
    foreign = foreign_hooks(module) if any(tables) else []
    for table in tables if foreign else ():
        for key, hook in table.items():
            if any(hook is other for other in foreign):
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
        holders = [*tensors, *(value for value in call if tensors_in(value))]

        def traces() -> tuple[int, list[int]]:
            return torch_compat.autograd_clock(), list(map(sys.getrefcount, holders))

        before, versions, weight = traces(), list(map(torch_compat.any_version, tensors)), vars(module).get("weight")
        result = self.func(module, *call)
        result = None if result is call[-1] else result  # Returning what it was given does nothing.
        acts = (
            result is not None
            or versions != list(map(torch_compat.any_version, tensors))
            or weight is not vars(module).get("weight")
        )
        if not acts and traces() != before:
            raise GradloomError(
                f"A hook on {self.name} keeps a tensor, or computes one with a gradient, and a loss on the pipeline's "
                "last stage would not see that. If it is not for the loss, detach() it first. Otherwise use pp=1."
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
