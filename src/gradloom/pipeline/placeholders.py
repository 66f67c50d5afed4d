"""A module's result with placeholders for its tensors, which is how one stage describes it to another."""

import copy
from collections import UserDict
from collections.abc import Callable
from enum import Enum
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradloom.core.errors import GradloomError
from gradloom.core.trees import map_leaves
from gradloom.model.layers import is_cache

Arguments = dict[int | str, Any]
"""A call's arguments, by position or keyword."""

_PLAIN = (type(None), bool, int, float, str, torch.dtype)
_OTHER_VALUES = (complex, bytes, Enum, Number, range, slice, np.generic, np.ndarray, torch.device)
_WHAT_PASSES = "Under pp, only tensors and plain values pass between stages, in tuples, lists, dicts and dataclasses."


class TensorPlaceholder:
    """This is no tuple or dataclass, since a walk over containers must take it for a leaf."""

    __slots__ = ("dtype", "index", "shape")

    def __init__(self, index: int, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        """`index` counts the tensors of one result."""
        self.index = index
        self.shape = shape
        self.dtype = dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorPlaceholder, (self.index, self.shape, self.dtype)


class _ObjectPlaceholder:
    """Stands for an object that can't be sent, such as a cache, and raises if it is used."""

    def __init__(self, key: int | str | None) -> None:
        """If the object was one of the call's arguments, `key` says which. The next stage then has its own."""
        self.key = key

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_", "is_")) or name == "key":
            raise AttributeError(name)
        raise GradloomError(
            f"The model asks for .{name} of an object from a module on an earlier stage. {_WHAT_PASSES}"
        )

    def _refuse(self, *_: object) -> Any:
        raise GradloomError(f"The model uses an object from a module on an earlier stage. {_WHAT_PASSES}")

    __bool__ = __eq__ = __call__ = __iter__ = __len__ = __getitem__ = _refuse
    __hash__ = object.__hash__


def by_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    return {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]


class Additions:
    """The entries that a call adds to dicts among its arguments, as Gemma 4's blocks do with shared keys and values.
    They count as part of its result."""

    def __init__(self, arguments: Arguments) -> None:
        self._dicts = {key: value for key, value in arguments.items() if isinstance(value, dict | UserDict)}
        self.entries: dict[int | str, dict[Any, Any]] = {}

    def taken_from(self, call: Callable[[], Any]) -> Any:
        """Make the call, and take the new entries out again, so that it leaves its arguments as they were."""
        before = {key: set(table) for key, table in self._dicts.items()}
        result = call()
        for key, table in self._dicts.items():
            if added := [name for name in table if name not in before[key] and _is_plain(name)]:
                self.entries[key] = {name: table.pop(name) for name in added}
        return result

    def put_back(self, entries: dict[int | str, dict[Any, Any]]) -> None:
        for key, added in entries.items():
            self._dicts[key].update(added)


def flatten(
    result: Any, arguments: Arguments, device: torch.device | None = None, returned_by: str | None = None
) -> tuple[Any, list[Tensor]]:
    """Return a result with placeholders, and the tensors that they stand for.

    Args:
        device: The stages' device. If that is a GPU, tensors on the CPU count as plain values.
        returned_by: The name of the module that has returned it. Such a result is sure to be used, so an object in it
            that can't be sent is refused at once.
    """
    tensors: list[Tensor] = []
    on_gpu = device is not None and device.type != "cpu"

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            if on_gpu and leaf.is_cpu and not leaf.requires_grad:
                return leaf
            tensors.append(leaf)
            return TensorPlaceholder(len(tensors) - 1, tuple(leaf.shape), leaf.dtype)
        if _is_plain(leaf):
            return leaf
        key = next((key for key, value in arguments.items() if value is leaf), None)
        if key is None and returned_by is not None and not is_cache(leaf):
            raise GradloomError(f"{returned_by} returns an object of the class {type(leaf).__name__}. {_WHAT_PASSES}")
        return _ObjectPlaceholder(key)

    return _own_copy(map_leaves(result, describe)), tensors


def unflatten(structure: Any, arguments: Arguments, make_tensor: Callable[[TensorPlaceholder], Tensor]) -> Any:
    """Undo `flatten`, with this stage's `arguments` of the same call."""

    def restore(leaf: Any) -> Any:
        if isinstance(leaf, _ObjectPlaceholder):
            return leaf if leaf.key is None else arguments[leaf.key]
        return make_tensor(leaf) if isinstance(leaf, TensorPlaceholder) else leaf

    return map_leaves(_own_copy(structure), restore)


def _is_plain(value: Any) -> bool:
    if isinstance(value, set | frozenset):
        return all(map(_is_plain, value))
    return isinstance(value, _PLAIN + _OTHER_VALUES)


def _own_copy(structure: Any) -> Any:
    """The model may go on to change a list that a module has returned, and each chunk does that for itself."""
    return structure if isinstance(structure, TensorPlaceholder) else copy.deepcopy(structure)
