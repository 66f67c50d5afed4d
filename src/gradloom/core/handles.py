"""Handles, by which compiled code refers to Python objects.

A handle is a CPU tensor that holds a key, and so is an input of the graph and not a constant in it. One graph then
serves all blocks, and an opaque op looks up its own block's object when it runs.
"""

from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_keys = count()
# The references are weak, since each object belongs to its model and is freed with it.
_objects: WeakValueDictionary[int, Any] = WeakValueDictionary()


def new_handle(target: object) -> Tensor:
    key = next(_keys)
    _objects[key] = target
    return torch.tensor(key, device="cpu")


def from_handle(handle: Tensor) -> Any:
    # `item()` would go through the dispatcher, and count as a read of the device under its modes.
    return _objects[handle.tolist()]  # type: ignore[index]
