"""Safetensors files, written one tensor at a time. The library's writer needs all of a file's tensors at once."""

import json
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gradloom.core.errors import UsageError

DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class TensorInfo(NamedTuple):
    """A tensor's place in a file."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as "500MB" or "2GiB"."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?", str(size).strip().upper())
    found = match and int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))
    if not found:
        raise UsageError(f"The shard size must be a positive size such as 5GB or 500MiB, not {size!r}.")
    return found


def model_files(infos: Sequence[TensorInfo], limit: int) -> dict[str, list[TensorInfo]]:
    """Shares tensors out, in order, among files of at most `limit` bytes. A larger tensor gets its own."""
    files: list[list[TensorInfo]] = []
    size = 0
    for info in infos:
        if not files or size + info.nbytes > limit:
            files.append([])
            size = 0
        files[-1].append(info)
        size += info.nbytes
    if len(files) == 1:
        return {"model.safetensors": files[0]}
    return {f"model-{at:05}-of-{len(files):05}.safetensors": file for at, file in enumerate(files, 1)}


def in_file_order(infos: Sequence[TensorInfo]) -> list[TensorInfo]:
    """The format allows no gaps, so the widest elements go first to keep all of them aligned."""
    for info in infos:
        if info.dtype not in DTYPE_CODES:
            raise UsageError(f"{info.name} is {info.dtype}, which safetensors can't hold. Exclude it from the export.")
    return sorted(infos, key=lambda info: -info.dtype.itemsize)


def header(infos: Sequence[TensorInfo], metadata: dict[str, str]) -> bytes:
    """The start of a file in which the tensors' bytes follow in this order."""
    described: dict[str, object] = {"__metadata__": metadata}
    at = 0
    for info in infos:
        described[info.name] = {
            "dtype": DTYPE_CODES[info.dtype],
            "shape": info.shape,
            "data_offsets": [at, at + info.nbytes],
        }
        at += info.nbytes
    text = json.dumps(described, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
