"""Quantised weights and LoRA for experts that run the model's own code, and no grouped GEMM.

That code takes a matrix out of a stack of them, perhaps transposes it, and multiplies by it. It is given a tensor
without memory that follows those steps, so only the product decodes a matrix, and LoRA adds two narrow GEMMs to it. Any
other operation gets the real values.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core import compiler_compat, torch_compat
from gradloom.core.operations import NEEDS_NO_DATA, operation_name
from gradloom.core.overrides import overridden
from gradloom.core.remote import empty_placeholder
from gradloom.core.trees import map_tensors
from gradloom.grads.ledger import autocast
from gradloom.grads.packed import PackedWeight, decode
from gradloom.model.adapters import active_factors, adapts_by_factors
from gradloom.model.experts import ExpertStack
from gradloom.model.patches import Patches, around

Factors = Sequence[tuple[Tensor, Tensor, float]]
"""Each triple adds `scale * left @ right` to the weight."""

_PRODUCTS = ("matmul", "__matmul__", "bmm", "mm")


def _lazily(kind: type, name: str, args: Any, kwargs: Any) -> Tensor | None:
    """Returns an operation's result if that needs no values of a weight of this `kind`, and otherwise None."""
    if kwargs or not args:
        return None
    first, *rest = args
    if isinstance(first, kind):
        weight: Any = first
        if name == "__getitem__" and weight.ndim == 3 and _is_one_index(rest[0]):
            return weight.matrix(int(rest[0]))
        if name == "mT" or (name in ("T", "t") and weight.ndim == 2):
            return weight.transposed()
        if name == "transpose" and {dim % weight.ndim for dim in rest} == {weight.ndim - 2, weight.ndim - 1}:
            return weight.transposed()
    elif rest and isinstance(rest[0], kind) and first.ndim >= 2:
        weight, *bias = rest
        if name in _PRODUCTS:
            return weight.product_with(first)
        if name == "linear" and all(value is None for value in bias):
            return weight.transposed().product_with(first)
    return None


def _is_one_index(index: Any) -> bool:
    return type(index) is int or (isinstance(index, Tensor) and not index.ndim and index.dtype == torch.long)


class _PackedProduct(torch.autograd.Function):
    """Multiplies by the decoded rows, or by their transpose. Backward decodes them again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, decoder: str, transposed: bool) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.settings = decoder, transposed, x.shape
        values = decode(packed, decoder, x.dtype)
        return (x @ (values.mT if transposed else values)).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        decoder, transposed, shape = ctx.settings
        values = decode(ctx.saved_tensors[0], decoder, dy.dtype)
        return (dy @ (values if transposed else values.mT)).sum_to_size(shape), None, None, None


class PackedStack(PackedWeight):
    """A packed weight whose matrices and transposes stay packed."""

    def _with(self, packed: Any, transposed: bool) -> Tensor:
        return self.of(packed, replace(self.packing, transposed=transposed), self.decoder, self.dtype)

    def matrix(self, index: int) -> Tensor:
        return self._with(self.param[index], self.packing.transposed)

    def transposed(self) -> Tensor:
        return self._with(self.param, not self.packing.transposed)

    def product_with(self, x: Tensor) -> Tensor:
        return _PackedProduct.apply(autocast(x), self.param, self.decoder.register(), self.packing.transposed)

    @classmethod
    @compiler_compat.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation_name(func)
        if name == "view" and not kwargs and isinstance(weight := args[0], cls) and not weight.packing.transposed:
            # The experts' matrices may lie one after the other in a single matrix.
            shape = args[1] if isinstance(args[1], Sequence) else args[1:]
            if len(shape) == 3 and shape[-1] == weight.shape[-1]:
                return weight._with(weight.param.view(*shape[:-1], weight.param.shape[-1]), False)
        result = _lazily(cls, name, args, kwargs)
        return super().__torch_function__(func, types, args, kwargs) if result is None else result


class _Adapted(Tensor):
    """A weight with LoRA's updates, which are never added to it."""

    base: Tensor
    factors: Factors

    @staticmethod
    def of(base: Tensor, factors: Factors) -> Tensor:
        adapted = empty_placeholder(base.shape, base.dtype, base.device).as_subclass(_Adapted)
        adapted.base = base
        adapted.factors = factors
        return adapted

    def matrix(self, index: int) -> Tensor:
        return self.of(self.base[index], [(left[index], right[index], scale) for left, right, scale in self.factors])

    def transposed(self) -> Tensor:
        return self.of(self.base.mT, [(right.mT, left.mT, scale) for left, right, scale in self.factors])

    def product_with(self, x: Tensor) -> Tensor:
        return sum((scale * (x @ left) @ right for left, right, scale in self.factors), start=x @ self.base)

    def _added(self) -> Tensor:
        return sum((scale * left @ right for left, right, scale in self.factors), start=self.base)

    @classmethod
    @compiler_compat.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation_name(func)
        if name in NEEDS_NO_DATA:
            with torch_compat.no_torch_function():
                return func(*args, **kwargs or {})
        if (result := _lazily(cls, name, args, kwargs)) is not None:
            return result
        args, kwargs = map_tensors((args, kwargs or {}), lambda x: x._added() if isinstance(x, _Adapted) else x)
        return func(*args, **kwargs)


def adapt_stacks(stacks: Iterable[ExpertStack], patches: Patches) -> None:
    """Has LoRA's wrappers around these weights give their modules an `_Adapted` one, in place of the sum."""
    for stack in stacks:
        for wrapper in stack.adapters if stack.param.ndim == 3 else ():
            if adapts_by_factors(wrapper, [stack.attribute]):
                forward = around(wrapper.forward, partial(_adapted_forward, stack.module, wrapper))
                patches.forward(wrapper, compiler_compat.never_compiled(forward))


def _adapted_forward(module: nn.Module, wrapper: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("adapter_names") is not None or torch_compat.in_functorch():  # peft refuses the former.
        return original(*args, **kwargs)
    kwargs.pop("adapter_names", None)
    name = wrapper.parameter_name
    factors = active_factors(wrapper)
    with overridden(module, name, _Adapted.of(getattr(module, name), factors)) if factors else nullcontext():
        return wrapper.base_layer(*args, **kwargs)
