"""A module's result without its values, as one stage describes it to another."""

import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from gradloom.core.errors import GradloomError
from gradloom.core.trees import map_leaves, members

_PLAIN = (type(None), bool, int, float, str, torch.dtype)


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
        raise GradloomError(
            f"The model asks for .{name} of an object from a module on an earlier stage. Under pp, only tensors and "
            "plain values pass between stages, in tuples, lists, dicts and dataclasses."
        )


class Splits(Protocol):
    """Tensor parallelism, which must know of each activation whether it has all tokens."""

    def split_of(self, tensor: Tensor) -> Any: ...
    def leaves(self, root: Tensor, split: Any) -> None: ...
    def arrived(self, tensor: Tensor, split: Any) -> None: ...


def arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int | str, Any]:
    return {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]


def take_apart(
    result: Any, given: dict[int | str, Any], device: torch.device | None = None
) -> tuple[Any, list[Tensor]]:
    """With the `device` that the stages compute on, tensors beside it on the CPU are plain values."""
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
        return leaf if isinstance(leaf, _PLAIN) else _Given(next((k for k, v in given.items() if v is leaf), None))

    return map_leaves(result, describe), tensors


def put_together(skeleton: Any, given: dict[int | str, Any], make: Callable[[Form], Tensor]) -> Any:
    def restore(leaf: Any) -> Any:
        if isinstance(leaf, _Given):
            return leaf if leaf.key is None else given[leaf.key]
        return make(leaf) if isinstance(leaf, Form) else leaf

    return map_leaves(skeleton, restore)


def is_cache(value: Any) -> bool:
    return hasattr(type(value), "get_seq_length") and members(value) is None


def collected() -> dict[str, list[Any]]:
    """The lists in which transformers is collecting the blocks' hidden states, attentions or routers' logits."""
    collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    found = None if collector is None else collector.get()
    return {key: value for key, value in (found or {}).items() if isinstance(value, list)}
