"""Copying rows in another order, some several times, and the transpose of that: summing each row's copies."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gradloom.core import torch_compat


class Copies(NamedTuple):
    """Says which rows are copied where.

    Neither direction scatters, so sums are in fp32 and in a fixed order, and nothing reads the device.
    """

    source: Tensor
    """The row of each copy."""
    by_source: Tensor
    """The indices of the copies, sorted by their rows."""
    starts: Tensor
    """For each row, where its copies start in `by_source`."""

    @classmethod
    def of(cls, source: Tensor, rows: int) -> "Copies":
        ordered, by_source = source.sort(stable=True)
        return cls(source, by_source, torch.searchsorted(ordered, torch.arange(rows, device=source.device)))

    def spread(self, rows: Tensor) -> Tensor:
        return _spread(rows, self)

    def collect(self, copies: Tensor) -> Tensor:
        return _collect(copies, self)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, copies: Copies) -> Tensor:
        ctx.copies = copies
        return rows.index_select(0, copies.source)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.copies.collect(grad), None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, copies: Copies) -> Tensor:
        ctx.copies = copies
        if not len(values):
            return values.new_zeros(len(copies.starts), values.shape[1])
        return F.embedding_bag(copies.by_source, values.detach().contiguous(), copies.starts, mode="sum")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.copies.spread(grad), None


_spread = torch_compat.lean_apply(_Spread)
_collect = torch_compat.lean_apply(_Collect)
