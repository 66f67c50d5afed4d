"""What a forward may change, kept so that it can be put back after a rehearsal."""

import random
import sys
from collections import deque
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.packages import is_library, package_of
from gradloom.engine.recompute import restore_table
from gradloom.model.state import Snapshot
from gradloom.sharding.sharder import Sharder

_WEIGHT_BYTES_KEPT = 256 << 20


class _OwnData(Snapshot):
    """Only containers, tensors and the user's own objects. A library's objects may be shared with other threads."""

    most_entered = most_compared = sys.maxsize

    def _visit(self, value: Any, path: tuple[Any, ...]) -> None:
        is_data = isinstance(value, dict | list | tuple | set | deque | Tensor | SimpleNamespace)
        if is_data or not (callable(value) or is_library(package_of(type(value).__module__))):
            super()._visit(value, path)


class State:
    """What a forward may change: random state, buffers, the modules' attributes and what those contain, and in a few
    models their weights."""

    def __init__(self, model: nn.Module, sharder: Sharder, device: torch.device) -> None:
        self._device = device
        self._random = random.getstate(), np.random.get_state()
        self._generators = self._generator_states()
        self._tables: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._data = _OwnData()
        for module in model.modules():
            self._tables += [(table, dict(table)) for table in (vars(module), torch_compat.tensor_tables(module)[1])]
            self._data.add_module(module)
        kept = [x for x in self._data.tensors() if type(x) is Tensor and not x.is_meta and not x.requires_grad]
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
        for change in self._data.changes():
            if change.key is not None:
                change.write(change.old)
            elif isinstance(container := change.holder, list | set | deque):
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(change.old)
        for tensor, value in self._values:
            # An expanded tensor can't be written to, so it hasn't been. `.data` keeps the version as it is.
            if tensor.shape == value.shape and 0 not in tensor.stride():
                tensor.data.copy_(value)
