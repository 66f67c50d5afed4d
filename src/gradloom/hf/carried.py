"""*Carried* tensors: stored ones that the model has no use for, such as a prediction head. An export has them too.

They may be many gigabytes, so rank 0 leaves them in their files, and keeps a checksum of each. It holds those files
open, so that they may be moved, replaced or deleted meanwhile. Not every file system keeps a deleted file readable, so
from a source that training itself deletes, such as a checkpoint, it copies them to a temporary file.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import prod
from pathlib import Path
from typing import TypedDict

import torch
from safetensors import SafetensorError
from torch import Tensor

from gradloom.checkpoint.contents import raw_bytes
from gradloom.core.errors import UsageError
from gradloom.hf import shards
from gradloom.hf.frozen import is_lasting
from gradloom.hf.lazy import FileTensor, HeldFile, SourceTensor, open_weights, read_full, tensor_checksum
from gradloom.hf.shards import TensorInfo

_COPIED_BYTES = 1 << 20
"""A tensor up to this size, such as a buffer that transformers no longer saves, is not worth depending on a file."""


class LeftInSource(TypedDict):
    """The carried tensors that a checkpoint leaves beside its frozen weights. This is a part of its format."""

    files: list[str]
    checksums: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Checked:
    """A lazy tensor that raises `error()` unless it still has its checksum."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    checksum: str
    open: Callable[[], SourceTensor | None]
    error: Callable[[], UsageError]
    held: list[HeldFile] = field(default_factory=list)
    """Its files, once this process has taken or compared the checksum."""

    def __getitem__(self, slices: tuple[slice, ...]) -> Tensor:
        with suppress(SafetensorError, OSError):
            if (stored := self.open()) is not None and self._is_intact(stored):
                return stored[slices]
        raise self.error()

    def _is_intact(self, stored: SourceTensor) -> bool:
        """The checksum reads the full tensor, so it isn't taken again for each slice."""
        if self.held and all(file.is_unchanged for file in self.held):
            return True
        held = self.held or _hold(stored)
        if tensor_checksum(stored) != self.checksum:
            return False
        self.held[:] = held
        return True


def _hold(stored: SourceTensor) -> list[HeldFile]:
    return [HeldFile.of(file) for file in sorted(stored.files)] if isinstance(stored, FileTensor) else []


def kept(carried: Mapping[str, SourceTensor]) -> dict[str, SourceTensor]:
    """Returns the tensors in a form that outlasts their source's folder."""
    in_files: dict[str, SourceTensor] = {}
    to_copy = {}
    for name, stored in carried.items():
        if isinstance(stored, Checked) and stored.held:
            in_files[name] = stored
        elif _nbytes(stored) > _COPIED_BYTES and isinstance(stored, FileTensor) and is_lasting(stored.files):
            in_files[name] = _in_its_file(name, stored)
        elif _nbytes(stored) > _COPIED_BYTES:
            to_copy[name] = stored
    in_files |= _in_temporary_file(to_copy) if to_copy else {}
    rest = {name: read_full(lazy).to(lazy.dtype, copy=True) for name, lazy in carried.items() if name not in in_files}
    return {**in_files, **open_weights(rest)}


def _nbytes(stored: SourceTensor) -> int:
    return prod(stored.shape) * stored.dtype.itemsize


def _in_its_file(name: str, stored: SourceTensor) -> Checked:
    held = _hold(stored)
    return Checked(
        shape=stored.shape,
        dtype=stored.dtype,
        checksum=tensor_checksum(stored),
        open=lambda: stored,
        error=partial(_overwritten, name, held[0].path),
        held=held,
    )


def _in_temporary_file(carried: Mapping[str, SourceTensor]) -> dict[str, SourceTensor]:
    """The file has no name, so it ends with the process. Returns nothing if it would take half of the free space."""
    with suppress(OSError):
        if 2 * sum(map(_nbytes, carried.values())) < shutil.disk_usage(tempfile.gettempdir()).free:
            with tempfile.TemporaryFile() as file:
                file.writelines(as_file(carried))
                file.flush()
                copies = open_weights(f"/dev/fd/{file.fileno()}")
                return {name: _in_its_file(name, stored) for name, stored in copies.items()}
    return {}


def _overwritten(name: str, file: Path) -> UsageError:
    return UsageError(
        f"The model has no use for the stored {name}, which an export copies from {file}, but that file has been "
        "overwritten. Copy the original over it, or leave such tensors out with `exclude`."
    )


def left_in(folder: Path, carried: Mapping[str, SourceTensor]) -> LeftInSource:
    """Returns the tensors that can still be read from the files in this folder."""
    left = {
        name: stored
        for name, stored in carried.items()
        if isinstance(stored, Checked) and all(file.path.parent == folder and file.is_in_place for file in stored.held)
    }
    files = {file.path.name for stored in left.values() for file in stored.held}
    return LeftInSource(files=sorted(files), checksums={name: stored.checksum for name, stored in left.items()})


def as_file(carried: Mapping[str, SourceTensor]) -> Iterator[bytes | memoryview]:
    """Yields the tensors as a safetensors file, in pieces."""
    infos = shards.in_file_order([TensorInfo(name, lazy.shape, lazy.dtype) for name, lazy in carried.items()])
    yield shards.header(infos, {"format": "pt"})
    for info in infos:
        yield raw_bytes(read_full(carried[info.name]).to(info.dtype))
