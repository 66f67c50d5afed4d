"""Walking nested containers, such as batches and modules' outputs, and walking autograd's graph."""

import copy
import dataclasses
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from gradloom.core import torch_compat


def map_leaves(value: Any, fn: Callable[[Any], Any]) -> Any:
    """Apply `fn` to each value that isn't a container. Containers keep their types, and unchanged ones aren't
    copied."""
    if isinstance(value, Mapping):
        changed = {key: new for key, old in value.items() if (new := map_leaves(old, fn)) is not old}
        if not changed:
            return value
        result = copy.copy(value) if isinstance(value, MutableMapping) else dict(value)
        for key, new in changed.items():
            result[key] = new
        return result
    if isinstance(value, list | tuple):
        items = [map_leaves(item, fn) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else type(value)(items)
    if (fields := members(value)) is not None:
        if (mapped := map_leaves(fields, fn)) is fields:
            return value
        clone = copy.copy(value)
        for name, new in mapped.items():
            object.__setattr__(clone, name, new)
        return clone
    return fn(value)


def map_tensors(value: Any, fn: Callable[[Tensor], Any]) -> Any:
    return map_leaves(value, lambda leaf: fn(leaf) if isinstance(leaf, Tensor) else leaf)


def members(value: Any) -> dict[Any, Any] | None:
    """Return a container's items by key, index or field name. Return None for anything else."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def tensors_by_path(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    else:
        for key, item in (members(value) or {}).items():
            yield from tensors_by_path(item, (*path, key))


def tensors_in(value: Any) -> list[Tensor]:
    return [tensor for _, tensor in tensors_by_path(value)]


def autograd_nodes(roots: Iterable[Tensor]) -> Iterator[Node]:
    """Yield each node that a backward from `roots` would reach, breadth first."""
    nodes = list(dict.fromkeys(root.grad_fn for root in roots if root.grad_fn is not None))
    seen = set(nodes)
    for node in nodes:
        yield node
        for source, _ in node.next_functions:
            if source is not None and source not in seen:
                seen.add(source)
                nodes.append(source)


def stray_use(loss: Tensor, names: Mapping[int, str], functions: Container[Any]) -> str | None:
    """Name a parameter that reaches `loss` other than through these autograd `functions`. `names` are by id."""
    for node in autograd_nodes([loss]):
        for source, _ in node.next_functions:
            name = names.get(id(getattr(source, "variable", None)))
            if name and torch_compat.node_function(node) not in functions:
                return name
    return None
