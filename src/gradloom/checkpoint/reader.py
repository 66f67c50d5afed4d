"""Reading a checkpoint in one process: checking its files, and copying any box of any tensor out of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradloom.checkpoint import dcp, plain
from gradloom.checkpoint.folders import DCP_INDEX_FILE, EXTRA_FILE, INDEX_FILE, StrPath, locate
from gradloom.checkpoint.index import Index, Key, StoredChunk
from gradloom.checkpoint.manifest import Manifest, damaged
from gradloom.core.boxes import Box


class CheckpointReader:
    """An open checkpoint. Its manifest and index are checked here; call `verify` before trusting other files."""

    def __init__(self, path: StrPath) -> None:
        self.folder = locate(path)
        self.manifest = Manifest.read(self.folder)
        # Only PyTorch's is in every checkpoint, but it is slow to read.
        index = self._index(INDEX_FILE, Index.decode) if INDEX_FILE in self.manifest.files else None
        index = self._index(DCP_INDEX_FILE, dcp.decode) if index is None else index
        assert index is not None
        self.index: Index = index

    def _index(self, name: str, decode: Callable[[bytes], Index | None]) -> Index | None:
        self.verify(name)
        data = (self.folder / name).read_bytes()
        try:
            index = decode(data)
        except MemoryError:
            raise
        except Exception as error:
            raise damaged(self.folder / name, f"is not a checkpoint index ({error})") from error
        if index is not None and not set(index.files) <= self.manifest.files.keys():
            raise damaged(self.folder / name, "refers to a file that is not part of the checkpoint")
        return index

    def verify(self, file: str) -> None:
        self.manifest.verify(self.folder, file)

    def read(self, key: Key) -> Any:
        """A whole tensor or a Python value."""
        stored = self.index[key]
        if stored.dtype is None:
            return self._load(stored.chunks[0])
        whole = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self.read_into(key, [(Box.whole(stored.shape), whole)])
        return whole

    def read_into(self, key: Key, targets: Sequence[tuple[Box, Tensor]]) -> None:
        """Fills each tensor with its box of the stored one, reading only the chunks that overlap."""
        for chunk in self.index[key].overlapping(box for box, _ in targets):
            overlaps = [(box, tensor, common) for box, tensor in targets if (common := intersect(box, chunk.box))]
            if overlaps:
                values = self._load(chunk)
                for box, tensor, common in overlaps:
                    tensor[_relative(common, box)].copy_(values[_relative(common, chunk.box)])

    def _load(self, chunk: StoredChunk) -> Any:
        with (self.folder / chunk.file).open("rb") as stream:
            stream.seek(chunk.offset)
            data = stream.read(chunk.length)
        try:
            return plain.decode(data)
        except MemoryError:
            raise
        except Exception as error:
            raise damaged(self.folder / chunk.file, "holds something other than tensors and plain values") from error


def intersect(first: Box, second: Box) -> Box | None:
    starts = tuple(map(max, first.offset, second.offset))
    stops = (min(a.stop, b.stop) for a, b in zip(first.slices, second.slices, strict=True))
    sizes = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
    return Box(starts, sizes) if all(size > 0 for size in sizes) else None


def _relative(inner: Box, outer: Box) -> tuple[slice, ...]:
    return Box(tuple(a - b for a, b in zip(inner.offset, outer.offset, strict=True)), inner.size).slices


def verify_checkpoint(path: StrPath) -> None:
    """Reads every file of a checkpoint. Raises DamagedCheckpoint, naming the file, if one is not as written."""
    reader = CheckpointReader(path)
    for file in reader.manifest.files:
        reader.verify(file)


def read_extra(path: StrPath) -> Any:
    """The `extra` that a checkpoint was saved with, without reading or checking its tensors."""
    reader = CheckpointReader(path)
    reader.verify(EXTRA_FILE)
    return reader.read(("extra",))
