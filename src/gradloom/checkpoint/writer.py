"""Writing files that are checksummed as they go and on disk when closed."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradloom.checkpoint import plain
from gradloom.checkpoint.contents import SaveItem
from gradloom.checkpoint.index import Key, StoredChunk
from gradloom.core.boxes import Box

FILE_BYTES = 1 << 30
"""Files are checked one to a thread, and shared out among the ranks that load them."""

FilePart = tuple[Key, Box, Tensor | bytes]


class WrittenFile(NamedTuple):
    name: str
    fingerprint: dict[str, Any]
    chunks: list[tuple[Key, StoredChunk]]


def write_file(file: Path, blocks: Iterable[bytes | memoryview]) -> dict[str, Any]:
    """Writes a new file. Returns its line in the manifest."""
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


def share_out(items: Iterable[SaveItem]) -> list[list[FilePart]]:
    """The items' parts, in files of at most FILE_BYTES."""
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
    chunks: list[tuple[Key, StoredChunk]] = []

    def blocks() -> Iterable[bytes]:
        offset = 0
        for key, box, part in parts:
            block = plain.encode(_compact(part)) if isinstance(part, Tensor) else part
            chunks.append((key, StoredChunk(box, file.name, offset, len(block))))
            offset += len(block)
            yield block

    return WrittenFile(file.name, write_file(file, blocks()), chunks)


def _compact(tensor: Tensor) -> Tensor:
    """torch.save would write all of the buffer that a view looks into."""
    if tensor.is_cpu and tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
