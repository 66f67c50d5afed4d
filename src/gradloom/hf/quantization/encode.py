"""Making packed rows: from a file's codes and scales, which keep their bits, or from unquantised values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gradloom.core.packing import BLOCK, Codec, Packing
from gradloom.kernels.dequantize import reference, table

NF4_GROUP = 64


def pack(
    codec: Codec, codes: Tensor, scales: Tensor, zero_points: Tensor | None = None, factor: Tensor | None = None
) -> Tensor:
    """Returns packed rows. Each argument has the same leading dimensions, but `factor` is one number.

    `codes` are bytes, and `scales` and `zero_points` have a column for each group.
    """
    blocks = -(-codes.shape[-1] // codec.code_bytes)
    packed = codes.new_zeros(*codes.shape[:-1], blocks, codec.block_bytes)

    def put(values: Tensor, start: int, per_block: int) -> None:
        as_bytes = values.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        width = per_block * values.itemsize
        padded = F.pad(as_bytes, (0, blocks * width - as_bytes.shape[-1]))
        packed[..., start : start + width] = padded.unflatten(-1, (blocks, width))

    put(codes, 0, codec.code_bytes)
    put(scales, codec.scales_start, codec.groups)
    if zero_points is not None:
        put(zero_points, codec.zero_points_start, codec.groups)
    if factor is not None:
        packed[..., codec.code_bytes : codec.scales_start] = factor.float().reshape(1).view(torch.uint8)
    return packed.flatten(-2)


def unpack(stored: Tensor, packing: Packing | None) -> Tensor:
    """Returns a full weight's values in fp32, given its bytes. Without a `packing`, `stored` has the values."""
    if packing is None:
        return stored
    values = reference(stored, packing.codec, packing.rows_shape[-1], torch.float32)
    return values.mT.contiguous() if packing.transposed else values


def nf4_codec(dtype: torch.dtype) -> Codec:
    """Returns the codec for values of this dtype. A scale is one of the values, so it needs no wider one."""
    scale = dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32
    return Codec(codes="nf4", group=NF4_GROUP, scale=str(scale).removeprefix("torch."))


def quantize_nf4(values: Tensor, codec: Codec) -> Tensor:
    """Returns the packed rows for `values`, with the codes of bitsandbytes' `quantize_4bit`.

    Each row is quantised by itself, by correctly rounded operations, so the bytes depend neither on the device nor on
    how the rows are divided.
    """
    padded = F.pad(values.to(getattr(torch, codec.scale)).float(), (0, -values.shape[-1] % BLOCK))
    groups = padded.unflatten(-1, (-1, codec.group))
    absmax = groups.abs().amax(-1, keepdim=True)
    levels = table("nf4", values.device)
    scaled = groups * absmax.clamp(min=1e-38).reciprocal()
    bounds = (levels[:-1] + levels[1:]) / 2
    codes = torch.bucketize(scaled.contiguous(), bounds, out_int32=True).to(torch.uint8).flatten(-2)
    # Only the bytes that hold values are packed, so that the padding is zeros, as for a file's codes.
    pairs = (codes[..., 0::2] | codes[..., 1::2] << 4)[..., : -(-values.shape[-1] // 2)]
    return pack(codec, pairs, absmax.squeeze(-1).to(getattr(torch, codec.scale)))
