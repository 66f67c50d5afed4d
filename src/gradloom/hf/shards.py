"""Safetensors files, written one tensor at a time. The library's writer needs all of a file's tensors at once."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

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
    """What a file's header says of a tensor."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def commonest_dtype(tensors: Iterable[Any]) -> torch.dtype | None:
    """Returns the floating-point dtype that most elements have, among things with a `shape` and a `dtype`."""
    elements: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        if tensor.dtype.is_floating_point:
            elements[tensor.dtype] += math.prod(tensor.shape)
    return elements.most_common(1)[0][0] if elements.total() else None


def parse_size(size: int | str) -> int:
    """Returns a number of bytes, from a number or from text such as "500MB" or "2GiB"."""
    nbytes = 0
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?", str(size).strip().upper()):
        number, prefix, is_binary = match.groups()
        power = "KMGT".index(prefix) + 1 if prefix else 0
        nbytes = int(float(number) * (1024 if is_binary else 1000) ** power)
    if not nbytes:
        raise UsageError(f"The shard size must be a positive size such as 5GB or 500MiB, not {size!r}.")
    return nbytes


def model_files(infos: Sequence[TensorInfo], limit: int) -> dict[str, list[TensorInfo]]:
    """Divides tensors, in order, among files of at most `limit` bytes. A larger tensor gets its own.

    huggingface_hub's splitter moves such a tensor ahead of the file that it is filling. That would separate tensors
    that are computed together, and the export would gather them twice.
    """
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
    return {f"model-{number:05}-of-{len(files):05}.safetensors": file for number, file in enumerate(files, 1)}


def in_file_order(infos: Sequence[TensorInfo]) -> list[TensorInfo]:
    """Puts the widest dtypes first. The format allows no gaps, and this keeps every tensor aligned."""
    for info in infos:
        if info.dtype not in DTYPE_CODES:
            raise UsageError(f"{info.name} is {info.dtype}, which safetensors can't hold. Exclude it from the export.")
    return sorted(infos, key=lambda info: -info.dtype.itemsize)


def header(infos: Sequence[TensorInfo], metadata: dict[str, str]) -> bytes:
    """Returns the start of a file in which the tensors' bytes follow in this order."""
    described: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for info in infos:
        described[info.name] = {
            "dtype": DTYPE_CODES[info.dtype],
            "shape": info.shape,
            "data_offsets": [offset, offset + info.nbytes],
        }
        offset += info.nbytes
    text = json.dumps(described, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
