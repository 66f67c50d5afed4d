"""The published formats of quantised weights. Each is a small reader that moves its codes and scales into blocks.

A format is told by its stored tensors. A config may not mention it, or do so in another file.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradloom.core.errors import UsageError
from gradloom.core.packing import BLOCK, LEAST_GROUP, Codec, Codes, Packing, swapped
from gradloom.hf.lazy import FileTensor, SourceTensor, read_full
from gradloom.hf.quantization.encode import pack
from gradloom.hf.shards import dtype_name
from gradloom.kernels import dequantize

_Rows = tuple[slice, ...]
_FP8: dict[torch.dtype, Codes] = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
_FP8_SCALES = ("{weight}_scale_inv", "{weight}_scale", "{module}scale", "{module}qscale_weight", "{module}scale_weight")
_BNB_STATE = ".quant_state.bitsandbytes__"
_USUAL_BLOCK = 128


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantised(FileTensor):
    """A stored weight. Indexing it gives decoded values in fp32."""

    name: str
    format: str
    layout: Packing
    parts: Mapping[str, SourceTensor]
    """The stored tensors that it is made of."""
    read: Callable[[_Rows, torch.device], Tensor]
    dtype: torch.dtype = torch.bfloat16

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.layout.shape

    @property
    def files(self) -> set[Path]:
        return set().union(*(part.files for part in self.parts.values() if isinstance(part, FileTensor)))

    def packing(self) -> Packing:
        return self.layout

    def packed(self, rows: _Rows, device: torch.device) -> Tensor:
        return self.read(rows, device)

    def __getitem__(self, slices: tuple[slice, ...]) -> Tensor:
        packing = self.layout
        slices = (*slices, *[slice(None)] * (len(self.shape) - len(slices)))
        *rows, columns = swapped(slices) if packing.transposed else slices
        packed = self.read(tuple(rows), torch.device("cpu"))
        values = dequantize.reference(packed, packing.codec, packing.rows_shape[-1], torch.float32)[..., columns]
        return values.mT if packing.transposed else values


def find_quantised(files: Mapping[str, SourceTensor], config: Mapping[str, Any]) -> Iterator[Quantised]:
    """Yields the weights that are in a format which is read. `config` is the model's `quantization_config`."""
    for key, stored in files.items():
        weight = None
        if _BNB_STATE in key:
            weight = _bitsandbytes(key, files)
        elif key.endswith("_blocks") and stored.dtype == torch.uint8:
            weight = _gpt_oss(key, files)
        elif key.endswith("_packed") and stored.dtype == torch.int32:
            weight = _int4(key, files, config)
        elif stored.dtype in (torch.uint8, torch.int8) and len(stored.shape) > 1:
            weight = _fp4(key, files)
        elif stored.dtype in _FP8 and len(stored.shape) > 1:
            weight = _fp8(key, files, config)
        if weight is not None:
            yield weight


def _misfit(key: str, codes: SourceTensor, scale_key: str, scales: SourceTensor) -> UsageError:
    return UsageError(
        f"The scales {scale_key}, {dtype_name(scales.dtype)} of shape {tuple(scales.shape)}, are in no known way those "
        f"of {key}, {dtype_name(codes.dtype)} of shape {tuple(codes.shape)}. Keep the model's config.json, which may "
        "give the size of a tile or a group, beside its weights. Otherwise use the unquantised original."
    )


def _scale_format(dtype: torch.dtype) -> str | None:
    if dtype in (torch.uint8, torch.float8_e8m0fnu):
        return "e8m0"
    if dtype == torch.float8_e4m3fn:
        return "e4m3"
    return dtype_name(dtype) if dtype in (torch.float32, torch.bfloat16, torch.float16) else None


def _scale_of(key: str, files: Mapping[str, SourceTensor]) -> str | None:
    module = key[: key.rfind(".") + 1]
    names = (pattern.format(weight=key, module=module) for pattern in _FP8_SCALES)
    return next((name for name in names if name in files and name != key), None)


def _by_group(values: Tensor, stored_group: int, codec: Codec, inputs: int) -> Tensor:
    """Repeats the scales or zero points of groups that are wider than the codec's."""
    groups = torch.arange(0, inputs, codec.group, device=values.device) // stored_group
    return (values.view(torch.uint8) if values.itemsize == 1 else values).index_select(-1, groups)


def _group(stored_group: int, inputs: int, key: str) -> int:
    """Returns the widest group that divides a block and has one scale."""
    group = BLOCK if stored_group >= inputs else math.gcd(stored_group, BLOCK)
    if group < LEAST_GROUP:
        raise UsageError(
            f"The scales of {key} change after {stored_group} values of a row, which is no multiple of {LEAST_GROUP}. "
            "Use the unquantised original."
        )
    return group


def _rows_of(lazy: SourceTensor, rows: _Rows, device: torch.device) -> Tensor:
    return lazy[(*rows, *[slice(None)] * (len(lazy.shape) - len(rows)))].to(device)


def _fp8(key: str, files: Mapping[str, SourceTensor], config: Mapping[str, Any]) -> Quantised | None:
    """FP8 with one scale for the tensor, for each row, for each tile, or as MXFP8 for 32 inputs."""
    if (scale_key := _scale_of(key, files)) is None:
        return None
    codes = files[key]
    scales = files[scale_key]
    *stack, outputs, inputs = codes.shape
    grid = tuple(scales.shape)
    if math.prod(grid) == 1:
        grid = (1,) * len(codes.shape)
    elif grid in (tuple(stack), (*stack, outputs)):
        grid = (*grid, 1, 1)[: len(codes.shape)]
    scale = _scale_format(scales.dtype)
    if scale is None or len(grid) != len(codes.shape) or grid[:-2] not in (tuple(stack), (1,) * len(stack)):
        raise _misfit(key, codes, scale_key, scales)
    height = _tile_size(outputs, grid[-2], _declared_tiles(config, 0))
    width = _tile_size(inputs, grid[-1], _declared_tiles(config, 1))
    if not (height and width):
        raise _misfit(key, codes, scale_key, scales)
    # compressed-tensors computes in its scales' dtype, and transformers in fp32.
    is_narrow = scale_key.endswith("weight_scale") and scales.dtype.itemsize == 2
    rounding = scale if is_narrow else "float32"
    codec = Codec(codes=_FP8[codes.dtype], group=_group(width, inputs, key), scale=scale, rounding=rounding)

    def read(rows: _Rows, device: torch.device) -> Tensor:
        by_tile = read_full(scales).to(device).reshape(grid).expand(*stack, -1, -1)[rows[:-1]]
        tile_rows = torch.arange(outputs, device=device)[rows[-1]] // height
        by_row = _by_group(by_tile, width, codec, inputs).index_select(-2, tile_rows)
        return pack(codec, _rows_of(codes, rows, device).view(torch.uint8), by_row)

    kind = "MXFP8" if (scale, height, width) == ("e8m0", 1, 32) else "FP8"
    packing = Packing(codec=codec, shape=tuple(codes.shape))
    return Quantised(name=key, format=kind, layout=packing, parts={key: codes, scale_key: scales}, read=read)


def _tile_size(length: int, tiles: int, declared: list[int]) -> int | None:
    """Returns the size of `tiles` tiles that cover `length`, or None if that is open. The last tile may be short.

    Two tiles cover 192 values as 96 and 96, or as 128 and 64. Only a config can say which.
    """
    if tiles == 1:
        return length
    if fitting := {size for size in declared if -(-length // size) == tiles}:
        return fitting.pop() if len(fitting) == 1 else None
    power_of_two = next((1 << n for n in range(length.bit_length()) if -(-length // (1 << n)) == tiles), None)
    if tiles and length % tiles == 0:
        return length // tiles if power_of_two in (None, length // tiles) else None
    return power_of_two if power_of_two == _USUAL_BLOCK else None


def _sizes(values: Iterable[Any]) -> list[int]:
    """A config has None or -1 where there are no groups."""
    return [value for value in values if type(value) is int and value > 0]


def _declared_tiles(config: Mapping[str, Any], dim: int) -> list[int]:
    """Returns the sizes that a config gives to tiles and groups, along the outputs (0) or the inputs (1)."""
    schemes = weight_schemes(config)
    tiles = [config.get("weight_block_size"), *(scheme.get("block_structure") for scheme in schemes)]
    sizes = [tile[dim] for tile in tiles if isinstance(tile, list) and len(tile) == 2]
    return _sizes([*sizes, *(scheme.get("group_size") for scheme in schemes)] if dim else sizes)


def weight_schemes(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns how each group of layers is quantised, in a config of compressed-tensors. A preset's scheme is empty."""
    groups = config.get("config_groups")
    described = groups.values() if isinstance(groups, dict) else ()
    schemes = (group.get("weights") if isinstance(group, dict) else None for group in described)
    return [scheme if isinstance(scheme, dict) else {} for scheme in schemes]


def declared_codec(config: Mapping[str, Any], name: str, is_experts: bool) -> Codec | None:
    """Returns how a `quantization_config` says that a layer's weight is stored. Only estimates may rely on this."""
    module = name.rpartition(".")[0]
    for key in ("modules_to_not_convert", "llm_int8_skip_modules", "ignore", "exclude_modules"):
        for pattern in config.get(key) or ():
            as_regex = pattern.removeprefix("re:") if pattern.startswith("re:") else None
            if re.match(as_regex, module) if as_regex else fnmatchcase(f".{module}.", f"*.{pattern}.*"):
                return None
    method = config.get("quant_method")
    scheme = next(iter(weight_schemes(config)), {})
    group = math.gcd(next(iter(_declared_tiles(config, 1)), 0), BLOCK)
    if method == "bitsandbytes":
        return None if is_experts else Codec(codes="nf4", group=64, scale="float32")
    if method == "mxfp4":
        return Codec(codes="e2m1", group=32, scale="e8m0") if is_experts else None
    if scheme.get("type") == "int":
        return Codec(codes="int4", group=group, scale="bfloat16", zero_points=not scheme.get("symmetric", True))
    if scheme.get("num_bits") == 4 or "fp4" in f"{method} {config.get('quant_algo')}".lower():
        is_mx = group == 32
        return Codec(
            codes="e2m1",
            group=32 if is_mx else 16,
            scale="e8m0" if is_mx else "e4m3",
            factor=None if is_mx else "divides",
        )
    return Codec(codes="e4m3", group=group, scale="e8m0" if group == 32 else "float32") if method else None


def _fp4(key: str, files: Mapping[str, SourceTensor]) -> Quantised | None:
    """Two FP4 codes in a byte: NVFP4 of compressed-tensors and ModelOpt, and MXFP4 under a linear layer's names."""
    name = key.removesuffix("_packed")
    codes = files[key]
    scale_key = _scale_of(name, files)
    if scale_key is None or (scale := _scale_format(files[scale_key].dtype)) not in ("e4m3", "e8m0"):
        return None
    scales = files[scale_key]
    inputs = 2 * codes.shape[-1]
    group = 16 if scale == "e4m3" else 32
    if tuple(scales.shape) != (*codes.shape[:-1], inputs / group):
        return None  # FP6, for one, looks alike.
    parts = {key: codes, scale_key: scales}
    codec = Codec(codes="e2m1", group=group, scale=scale)
    factor = None
    if scale == "e4m3":
        # Beside a plain `weight`, others store a factor that multiplies under compressed-tensors' name for a divisor.
        divides = key != name
        factor_key = f"{name}_global_scale" if divides else f"{name}_scale_2"
        if factor_key not in files or math.prod(files[factor_key].shape) != 1:
            return None
        factor = parts[factor_key] = files[factor_key]
        codec = replace(codec, factor="divides" if divides else "multiplies", rounding="bfloat16")

    def read(rows: _Rows, device: torch.device) -> Tensor:
        pairs, by_group = (_rows_of(lazy, rows, device).view(torch.uint8) for lazy in (codes, scales))
        return pack(codec, pairs, by_group, factor=None if factor is None else read_full(factor).to(device))

    packing = Packing(codec=codec, shape=(*codes.shape[:-1], inputs))
    return Quantised(name=name, format="NVFP4" if codec.factor else "MXFP4", layout=packing, parts=parts, read=read)


def _gpt_oss(key: str, files: Mapping[str, SourceTensor]) -> Quantised | None:
    """MXFP4 experts as [experts, outputs, groups, 16 bytes], which the model holds as [experts, inputs, outputs]."""
    name = key.removesuffix("_blocks")
    scale_key = f"{name}_scales"
    if scale_key not in files:
        return None
    codes = files[key]
    scales = files[scale_key]
    if len(codes.shape) != 4 or tuple(codes.shape) != (*scales.shape, 16) or scales.dtype != torch.uint8:
        raise _misfit(key, codes, scale_key, scales)
    codec = Codec(codes="e2m1", group=32, scale="e8m0")

    def read(rows: _Rows, device: torch.device) -> Tensor:
        return pack(codec, _rows_of(codes, rows, device).flatten(-2), _rows_of(scales, rows, device))

    experts, outputs, groups, _ = codes.shape
    packing = Packing(codec=codec, shape=(experts, 32 * groups, outputs), transposed=True)
    return Quantised(name=name, format="MXFP4", layout=packing, parts={key: codes, scale_key: scales}, read=read)


def _int4(key: str, files: Mapping[str, SourceTensor], config: Mapping[str, Any]) -> Quantised | None:
    """compressed-tensors' eight codes in an int32, with a scale and perhaps a zero point for each group."""
    name = key.removesuffix("_packed")
    scale_key, shape_key, zero_key = (f"{name}_{part}" for part in ("scale", "shape", "zero_point"))
    if scale_key not in files or shape_key not in files or len(files[key].shape) != 2:
        return None
    codes = files[key]
    scales = files[scale_key]
    zeros = files.get(zero_key)
    outputs, words = codes.shape
    schemes = weight_schemes(config)
    # Opening a file for each of a large MoE's shapes would take minutes.
    sizes = _sizes(scheme.get("group_size") for scheme in schemes if scheme.get("num_bits") == 4)
    is_plain = sizes and len(sizes) == len(schemes) and all(8 * words % size == 0 for size in sizes)
    inputs = 8 * words if is_plain else int(read_full(files[shape_key])[-1])
    if -(-inputs // 8) != words or inputs % 2:
        return None
    scale = _scale_format(scales.dtype)
    groups = scales.shape[-1] if len(scales.shape) == 2 and scales.shape[0] == outputs else 0
    width = _tile_size(inputs, groups, sizes)
    if not width or scale is None or scales.dtype.itemsize == 1:
        raise _misfit(key, codes, scale_key, scales)
    if zeros is not None and (zeros.dtype, tuple(zeros.shape)) != (torch.int32, (-(-outputs // 8), groups)):
        raise _misfit(key, codes, zero_key, zeros)
    if zeros is None and schemes and all(scheme.get("symmetric") is False for scheme in schemes):
        raise UsageError(f"The config says that {name} has zero points, but {zero_key} is missing. Use the original.")
    group = _group(width, inputs, key)
    codec = Codec(codes="int4", group=group, scale=scale, zero_points=zeros is not None, rounding=scale)

    def read(rows: _Rows, device: torch.device) -> Tensor:
        zero_points = None
        if zeros is not None:  # These are packed along the outputs.
            numbers = torch.arange(outputs, device=device)[rows[0]]
            unpacked = (read_full(zeros).to(device)[numbers // 8] >> (numbers[:, None] % 8 * 4) & 15) - 8
            zero_points = _by_group(unpacked.to(torch.int8), width, codec, inputs)
        by_group = _by_group(_rows_of(scales, rows, device), width, codec, inputs)
        return pack(codec, _rows_of(codes, rows, device).view(torch.uint8)[:, : inputs // 2], by_group, zero_points)

    parts = {part: files[part] for part in (key, scale_key, shape_key, zero_key) if part in files}
    packing = Packing(codec=codec, shape=(outputs, inputs))
    return Quantised(name=name, format="int4", layout=packing, parts=parts, read=read)


def _bitsandbytes(state_key: str, files: Mapping[str, SourceTensor]) -> Quantised | None:
    """NF4 and FP4, in groups that run over the flattened weight. Scales that are themselves quantised are decoded."""
    key, _, kind = state_key.partition(_BNB_STATE)
    state = json.loads(read_full(files[state_key]).numpy().tobytes())
    names = ("absmax", "quant_map", *(("nested_absmax", "nested_quant_map") if "nested_offset" in state else ()))
    keys = [key, state_key, *(f"{key}.{name}" for name in names)]
    if kind not in ("nf4", "fp4") or len(state["shape"]) != 2 or not all(part in files for part in keys):
        return None
    if not torch.allclose(read_full(files[f"{key}.quant_map"]).float(), dequantize.table(kind, torch.device("cpu"))):
        return None
    codes = files[key]
    outputs, inputs = state["shape"]
    stored_group = state["blocksize"]
    group = _group(math.gcd(stored_group, inputs), math.inf, key)  # type: ignore[arg-type]
    codec = Codec(codes=kind, group=group, scale="float32", rounding=state["dtype"])  # type: ignore[arg-type]

    def read(rows: _Rows, device: torch.device) -> Tensor:
        start, stop, _ = rows[0].indices(outputs)
        per_row = inputs // 2 // codes.dtype.itemsize  # The bytes may be stored as a wider dtype.
        high_first = codes[(slice(start * per_row, stop * per_row),)].to(device).flatten().view(torch.uint8)
        groups = torch.arange(start * inputs, stop * inputs, group, device=device) // stored_group
        first = start * inputs // stored_group
        scales = files[f"{key}.absmax"][(slice(first, stop * inputs // stored_group + 1),)].to(device)[groups - first]
        if "nested_offset" in state:
            outer, levels = (read_full(files[f"{key}.{name}"]).to(device) for name in names[2:])
            scales = levels[scales.long()] * outer[groups // state["nested_blocksize"]] + state["nested_offset"]
        low_first = high_first >> 4 | high_first << 4
        return pack(codec, low_first.view(-1, inputs // 2), scales.float().view(-1, inputs // group))

    parts = {part: files[part] for part in keys}
    packing = Packing(codec=codec, shape=(outputs, inputs))
    return Quantised(name=key, format=f"bitsandbytes' {kind.upper()}", layout=packing, parts=parts, read=read)
