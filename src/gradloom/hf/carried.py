"""*Carried* tensors: stored ones that the model has no use for, such as a prediction head. An export has them too.

They may be many gigabytes, so rank 0 leaves them in their files, and keeps a checksum of each. It holds those files
open, so that they may be moved, replaced or deleted meanwhile.
"""

from collections.abc import Callable, Iterator, Mapping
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
    """Its files, if this process has had them open since it took the checksum."""

    def __getitem__(self, slices: tuple[slice, ...]) -> Tensor:
        try:
            stored = self.open()
            is_untouched = self.held and all(file.is_unchanged for file in self.held)
            if stored is not None and (is_untouched or tensor_checksum(stored) == self.checksum):
                return stored[slices]
        except (SafetensorError, OSError):
            pass
        raise self.error()


def kept(name: str, stored: SourceTensor) -> SourceTensor:
    """Returns the tensor in a form that outlasts its source's folder."""
    if isinstance(stored, Checked) and stored.held:
        return stored
    is_large = prod(stored.shape) * stored.dtype.itemsize > _COPIED_BYTES
    if not (is_large and isinstance(stored, FileTensor) and is_lasting(stored.files)):
        return open_weights({name: read_full(stored).to(stored.dtype, copy=True)})[name]
    held = [HeldFile.of(file) for file in sorted(stored.files)]
    return Checked(
        shape=stored.shape,
        dtype=stored.dtype,
        checksum=tensor_checksum(stored),
        open=lambda: stored,
        error=partial(_overwritten, name, held[0].path),
        held=held,
    )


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
