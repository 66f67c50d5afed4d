"""Running the experts that this rank holds on the rows that it has."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradloom.core import compiler_compat
from gradloom.grads.grouped import Grouped, Groups
from gradloom.grads.ledger import cast
from gradloom.grads.rows import Copies
from gradloom.model.experts import projections


class Work(NamedTuple):
    """The pairs of a row and an expert, sorted by expert."""

    pairs: Tensor
    """Each one's place in the flattened [rows, k] choices."""
    experts: Tensor
    rows: Copies
    groups: Groups

    @classmethod
    def of(cls, index: Tensor, count: int, sizes: Sequence[int] | None = None) -> "Work":
        """`index` chooses among `count` experts. With their `sizes` it may also hold `count`, for none."""
        experts, pairs = index.flatten().sort(stable=True)
        if sizes is not None:
            experts, pairs = experts[: sum(sizes)], pairs[: sum(sizes)]
        numbers = torch.arange(count, device=index.device, dtype=index.dtype)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        return cls(pairs, experts, Copies.of(pairs // index.shape[1], len(index)), Groups(ends, sizes))


def activation(experts: Any, inner: Tensor, bias: Tensor | None, weights: Tensor | None) -> Tensor:
    inner = inner if bias is None else inner + cast(bias, inner.dtype)
    active = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
    return cast(active if weights is None else active * weights, inner.dtype)


class LocalExperts:
    """`first` is the number that this rank's first expert has in the whole layer."""

    def __init__(self, experts: Any, grouped: Grouped, first: int, compiling: Callable[[], bool]) -> None:
        self._experts, self._grouped, self._first, self._compiling = experts, grouped, first, compiling
        self._compiled: Any = None

    def __call__(self, x: Tensor, weights: Tensor, work: Work, may_compile: bool = True) -> Tensor:
        """For each row, the weighted sum of its experts' results."""
        experts, grouped, (up, down) = self._experts, self._grouped, projections(self._experts)
        normed = getattr(experts, "has_post_expert_norm", False)
        weights = weights.reshape(-1, 1).index_select(0, work.pairs)
        inner = grouped.linear(x, getattr(experts, up), work.groups, work.rows)
        # Weighted ahead of the second GEMM, whose much wider result backward then doesn't need.
        # The compiler would make a graph of its own for no row, and for one.
        activate = self._compiled_activation if may_compile and len(inner) > 1 and self._compiling() else activation
        active = activate(experts, inner, self._bias(up, work), None if normed else weights)
        out = grouped.linear(active, getattr(experts, down), work.groups)
        if (bias := self._bias(down, work)) is not None:
            out = out + cast(bias if normed else bias * weights, out.dtype)
        if normed:
            out = cast(experts._apply_post_expert_norm(out, work.experts + self._first) * weights, out.dtype)
        return work.rows.collect(out)

    def _bias(self, projection: str, work: Work) -> Tensor | None:
        if not self._experts.has_bias:
            return None
        return self._grouped.biases(getattr(self._experts, f"{projection}_bias"), work.experts)

    def _compiled_activation(self, experts: Any, *tensors: Tensor | None) -> Tensor:
        if self._compiled is None:
            self._compiled = torch.compile(activation)
        for tensor in (tensor for tensor in tensors if tensor is not None):
            compiler_compat.mark_dynamic(tensor, 0)
        return self._compiled(experts, *tensors)
