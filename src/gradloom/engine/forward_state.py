"""What a forward may change, kept so that it can be put back after a trial step."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.transformers_compat import CAPTURING_ATTRIBUTE
from gradloom.engine.recompute import restore_table
from gradloom.model.patches import foreign_hooks
from gradloom.model.user_state import UserCode, UserData
from gradloom.sharding.sharder import Sharder

_BYTES_KEPT = 256 << 20
"""This limits the weights that are copied, and each tensor that user code can reach, which may be a full dataset."""


class ForwardState:
    """The random state, the buffers, the modules' attributes and what those contain, the state of hooks and of a loss
    function, and the weights, which the forward of a few models changes."""

    def __init__(self, model: nn.Module, sharder: Sharder, device: torch.device, loss_fn: Any = None) -> None:
        self._device = device
        self._random = random.getstate(), np.random.get_state()
        self._generators = self._generator_states()
        self._tables: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._data = UserData()
        self._code = UserCode()
        self._code.add(loss_fn)
        for module in model.modules():
            self._tables += [(table, dict(table)) for table in (vars(module), torch_compat.tensor_tables(module)[1])]
            self._data.add_module(module)
            for hook in foreign_hooks(module):
                self._code.add(hook)

        named = self._code.plain_tensors()
        self._too_large = [(x, torch_compat.any_version(x)) for x in named if x.nbytes > _BYTES_KEPT]
        kept = self._data.plain_tensors() + [x for x in named if x.nbytes <= _BYTES_KEPT]
        # Frozen weights come first: those that a forward updates, such as a codebook, take no gradient.
        room = _BYTES_KEPT
        for bucket in sorted(sharder.buckets, key=lambda bucket: (bucket.trainable, bucket.weights.nbytes)):
            room -= bucket.full_weights.nbytes + bucket.masters.nbytes
            if room >= 0:
                kept += [bucket.full_weights, bucket.masters]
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
            # Hooks stay. Without this note transformers would add them again, and collect each hidden state twice.
            if table.get(CAPTURING_ATTRIBUTE):
                before[CAPTURING_ATTRIBUTE] = True
            restore_table(table, before)
        self._data.restore_containers()
        self._code.restore_containers()
        for tensor, value in self._values:
            # An expanded tensor can't be written to, so it hasn't been. `.data` keeps the version as it is.
            if tensor.shape == value.shape and 0 not in tensor.stride():
                tensor.data.copy_(value)
        if any(torch_compat.any_version(tensor) != version for tensor, version in self._too_large):
            raise GradloomError(
                "The loss function or a hook changes a tensor that is too large to restore after a trial step. Make it "
                "a buffer of the model, or turn tuning off."
            )
