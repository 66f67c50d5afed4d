"""The linear primitive for MoE experts, whose matrices lie in one parameter of shape [experts, ., .].

The rows are sorted by expert, and each group of rows is multiplied by its own matrix. `GroupedGemm` does that as a
`Gemm`, so experts share the autograd function of every other linear layer, and with it the route into the sinks.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gradloom.core import compiler_compat, torch_compat
from gradloom.core.fast_paths import FastPaths
from gradloom.grads.ledger import CLOSED, Sink, cast, gradient_sink, matmul_into
from gradloom.grads.linear import EagerLinear, Gemm
from gradloom.grads.packed import PackedWeight, decode
from gradloom.kernels import grouped_wgrad


def start_reading(numbers: Tensor) -> Callable[[], list[int]]:
    """Starts to copy numbers to the host. The function that it returns waits for that copy, and for no later work."""
    if not numbers.is_cuda:
        return numbers.tolist
    on_host = numbers.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(numbers.device).record_event()

    def read() -> list[int]:
        copied.synchronize()
        return on_host.tolist()

    return read


class Copies(NamedTuple):
    """Copies rows in another order, some of them several times. The transpose of that sums each row's copies.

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

    def permute(self, rows: Tensor) -> Tensor:
        return _permute(rows, self)

    def unpermute(self, copies: Tensor) -> Tensor:
        return _unpermute(copies, self)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, copies: Copies) -> Tensor:
        ctx.copies = copies
        return rows.index_select(0, copies.source)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.copies.unpermute(grad), None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, copies: Copies) -> Tensor:
        ctx.copies = copies
        if not len(values):
            return values.new_zeros(len(copies.starts), values.shape[1])
        return F.embedding_bag(copies.by_source, values.detach().contiguous(), copies.starts, mode="sum")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.copies.permute(grad), None


_permute = torch_compat.lean_apply(_Permute)
_unpermute = torch_compat.lean_apply(_Unpermute)


class Groups:
    """How many consecutive rows each matrix gets. `ends` is their running sum, as int32 on the rows' device."""

    def __init__(self, ends: Tensor, sizes: Sequence[int] | None = None) -> None:
        self.ends = ends
        self._sizes = sizes
        self._read: Callable[[], list[int]] | None = None

    @property
    def known(self) -> bool:
        """Whether the host has the sizes."""
        return self._sizes is not None

    def start_reading(self) -> None:
        if not self.known and self._read is None:
            self._read = start_reading(self.ends)

    def sizes(self, rows: int) -> Sequence[int]:
        """Returns the groups' sizes, for which the host may have to wait."""
        if self._sizes is None:
            read = self._read or self.ends.tolist
            ends = [0, *read()[:-1], rows]
            self._sizes = [end - start for start, end in pairwise(ends)]
        return self._sizes


class Grouped(NamedTuple):
    """The settings with which one module's experts are multiplied."""

    fast: FastPaths
    transposed: bool
    """Whether each matrix is [inputs, outputs]."""
    fused: bool
    """Whether weight gradients go straight into the sinks."""

    def linear(self, x: Tensor, weight: Tensor, groups: Groups, copies: Copies | None = None) -> Tensor:
        """With `copies`, the rows are those copies of `x`. They are made again in backward, instead of being kept."""
        if isinstance(weight, PackedWeight):
            packed = _PackedGroupedGemm(self, groups, copies, weight, x.dtype)
            return _linear(x, None, _ExpertLayer(packed, self.transposed, ()), weight.param)[0]
        gemm = GroupedGemm(self, groups, copies)
        if torch.is_grad_enabled() and weight.requires_grad and gemm.wgrad_method(x, weight) == "loop":
            returns_product = self.sink_of(weight) is CLOSED
            if not (returns_product and _has_native_kernel(x, weight)):
                groups.start_reading()
        return _linear(x, None, _ExpertLayer(gemm, self.transposed, ()), weight)[0]

    def biases(self, bias: Tensor, experts: Tensor) -> Tensor:
        """Returns `bias[experts]`."""
        return _biases(bias, experts, self.sink_of(bias))

    def sink_of(self, weight: Tensor) -> Sink:
        return gradient_sink(weight) if self.fused else CLOSED


class GroupedGemm(Gemm):
    """The three GEMMs of one call of experts. Its `matrix` is [experts, outputs, inputs]."""

    def __init__(self, settings: Grouped, groups: Groups, copies: Copies | None = None) -> None:
        self._settings = settings
        self._groups = groups
        self._copies = copies

    def sink_of(self, weight: Tensor) -> Sink:
        return self._settings.sink_of(weight)

    def matrix(self, weights: Sequence[Tensor], transposed: bool, dtype: torch.dtype | None = None) -> Tensor:
        return weights[0].mT if transposed else weights[0]

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        assert bias is None and out is None
        return self._matmul(self._copies.permute(x) if self._copies else x, weight.mT)

    def dgrad(self, dy: Tensor, weight: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
        assert out is None
        dx = self._matmul(dy, weight)
        return self._copies.unpermute(dx) if self._copies else dx

    def _matmul(self, rows: Tensor, matrices: Tensor) -> Tensor:
        matrices = cast(matrices, rows.dtype)
        if torch.is_grad_enabled():  # For a second derivative.
            parts = rows.split(list(self._groups.sizes(len(rows))))
            return torch.cat([part @ matrix for part, matrix in zip(parts, matrices, strict=True)])
        sizes = [] if _has_native_kernel(rows, matrices) else list(self._groups.sizes(len(rows)))
        return grouped_matmul(rows.contiguous(), matrices, self._groups.ends, sizes)

    def for_wgrad(self, dy: Tensor, x: Tensor, transposed: bool) -> tuple[Gemm, Tensor, Tensor]:
        return super().for_wgrad(dy.contiguous(), self._copies.permute(x) if self._copies else x, transposed)

    def wgrad_method(self, rows: Tensor, weight: Tensor) -> Literal["kernel", "torch", "loop"]:
        """Chooses among our Triton kernel, torch's grouped GEMM, and one GEMM for each expert."""
        fast = self._settings.fast
        if fast.layer_kernels and grouped_wgrad.takes(rows.dtype):
            return "kernel"
        in_graph = rows.is_cuda and (fast.cuda_graph or torch.cuda.is_current_stream_capturing())
        # torch's own can neither add nor give fp32, but it is all that a CUDA graph can hold.
        return "torch" if in_graph and not self._groups.known and _has_native_kernel(rows, weight) else "loop"

    def wgrad(self, out: Tensor, overwrite: bool, a: Tensor, b: Tensor) -> None:
        """Multiplies each group's columns of `a` by its rows of `b`, into its matrix of `out`."""
        ends = self._groups.ends
        method = self.wgrad_method(b, out)
        if method == "kernel" and out.dtype == torch.float32:
            grouped_wgrad.add(out, overwrite, a.t(), b, ends)
        elif method == "torch":
            products = self._native_products(a, b)
            if overwrite:
                out.copy_(products)
            else:
                out.add_(products)
        else:
            for matrix, (left, right) in zip(out, self._by_group(a, b), strict=True):
                matmul_into(matrix, overwrite, left, right)

    def product(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        if torch.is_grad_enabled():  # For a second derivative.
            return torch.stack([left @ right for left, right in self._by_group(a, b)])
        out = a.new_empty(len(self._groups.ends), len(a), b.shape[1])
        if _has_native_kernel(b, out):
            return self._native_products(a, b)
        self.wgrad(out, True, a, b)
        return out

    def _native_products(self, a: Tensor, b: Tensor) -> Tensor:
        ends = self._groups.ends
        # On Blackwell, torch's kernel leaves garbage as the matrix of a group that has no rows.
        is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
        return torch_compat.grouped_mm(a, b, ends).masked_fill_(is_empty[:, None, None], 0)

    def _by_group(self, a: Tensor, b: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        sizes = list(self._groups.sizes(len(b)))
        return zip(a.split(sizes, dim=1), b.split(sizes), strict=True)


class _PackedGroupedGemm(GroupedGemm):
    """Takes the bytes of experts that stay quantised, and decodes them for each GEMM."""

    def __init__(
        self, settings: Grouped, groups: Groups, copies: Copies | None, weight: PackedWeight, dtype: torch.dtype
    ) -> None:
        super().__init__(settings, groups, copies)
        self._weight = weight
        self._dtype = dtype

    def matrix(self, weights: Sequence[Tensor], transposed: bool, dtype: torch.dtype | None = None) -> Tensor:
        values = decode(weights[0], self._weight.decoder.register(), dtype or self._dtype)
        return values if self._weight.packing.transposed == transposed else values.mT


class _ExpertLayer(NamedTuple):
    """The fields of a `Fused` that `EagerLinear` reads."""

    gemm: Gemm
    transposed: bool
    heights: Sequence[int]


@cache
def _has_grouped_kernel(device: torch.device) -> bool:
    return torch_compat.nvidia_capability(device)[0] in (9, 10)


def _has_native_kernel(rows: Tensor, weight: Tensor) -> bool:
    aligned = not (weight.shape[1] % 8 or weight.shape[2] % 8)
    return rows.dtype == torch.bfloat16 and aligned and len(rows) > 0 and _has_grouped_kernel(rows.device)


@compiler_compat.opaque_op("grouped_matmul")
def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor, sizes: list[int]) -> Tensor:
    """With `sizes`, runs one GEMM for each group. Without them, runs torch's grouped kernel."""
    if not sizes:
        return torch_compat.grouped_mm(rows, matrices, ends)
    out = rows.new_empty(len(rows), matrices.shape[2])
    for i, (part, result) in enumerate(zip(rows.split(sizes), out.split(sizes), strict=True)):
        if sizes[i]:
            torch.mm(part, matrices[i], out=result)
    return out


torch.library.register_fake(grouped_matmul, lambda rows, matrices, *_: rows.new_empty(len(rows), matrices.shape[2]))


class _ExpertLinear(EagerLinear):
    """A class of its own, by which a check of the autograd graph can tell the experts' own use of their weights."""


class _Biases(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bias: Tensor, experts: Tensor, sink: Sink) -> Tensor:
        ctx.experts = experts
        ctx.sink = sink
        ctx.shape = bias.shape
        return bias.index_select(0, experts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        if ctx.sink.open:
            ctx.sink.add_rows(ctx.experts, grad)
            return None, None, None
        wide = cast(grad, torch.promote_types(grad.dtype, torch.float32))
        return wide.new_zeros(ctx.shape).index_add(0, ctx.experts, wide), None, None


_linear = torch_compat.lean_apply(_ExpertLinear)
_biases = torch_compat.lean_apply(_Biases)
TAKE_EXPERTS_WEIGHTS = (_ExpertLinear, _Biases)
