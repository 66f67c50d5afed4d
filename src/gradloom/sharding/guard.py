"""Intercepting the uses of a parameter, by giving it a subclass for a while.

A parameter whose weight isn't there, because it is sharded or still arriving, is *guarded*: its class has a
`__torch_function__`. It keeps its identity, and costs nothing once it has its own class back.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from torch import Tensor, nn

from gradloom.core import compiler_compat, torch_compat
from gradloom.core.operations import NEEDS_NO_DATA, operation_name

OnUse = Callable[[list[nn.Parameter], str], AbstractContextManager[object]]
UsedAlone = Callable[[list[nn.Parameter], str], list[nn.Parameter]]


class Guard:
    """Runs each operation on guarded parameters inside `on_use(parameters, operation)`, which must unguard them.

    In place of the parameters that `used_alone` returns, the operation gets their `copies_of`.
    """

    def __init__(self, on_use: OnUse, used_alone: UsedAlone) -> None:
        self._on_use = on_use
        self._used_alone = used_alone
        self.copies_of: Callable[[list[nn.Parameter]], dict[int, Tensor]] | None = None
        self._classes: dict[type, type] = {}
        self._originals: dict[type, type] = {}

    def guarded_class(self, original: type) -> type:
        if original not in self._classes:

            def torch_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                return self._intercept(func, args, kwargs or {})

            members = {
                "__torch_function__": classmethod(compiler_compat.never_compiled(torch_function)),
                "__slots__": (),
                "_gradloom_guard": self,
            }
            self._classes[original] = type(original)(original.__name__, (original,), members)
            self._originals[self._classes[original]] = original
        return self._classes[original]

    def apply(self, params: Sequence[Tensor]) -> None:
        """Guards these parameters, unless they already are."""
        for param in params:
            cls = type(param)
            if cls not in self._originals:
                param.__class__ = self._classes.get(cls) or self.guarded_class(cls)

    def remove(self, params: Sequence[Tensor]) -> None:
        for param in params:
            if original := self._originals.get(type(param)):
                param.__class__ = original

    def _intercept(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = operation_name(func)
        params = [] if name in NEEDS_NO_DATA else list(self._guarded((args, tuple(kwargs.values()))))
        if not params:
            with torch_compat.no_torch_function():
                return func(*args, **kwargs)
        if self.copies_of is not None and (alone := self._used_alone(params, name)):
            copies = self.copies_of(alone)
            args, kwargs = torch_compat.map_instances(Tensor, lambda x: copies.get(id(x), x), (args, kwargs))
            return func(*args, **kwargs)
        with self._on_use(params, name):
            return func(*args, **kwargs)

    def _guarded(self, value: Any) -> Iterator[nn.Parameter]:
        if isinstance(value, Tensor):
            if type(value) in self._originals:
                yield value  # type: ignore[misc]
        elif isinstance(value, list | tuple):
            for item in value:
                yield from self._guarded(item)


def is_guarded(param: Tensor) -> bool:
    return "_gradloom_guard" in type(param).__dict__


set_data: Callable[[Tensor, Tensor], None] = Tensor.data.__set__  # type: ignore[attr-defined]
"""Assigns `param.data`, unseen by `watching_data`."""

_data_uses: ContextVar[list[tuple[Tensor, Tensor | None]]] = ContextVar("data_uses")
"""Each parameter whose `.data` was read, with the alias that was handed out, or assigned, with None."""


@contextmanager
def watching_data(params: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yields a list that afterwards holds the parameters which were changed through `.data` inside the block.

    Such a change doesn't move the parameter's version counter. But each alias that `.data` returns has a counter of its
    own, so the parameters get a class that keeps those aliases.
    """
    changed: list[Tensor] = []
    uses: list[tuple[Tensor, Tensor | None]] = []
    token = _data_uses.set(uses)
    _change_classes(params, _watched_class)
    try:
        yield changed
    finally:
        _change_classes(params, lambda watched: watched.__bases__[0])
        _data_uses.reset(token)
    changed += [param for param, alias in uses if alias is None or torch_compat.any_version(alias)]


def _change_classes(params: Sequence[Tensor], change: Callable[[type], type]) -> None:
    """Changes each parameter's own class. One that is guarded stays so."""
    for param in params:
        cls: Any = type(param)
        if is_guarded(param):
            param.__class__ = cls._gradloom_guard.guarded_class(change(cls.__bases__[0]))
        else:
            param.__class__ = change(cls)


@cache
def _watched_class(original: Any) -> type:
    def read(param: Tensor) -> Tensor:
        alias = original.data.__get__(param)
        _data_uses.get([]).append((param, alias))
        return alias

    def assign(param: Tensor, value: Tensor) -> None:
        original.data.__set__(param, value)
        _data_uses.get([]).append((param, None))

    return type(original)(original.__name__, (original,), {"data": property(read, assign), "__slots__": ()})
