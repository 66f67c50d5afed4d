"""Finding what a block hands on other than by returning it. A later stage would never see that."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.trees import members, tensors_in
from gradloom.modules.patches import foreign_hooks
from gradloom.pipeline.forms import is_cache

State = dict[tuple[Any, ...], tuple[Any, int]]
"""By path, a tensor and its version, or a plain value."""

_DEPTH = 4
_EVERY_MODULES = frozenset(vars(nn.Module())) - {"_buffers"}


def version(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else torch_compat.version(tensor)


def _walk(value: Any, path: tuple[Any, ...], state: State) -> None:
    kind = type(value)
    if isinstance(value, Tensor):
        state[path] = value, version(value)
    elif isinstance(value, bool | int | float | str):
        state[path] = value, 0
    elif callable(value) or is_cache(value) or "Config" in kind.__name__ or kind.__module__.startswith("gradloom."):
        return
    elif len(path) <= _DEPTH:
        inner = members(list(value) if isinstance(value, deque) else value) or getattr(value, "__dict__", {})
        for key, item in inner.items():
            _walk(item, (*path, key), state)


def _state(roots: dict[Any, Any]) -> State:
    state: State = {}
    for key, value in roots.items():
        _walk(value, (key,), state)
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
    """Raise if the call changes an argument that it doesn't return."""
    before = _state(given)
    result = call()
    returned = [result, *(members(result) or {}).values()]
    for key, *_ in _changes(before, _state(given)):
        if not any(given[key] is value for value in returned):
            raise _refusal(name, f"changes its argument {key!r}")
    return result


@contextmanager
def keeping_to_itself(name: str, block: nn.Module, model: nn.Module) -> Iterator[None]:
    """Raise if, in here, the block changes what other modules hold, or keeps a tensor that a loss may want."""

    def attributes() -> State:
        return _state(
            {
                prefix: {key: value for key, value in vars(module).items() if key not in _EVERY_MODULES}
                for prefix, module in model.named_modules()
            }
        )

    before, own = attributes(), set(block.modules())
    with ExitStack() as stack:
        for inner, module in block.named_modules(prefix=name):
            _watch_hooks(inner, module, stack)
        yield
    after = attributes()
    for path in _changes(before, after):
        where, value = ".".join(str(key) for key in path if key not in ("", "_buffers")), after.get(path, [None])[0]
        if model.get_submodule(path[0]) not in own:
            raise _refusal(name, f"changes {where}")
        if isinstance(value, Tensor) and value.grad_fn is not None and path[-1] != "weight":  # That of a weight norm.
            raise _refusal(name, f"keeps a tensor with a gradient in {where}")


def _watch_hooks(name: str, module: nn.Module, stack: ExitStack) -> None:
    foreign = foreign_hooks(module)
    for table in torch_compat.hook_tables(module)[:2]:
        for key, hook in table.items():
            if any(hook is other for other in foreign):
                table[key] = watched = _WatchedHook(hook)
                watched.name = name
                stack.callback(lambda table=table, key=key, hook=hook: key in table and table.update({key: hook}))  # type: ignore[misc]


class _WatchedHook(partial[Any]):
    """A partial, so that it is still known for the user's."""

    name: str

    def __call__(self, module: nn.Module, *call: Any) -> Any:
        tensors = [tensor for tensor in tensors_in(call) if tensor.requires_grad]
        holders = [*tensors, *(value for value in call if any(x.requires_grad for x in tensors_in(value)))]

        def traces() -> tuple[int, list[int]]:
            return torch_compat.autograd_clock(), list(map(sys.getrefcount, holders))

        before, versions, weight = traces(), list(map(version, tensors)), vars(module).get("weight")
        result = self.func(module, *call)
        acts = result is not None or versions != list(map(version, tensors)) or weight is not vars(module).get("weight")
        if not acts and traces() != before:
            raise GradloomError(
                f"A hook on {self.name} keeps or computes a tensor with a gradient, which a loss on the pipeline's "
                "last stage could not use. If it only looks, detach() the tensor first. Otherwise use pp=1."
            )
        return result
