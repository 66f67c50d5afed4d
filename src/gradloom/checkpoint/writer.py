"""One rank's side of a save: its data files, its report of them, and a background save's copy in host memory.

Rank 0 builds the index from the ranks' reports. These travel as hidden files in the checkpoint's own folder and not
through a collective, so that no other rank has to handle data that grows with the size of the job.
"""

import hashlib
import json
import operator
import os
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradloom.checkpoint import plain
from gradloom.checkpoint.contents import SaveItem
from gradloom.checkpoint.index import Index, IndexEntry, StateKey, StoredChunk
from gradloom.comm.all_ranks import AllRanks
from gradloom.core.boxes import Box
from gradloom.core.errors import GradloomError

FILE_BYTES = 1 << 30
"""The largest data file. A load verifies each file on one thread of one rank, so smaller files spread that work."""

FilePart = tuple[StateKey, Box, Tensor | bytes]


class WrittenFile(NamedTuple):
    name: str
    fingerprint: dict[str, Any]
    chunks: list[tuple[StateKey, StoredChunk]]


def write_file(file: Path, blocks: Iterable[bytes | memoryview]) -> dict[str, Any]:
    """Writes and syncs a new file. Returns its entry in the manifest."""
    checksum = hashlib.sha256()
    try:
        with file.open("xb") as stream:
            for block in blocks:
                checksum.update(block)
                stream.write(block)
            stream.flush()
            os.fsync(stream.fileno())
            return {"sha256": checksum.hexdigest(), "bytes": stream.tell()}
    except OSError as error:
        error.filename = error.filename or str(file)
        raise


def divide_into_files(items: Iterable[SaveItem]) -> list[list[FilePart]]:
    """Divides the items' parts, in order, among files of at most FILE_BYTES."""
    files: list[list[FilePart]] = []
    size = 0
    for item in items:
        for box, part in item.parts:
            nbytes = part.nbytes if isinstance(part, Tensor) else len(part)
            if not files or size + nbytes > FILE_BYTES:
                files.append([])
                size = 0
            files[-1].append((item.key, box, part))
            size += nbytes
    return files


def write_parts(file: Path, parts: list[FilePart]) -> WrittenFile:
    """Writes a data file, which is one `torch.save` archive after another."""
    chunks: list[tuple[StateKey, StoredChunk]] = []

    def blocks() -> Iterable[bytes]:
        offset = 0
        for key, box, part in parts:
            block = plain.encode(_compact(part)) if isinstance(part, Tensor) else part
            chunks.append((key, StoredChunk(box, file.name, offset, len(block))))
            offset += len(block)
            yield block

    return WrittenFile(file.name, write_file(file, blocks()), chunks)


def _compact(tensor: Tensor) -> Tensor:
    """Returns the tensor on the CPU with a storage of its own, since torch.save writes a view's entire storage."""
    if tensor.is_cpu and tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class RankReport:
    """What one rank has written."""

    index: Index
    files: dict[str, dict[str, Any]]
    partition: str
    optimizers: list[str]

    @classmethod
    def of(
        cls, items: list[SaveItem], written: list[WrittenFile], partition: str, optimizers: list[str]
    ) -> "RankReport":
        chunks: dict[tuple[str, ...], list[StoredChunk]] = {item.key: [] for item in items}
        for file in written:
            for key, chunk in file.chunks:
                chunks[key].append(chunk)
        index = Index.of({IndexEntry(item.key, item.shape, item.dtype): chunks[item.key] for item in items})
        return cls(index, {file.name: file.fingerprint for file in written}, partition, optimizers)

    def encode(self) -> bytes:
        return json.dumps([self.files, self.partition, self.optimizers]).encode() + b"\n" + self.index.encode()

    @classmethod
    def decode(cls, data: bytes, known: dict[bytes, list[IndexEntry]]) -> "RankReport":
        text, _, rest = data.partition(b"\n")
        if (index := Index.decode(rest, known)) is None:
            raise GradloomError("the ranks run different versions of gradloom.")
        return cls(index, *json.loads(text))


def report_file(staging: Path, rank: int) -> Path:
    return staging / f".report{rank:05}"


def submit_report(ranks: AllRanks, staging: Path, make: Callable[[], RankReport]) -> Callable[[], list[RankReport]]:
    """Leaves this rank's report for rank 0. Returns the function with which rank 0 collects them all. Collective."""
    own: list[RankReport] = []

    def submit() -> int:
        own.append(make())
        if ranks.rank == 0:
            return 0
        data = own[0].encode()
        report_file(staging, ranks.rank).write_bytes(data)
        return zlib.crc32(data)

    checksum = ranks.all_reduce("a save's index", submit, operator.add)
    return lambda: own + collect(staging, ranks.size, checksum)


def collect(staging: Path, size: int, checksum: int) -> list[RankReport]:
    """Reads and deletes the reports of all ranks but the first. `checksum` is the sum of their CRCs."""
    encoded = []
    for rank in range(1, size):
        encoded.append(report_file(staging, rank).read_bytes())
        report_file(staging, rank).unlink()
    if sum(map(zlib.crc32, encoded)) != checksum:
        raise GradloomError(f"what the other ranks wrote in {staging} doesn't read back the same on rank 0.")
    known: dict[bytes, list[IndexEntry]] = {}
    return [RankReport.decode(data, known) for data in encoded]


# A power of two, because the pinned allocator rounds up to one.
_SLAB_BYTES = 512 << 20
_ALIGNMENT = 64


class HostSnapshot:
    """A copy of a rank's state in host memory, which a background save writes while training goes on.

    The memory is kept between saves, because mapping and pinning it takes longer than the copy.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._slabs: list[Tensor] = []

    def take(self, items: list[SaveItem]) -> list[SaveItem]:
        """Returns the same items with their tensors copied. This overwrites the previous snapshot."""
        tensors = [part for item in items for _, part in item.parts if isinstance(part, Tensor)]
        copies = self._allocate(tensors)
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)
        if self._device.type == "cuda":
            # Waiting in the writer's thread instead would break a CUDA graph capture that began meanwhile.
            torch.cuda.current_stream(self._device).synchronize()
        remaining = iter(copies)
        return [
            replace(
                item, parts=[(box, next(remaining) if isinstance(part, Tensor) else part) for box, part in item.parts]
            )
            for item in items
        ]

    def _allocate(self, tensors: list[Tensor]) -> list[Tensor]:
        """Returns a host tensor like each of `tensors`. They are packed end to end into a few large slabs."""
        places = []
        sizes = [0]
        for tensor in tensors:
            if sizes[-1] + tensor.nbytes > _SLAB_BYTES:
                sizes.append(0)
            places.append((len(sizes) - 1, sizes[-1]))
            sizes[-1] += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        if sizes != [len(slab) for slab in self._slabs]:
            self._slabs = []  # Frees the old slabs before the new ones are allocated.
            pinned = self._device.type == "cuda"
            self._slabs = [torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned) for size in sizes]
        arrays = [slab.numpy() for slab in self._slabs]
        # Through numpy each copy gets a storage of its own, and torch.save writes whole storages.
        return [
            torch.from_numpy(arrays[slab][at : at + tensor.nbytes]).view(tensor.dtype).view(tensor.shape)
            for tensor, (slab, at) in zip(tensors, places, strict=True)
        ]
