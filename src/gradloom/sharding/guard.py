"""Catching every use of a weight that isn't there: gathered away, or still arriving.

Meanwhile the parameter is an instance of a subclass with a `__torch_function__`. It keeps its identity, and costs
nothing once it has its own class back.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from gradloom.core import compiler_compat, torch_compat
from gradloom.core.operations import NEEDS_NO_DATA, operation_name

OnUse = Callable[[list[nn.Parameter], str], AbstractContextManager[object]]


class Guard:
    """`on_use(parameters, operation)` returns a context in which those parameters are unguarded."""

    def __init__(self, on_use: OnUse) -> None:
        self._on_use = on_use
        self._classes: dict[type, type] = {}

    def guarded_class(self, original: type) -> type:
        if original not in self._classes:

            def torch_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                return self._intercept(func, args, kwargs or {})

            members = {
                "__torch_function__": classmethod(compiler_compat.never_compiled(torch_function)),
                "__slots__": (),
            }
            self._classes[original] = type(original)(original.__name__, (original,), members)
        return self._classes[original]

    def _intercept(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = operation_name(func)
        params = [] if name in NEEDS_NO_DATA else list(self._guarded((args, tuple(kwargs.values()))))
        if not params:
            with torch_compat.no_torch_function():
                return func(*args, **kwargs)
        with self._on_use(params, name):
            return func(*args, **kwargs)

    def _guarded(self, value: Any) -> Iterator[nn.Parameter]:
        if isinstance(value, Tensor):
            if type(value) in self._classes.values():
                yield value  # type: ignore[misc]
        elif isinstance(value, list | tuple):
            for item in value:
                yield from self._guarded(item)
