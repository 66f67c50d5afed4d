"""A module's result without its values, as one stage describes it to another."""

import copy
import sys
from collections.abc import Callable
from enum import Enum
from numbers import Number
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from gradloom.core.errors import GradloomError
from gradloom.core.trees import map_leaves
from gradloom.model.layers import is_cache

_PLAIN = (type(None), bool, int, float, str, torch.dtype)
_VALUES = (complex, bytes, Enum, Number, range, slice, np.generic, np.ndarray, torch.device)
_PASSES = "Under pp, only tensors and plain values pass between stages, in tuples, lists, dicts and dataclasses."


class Form:
    """In place of a tensor. `place` numbers those of one result."""

    __slots__ = ("dtype", "place", "shape")

    def __init__(self, place: int, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.place, self.shape, self.dtype = place, shape, dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return Form, (self.place, self.shape, self.dtype)


class _Given:
    """In place of another object, such as a cache. If it was one of the call's arguments, `key` says which."""

    def __init__(self, key: int | str | None) -> None:
        self.key = key

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_", "is_")) or name == "key":
            raise AttributeError(name)
        raise GradloomError(f"The model asks for .{name} of an object from a module on an earlier stage. {_PASSES}")

    def _refuse(self, *_: object) -> Any:
        raise GradloomError(f"The model uses an object from a module on an earlier stage. {_PASSES}")

    __bool__ = __eq__ = __call__ = __iter__ = __len__ = __getitem__ = _refuse
    __hash__ = object.__hash__


class Splits(Protocol):
    """Tensor parallelism, which must know of each activation whether it has all tokens."""

    def split_of(self, tensor: Tensor) -> Any: ...
    def leaves(self, root: Tensor, split: Any) -> None: ...
    def arrived(self, tensor: Tensor, split: Any) -> None: ...


def arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int | str, Any]:
    return {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]


def take_apart(
    result: Any, given: dict[int | str, Any], device: torch.device | None = None, returned_by: str | None = None
) -> tuple[Any, list[Tensor]]:
    """With the `device` that the stages compute on, tensors beside it on the CPU are plain values.

    What is `returned_by` a module is sure to be used, so an object in it that can't travel is refused at once.
    """
    tensors: list[Tensor] = []

    def describe(leaf: Any) -> Any:
        if (
            isinstance(leaf, Tensor)
            and leaf.is_cpu
            and device is not None
            and device.type != "cpu"
            and not leaf.requires_grad
        ):
            return leaf
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
            return Form(len(tensors) - 1, tuple(leaf.shape), leaf.dtype)
        if _is_plain(leaf):
            return leaf
        key = next((key for key, value in given.items() if value is leaf), None)
        if key is None and returned_by is not None and not is_cache(leaf):
            raise GradloomError(f"{returned_by} returns an object of the class {type(leaf).__name__}. {_PASSES}")
        return _Given(key)

    return _unshared(map_leaves(result, describe)), tensors


def _is_plain(value: Any) -> bool:
    if isinstance(value, set | frozenset):
        return all(map(_is_plain, value))
    return isinstance(value, _PLAIN + _VALUES)


def _unshared(skeleton: Any) -> Any:
    """The model may go on to change a list that a module has returned, and each chunk does that for itself."""
    return skeleton if isinstance(skeleton, Form) else copy.deepcopy(skeleton)


def put_together(skeleton: Any, given: dict[int | str, Any], make: Callable[[Form], Tensor]) -> Any:
    def restore(leaf: Any) -> Any:
        if isinstance(leaf, _Given):
            return leaf if leaf.key is None else given[leaf.key]
        return make(leaf) if isinstance(leaf, Form) else leaf

    return map_leaves(_unshared(skeleton), restore)


def collected() -> dict[str, list[Any]]:
    """The lists in which transformers is collecting the blocks' hidden states, attentions or routers' logits."""
    collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    found = None if collector is None else collector.get()
    return {key: value for key, value in (found or {}).items() if isinstance(value, list)}
