"""The hooks through which an axis of parallelism takes part in a step, besides running its layers."""

from typing import Any

from torch import Tensor, nn

AS_COMPUTED = "as computed"
"""The sharding of an activation from inside a block, which the next stage's blocks use as this stage's would."""


class AxisRuntime:
    """Each default is right for an axis that shards no activation. So an instance of this class stands for none."""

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

    def has_replicated_input(self, layer: nn.Module) -> bool:
        """Return whether this axis has several ranks that are sure to give the layer the same input."""
        return False

    # An activation that goes to another device takes its `sharding_of` with it.

    def sharding_of(self, activation: Tensor) -> Any:
        """Return a picklable description of how this axis shards an activation, or None if it doesn't."""
        return None

    def on_send(self, root: Tensor, sharding: Any) -> None:
        """Note that backward will start from `root`, in the place of an activation that has been sent."""

    def on_receive(self, activation: Tensor, sharding: Any) -> None:
        """Note that forward goes on from an activation that another device has computed."""
