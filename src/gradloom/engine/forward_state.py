"""What a forward may change, kept so that it can be put back after a rehearsal."""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.packages import is_library, package_of
from gradloom.engine.recompute import restore_table
from gradloom.sharding.sharder import Sharder

_WEIGHT_BYTES_KEPT = 256 << 20
_CONTAINERS = (dict, defaultdict, OrderedDict, Counter, list, set, deque)
_TORCHS_OWN = frozenset(vars(nn.Module()))


def _is_users(attribute: str) -> bool:
    return attribute not in _TORCHS_OWN and not attribute.startswith("_gradloom")


def _items(container: Any) -> Iterable[Any]:
    return container.items() if isinstance(container, dict) else container


def _containers(roots: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """The mutable containers within reach of `roots`, among them the attributes of the user's own objects, and all the
    other values in those."""
    containers, others = [], []
    waiting, seen = list(roots), set()
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) in _CONTAINERS:
            containers.append(value)
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, tuple):
            waiting += value
        elif _is_users_object(value):
            waiting.append(vars(value))
        else:
            others.append(value)
    return containers, others


def _is_users_object(value: Any) -> bool:
    """Objects of a library may be shared with threads, or belong to the engine itself."""
    if isinstance(value, SimpleNamespace):
        return True
    if isinstance(value, nn.Module | Tensor) or callable(value) or not hasattr(value, "__dict__"):
        return False
    package = package_of(type(value).__module__)
    return package != "gradloom" and not is_library(package)


class State:
    """What a forward may change: random state, buffers, the modules' attributes and what those contain, and in a few
    models their weights."""

    def __init__(self, model: nn.Module, sharder: Sharder, device: torch.device) -> None:
        self._device = device
        self._random = random.getstate(), np.random.get_state()
        self._generators = self._generator_states()
        tables = [
            table for module in model.modules() for table in (vars(module), torch_compat.tensor_tables(module)[1])
        ]
        self._tables = [(table, dict(table)) for table in tables]
        own = (value for module in model.modules() for name, value in vars(module).items() if _is_users(name))
        containers, held = _containers(own)
        self._containers = [(container, list(_items(container))) for container in containers]
        values = [*(value for table in tables for value in table.values()), *held]
        tensors = {id(value): value for value in values if type(value) is Tensor}
        kept = [tensor for tensor in tensors.values() if not tensor.is_meta and not tensor.requires_grad]
        # Frozen weights come first: those that a forward updates, such as a codebook, take no gradient.
        room = _WEIGHT_BYTES_KEPT
        for bucket in sorted(sharder.buckets, key=lambda bucket: (bucket.trainable, bucket.weights.nbytes)):
            room -= bucket.full_weights.nbytes + bucket.masters.nbytes
            kept += [bucket.full_weights, bucket.masters] if room >= 0 else []
        self._values = [(tensor, tensor.clone()) for tensor in kept]

    def _generator_states(self) -> list[Tensor]:
        on_gpu = [torch.cuda.get_rng_state(self._device)] if self._device.type == "cuda" else []
        return [torch.get_rng_state(), *on_gpu]

    @property
    def drew(self) -> bool:
        """Whether torch has drawn random numbers since."""
        return not all(map(torch.equal, self._generator_states(), self._generators))

    def restore(self) -> None:
        random.setstate(self._random[0])
        np.random.set_state(self._random[1])
        torch.set_rng_state(self._generators[0])
        if self._device.type == "cuda":
            torch.cuda.set_rng_state(self._generators[1], self._device)
        for table, before in self._tables:
            restore_table(table, before)
        for container, items in self._containers:
            container.clear()
            if isinstance(container, dict):
                for key, item in items:
                    container[key] = item
            elif isinstance(container, set):
                container.update(items)
            else:
                container.extend(items)
        for tensor, value in self._values:
            # An expanded tensor can't be written to, so it hasn't been. `.data` keeps the version as it is.
            if tensor.shape == value.shape and 0 not in tensor.stride():
                tensor.data.copy_(value)
