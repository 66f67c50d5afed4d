"""The `Gemm` of FP8 layers. Their activations' casts are ordinary code, which a compiler fuses with what comes before.
The GEMM is an opaque op, which finds its weight when it runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradloom.core import compiler_compat, torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.handles import from_handle, new_handle
from gradloom.fp8 import casts
from gradloom.fp8.casts import E4M3, E5M2
from gradloom.fp8.stand_ins import stand_ins
from gradloom.fp8.terms import Terms
from gradloom.fp8.weights import ScaledWeights
from gradloom.grads.ledger import cast
from gradloom.grads.linear import Gemm, rows, stacked, weight_gradients
from gradloom.model.layers import is_conv1d


@dataclass
class Watchers:
    """Each gets the `Fp8Gemm`, and whether this is backward."""

    casts: Callable[["Fp8Gemm", bool, Tensor, Tensor], None] | None = None
    """With an activation and its cast. Not in compiled code."""
    products: Callable[["Fp8Gemm", bool, Tensor, Tensor, Tensor], None] | None = None
    """With a cast activation, its scale, and the GEMM's result."""


class Fp8Gemm(Gemm):
    """Of one layer, or of several of one set. It is its own `matrix`, since only it can find the values."""

    replaces_forward = True

    def __init__(
        self, weights: ScaledWeights, members: Sequence[int], by_row: bool, watchers: Watchers, terms: Terms
    ) -> None:
        self.weights, self.members, self.by_row, self._watchers = weights, tuple(members), by_row, watchers
        self.joins, self.is_sharded = len(weights.layers), weights.is_sharded
        self.terms, self.has_terms = terms, any(terms.strips[member] for member in members)
        self.entries = [weights.entries[member] for member in members]
        self.transposed = is_conv1d(weights.layers[0])
        stored = sum(entry.spec.local_shape[0] for entry in self.entries), self.entries[0].spec.local_shape[1]
        self.shape = stored[::-1] if self.transposed else stored
        self.stand_in: Tensor | None = None
        """For a sharded weight, during a compiled block's call."""
        self.handle = new_handle(self)

    def __len__(self) -> int:
        return self.shape[0]

    def weight_of(self, layer: Any) -> Tensor:
        if self.stand_in is not None:
            return self.stand_in
        if torch.compiler.is_compiling() and not self.is_sharded:
            return layer.weight
        return _weight_of(self, layer)

    def joined(self, gemms: Sequence[Any]) -> Gemm:
        assert all(gemm.weights is self.weights for gemm in gemms)
        return Fp8Gemm(self.weights, [gemm.members[0] for gemm in gemms], self.by_row, self._watchers, self.terms)

    def matrix(self, weights: Sequence[Tensor], transposed: bool, dtype: torch.dtype | None = None) -> Any:
        return self

    def forward(self, x: Tensor, weight: Any, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
            x = x.to(torch.get_autocast_dtype(x.device.type))
        y = self._product(x, False, out)
        return y if bias is None else y + cast(bias, y.dtype)

    def dgrad(self, dy: Tensor, weight: Any, out: Tensor | None = None, add: bool = False) -> Tensor:
        _refuse_double_backward()
        if self.has_terms:
            dy = _sum_terms(rows(dy), self.handle).view(dy.shape)
        return out.add_(self._product(dy, True, None)) if add and out is not None else self._product(dy, True, out)

    def _product(self, x: Tensor, backward: bool, out: Tensor | None) -> Tensor:
        flat, dtype = rows(x), E5M2 if backward and not self.by_row else E4M3
        if torch.compiler.is_compiling():
            narrow, scale = casts.quantise(flat, dtype, self.by_row)
        else:
            narrow, scale = casts.fused(casts.quantise, self.weights.fuses_casts)(flat.detach(), dtype, self.by_row)
            if self._watchers.casts is not None:
                self._watchers.casts(self, backward, flat, narrow)
        if out is not None:
            return self.multiply(narrow, scale, backward, x.dtype, out)
        width = self.shape[int(backward)]
        return fp8_matmul(narrow, scale, self.handle, width, backward, x.dtype).view(*x.shape[:-1], width)

    def multiply(self, x: Tensor, scale: Tensor, backward: bool, dtype: torch.dtype, out: Tensor | None) -> Tensor:
        if x.shape[1] != self.shape[int(not backward)]:
            name, wanted = self.entries[0].spec.name, self.shape[int(not backward)]
            raise RuntimeError(f"The layer of {name} takes {wanted} features, and got {x.shape[1]}.")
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
        """Both with the tokens last, and then their scales."""
        quantise = casts.quantise_transposed
        if not torch.compiler.is_compiling():
            quantise, dy, x = casts.fused(quantise, self.weights.fuses_casts), dy.detach(), x.detach()
        (dy, scale_dy), (x, scale_x) = quantise(rows(dy), E5M2), quantise(cast(rows(x), dy.dtype), E4M3)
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
    return stand_ins([gemm.weights.units[gemm.members[0]]], [layer.weight])[0] if gemm.is_sharded else layer.weight


def _refuse_double_backward() -> None:
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        raise GradloomError("FP8 layers have no second derivative, so create_graph=True can't pass. Turn fp8 off.")


@compiler_compat.opaque_op("fp8_matmul")
def fp8_matmul(x: Tensor, scale: Tensor, handle: Tensor, width: int, backward: bool, dtype: torch.dtype) -> Tensor:
    return from_handle(handle).multiply(x.contiguous(), scale.contiguous(), backward, dtype, None)


@compiler_compat.ordered_op("sum_fp8_terms")
def _sum_terms(dy: Tensor, handle: Tensor) -> Tensor:
    gemm = from_handle(handle)
    return gemm.terms.summed(dy, gemm.members, gemm.entries)


@compiler_compat.ordered_op("write_fp8_wgrad")
def _write_wgrad(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, handle: Tensor, height: int, width: int, tokens: int
) -> None:
    fused = from_handle(handle)
    # Copies, since Inductor reuses an op's operands, and the GEMM may be put off.
    gemm = _CastWgrad(scale_a.clone(), scale_b.clone())
    weight_gradients(gemm, fused.sinks, fused.heights, a.view(height, tokens), b.view(width, tokens).t(), compiled=True)


torch.library.register_fake(fp8_matmul, lambda x, s, h, width, b, dtype: x.new_empty(x.shape[0], width, dtype=dtype))
torch.library.register_fake(_sum_terms, lambda dy, _: dy.new_empty(dy.shape))
torch.library.register_fake(_write_wgrad, lambda *_: None)
