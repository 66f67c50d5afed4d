"""The hooks through which an axis of parallelism takes part in a step, besides running its layers."""

from typing import Any

from torch import Tensor


class AxisRuntime:
    def before_step(self) -> None:
        """Raise for any fault that the device has found since the last step."""

    def before_backward(self, loss: Tensor) -> None:
        """Raise if backward from `loss` would give a wrong gradient."""

    def after_passes(self) -> None:
        """The engine calls this after the last micro-batch of a step or an evaluation."""

    def after_reductions(self) -> None:
        """Reduce the gradients that are still partial along this axis."""

    def before_update(self) -> None:
        """The engine calls this once in a step, before its first optimizer updates the weights."""

    def before_evaluation(self) -> None:
        """The engine calls this at the start of `engine.evaluate`."""

    def graph_blocker(self) -> str | None:
        """Return the reason why a CUDA graph can't capture this model, or None if it can."""
        return None

    def check_same(self, name: str, value: Any) -> None:
        """If this axis's ranks read the same samples, raise unless they hold the same tensors in `value`."""
