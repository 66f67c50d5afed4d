"""The linear primitive for frozen weights that stay quantised. They are decoded for each GEMM, and never saved decoded.

The layer's parameter holds the packed bytes, so that sharding moves and saves only those. Code that reads the layer's
attribute instead, as in `layer.weight.dtype`, gets a `PackedWeight`, which acts as the decoded tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core import compiler_compat, torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.operations import NEEDS_NO_DATA, operation_name
from gradloom.core.packing import Codec, Packing, swapped
from gradloom.core.remote import empty_placeholder
from gradloom.core.spec import Slicing
from gradloom.core.trees import map_tensors, tensors_in
from gradloom.grads.ledger import autocast, cast
from gradloom.grads.linear import Gemm, gemm_of, rows
from gradloom.kernels import dequantize

_decoders: dict[str, "Decoder"] = {}
_ALIASING = ("data", "detach")
_NEEDING_MEMORY = ("data_ptr", "untyped_storage", "storage", "data=", "__setitem__")
_UPDATING = frozenset(f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow"))


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """Turns this rank's packed rows into its shard of the weight, as [..., outputs, inputs]."""

    codec: Codec
    inputs: int
    """How many values of each row are decoded."""
    window: Slicing | None = None
    """Which of those are this rank's inputs, if tensor parallelism shards the weight inside a block, or pads it."""
    kernel: bool = False

    def register(self) -> str:
        """Returns the key by which compiled code refers to it. Like layers have the same, and so share a graph."""
        _decoders[repr(self)] = self
        return repr(self)

    @property
    def width(self) -> int:
        return self.window.size if self.window else self.inputs

    def __call__(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        run = dequantize.decode if self.kernel and packed.is_cuda and dtype != torch.float64 else dequantize.reference
        values = run(packed, self.codec, self.inputs, dtype)
        if self.window is None:
            return values
        shard = values.new_zeros(*values.shape[:-1], self.width)
        for local, decoded in self.window.views(shard, values):
            local.copy_(decoded)
        return shard


@compiler_compat.opaque_op("decode")
def decode(packed: Tensor, decoder: str, dtype: torch.dtype) -> Tensor:
    return _decoders[decoder](packed, dtype)


@compiler_compat.opaque_op("packed_matmul")
def packed_matmul(x: Tensor, packed: Tensor, bias: Tensor | None, decoder: str, backward: bool) -> Tensor:
    """Decodes and multiplies in one op. The compiler would otherwise keep forward's decoded weight for backward."""
    weight = _decoders[decoder](packed, x.dtype)
    if backward:
        return x @ weight
    return x @ weight.t() if bias is None else torch.addmm(bias, x, weight.t())


@torch.library.register_fake(decode)
def _(packed: Tensor, decoder: str, dtype: torch.dtype) -> Tensor:
    return packed.new_empty(*packed.shape[:-1], _decoders[decoder].width, dtype=dtype)


@torch.library.register_fake(packed_matmul)
def _(x: Tensor, packed: Tensor, bias: Tensor | None, decoder: str, backward: bool) -> Tensor:
    return x.new_empty(x.shape[0], _decoders[decoder].width if backward else packed.shape[0])


class _PackedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, bias: Tensor | None, decoder: str) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.decoder = decoder
        y = packed_matmul(rows(x), packed, bias, decoder, False)
        # Detached, because autograd forbids in-place changes to a view that a custom function returns.
        return y.view(*x.shape[:-1], y.shape[-1]).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (packed,) = ctx.saved_tensors
        dx = None
        if ctx.needs_input_grad[0]:
            dx = packed_matmul(rows(dy), packed, None, ctx.decoder, True)
            dx = dx.view(*dy.shape[:-1], dx.shape[-1])
        return dx, None, rows(dy).sum(0) if ctx.needs_input_grad[2] else None, None


class PackedGemm(Gemm):
    """The GEMMs of a packed linear layer. Those of tensor parallelism call `matrix` inside their own opaque ops."""

    joins = -1

    def __init__(self, param: nn.Parameter, decoder: Decoder, transposed: bool) -> None:
        self.param = param
        self.decoder = decoder.register()
        self._transposed = transposed

    def weight_of(self, layer: Any) -> Tensor:
        return self.param.t() if self._transposed else self.param

    def matrix(self, weights: Sequence[Tensor], transposed: bool, dtype: torch.dtype | None = None) -> Tensor:
        return decode(weights[0].t() if transposed else weights[0], self.decoder, dtype)


def packed_forward(self: Any, input: Tensor) -> Tensor:
    gemm: Any = gemm_of(self)
    x = autocast(input)
    return _PackedLinear.apply(x, gemm.param, None if self.bias is None else cast(self.bias, x.dtype), gemm.decoder)


def packed_conv1d_forward(self: Any, x: Tensor) -> Tensor:
    return packed_forward(self, x)


class PackedWeight(nn.Parameter):
    """Stands for the decoded weight, and has no memory. Each operation that reads it decodes it, and none may write."""

    param: nn.Parameter
    packing: Packing
    decoder: Decoder

    @classmethod
    def of(cls, param: nn.Parameter, packing: Packing, decoder: Decoder, dtype: torch.dtype) -> "PackedWeight":
        shape = (*param.shape[:-1], decoder.width)
        placeholder = empty_placeholder(swapped(shape) if packing.transposed else shape, dtype, param.device)
        weight = placeholder.as_subclass(cls)
        weight.param = param
        weight.packing = packing
        weight.decoder = decoder
        return weight

    def decoded(self) -> Tensor:
        values = decode(self.param, self.decoder.register(), self.dtype)
        return values.mT if self.packing.transposed else values

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.of, (self.param, self.packing, self.decoder, self.dtype)

    __deepcopy__ = None  # type: ignore[assignment]  # A copy is then made as pickle makes it.

    @classmethod
    @compiler_compat.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation_name(func)
        kwargs = kwargs or {}
        first = args[0] if args else kwargs.get("tensor")
        if isinstance(first, PackedWeight):
            if name in _ALIASING:
                return first
            if name in ("device", "is_cuda", "is_cpu"):  # The model may have moved since its engine closed.
                return getattr(first.param, name)
            if name in NEEDS_NO_DATA:
                with torch_compat.no_torch_function():
                    return func(*args, **kwargs)
        writes = name in _NEEDING_MEMORY or name in _UPDATING or (name.endswith("_") and not name.endswith("__"))
        if any(
            isinstance(target, PackedWeight) for target in tensors_in([first if writes else None, kwargs.get("out")])
        ):
            raise GradloomError(
                f"`{name}` needs the memory of a weight that stays quantised, and has only its codes. To merge "
                "adapters or save the model, call engine.export(). For its values, call engine.full_state_dict()."
            )
        args, kwargs = map_tensors((args, kwargs), lambda x: x.decoded() if isinstance(x, PackedWeight) else x)
        return func(*args, **kwargs)
