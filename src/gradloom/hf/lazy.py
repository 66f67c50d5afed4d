"""Tensors that stay in their files until a slice of them is read."""

import hashlib
import json
import math
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gradloom.checkpoint.contents import raw_bytes
from gradloom.core.errors import UsageError, first_line
from gradloom.core.packing import Packing
from gradloom.hf.shards import DTYPE_CODES
from gradloom.hf.tracing import Conversion

INDEX = "model.safetensors.index.json"
WEIGHT_FILES = ("model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
"""The files that open a model's weights, in transformers' order of preference."""

_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
_ELEMENTS_AT_ONCE = 1 << 24
_ROWS_AT_ONCE = 4096


class LazyTensor(Protocol):
    """A tensor that is read only where it is indexed."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, slices: tuple[slice, ...]) -> Tensor: ...


class SourceTensor(LazyTensor, Protocol):
    """A lazy tensor of a stored model, whose dtype is known without reading it."""

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that it has in a model's folder. Reading a checkpoint's tensor may give a wider one."""


class FileTensor:
    """A `SourceTensor` of which any rows can be read cheaply, and which can say how to read it again later."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def files(self) -> set[Path]:
        """The files that it is read from. There are none if it is made from tensors in memory."""
        raise NotImplementedError

    @property
    def conversion(self) -> Conversion:
        """How it is made from the tensors of those files, once the quantised ones are decoded."""
        return Conversion(inputs=[self.name], steps=[], outputs={self.name: 0})

    def packing(self) -> Packing | None:
        """Returns how it is quantised, if it is."""
        return None

    def packed(self, rows: tuple[slice, ...], device: torch.device) -> Tensor:
        """Returns the bytes of some rows of a quantised tensor. `rows` has a slice for each dimension but the last."""
        raise NotImplementedError

    def __getitem__(self, slices: tuple[slice, ...]) -> Tensor:
        raise NotImplementedError


def read_full(lazy: LazyTensor) -> Tensor:
    return lazy[(slice(None),) * len(lazy.shape)]


def read_in_parts(lazy: LazyTensor) -> Iterator[Tensor]:
    """Yields the full tensor, a bounded number of rows at a time."""
    if not lazy.shape:
        yield read_full(lazy)
        return
    rows = max(1, _ELEMENTS_AT_ONCE // max(1, math.prod(lazy.shape[1:])))
    rest = (slice(None),) * (len(lazy.shape) - 1)
    for start in range(0, lazy.shape[0], rows):
        yield lazy[(slice(start, min(start + rows, lazy.shape[0])), *rest)]


def tensor_checksum(stored: SourceTensor) -> str:
    """Runs and checkpoints record this, so its formula stays."""
    digest = hashlib.sha256(f"{stored.shape} {stored.dtype}".encode())
    for part in read_in_parts(stored):
        digest.update(raw_bytes(part))
    return digest.hexdigest()


def have_equal_values(first: LazyTensor, second: LazyTensor) -> bool:
    """Compares every element. The dtypes may differ, and NaN equals NaN."""
    if tuple(first.shape) != tuple(second.shape):
        return False
    pairs = zip(read_in_parts(first), read_in_parts(second), strict=True)
    return all(bool(((a == b) | (a.isnan() & b.isnan())).all()) for a, b in pairs)


@dataclass(frozen=True)
class Resized:
    """A stored tensor with another number of rows, for another vocabulary. Added rows are the mean of the stored ones.

    A new token's logit then starts as the mean logit, so the model's predictions hardly change.
    """

    stored: SourceTensor
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.dtype

    @cached_property
    def _mean(self) -> Tensor:
        rows = self.stored.shape[0]
        rest = (slice(None),) * (len(self.shape) - 1)
        parts = (self.stored[(slice(at, at + _ROWS_AT_ONCE), *rest)] for at in range(0, rows, _ROWS_AT_ONCE))
        # numpy adds in the same order whatever the number of threads, so all ranks get the same bits.
        return torch.from_numpy(np.asarray(sum(part.double().numpy().sum(0) for part in parts) / rows)).float()

    def __getitem__(self, slices: tuple[slice, ...]) -> Tensor:
        start, stop, _ = slices[0].indices(self.shape[0])
        stored_rows = self.stored.shape[0]
        old = self.stored[(slice(min(start, stored_rows), min(stop, stored_rows)), *slices[1:])]
        new_rows = stop - max(start, stored_rows)
        if new_rows <= 0:
            return old
        return torch.cat([old, self._mean[slices[1:]].expand(new_rows, *old.shape[1:])])


@dataclass(frozen=True)
class Computed:
    """A lazy tensor that can only be computed in full, perhaps together with others.

    All such tensors of a model share one `cache`, which holds the newest result. So reading a tensor slice by slice
    computes it once, and only one result is in memory at a time.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    compute: Callable[[], Mapping[str, Tensor]]
    cache: dict[str, Tensor]

    def __getitem__(self, slices: tuple[slice, ...]) -> Tensor:
        if self.name not in self.cache:
            self.cache.clear()
            self.cache.update(self.compute())
        return self.cache[self.name][slices].clone(memory_format=torch.contiguous_format)


class HeldFile:
    """While this exists, the tensors that were opened from a file are read from it, even if its path has gone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self._stamp = self._stamp_of(self.descriptor)

    @classmethod
    def of(cls, path: Path) -> "HeldFile":
        key = path, path.stat().st_ino
        return _held_files.get(key) or _held_files.setdefault(key, cls(path))

    @staticmethod
    def _stamp_of(file: int | Path) -> tuple[int, ...] | None:
        try:
            status = os.stat(file)
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    @property
    def is_unchanged(self) -> bool:
        return self._stamp_of(self.descriptor) == self._stamp

    @property
    def is_in_place(self) -> bool:
        return self._stamp_of(self.path) == self._stamp


_held_files: weakref.WeakValueDictionary[tuple[Path, int], HeldFile] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class _InFile(FileTensor):
    file: Path
    inode: int
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def files(self) -> set[Path]:
        return {self.file}

    def __getitem__(self, slices: tuple[slice, ...]) -> Tensor:
        # The file is mapped for this read only, so the pages that it touched don't stay resident.
        held = _held_files.get((self.file, self.inode))
        with safe_open(f"/dev/fd/{held.descriptor}" if held else self.file, framework="pt") as opened:
            return opened.get_tensor(self.name)[slices].clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class _InMemory:
    value: Any
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __getitem__(self, slices: tuple[slice, ...]) -> Tensor:
        return torch.as_tensor(self.value[slices]).detach().cpu()


def open_weights(weights: str | os.PathLike[str] | Mapping[str, Any]) -> Mapping[str, SourceTensor]:
    """Returns lazy tensors by name, from a weights file, an index, a folder, or a mapping of tensors."""
    if isinstance(weights, Mapping):
        return {name: _from_value(name, value) for name, value in weights.items()}
    if not isinstance(weights, str | os.PathLike):
        raise UsageError(f"weights must be a safetensors file, a folder or a mapping, not {type(weights).__name__}.")
    path = Path(weights).absolute()
    if path.is_dir():
        return _from_folder(path)
    return _from_index(path) if path.name.endswith(".index.json") else _from_file(path)


def read_index(index: Path) -> dict[str, str]:
    """Returns the name of each tensor's file."""
    try:
        return {name: os.fspath(file) for name, file in json.loads(index.read_bytes())["weight_map"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{index} is not an index with a weight_map ({error!r}).") from error


def _from_value(name: str, value: Any) -> SourceTensor:
    if isinstance(value, FileTensor):
        return value
    if not hasattr(value, "shape") or not hasattr(value, "__getitem__"):
        raise UsageError(f"weights[{name!r}] is a {type(value).__name__}, not a tensor.")
    if getattr(value, "is_meta", False):
        raise UsageError(f"weights[{name!r}] is on the meta device and has no values. Leave it out to initialise it.")
    # A numpy dtype has the name of torch's.
    dtype = getattr(torch, str(getattr(value, "dtype", "")).removeprefix("torch."), torch.float32)
    return _InMemory(value, tuple(value.shape), dtype)


def _from_folder(folder: Path) -> Mapping[str, SourceTensor]:
    if usual := next((name for name in WEIGHT_FILES if (folder / name).exists()), None):
        return open_weights(folder / usual)
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise UsageError(f"{folder} holds no .safetensors file. Convert its weights with `save_pretrained` first.")
    tensors: dict[str, SourceTensor] = {}
    places: dict[str, Path] = {}
    for file in files:
        for name, tensor in _from_file(file).items():
            if name in tensors:
                raise UsageError(f"{name} is in both {places[name]} and {file}. Pass the one file to read.")
            tensors[name] = tensor
            places[name] = file
    return tensors


def _from_index(index: Path) -> dict[str, SourceTensor]:
    places = read_index(index)
    files = {file: _from_file(index.parent / file) for file in sorted(set(places.values()))}
    for name, file in places.items():
        if name not in files[file]:
            raise UsageError(f"{index} places {name} in {file}, which does not hold it. Copy the folder again.")
    return {name: files[file][name] for name, file in places.items()}


def _from_file(file: Path) -> Mapping[str, SourceTensor]:
    if not file.is_file():
        raise UsageError(f"The weights file {file} does not exist.")
    if file.suffix == ".bin":
        return _from_pickle(file)
    try:
        with safe_open(file, framework="pt") as opened:
            headers = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118 - it is no mapping
            inode = file.stat().st_ino
            # The format's other dtypes are all floats of 8 bits or fewer.
            return {
                name: _InFile(
                    file, inode, name, tuple(header.get_shape()), _DTYPES.get(header.get_dtype(), torch.uint8)
                )
                for name, header in headers.items()
            }
    except (SafetensorError, OSError) as error:
        raise UsageError(f"{file} is not a whole safetensors file ({error}). Copy or download it again.") from error


def _from_pickle(file: Path) -> Mapping[str, SourceTensor]:
    try:
        with file.open("rb") as opened:  # Only torch's zip format can be memory-mapped.
            can_map = opened.read(2) == b"PK"
        tensors = dict(torch.load(file, map_location="cpu", weights_only=True, mmap=can_map))
    except Exception as error:
        raise UsageError(f"{file} is not a file of plain tensors ({first_line(error)}).") from None
    return open_weights(tensors)
