"""The `Gemm` of FP8 layers.

The casts of activations are ordinary code, which a compiler fuses with what comes before them. The GEMM itself is an
opaque op, which finds its FP8 weight when it runs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.comm.group import Group
from gradloom.core import compiler_compat, torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.handles import from_handle, new_handle
from gradloom.core.param_state import ParamState
from gradloom.core.spec import Strip
from gradloom.fp8 import casts
from gradloom.fp8.casts import E4M3, E5M2
from gradloom.fp8.weights import ScaledWeights, placeholders
from gradloom.grads.ledger import autocast, cast
from gradloom.grads.linear import Gemm, rows, stacked, weight_gradients
from gradloom.model.layers import is_conv1d


@dataclass
class Watchers:
    """Callbacks for statistics and checks. Each is first given the `Fp8Gemm`, and whether this is backward."""

    casts: Callable[["Fp8Gemm", bool, Tensor, Tensor], None] | None = None
    """Gets an activation and its cast. It is not called in compiled code."""
    products: Callable[["Fp8Gemm", bool, Tensor, Tensor, Tensor], None] | None = None
    """Gets a cast activation, its scale, and the GEMM's result."""


def replicated_outputs(layer: nn.Module, entry: ParamState) -> list[Strip]:
    """Returns the output features that several ranks compute, such as scarce key-value heads."""
    slicings = (shard.slicing for shard in entry.spec.axis_shards if shard.slicing.dim == is_conv1d(layer))
    return [strip for slicing in slicings for strip in slicing.strips if strip.partial and strip.copies > 1]


@dataclass(frozen=True)
class PartialOutputs:
    """The `replicated_outputs` of each layer of a set, whose gradients are partial on each rank that has them.

    Partial gradients would round to FP8 otherwise than their sum does. So before the cast, the first of those ranks
    gets the sum, and the others get zeros.
    """

    strips: Sequence[Sequence[Strip]]
    group: Group

    def reduced(self, dy: Tensor, members: Sequence[int], entries: Sequence[ParamState]) -> Tensor:
        """`dy` has the columns of these members of the set side by side."""
        group = self.group
        dy = dy.clone(memory_format=torch.contiguous_format)
        parts = dy.split([entry.spec.local_shape[0] for entry in entries], 1) if len(members) > 1 else [dy]
        for member, entry, part in zip(members, entries, parts, strict=True):
            for strip in self.strips[member]:
                columns = part.narrow(1, strip.local, strip.length)
                place, copy = divmod(group.rank, strip.copies)
                sums = columns.new_zeros(group.size // strip.copies, *columns.shape)
                sums[place] = columns
                group.all_reduce(sums, f"the output gradient of {entry.spec.name}").wait()
                columns[...] = 0 if copy else sums[place]
        return dy


class Fp8Gemm(Gemm):
    """The GEMMs of some `members` of a set of layers. It is its own `matrix`, since only it can find the values."""

    replaces_forward = True

    def __init__(
        self,
        weights: ScaledWeights,
        members: Sequence[int],
        by_row: bool,
        watchers: Watchers,
        partial_outputs: PartialOutputs,
    ) -> None:
        self.weights = weights
        self.members = tuple(members)
        self.entries = [weights.entries[member] for member in members]
        self.by_row = by_row
        self.joins = len(weights.layers)
        self.is_sharded = weights.is_sharded
        self.partial_outputs = partial_outputs
        self.has_partial_outputs = any(partial_outputs.strips[member] for member in members)
        self.transposed = is_conv1d(weights.layers[0])
        stored = sum(entry.spec.local_shape[0] for entry in self.entries), self.entries[0].spec.local_shape[1]
        self.shape = stored[::-1] if self.transposed else stored
        """[outputs, inputs]."""
        self.placeholder: Tensor | None = None
        """The placeholder of a sharded weight, during a compiled block's call."""
        self.handle = new_handle(self)
        self._watchers = watchers

    def __len__(self) -> int:
        return self.shape[0]

    def weight_of(self, layer: Any) -> Tensor:
        if self.placeholder is not None:
            return self.placeholder
        if torch.compiler.is_compiling() and not self.is_sharded:
            return layer.weight
        return _weight_of(self, layer)

    def joined(self, gemms: Sequence[Any]) -> Gemm:
        assert all(gemm.weights is self.weights for gemm in gemms)
        return Fp8Gemm(
            self.weights, [gemm.members[0] for gemm in gemms], self.by_row, self._watchers, self.partial_outputs
        )

    def matrix(self, weights: Sequence[Tensor], transposed: bool, dtype: torch.dtype | None = None) -> Any:
        return self

    def forward(self, x: Tensor, weight: Any, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        y = self._product(autocast(x), False, out)
        return y if bias is None else y + cast(bias, y.dtype)

    def dgrad(self, dy: Tensor, weight: Any, out: Tensor | None = None, add: bool = False) -> Tensor:
        _refuse_double_backward()
        if self.has_partial_outputs:
            dy = _reduce_partial(rows(dy), self.handle).view(dy.shape)
        return out.add_(self._product(dy, True, None)) if add and out is not None else self._product(dy, True, out)

    def _product(self, x: Tensor, backward: bool, out: Tensor | None) -> Tensor:
        flat = rows(x)
        dtype = E5M2 if backward and not self.by_row else E4M3
        if torch.compiler.is_compiling():
            narrow, scale = casts.quantise(flat, dtype, self.by_row)
        else:
            narrow, scale = casts.fused(casts.quantise, self.weights.fuses_casts)(flat.detach(), dtype, self.by_row)
            if self._watchers.casts is not None:
                self._watchers.casts(self, backward, flat, narrow)
        if out is not None:
            return self.multiply(narrow, scale, backward, x.dtype, out)
        width = self.shape[1] if backward else self.shape[0]
        return fp8_matmul(narrow, scale, self.handle, width, backward, x.dtype).view(*x.shape[:-1], width)

    def multiply(self, x: Tensor, scale: Tensor, backward: bool, dtype: torch.dtype, out: Tensor | None) -> Tensor:
        features = self.shape[0] if backward else self.shape[1]
        if x.shape[1] != features:
            name = self.entries[0].spec.name
            raise RuntimeError(f"The layer of {name} takes {features} features, and got {x.shape[1]}.")
        parts = self.weights.get(self.members)
        weight = parts[0] if len(parts) == 1 else stacked(parts)
        if weight is None:
            weight = torch.cat([part.view(torch.uint8) for part in parts]).view(E4M3)
        if backward != self.transposed:  # Tensor cores read both operands along the sum.
            weight = casts.fused(casts.transposed, self.weights.fuses_casts)(weight)
        result = casts.scaled_product(x, weight, scale, self.weights.scales, dtype, out, fast=not backward)
        if self._watchers.products is not None:
            self._watchers.products(self, backward, x, scale, result)
        return result

    def for_wgrad(self, dy: Tensor, x: Tensor, transposed: bool) -> tuple[Gemm, Tensor, Tensor]:
        _refuse_double_backward()
        if self.by_row:
            return super().for_wgrad(dy, x, transposed)
        a, b, *scales = self._cast_for_wgrad(dy, x, transposed)
        return _CastWgrad(*scales), a, b.t()

    def traced_wgrad(self, dy: Tensor, x: Tensor, transposed: bool, handle: Tensor) -> None:
        if self.by_row:
            super().traced_wgrad(dy, x, transposed, handle)
        else:
            a, b, *scales = self._cast_for_wgrad(dy, x, transposed)
            # Flat, or Inductor would leave the transposes to the op, which then copies.
            _write_wgrad(a.flatten(), b.flatten(), *scales, handle, len(a), *b.shape)

    def _cast_for_wgrad(self, dy: Tensor, x: Tensor, transposed: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns both operands in FP8 with the tokens last, and then their scales."""
        quantise = casts.quantise_transposed
        if not torch.compiler.is_compiling():
            quantise = casts.fused(quantise, self.weights.fuses_casts)
            dy = dy.detach()
            x = x.detach()
        dtype = dy.dtype
        dy, scale_dy = quantise(rows(dy), E5M2)
        x, scale_x = quantise(cast(rows(x), dtype), E4M3)
        return (x, dy, scale_x, scale_dy) if transposed else (dy, x, scale_dy, scale_x)


class _CastWgrad(Gemm):
    """One weight gradient's GEMM, whose operands have been cast."""

    def __init__(self, scale_a: Tensor, scale_b: Tensor) -> None:
        self._scales = scale_a, scale_b.view(1, 1)

    def wgrad(self, out: Tensor, overwrite: bool, a: Tensor, b: Tensor) -> None:
        # The FP8 GEMM can't add to its output.
        product = partial(casts.scaled_product, a.contiguous(), b.t().contiguous(), *self._scales, out.dtype)
        if overwrite:
            product(out)
        else:
            out.add_(product())

    def product(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        return casts.scaled_product(a.contiguous(), b.t().contiguous(), *self._scales, dtype)


@compiler_compat.never_compiled
def _weight_of(gemm: Fp8Gemm, layer: Any) -> Tensor:
    if layer.weight is not gemm.entries[0].param or torch_compat.in_functorch():
        raise GradloomError(
            f"{gemm.entries[0].spec.name} runs in FP8, which takes no other weight in its place and no torch.func "
            "transform. Leave its layer out with fp8_exclude."
        )
    return placeholders([gemm.weights.units[gemm.members[0]]], [layer.weight])[0] if gemm.is_sharded else layer.weight


def _refuse_double_backward() -> None:
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        raise GradloomError("FP8 layers have no second derivative, so create_graph=True can't pass. Turn fp8 off.")


@compiler_compat.opaque_op("fp8_matmul")
def fp8_matmul(x: Tensor, scale: Tensor, handle: Tensor, width: int, backward: bool, dtype: torch.dtype) -> Tensor:
    return from_handle(handle).multiply(x.contiguous(), scale.contiguous(), backward, dtype, None)


@compiler_compat.ordered_op("reduce_fp8_partial")
def _reduce_partial(dy: Tensor, handle: Tensor) -> Tensor:
    gemm = from_handle(handle)
    return gemm.partial_outputs.reduced(dy, gemm.members, gemm.entries)


@compiler_compat.ordered_op("write_fp8_wgrad")
def _write_wgrad(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, handle: Tensor, height: int, width: int, tokens: int
) -> None:
    fused = from_handle(handle)
    # Copies, since Inductor reuses an op's operands, and the GEMM may be put off.
    gemm = _CastWgrad(scale_a.clone(), scale_b.clone())
    weight_gradients(gemm, fused.sinks, fused.heights, a.view(height, tokens), b.view(width, tokens).t(), compiled=True)


torch.library.register_fake(fp8_matmul, lambda x, s, h, width, b, dtype: x.new_empty(x.shape[0], width, dtype=dtype))
torch.library.register_fake(_reduce_partial, lambda dy, _: dy.new_empty(dy.shape))
torch.library.register_fake(_write_wgrad, lambda *_: None)
