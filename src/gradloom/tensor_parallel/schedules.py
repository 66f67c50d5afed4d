"""The GEMMs and transfers of column and row layers, in the order that each overlap switch asks for.

Activations are matrices of tokens by features. A split one holds this rank's chunk of ceil(tokens / tp) tokens, and
the last chunks end in padding. No GEMM reads the padding, and its gradient is zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from gradloom.core.config import Overlap
from gradloom.core.fast_paths import FastPaths
from gradloom.core.ranges import named_range
from gradloom.grads.linear import Gemm
from gradloom.tensor_parallel.atomic import Atomic
from gradloom.tensor_parallel.cuts import ceil_div
from gradloom.tensor_parallel.links import Link

NO_OVERLAP = Overlap(split_ag=False, split_rs=False, bulk_dgrad=False, bulk_wgrad=False)


class Matrix(NamedTuple):
    """A weight of [outputs, inputs], with the GEMMs that take it."""

    gemm: Gemm
    values: Tensor

    @property
    def shape(self) -> Sequence[int]:
        return self.values.shape

    def forward(self, x: Tensor, out: Tensor) -> Tensor:
        return self.gemm.forward(x, self.values, out=out)

    def dgrad(self, dy: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
        return self.gemm.dgrad(dy, self.values, out, add)


@dataclass(frozen=True, kw_only=True)
class OverlapSchedule:
    """How one layer, or the sibling layers that share an input, compute and communicate."""

    name: str
    switches: Overlap
    fast: FastPaths
    link: Link
    atomic: Atomic | None = None
    sums: bool = True
    """False in a region that sums outputs, or inputs' gradients, over the ranks once for all its layers."""

    @property
    def overlap(self) -> Overlap:
        return self.switches if self.fast.tp_overlap else NO_OVERLAP

    def gather_matmul(
        self, part: Tensor, matrices: Sequence[Matrix], tokens: int, backward: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        """All ranks' tokens, and each layer's output for them, or in `backward` its input's gradient."""
        group, tag, rows = self.link.group, f"{self.name} {'output gradient' if backward else 'input'}", len(part)
        whole = part.new_empty(group.size, *part.shape)
        flat = whole.flatten(0, 1)[:tokens]
        outs = [part.new_empty(tokens, matrix.shape[int(backward)]) for matrix in matrices]

        def multiply(chunk: slice) -> None:
            for matrix, out in zip(matrices, outs, strict=True):
                (matrix.dgrad if backward else matrix.forward)(flat[chunk], out[chunk])

        with named_range(tag):
            if not matrices or not (self.overlap.split_ag or self.overlap.atomic_gemm_ag):
                group.all_gather(whole, part.contiguous(), tag).wait()
                multiply(slice(None))
                return flat, outs
            whole[group.rank].copy_(part)
            if self.overlap.atomic_gemm_ag and self.atomic is not None and self.atomic.takes(part):
                self.atomic.gather_matmul(whole, [m.values if backward else m.values.t() for m in matrices], outs, tag)
            else:
                for index in self.link.gather(whole, tag):
                    multiply(slice(index * rows, (index + 1) * rows))
        return flat, outs

    def matmul_scatter(self, x: Tensor, matrix: Matrix) -> Tensor:
        """This rank's chunk of the sum over ranks of the layer's output."""
        group, tag = self.link.group, f"{self.name} output"
        rows, width = ceil_div(len(x), group.size), matrix.shape[0]
        pipelined = self.overlap.split_rs or self.overlap.atomic_gemm_rs
        parts = self.link.outbox((group.size, rows, width), x) if pipelined else x.new_empty(group.size, rows, width)
        flat = _without_padding(parts, len(x))

        def multiply(index: int) -> None:
            chunk = slice(index * rows, (index + 1) * rows)
            matrix.forward(x[chunk], flat[chunk])

        with named_range(tag):
            if not pipelined:
                matrix.forward(x, flat)
                out = x.new_empty(rows, width)
                group.reduce_scatter(out, parts, tag).wait()
                return out
            arrived = x.new_empty(group.size if group.size > 2 else 1, rows, width)
            if self.overlap.atomic_gemm_rs and self.atomic is not None and self.atomic.takes(x):
                self.atomic.matmul_scatter(x, matrix.values.t(), parts, arrived, tag)
            else:
                self.link.scatter(parts, arrived, multiply, tag)
            if group.size == 2:
                return arrived[0] + parts[group.rank]
            # One sum, which accumulates in fp32 and rounds once.
            arrived[-1].copy_(parts[group.rank])
            return arrived.sum(0, dtype=x.dtype)

    def matmul_reduce(self, x: Tensor, matrix: Matrix) -> Tensor:
        """The sum over ranks of the layer's output."""
        out = matrix.forward(x, x.new_empty(len(x), matrix.shape[0]))
        if self.sums:
            self.link.group.all_reduce(out, f"{self.name} output").wait()
        return out

    def column_backward(
        self,
        x: Tensor | None,
        factors: Sequence[tuple[Tensor, Matrix]],
        wgrads: Callable[[Tensor], None],
        tokens: int,
        split: bool,
    ) -> Tensor | None:
        """The input's gradient, which is the sum of the `factors`' products over layers and ranks, if there are any.

        `x` is the saved input, or None if no weight trains. `wgrads` runs the weight-gradient GEMMs on the whole one.
        """
        group, gathering, reducing, dx = self.link.group, None, None, None
        if x is not None and split:
            whole = x.new_empty(group.size, *x.shape)
            gathering = group.all_gather(whole, x.contiguous(), f"{self.name} saved input")
            x = whole.flatten(0, 1)[:tokens]
            if not self.overlap.bulk_dgrad:
                gathering.wait()
        if factors:
            like, width = factors[0][0], factors[0][1].shape[1]
            chunks, rows = (group.size, ceil_div(tokens, group.size)) if split else (1, tokens)
            parts = like.new_empty(chunks, rows, width)
            flat = _without_padding(parts, tokens)
            for index, (dy, matrix) in enumerate(factors):
                matrix.dgrad(dy, flat, add=index > 0)
            tag, dx = f"{self.name} input gradient", like.new_empty(rows, width) if split else flat
            if self.sums:
                reducing = group.reduce_scatter(dx, parts, tag) if split else group.all_reduce(dx, tag)
            if reducing is not None and not self.overlap.bulk_wgrad:
                reducing.wait()
        if gathering is not None:
            gathering.wait()
        if x is not None:
            wgrads(x)
        if reducing is not None:
            reducing.wait()
        return dx


def _without_padding(parts: Tensor, tokens: int) -> Tensor:
    """Zero the padding at the end of `parts`, and return the rest as one matrix."""
    flat = parts.flatten(0, 1)
    if tokens < len(flat):
        flat[tokens:].zero_()
    return flat[:tokens]
