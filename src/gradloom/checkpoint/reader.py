"""Reading a checkpoint in one process: checking its files, and copying any box of any tensor out of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradloom.checkpoint import dcp, plain
from gradloom.checkpoint.folders import DCP_INDEX_FILE, EXTRA_FILE, INDEX_FILE, StrPath, locate
from gradloom.checkpoint.frozen import FROZEN_FILE, FrozenWeights
from gradloom.checkpoint.index import Index, StateKey, StoredChunk
from gradloom.checkpoint.manifest import Manifest, damaged
from gradloom.core.boxes import Box


class CheckpointReader:
    """An open checkpoint. Its manifest and index are checked here; call `verify` before trusting other files."""

    def __init__(self, path: StrPath) -> None:
        self.folder = locate(path)
        self.manifest = Manifest.read(self.folder)
        index = None
        if INDEX_FILE in self.manifest.files:
            index = self._index(INDEX_FILE, Index.decode)
        if index is None:  # PyTorch's index is slow to read, but every checkpoint has it.
            index = self._index(DCP_INDEX_FILE, dcp.decode)
        assert index is not None
        self.index: Index = index
        self.frozen = FrozenWeights()
        if FROZEN_FILE in self.manifest.files:
            self.verify(FROZEN_FILE)
            self.frozen = FrozenWeights.decode((self.folder / FROZEN_FILE).read_bytes())

    def first_name(self, name: str) -> str:
        """Returns the name under which `frozen` lists a weight, which may be tied."""
        return self.manifest.ties.get(name, name)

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

    def read(self, key: StateKey) -> Any:
        """Returns a full tensor or a Python value."""
        stored = self.index[key]
        if stored.dtype is None:
            return self._load(stored.chunks[0])
        full = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self.read_into(key, [(Box.full(stored.shape), full)])
        return full

    def read_into(self, key: StateKey, targets: Sequence[tuple[Box, Tensor]]) -> None:
        """Fills each tensor with its box of the stored one, reading only the chunks that overlap."""
        for chunk in self.index[key].overlapping(box for box, _ in targets if box.numel):
            values = self._load(chunk)
            for box, tensor in targets:
                common = box.overlap(chunk.box)
                if common.numel:
                    tensor[common.within(box)].copy_(values[common.within(chunk.box)])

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


def verify_checkpoint(path: StrPath) -> None:
    """Reads every file of a checkpoint. Raises DamagedCheckpoint, naming the file, if one is not as written."""
    reader = CheckpointReader(path)
    for file in reader.manifest.files:
        reader.verify(file)


def read_extra(path: StrPath) -> Any:
    """Returns the `extra` that a checkpoint was saved with, without reading or checking its tensors."""
    reader = CheckpointReader(path)
    reader.verify(EXTRA_FILE)
    return reader.read(("extra",))
