"""The linear primitive for experts: each run of rows meets a matrix of its own, and all lie in one parameter."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradloom.core import compiler_compat, torch_compat
from gradloom.core.fast_paths import FastPaths
from gradloom.grads.ledger import CLOSED, Sink, cast, gradient_sink, matmul_into
from gradloom.grads.linear import send_gradient
from gradloom.grads.rows import Copies
from gradloom.kernels import grouped_wgrad


def start_reading(numbers: Tensor) -> Callable[[], list[int]]:
    """Returns a function that waits for the work that is queued now, and no later work, and gives them."""
    if not numbers.is_cuda:
        return numbers.tolist
    on_host, copied = numbers.to("cpu", non_blocking=True), torch.cuda.current_stream(numbers.device).record_event()

    def read() -> list[int]:
        copied.synchronize()
        return on_host.tolist()

    return read


class Groups:
    """How many consecutive rows each matrix gets. `ends` is their running sum, as int32 on the rows' device."""

    def __init__(self, ends: Tensor, sizes: Sequence[int] | None = None) -> None:
        self.ends, self._sizes = ends, sizes
        self._read: Callable[[], list[int]] | None = None

    @property
    def known(self) -> bool:
        """Whether the host has the sizes."""
        return self._sizes is not None

    def start_reading(self) -> None:
        if not self.known and self._read is None:
            self._read = start_reading(self.ends)

    def sizes(self, rows: int) -> Sequence[int]:
        if self._sizes is None:
            ends = [0, *(self._read or self.ends.tolist)()[:-1], rows]
            self._sizes = [end - start for start, end in pairwise(ends)]
        return self._sizes


class Grouped(NamedTuple):
    """How one module's experts are multiplied."""

    fast: FastPaths
    transposed: bool
    """Whether each matrix is [inputs, outputs]."""
    fused: bool

    def linear(self, x: Tensor, weight: Tensor, groups: Groups, copies: Copies | None = None) -> Tensor:
        """With `copies`, the rows are those copies of `x`. They are made again in backward, instead of being kept."""
        if torch.is_grad_enabled() and weight.requires_grad and self._wgrad_way(x, weight, groups) == "each":
            groups.start_reading()
        return _linear(x, weight, self, groups, copies)

    def biases(self, bias: Tensor, experts: Tensor) -> Tensor:
        """`bias[experts]`."""
        return _biases(bias, experts, self.sink(bias))

    def sink(self, weight: Tensor) -> Sink:
        return gradient_sink(weight) if self.fused else CLOSED

    def _wgrad_way(self, rows: Tensor, weight: Tensor, groups: Groups) -> str:
        if self.fast.layer_kernels and grouped_wgrad.takes(rows.dtype):
            return "kernel"
        in_graph = rows.is_cuda and (self.fast.cuda_graph or torch.cuda.is_current_stream_capturing())
        # torch's own can neither add nor give fp32, but it is all that a graph can hold.
        return "torch" if in_graph and not groups.known and _is_native(rows, weight) else "each"

    def wgrad(self, out: Tensor, overwrite: bool, a: Tensor, b: Tensor, groups: Groups) -> None:
        """For each group's rows, `a.T @ b` into its matrix of `out`."""
        way = self._wgrad_way(a, out, groups)
        if way == "kernel" and out.dtype == torch.float32:
            grouped_wgrad.add(out, overwrite, a, b, groups.ends)
        elif way == "torch":
            # On Blackwell, torch's kernel leaves garbage as the matrix of a group that has no rows.
            is_empty = groups.ends.diff(prepend=groups.ends.new_zeros(1)) == 0
            products = torch_compat.grouped_mm(a.t(), b, groups.ends).masked_fill_(is_empty[:, None, None], 0)
            (out.copy_ if overwrite else out.add_)(products)
        else:
            sizes = list(groups.sizes(len(a)))
            for matrix, left, right in zip(out, a.t().split(sizes, dim=1), b.split(sizes), strict=True):
                matmul_into(matrix, overwrite, left, right)


@cache
def _has_grouped_kernel(device: torch.device) -> bool:
    return torch_compat.nvidia_capability(device)[0] in (9, 10)


def _is_native(rows: Tensor, weight: Tensor) -> bool:
    aligned = not (weight.shape[1] % 8 or weight.shape[2] % 8)
    return rows.dtype == torch.bfloat16 and aligned and len(rows) > 0 and _has_grouped_kernel(rows.device)


@compiler_compat.opaque_op("grouped_matmul")
def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor, sizes: list[int]) -> Tensor:
    if not sizes:
        return torch_compat.grouped_mm(rows, matrices, ends)
    out = rows.new_empty(len(rows), matrices.shape[2])
    for i, (part, result) in enumerate(zip(rows.split(sizes), out.split(sizes), strict=True)):
        if sizes[i]:
            torch.mm(part, matrices[i], out=result)
    return out


torch.library.register_fake(grouped_matmul, lambda rows, matrices, *_: rows.new_empty(len(rows), matrices.shape[2]))


def _matmul(rows: Tensor, weight: Tensor, transposed: bool, groups: Groups) -> Tensor:
    matrices = cast(weight if transposed else weight.transpose(1, 2), rows.dtype)
    if torch.is_grad_enabled():  # For a second derivative.
        parts = rows.split(list(groups.sizes(len(rows))))
        return torch.cat([part @ matrix for part, matrix in zip(parts, matrices, strict=True)])
    sizes = [] if _is_native(rows, weight) else list(groups.sizes(len(rows)))
    return grouped_matmul(rows.contiguous(), matrices, groups.ends, sizes)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, how: Grouped, groups: Groups, copies: Copies | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.how, ctx.groups, ctx.copies, ctx.sink = how, groups, copies, how.sink(weight)
        return _matmul(copies.spread(x) if copies else x, weight, how.transposed, groups)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), how, groups, copies, dx, dw = ctx.saved_tensors, ctx.how, ctx.groups, ctx.copies, None, None
        dy = dy.contiguous()
        if ctx.needs_input_grad[0]:
            dx = _matmul(dy, weight, not how.transposed, groups)
            dx = copies.collect(dx) if copies else dx
        if ctx.needs_input_grad[1]:
            rows = copies.spread(x) if copies else x
            a, b = (rows, dy) if how.transposed else (dy, rows)
            if ctx.sink.open:
                send_gradient(ctx.sink, partial(_write, how, ctx.sink, a, b, groups))
            elif torch.is_grad_enabled():
                sizes = list(groups.sizes(len(a)))
                dw = torch.stack([left.t() @ right for left, right in zip(a.split(sizes), b.split(sizes), strict=True)])
            else:
                how.wgrad(dw := a.new_empty(weight.shape), True, a, b, groups)
        return dx, dw, None, None, None


def _write(how: Grouped, sink: Sink, a: Tensor, b: Tensor, groups: Groups) -> None:
    how.wgrad(*sink.claim(), a, b, groups)


class _Biases(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bias: Tensor, experts: Tensor, sink: Sink) -> Tensor:
        ctx.experts, ctx.sink, ctx.shape = experts, sink, bias.shape
        return bias.index_select(0, experts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        if ctx.sink.open:
            ctx.sink.add_rows(ctx.experts, grad)
            return None, None, None
        wide = cast(grad, torch.promote_types(grad.dtype, torch.float32))
        return wide.new_zeros(ctx.shape).index_add(0, ctx.experts, wide), None, None


_linear, _biases = torch_compat.lean_apply(_Linear), torch_compat.lean_apply(_Biases)
TAKE_EXPERTS_WEIGHTS = (_Linear, _Biases)
