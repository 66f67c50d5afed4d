"""What a kind of parallelism may do in a step, besides running its layers."""

from typing import Any

from torch import Tensor


class AxisRuntime:
    def before_step(self) -> None:
        """Raise for a fault that the device has found since the last."""

    def before_backward(self, loss: Tensor) -> None:
        """Raise if backward from here would give a wrong gradient."""

    def after_passes(self) -> None:
        """After a step's or an evaluation's last micro-batch."""

    def after_reductions(self) -> None:
        """Complete the gradients of which other ranks along this axis have a term."""

    def before_update(self) -> None:
        """Once in a step, when its first optimizer is about to update the weights."""

    def before_evaluation(self) -> None:
        """At the start of `engine.evaluate`."""

    def graph_blocker(self) -> str | None:
        """Why a CUDA graph can't capture this model, if it can't."""
        return None

    def check_same(self, name: str, value: Any) -> None:
        """If this axis's ranks read the same samples, raise unless they hold the same tensors in `value`."""
