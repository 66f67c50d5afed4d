"""Snapshots of the mutable state that some code can reach, which tell later what has changed.

The walk starts from values, modules and functions. It follows containers, attributes, closures and the globals that
code names, into the user's own code and into other libraries. It records each mutable object in one of two ways. A
*table* has named entries: a dict, an object's attributes, a module's globals. Anything else, such as a list or a
tensor, has *contents*. Values are compared by identity, and tensors by their version, so no comparison reads a device.

A walk is slow and a comparison is fast. So keep a snapshot for as long as `is_current()` holds.
"""

import gc
import io
import logging
import operator
import pickle
import random
import sys
import weakref
from array import array
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, cached_property, partial
from itertools import chain, count, islice, repeat, starmap
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.packages import is_library, package_of
from gradloom.core.transformers_compat import CAPTURING_ATTRIBUTE
from gradloom.model.families import ALWAYS_TRUSTED, OPAQUE_OBJECTS, TRUSTED_LIBRARIES
from gradloom.model.layers import is_cache
from gradloom.model.patches import is_ours

MISSING: Any = object()
"""The value of an entry that doesn't exist."""

_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size, CodeType})
_SEQUENCES = (list, tuple, set, frozenset, deque)
_WRAPPERS = (MethodType, BuiltinMethodType, partial, property, staticmethod, classmethod)
_LRU_CACHE = type(cache(len))
# These keep their state in C, where only pickling shows it.
_PICKLED = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random, io.StringIO, io.BytesIO)
_OF_EVERY_MODULE = frozenset({*vars(nn.Module()), "_apply", "__deepcopy__", "__getstate__"})
"""torch's own attributes, and the guards that an engine puts on each module."""
_ALWAYS_NAMED = ("forward", "__call__", "__enter__", "__exit__", "__getattr__", "__getitem__", "__iter__")


class Change(NamedTuple):
    holder: Any
    key: Any
    """The attribute, global or key. It is None if the holder has changed in place, as a list or a tensor does."""
    path: tuple[Any, ...]
    """The label of the walk's root, and the keys that lead from there."""
    old: Any = None

    def read(self) -> Any:
        """Return what the entry holds now."""
        if self.key is None:
            return self.holder
        if isinstance(self.holder, CellType):
            return next(iter(gc.get_referents(self.holder)), MISSING)
        return table_of(self.holder, self.key).get(self.key, MISSING)

    def write(self, value: Any) -> None:
        """Set the entry, or delete it if `value` is MISSING."""
        by_attribute = isinstance(self.holder, CellType | type)
        target = self.holder if by_attribute else table_of(self.holder, self.key)
        if value is not MISSING:
            (setattr if by_attribute else operator.setitem)(target, self.key, value)
        elif self.read() is not MISSING:
            (delattr if by_attribute else operator.delitem)(target, self.key)


class _Table(NamedTuple):
    holder: Any
    live: dict[Any, Any]
    recorded: dict[Any, Any]
    path: tuple[Any, ...]
    by_name: bool
    """Whether only the entries that the code names count."""


class Fingerprint(NamedTuple):
    """All that snapshots compare, in flat lists. A pipeline checks it in every forward, so `holds` loops in C."""

    tables: list[dict[Any, Any]]
    lengths: list[int]
    table_of_entry: list[dict[Any, Any]]
    keys: list[Any]
    values: list[Any]
    contents: list[tuple[Any, list[Any], int]]
    """Each holder with its recorded contents, and the most items of it that are compared."""

    @classmethod
    def of_all(cls, snapshots: Iterable["Snapshot"]) -> "Fingerprint":
        fields = zip(*(snapshot.fingerprint for snapshot in snapshots), strict=True)
        return cls(*(list(chain.from_iterable(lists)) for lists in fields))

    def holds(self) -> bool:
        if list(map(len, self.tables)) != self.lengths:
            return False
        if not all(map(operator.is_, map(dict.get, self.table_of_entry, self.keys, repeat(MISSING)), self.values)):
            return False
        return all(starmap(_has_contents, self.contents))


def table_of(holder: Any, key: Any) -> dict[Any, Any]:
    """Return the dict in which `holder` keeps this entry."""
    if isinstance(holder, dict):
        return holder
    if isinstance(holder, nn.Module) and key in (buffers := torch_compat.tensor_tables(holder)[1]):
        return buffers
    return vars(holder)


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """Return a module's buffers and plain attributes, without those that torch and gradloom keep there."""
    attributes = {key: vars(module)[key] for key in _without_bookkeeping(module, vars(module))}
    return attributes | torch_compat.tensor_tables(module)[1]


class Snapshot:
    """Add all roots first, and compare afterwards.

    Args:
        fence: The modules at which the walk stops. `fenced` collects those that it has met.
        by_name: Follow only those attributes of an object that the code found so far names. That suits the question of
            what code may read. What it may write is safer taken to be everything.
        names: Names that count as used from the start.
        libraries: The installed packages whose code is entered. By default that is all but the trusted ones.
    """

    # Of a larger container, such as a dataset, only the last items are entered, or only the length is compared.
    most_entered = 256
    most_compared = 1 << 14

    def __init__(
        self,
        fence: Collection[nn.Module] = (),
        *,
        by_name: bool = False,
        names: Collection[str] = (),
        libraries: Collection[str] | None = None,
    ) -> None:
        self.names = {*_ALWAYS_NAMED, *names}
        self.fenced: set[nn.Module] = set()
        self.packages: set[str] = set()
        """The packages whose code the walk has entered."""
        self._fence = fence
        self._by_name = by_name
        self._libraries = libraries
        self._queue: deque[tuple[Any, tuple[Any, ...]]] = deque()
        self._waiting_for_name: dict[str, list[tuple[Any, tuple[Any, ...]]]] = {}
        self._seen: dict[int, Any] = {}
        self._tables: dict[int, list[_Table]] = {}
        self._contents: dict[int, tuple[Any, tuple[Any, ...], list[Any]]] = {}

    # Roots

    def add(self, value: Any, label: Any = None) -> None:
        self._queue.append((value, (label,)))
        self._walk()

    def add_module(self, module: nn.Module, label: Any = None, skipped: Collection[str] = ()) -> None:
        """Add a module's own attributes and buffers, also if it is in the fence."""
        self._record_table(module, (label,), skipped=skipped)
        self._walk()

    def add_code(self, code: CodeType, scope: dict[str, Any]) -> None:
        self._record_code(code, scope, (None,))
        self._walk()

    def add_shallow(self, table: dict[Any, Any], label: Any) -> None:
        """Watch which entries a dict has, without entering them."""
        self._tables[id(table)] = [_Table(table, table, dict(table), (label,), by_name=False)]

    # Questions

    def is_current(self) -> bool:
        """Return whether nothing has changed."""
        return self.fingerprint.holds()

    def changes(self) -> list[Change]:
        if self.is_current():
            return []
        changes = [change for table, keys in self._counted_keys for change in _compare(table, keys)]
        for holder, path, contents in self._contents.values():
            if _has_contents(holder, contents, self.most_compared):
                continue
            if isinstance(holder, CellType):
                changes.append(Change(holder, "cell_contents", path, next(iter(contents), MISSING)))
            else:
                changes.append(Change(holder, None, path, contents))
        return changes

    def sees(self, change: Change) -> bool:
        """Return whether the roots can read what has changed."""
        if (tables := self._tables.get(id(change.holder))) and change.key is not None:
            return not tables[0].by_name or change.key in self.names
        return id(change.holder) in self._contents

    def tensors(self) -> list[Tensor]:
        return [holder for holder, _, _ in self._contents.values() if isinstance(holder, Tensor)]

    @cached_property
    def fingerprint(self) -> Fingerprint:
        result = Fingerprint([], [], [], [], [], [])
        for table, counted in self._counted_keys:
            result.tables.append(table.live)
            result.lengths.append(len(table.recorded))
            result.table_of_entry.extend(repeat(table.live, len(counted)))
            result.keys.extend(counted)
            result.values.extend(map(table.recorded.get, counted))
        result.contents.extend(
            (holder, contents, self.most_compared) for holder, _, contents in self._contents.values()
        )
        return result

    @cached_property
    def _counted_keys(self) -> list[tuple[_Table, list[Any]]]:
        """Each table, with the keys of the recorded entries that are compared."""
        counted = []
        for table in chain.from_iterable(self._tables.values()):
            keys = table.recorded.keys() & self.names if table.by_name else table.recorded
            counted.append((table, _without_bookkeeping(table.holder, keys)))
        return counted

    # The walk

    def _walk(self) -> None:
        while self._queue:
            value, path = self._queue.popleft()
            if type(value) not in _IMMUTABLE and type(value) not in weakref.ProxyTypes and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value, path)

    def _visit(self, value: Any, path: tuple[Any, ...]) -> None:
        if isinstance(value, nn.Parameter):
            return
        if isinstance(value, nn.Module):
            self._visit_module(value, path)
        elif isinstance(value, FunctionType):
            self._visit_function(value, path)
        elif isinstance(value, ModuleType):
            self._visit_namespace(value, path)
        elif isinstance(value, type):
            if self._enters(value.__module__):
                self._record_table(value, path, by_name=True)
                self._queue += ((base, path) for base in value.__bases__)
        elif isinstance(value, dict) and len(value) <= self.most_compared:
            self._record_table(value, path)
        elif isinstance(value, (Tensor, np.ndarray, *_SEQUENCES, dict)):
            self._record_contents(value, path)
        else:
            self._visit_object(value, path)

    def _visit_module(self, module: nn.Module, path: tuple[Any, ...]) -> None:
        if module in self._fence:
            self.fenced.add(module)
            return
        self._record_table(module, path)
        self._queue.append((type(module), path))
        self._queue += ((child, (*path, name)) for name, child in module.named_children())

    def _visit_function(self, function: FunctionType, path: tuple[Any, ...]) -> None:
        home = function.__globals__.get("__name__", "")
        if is_ours(function) or home.startswith(("gradloom.", "torch._")):
            return
        # Even a trusted library's function may be a decorator around the user's.
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self._queue += ((cell, (*path, name)) for name, cell in cells)
        self._queue += [(function.__defaults__, path), (function.__kwdefaults__, path)]
        if self._enters(home):
            self._record_table(function, path, by_name=True)
            self._record_code(function.__code__, function.__globals__, path)

    def _visit_namespace(self, namespace: ModuleType, path: tuple[Any, ...]) -> None:
        if package_of(namespace.__name__) != "gradloom":
            self._record_table(vars(namespace), path, by_name=True)
        if namespace is logging:  # `getLogger` reaches any logger by its name.
            loggers = {"root": logging.root, **logging.root.manager.loggerDict}
            self._queue += ((logger, (*path, name)) for name, logger in loggers.items())

    def _visit_object(self, value: Any, path: tuple[Any, ...]) -> None:
        kind: type = type(value)
        if isinstance(value, _WRAPPERS):
            self._record_contents(value, path)
        elif package_of(kind.__module__) == "gradloom" or _is_default_generator(value):
            return
        elif isinstance(value, _PICKLED):
            self._record_contents(value, path)
        elif kind is _LRU_CACHE:  # What it remembers, it would compute again.
            self._queue.append((value.__wrapped__, path))
        elif _is_opaque(kind) or is_cache(value):
            if hasattr(value, "__dict__"):
                self._tables[id(value)] = [_Table(value, _namespace(value), dict(vars(value)), path, by_name=True)]
        elif not hasattr(value, "__dict__"):
            self._queue.append((kind, path))
            self._record_contents(value, path)
        else:
            self._queue.append((kind, path))
            # Code that isn't entered may use any attribute of its own objects.
            self._record_table(value, path, by_name=self._by_name and self._enters(kind.__module__))

    def _enters(self, module_name: str | None) -> bool:
        """Return whether the walk follows the code of this Python module."""
        package = package_of(module_name)
        if package in ALWAYS_TRUSTED or package in sys.stdlib_module_names or _is_opaque_module(package):
            return False
        if package in TRUSTED_LIBRARIES and is_library(package):
            return False
        if self._libraries is not None and package not in self._libraries and is_library(package):
            return False
        self.packages.add(package)
        return True

    def _record_code(self, code: CodeType, scope: dict[str, Any], path: tuple[Any, ...]) -> None:
        if self._enters(scope.get("__name__")):
            for name in sorted(_names_in(code) - self.names):  # So that all ranks find the same paths.
                self.names.add(name)
                self._queue += self._waiting_for_name.pop(name, ())
            self._record_table(scope, path[:1], by_name=True)

    def _record_table(
        self, holder: Any, path: tuple[Any, ...], by_name: bool = False, skipped: Collection[str] = ()
    ) -> None:
        if id(holder) in self._tables:
            return
        lives = [holder if isinstance(holder, dict) else _namespace(holder)]
        if isinstance(holder, nn.Module):
            lives.append(torch_compat.tensor_tables(holder)[1])
        tables = self._tables[id(holder)] = [_Table(holder, live, _entries(live), path, by_name) for live in lives]
        entries = attributes_of(holder) if isinstance(holder, nn.Module) else tables[0].recorded
        for key, item in entries.items() if by_name else islice(reversed(entries.items()), self.most_entered):
            if type(item) in _IMMUTABLE or key in skipped:
                continue
            if by_name and key not in self.names:
                self._waiting_for_name.setdefault(key, []).append((item, (*path, key)))
            elif not is_ours(item):
                self._queue.append((item, (*path, key)))

    def _record_contents(self, holder: Any, path: tuple[Any, ...]) -> None:
        contents = _contents(holder, self.most_compared)
        if not isinstance(holder, (tuple, frozenset, *_WRAPPERS)):
            self._contents[id(holder)] = holder, path, contents
        self._queue += ((item, path) for item in contents[-self.most_entered :])


def _compare(table: _Table, counted_keys: Iterable[Any]) -> Iterator[Change]:
    now = _entries(table.live)
    for key in counted_keys:
        if now.get(key, MISSING) is not table.recorded[key]:
            yield Change(table.holder, key, (*table.path, key), table.recorded[key])
    if added := now.keys() - table.recorded.keys():
        for key in _without_bookkeeping(table.holder, added):
            # An import adds a module, and may add functions and classes to a namespace.
            if not isinstance(now[key], (ModuleType, FunctionType, type) if table.by_name else ModuleType):
                yield Change(table.holder, key, (*table.path, key), MISSING)


def _entries(table: dict[Any, Any]) -> dict[Any, Any]:
    """Copy a table, past the methods of a subclass of dict, which may load items lazily."""
    return dict(dict.items(table))


def _namespace(holder: Any) -> dict[str, Any]:
    """Return the dict of an object's attributes. For a class, `vars` gives only a view of that."""
    attributes = vars(holder)
    return attributes if isinstance(attributes, dict) else gc.get_referents(attributes)[0]


def _contents(holder: Any, limit: int) -> list[Any]:
    """Return values of which some differ after any change to a holder that has no named entries."""
    if isinstance(holder, Tensor):
        with torch_compat.no_torch_function():
            return [torch_compat.any_version(holder)]
    if isinstance(holder, (*_SEQUENCES, dict)):
        return [len(holder)] if len(holder) > limit else list(holder)
    if isinstance(holder, np.ndarray):
        return [holder.flat[:limit].tobytes()]
    if isinstance(holder, bytearray | array):
        return [bytes(holder[-limit:])]
    if isinstance(holder, torch.Generator):
        return [holder.get_state().numpy().tobytes()]
    if isinstance(holder, _PICKLED):
        with suppress(ValueError, NotImplementedError):  # It is closed, or it draws from the system.
            return [pickle.dumps(holder)]
    if isinstance(holder, ContextVar):
        return [holder.get(None)]
    if isinstance(holder, weakref.ref):
        return [holder()]
    if isinstance(holder, count):
        return [repr(holder).encode()]
    return gc.get_referents(holder)


def _has_contents(holder: Any, recorded: list[Any], limit: int) -> bool:
    now = _contents(holder, limit)
    return len(now) == len(recorded) and all(map(_is_same, recorded, now))


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (int, bytes) and old == new)


def _without_bookkeeping(holder: Any, keys: Iterable[Any]) -> list[Any]:
    if isinstance(holder, nn.Module):
        own = (key for key in keys if key not in _OF_EVERY_MODULE and key != CAPTURING_ATTRIBUTE)
        return [key for key in own if not key.startswith("_gradloom")]
    # Our attention changes this in a config for each call.
    return [key for key in keys if key != "_attn_implementation_internal"]


def _is_default_generator(value: Any) -> bool:
    """Whoever takes a snapshot looks after these generators itself."""
    if not isinstance(value, _PICKLED):
        return False
    defaults = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]
    return any(value is generator for generator in (*defaults, *torch.cuda.default_generators))


@cache
def _is_opaque(kind: type) -> bool:
    return issubclass(kind, io.IOBase) or any(_is_opaque_module(base.__module__) for base in kind.__mro__)


def _is_opaque_module(name: str | None) -> bool:
    """A project may have a module of its own with the name of a library, such as `datasets.py`."""
    package = package_of(name)
    return f"{name}.".startswith(OPAQUE_OBJECTS) and (package in ALWAYS_TRUSTED or is_library(package))


@cache
def _names_in(code: CodeType) -> frozenset[str]:
    """Return the attributes and globals that code may use, also through `getattr`."""
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    texts = (constant for constant in code.co_consts if isinstance(constant, str))
    return frozenset(code.co_names).union(texts, *inner)
