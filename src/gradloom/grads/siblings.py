"""Layers that read one input, such as q, k and v. One call computes all their outputs, and the others take theirs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.model.patches import is_ours


class Siblings:
    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self.layers = list(layers)
        self._source: Tensor | None = None
        self._outputs: list[Tensor | None] = []
        self._conditions: tuple[int, bool, bool] | None = None

    def may_share(self) -> bool:
        """Returns False if a layer has a pre-hook of the user's, which may change its weight before its own call."""
        for layer in self.layers:
            hooks = torch_compat.input_hooks(layer)
            if hooks and (torch.compiler.is_compiling() or not all(map(is_ours, hooks.values()))):
                return False
        return True

    def keep(self, source: Tensor, outputs: Sequence[Tensor]) -> None:
        self._source = source
        self._outputs = list(outputs)
        self._conditions = _conditions(source)

    def take(self, x: Tensor, index: int) -> Tensor | None:
        """Returns the layer's output, if it has been computed from this very input."""
        if self._source is not x or self._conditions != _conditions(x):
            return None
        out = self._outputs[index]
        self._outputs[index] = None
        if all(other is None for other in self._outputs):
            self.drop()
        return out

    def drop(self) -> None:
        self._source = None
        self._outputs = []
        self._conditions = None


def _conditions(x: Tensor) -> tuple[int, bool, bool]:
    """Returns what else a layer's output depends on."""
    # Traced code can branch on a shape, though not on the version counter itself.
    version = _version(x).shape[0] if torch.compiler.is_compiling() else torch_compat.any_version(x)
    return version, torch.is_grad_enabled(), torch.is_autocast_enabled(x.device.type)


@torch.library.custom_op("gradloom::version", mutates_args=())
def _version(x: Tensor) -> Tensor:
    return _as_shape(x)


@_version.register_fake
def _as_shape(x: Tensor) -> Tensor:
    return x.new_empty(torch_compat.any_version(x), 0, dtype=torch.uint8)
