"""The mutable state that some code can reach, and what has changed in it since.

The walk starts from values, modules and functions. It follows containers, attributes, closures, and the globals that
the user's code names. It enters neither the code of libraries nor their objects, such as a logger, which have state of
their own that means nothing to a model.
"""

import gc
import operator
import weakref
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from functools import cache, partial
from itertools import islice
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.packages import is_library, package_of
from gradloom.model.patches import is_ours
from gradloom.pipeline.forms import is_cache

Path = tuple[Any, ...]
"""A root's label, and the keys that lead from it to an object."""

_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size})
_SEQUENCES = (list, tuple, set, frozenset, deque)
_WRAPPERS = (CellType, MethodType, BuiltinMethodType, partial, property, staticmethod, classmethod)
_FRAMEWORKS = frozenset({"torch", "transformers", "peft", "gradloom"})
_PLAIN_OBJECTS = frozenset({"types", "collections", "argparse", "_thread", "queue", "_queue", "transformers"})
"""The packages whose objects are entered, though their code is not."""
_OF_EVERY_MODULE = frozenset({*vars(nn.Module()), "_apply", "__deepcopy__", "__getstate__"})
"""torch's own attributes, and the guards that an engine puts on each module."""
_MOST_ENTERED = 256
_MOST_COMPARED = 1 << 14
"""Of a larger container, such as a dataset, only the last items and the length are watched."""
_MISSING = object()


class Change(NamedTuple):
    holder: Any
    key: Any
    """The attribute, global or key. None where the holder has changed as a whole, as a list or a tensor does."""
    path: Path
    is_new_key: bool = False


@cache
def _names_in(code: CodeType) -> frozenset[str]:
    """The attributes and globals that it may use, also through `getattr`."""
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    texts = (constant for constant in code.co_consts if isinstance(constant, str))
    return frozenset(code.co_names).union(texts, *inner)


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """A module's buffers and plain attributes."""
    attributes = vars(module)
    buffers = torch_compat.tensor_tables(module)[1]
    return {key: value for key, value in attributes.items() if key not in _OF_EVERY_MODULE} | buffers


def _entries(holder: Any) -> Mapping[Any, Any]:
    if isinstance(holder, dict):
        return holder if type(holder) is dict else dict(dict.items(holder))  # A subclass may load its items lazily.
    return attributes_of(holder) if isinstance(holder, nn.Module) else vars(holder)


def _contents(holder: Any) -> list[Any]:
    """What a holder without named entries has in it. Any change shows in the identity of these, or in their value."""
    if isinstance(holder, Tensor):
        with torch_compat.no_torch_function():
            return [torch_compat.any_version(holder)]
    if isinstance(holder, np.ndarray):
        return [holder.flat[:_MOST_COMPARED].tobytes()]
    if isinstance(holder, ContextVar):
        return [holder.get(None)]
    if isinstance(holder, weakref.ref):
        return [holder()]
    if isinstance(holder, (*_SEQUENCES, dict)):
        return [len(holder)] if len(holder) > _MOST_COMPARED else [*holder]
    return gc.get_referents(holder)


def _same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (int, bytes) and old == new)


class Reach:
    """`packages` are the user's, even if they are installed. The walk stops at the modules in `fence`.

    With `by_name`, it follows only those attributes of an object that the code found so far names. That suits the
    question of what code may read. What it may write is safer taken to be all.
    """

    def __init__(self, packages: Collection[str], fence: Collection[nn.Module] = (), by_name: bool = False) -> None:
        self._packages, self._fence, self._by_name = packages, fence, by_name
        self._names = {"forward", "__call__", "__enter__", "__exit__", "__getattr__", "__getitem__", "__iter__"}
        self._unnamed: dict[str, list[tuple[Any, Path]]] = {}
        self._queue: deque[tuple[Any, Path]] = deque()
        self._seen: dict[int, Any] = {}
        self._tables: dict[int, tuple[Any, Path, dict[Any, Any], bool]] = {}
        self._others: dict[int, tuple[Any, Path, list[Any]]] = {}

    def add(self, value: Any, label: Any) -> None:
        self._queue.append((value, (label,)))
        self._walk()

    def add_module(self, module: nn.Module, label: Any, skipped: Collection[str] = ()) -> None:
        """Its own attributes and buffers, also if it is in the fence."""
        self._table(module, (label,), by_name=False, skipped=skipped)
        self._walk()

    def add_code(self, code: CodeType, scope: dict[str, Any], label: Any) -> None:
        self._code(code, scope, (label,))
        self._walk()

    def changes(self) -> Iterator[Change]:
        for holder, path, before, _ in self._tables.values():
            now = _entries(holder)
            if len(now) != len(before) or not all(map(operator.is_, now.values(), before.values())):
                for key in {**before, **now}:
                    if before.get(key, _MISSING) is not now.get(key, _MISSING):
                        yield Change(holder, key, (*path, key), key not in before)
        for holder, path, contents in self._others.values():
            new = _contents(holder)
            if len(new) != len(contents) or not all(map(_same, contents, new)):
                yield Change(holder, None, path)

    def sees(self, change: Change) -> bool:
        if id(change.holder) in self._tables:
            return not self._tables[id(change.holder)][3] or change.key in self._names
        return id(change.holder) in self._others

    def tensors(self) -> list[Tensor]:
        return [holder for holder, _, _ in self._others.values() if isinstance(holder, Tensor)]

    def _is_users(self, module_name: str | None) -> bool:
        package = package_of(module_name)
        return package not in _FRAMEWORKS and (package in self._packages or not is_library(package))

    def _walk(self) -> None:
        while self._queue:
            value, path = self._queue.popleft()
            if type(value) not in _IMMUTABLE and type(value) not in weakref.ProxyTypes and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value, path)

    def _visit(self, value: Any, path: Path) -> None:
        kind = type(value)
        if isinstance(value, Tensor | np.ndarray):
            if not isinstance(value, nn.Parameter):
                self._others[id(value)] = value, path, _contents(value)
        elif isinstance(value, nn.Module):
            if value not in self._fence:
                self._table(value, path, by_name=False)
                self._queue += [(kind, path), *((child, (*path, name)) for name, child in value.named_children())]
        elif isinstance(value, FunctionType):
            self._function(value, path)
        elif isinstance(value, ModuleType):
            if self._is_users(value.__name__):
                self._table(vars(value), path, by_name=True)
        elif isinstance(value, type):
            if self._is_users(value.__module__):
                self._table(value, path, by_name=True)
                self._queue += ((base, path) for base in value.__bases__)
        elif isinstance(value, dict) and len(value) <= _MOST_COMPARED:
            self._table(value, path, by_name=False)
        elif isinstance(value, (*_SEQUENCES, *_WRAPPERS, dict, ContextVar, weakref.ref)):
            self._holder(value, path)
        elif self._is_users(kind.__module__) or package_of(kind.__module__) in _PLAIN_OBJECTS:
            if is_cache(value) or (package_of(kind.__module__) == "transformers" and "Config" in kind.__name__):
                return
            self._queue.append((kind, path))
            if hasattr(value, "__dict__"):
                self._table(value, path, by_name=self._by_name and self._is_users(kind.__module__))
            else:
                self._holder(value, path)

    def _function(self, function: FunctionType, path: Path) -> None:
        home = function.__globals__.get("__name__", "")
        if is_ours(function) or home.startswith(("gradloom.", "torch._")):
            return
        # A library's function may be a decorator around the user's.
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self._queue += ((cell, (*path, name)) for name, cell in cells)
        self._queue += [(function.__defaults__, path), (function.__kwdefaults__, path)]
        if self._is_users(home):
            self._table(function, path, by_name=True)
            self._code(function.__code__, function.__globals__, path)

    def _code(self, code: CodeType, scope: dict[str, Any], path: Path) -> None:
        if self._is_users(scope.get("__name__")):
            for name in _names_in(code) - self._names:
                self._names.add(name)
                self._queue += self._unnamed.pop(name, ())
            self._table(scope, path[:1], by_name=True)

    def _table(self, holder: Any, path: Path, by_name: bool, skipped: Collection[str] = ()) -> None:
        if id(holder) in self._tables:
            return
        entries = dict(_entries(holder))
        self._tables[id(holder)] = holder, path, entries, by_name
        for key, item in entries.items() if by_name else islice(reversed(entries.items()), _MOST_ENTERED):
            if type(item) in _IMMUTABLE or key in skipped or is_ours(item):
                continue
            if by_name and key not in self._names:
                self._unnamed.setdefault(key, []).append((item, (*path, key)))
            else:
                self._queue.append((item, (*path, key)))

    def _holder(self, holder: Any, path: Path) -> None:
        contents = _contents(holder)
        self._others[id(holder)] = holder, path, contents
        self._queue += ((item, path) for item in contents[-_MOST_ENTERED:])
