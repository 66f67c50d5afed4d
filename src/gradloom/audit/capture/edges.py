"""Watching gradients on the edges that an autograd graph already has.

A node added to a module's input, as `register_full_backward_hook` does, regroups the sum of that input's gradients
and so changes the run's last bits. These hooks only read.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from gradloom.audit.dump.statistics import widened
from gradloom.core import torch_compat
from gradloom.core.trees import members

Receiver = Callable[[Tensor], None]


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and value.layout == torch.strided and not (value.is_nested or value.is_complex()):
        yield name, value
    for index, item in enumerate((members(value) or {}).values()):
        yield from named_tensors(item, f"{name}.{index}")


def watch_edge(edge: GradientEdge, receive: Receiver) -> None:
    """Report the total gradient that arrives at an edge."""
    index = edge.output_nr

    def hook(grads: Sequence[Tensor | None]) -> None:
        if (grad := grads[index]) is not None:
            receive(grad)

    edge.node.register_prehook(hook)


def watch_tensor(tensor: Tensor, receive: Receiver) -> None:
    """Report the gradient of a tensor's present value, even if it is later changed in place."""
    base = torch_compat.view_base(tensor)
    if base is None or base.grad_fn is None or base.dtype != tensor.dtype:
        watch_edge(get_gradient_edge(tensor), receive)
        return
    # An in-place change to a view, such as a linear's output, takes the view's node out of the graph and sends the
    # gradient to its base. `witness` shares the view's version counter, but not its memory.
    witness = tensor.detach()
    witness.data = tensor.new_empty(0)
    version = torch_compat.version(witness)
    base_stride = base.stride()
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()

    def from_view(grad: Tensor) -> None:
        if torch_compat.version(witness) == version:
            receive(grad)

    def from_base(grad: Tensor) -> None:
        if torch_compat.version(witness) != version:
            receive(grad.new_empty_strided(grad.shape, base_stride).copy_(grad).as_strided(*geometry))

    watch_edge(get_gradient_edge(tensor), from_view)
    watch_edge(get_gradient_edge(base), from_base)


def nodes_since(outputs: Iterable[Tensor], first: int, inputs: Container[Node | None]) -> list[Node]:
    """The nodes behind `outputs` that were made from sequence number `first` on: those of one module call.

    Each thread counts for itself, and a recompute runs in autograd's, so the walk also stops at the call's `inputs`.
    """
    nodes: dict[Node, None] = {}
    waiting = [output.grad_fn for output in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes and node not in inputs and torch_compat.node_time(node) >= first:
            nodes[node] = None
            waiting += [following for following, _ in node.next_functions]
    return list(nodes)


class Inflow:
    """The sum of what some nodes send along one edge: the gradient that a module gives to its input."""

    def __init__(self, nodes: Sequence[Node], edge: GradientEdge, receive: Receiver) -> None:
        self._receive = receive
        self._total: Tensor | None = None
        self._arrived = 0
        self.senders = 0
        for node in nodes:
            links = enumerate(node.next_functions)
            if slots := [slot for slot, (target, nr) in links if target is edge.node and nr == edge.output_nr]:
                self.senders += 1
                node.register_hook(self._hook(slots))

    def _hook(self, slots: list[int]) -> Callable[..., None]:
        def hook(sent: Sequence[Tensor | None], _received: Sequence[Tensor | None]) -> None:
            for grad in (sent[slot] for slot in slots):
                if grad is not None:
                    self._add(grad.detach())
            self._arrived += 1
            if self._arrived == self.senders:
                self.flush()

        return hook

    def _add(self, grad: Tensor) -> None:
        if self._total is not None:
            self._total = widened(self._total) + grad
        else:
            # Autograd may add to a gradient in place once it has been passed on.
            self._total = grad if self._arrived == self.senders - 1 else grad.clone()

    def flush(self) -> None:
        """Report the sum. Called from outside too, for a backward that ran only some of the senders."""
        total = self._total
        self._total = None
        self._arrived = 0
        if total is not None:
            self._receive(total)
