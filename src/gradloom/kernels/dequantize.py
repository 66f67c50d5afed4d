"""Decoding the rows of a packed weight, whose layout `core/packing.py` describes."""

from functools import cache

import torch
from torch import Tensor

from gradloom.core.packing import BLOCK, Codec
from gradloom.kernels import runtime

_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_POSITIVE_HALVES = {"fp4": (0, 0.0625, 8, 12, 4, 6, 2, 3), "e2m1": (0, 0.5, 1, 1.5, 2, 3, 4, 6)}
_ELEMENTS_AT_ONCE = 1 << 22
_BLOCKS_IN_A_PROGRAM = 32
_FACTORS = {None: 0, "multiplies": 1, "divides": 2}


@cache
def table(codes: str, device: torch.device) -> Tensor:
    """Return the value of each code, or of each scale of one byte, in fp32."""
    with torch.inference_mode(False), torch.device("cpu"):
        if codes == "nf4":
            values = torch.tensor(_NF4, dtype=torch.float32)
        elif codes == "int4":
            values = torch.arange(-8, 8).float()
        elif codes in _POSITIVE_HALVES:
            half = torch.tensor(_POSITIVE_HALVES[codes], dtype=torch.float32)
            values = torch.cat([half, -half]) / (12 if codes == "fp4" else 1)
        else:
            dtype = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "e8m0": torch.float8_e8m0fnu}[codes]
            values = torch.arange(256).to(torch.uint8).view(dtype).float()
        return values.to(device)


@cache
def _values_by_byte(codes: str, device: torch.device) -> Tensor:
    """Return the one or two values that each byte holds."""
    values = table(codes, device)
    with torch.inference_mode(False):
        return values[:, None] if len(values) == 256 else torch.cartesian_prod(values, values).flip(1)


def reference(packed: Tensor, codec: Codec, inputs: int, dtype: torch.dtype) -> Tensor:
    """Return the first `inputs` values of each row of `packed`."""
    rows = packed.flatten(0, -2)
    out = packed.new_empty(len(rows), inputs, dtype=dtype)
    step = max(1, _ELEMENTS_AT_ONCE // max(inputs, 1))
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        values = _decode_blocks(part.reshape(-1, codec.block_bytes), codec).view(len(part), -1)[:, :inputs]
        out[start : start + step] = values.to(getattr(torch, codec.rounding))
    return out.view(*packed.shape[:-1], inputs)


def _decode_blocks(blocks: Tensor, codec: Codec) -> Tensor:
    def look_up(codes: str, start: int, stop: int) -> Tensor:
        return _values_by_byte(codes, blocks.device).index_select(0, blocks[:, start:stop].int().flatten())

    values = look_up(codec.codes, 0, codec.code_bytes).view(len(blocks), codec.groups, codec.group)
    if codec.scale in ("e4m3", "e8m0"):
        scales = look_up(codec.scale, codec.scales_start, codec.zero_points_start).view(len(blocks), -1)
    else:
        scales = blocks[:, codec.scales_start : codec.zero_points_start].view(getattr(torch, codec.scale)).float()
    if codec.factor:
        factor = blocks[:, codec.code_bytes : codec.scales_start].view(torch.float32)
        # The blocks with which a shard is padded are all zeros.
        scales = scales * factor if codec.factor == "multiplies" else scales / factor.where(factor != 0, 1)
    if codec.zero_points:
        values -= blocks[:, codec.zero_points_start :][:, : codec.groups, None].view(torch.int8)
    return values.mul_(scales[:, :, None])


def decode(packed: Tensor, codec: Codec, inputs: int, dtype: torch.dtype) -> Tensor:
    """Compute `reference` in one pass."""
    out = packed.new_empty(*packed.shape[:-1], inputs, dtype=dtype)
    if not out.numel():
        return out
    packed = packed.contiguous()
    blocks = packed.numel() // codec.block_bytes
    has_scale_table = codec.scale in ("e4m3", "e8m0")
    scales = packed if has_scale_table else packed.view(getattr(torch, codec.scale))
    with runtime.on(packed.device):
        runtime.device_code().dequantize[(-(-blocks // _BLOCKS_IN_A_PROGRAM),)](
            packed.view(torch.int32),
            scales,
            table(codec.codes, packed.device),
            table(codec.scale if has_scale_table else codec.codes, packed.device),
            out,
            blocks,
            ROW_BLOCKS=packed.shape[-1] // codec.block_bytes,
            INPUTS=inputs,
            BLOCK=BLOCK,
            BLOCK_BYTES=codec.block_bytes,
            BITS=codec.bits,
            GROUP=codec.group,
            SCALES_START=codec.scales_start,
            SCALE_BYTES=scales.itemsize,
            ZERO_POINTS_START=codec.zero_points_start if codec.zero_points else 0,
            FACTOR=_FACTORS[codec.factor],
            ROUNDING=codec.rounding,
            TILE=_BLOCKS_IN_A_PROGRAM,
            num_warps=4,
        )
    return out
