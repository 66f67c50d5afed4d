"""Which forward a recomputed layer repeats.

Checkpointing may run a layer again long after its call, when the model has had other inputs. But backward is then at a
node that was made in that call, and autograd numbers its nodes in the order of their making. So a log of what held up
to which number gives what held in the layer's own forward.
"""

from typing import Generic, TypeVar

from gradloom.core import torch_compat

T = TypeVar("T")


class ForwardLog(Generic[T]):
    """The values that something has had during forwards, such as the padding mask."""

    def __init__(self) -> None:
        self.entries: list[tuple[T, int]] = []
        """Each value, with the number of the first node that was made after it had ended."""
        self._backward: int | None = None
        self._node_time = 0

    def note(self, value: T) -> None:
        """Record that `value` has held since the last note. In backward this does nothing."""
        if torch_compat.graph_task_id() != -1:
            return
        self._end_backward()  # One that failed has not called this.
        if self.entries and self.entries[-1][0] is value:
            self.entries.pop()
        self.entries.append((value, torch_compat.autograd_clock()))

    def replace_all(self, value: T) -> None:
        """Free the values so far. `value` stands for them from now on."""
        self.entries = [(value, end) for _, end in self.entries[-1:]]

    def repeated(self, default: T) -> T:
        """Return the value in the forward that backward is recomputing, or `default` if the log has none."""
        if (node := torch_compat.running_node()) is None:
            return default
        if self._backward is None:
            self._backward = torch_compat.graph_task_id()
            torch_compat.after_backward(self._end_backward)
        # The nodes of a nested backward were made by a recomputation, so they belong to that one's forward.
        if self._backward == torch_compat.graph_task_id():
            self._node_time = torch_compat.node_time(node)
        return next((value for value, end in self.entries if self._node_time < end), default)

    def _end_backward(self) -> None:
        self._backward = None
