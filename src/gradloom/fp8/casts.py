"""Casts to FP8, and the GEMM of two cast matrices.

A scale is the least power of two that brings a tensor's largest value into range, and a cast value times its scale is
the value again. So a value rounds alike under any scale, unless it is near underflow. That is why neither sharding a
tensor among ranks nor joining it with others changes the result.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from gradloom.core import compiler_compat, torch_compat

Function = TypeVar("Function", bound=Callable[..., Any])

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
ALIGNMENT = 16
# Each format's largest value is 1.75 times two to this power.
_EXPONENTS = {E4M3: 8, E5M2: 15}
_LEAST = 2.0**-80


def largest(x: Tensor, by_row: bool = False) -> Tensor:
    if not x.numel():
        return x.new_zeros((len(x), 1) if by_row else ())
    return torch.linalg.vector_norm(x, torch.inf, dim=1 if by_row else None, keepdim=by_row)


def scale_for(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns an fp32 scale. It is NaN if `amax` isn't finite, since the cast would otherwise hide the overflow."""
    amax = amax.float()
    # Adding to the mantissa carries into the exponent from above 1.75.
    bits = ((amax.clamp(_LEAST, 2.0**127).view(torch.int32) + 0x1FFFFF) & 0x7F800000) - (_EXPONENTS[dtype] << 23)
    return torch.where(amax.isfinite(), bits.view(torch.float32), torch.nan)


def with_scale(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (x / scale.to(x.dtype)).to(dtype)


def quantise(x: Tensor, dtype: torch.dtype, by_row: bool) -> tuple[Tensor, Tensor]:
    """Returns the cast of a matrix, and its scale, which is [rows, 1] or 0-d."""
    scale = scale_for(largest(x, by_row), dtype)
    return with_scale(x, scale, dtype).contiguous(), scale


def transposed(x: Tensor) -> Tensor:
    return x.t().contiguous()


def quantise_transposed(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = scale_for(largest(x), dtype)
    return transposed(with_scale(x, scale, dtype)), scale


_compiled = cache(compiler_compat.compiled_for_any_input)


def fused(function: Function, wanted: bool) -> Function:
    """Returns a cast compiled to one or two kernels, for use outside of traced code. The bits are the same."""
    return cast(Function, _compiled(function)) if not torch.compiler.is_compiling() and wanted else function


def scaled_product(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    dtype: torch.dtype,
    out: Tensor | None = None,
    fast: bool = False,
) -> Tensor:
    """`a @ b.T` of contiguous matrices. `scale_b` is a row of equal values, long enough for `b` with its padding.
    `fast` lets the tensor cores keep their own, shorter, sums."""
    height, depth = a.shape
    width = len(b)
    if not (height and depth and width):
        return a.new_zeros(height, width, dtype=dtype) if out is None else out.zero_()
    a = _padded(a, 1, ALIGNMENT)
    b = _padded(b, ALIGNMENT, ALIGNMENT)
    scale_b = scale_b[:, : len(b)] if scale_a.ndim else scale_b[0, 0]
    gemm_dtype = torch.float32 if dtype == torch.float64 else dtype
    writes_out = (
        out is not None
        and out.is_contiguous()
        and (out.dtype, width) == (gemm_dtype, len(b))
        and not out.data_ptr() % 16
    )
    result = torch_compat.scaled_mm(a, b.t(), scale_a, scale_b, gemm_dtype, fast, out if writes_out else None)
    if writes_out or (out is None and (gemm_dtype, len(b)) == (dtype, width)):
        return result
    return result[:, :width].to(dtype).contiguous() if out is None else out.copy_(result[:, :width])


def _padded(x: Tensor, rows: int, columns: int) -> Tensor:
    """A GPU takes only multiples of 16, at addresses that are such multiples too."""
    padding = 0, -x.shape[1] % columns, 0, -len(x) % rows
    if any(padding):
        return F.pad(x.view(torch.uint8), padding).view(x.dtype)
    return x.clone() if x.storage_offset() % ALIGNMENT else x
