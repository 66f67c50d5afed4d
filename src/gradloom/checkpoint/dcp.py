"""`.metadata`, the index that PyTorch's distributed checkpoints have: a pickle with several objects for each chunk.

Building and pickling those objects for a thousand ranks takes many seconds, in which a background save would hold the
GIL against training. So `encode` writes the pickle without them. A pickle is a program for a stack machine, and the
programs for two chunks of one tensor differ only in their numbers. Each chunk's program is therefore one row of a byte
array, whose columns are either constant opcodes or the bytes of one column of the index. Unpickling gives this:

    Metadata(
        state_dict_metadata={name: TensorStorageMetadata(properties, size, [ChunkStorageMetadata(offsets, sizes)])},
        storage_data={MetadataIndex(name, offsets, number): _StorageInfo(file, offset, length)},
        planner_data={name: key},
    )
"""

import io
import pickle
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from gradloom.checkpoint.index import Index, IndexEntry, StoredChunk, StoredValue
from gradloom.core.boxes import Box
from gradloom.core.distributed_compat import dcp_storage_info_class
from gradloom.core.errors import GradloomError

_DCP = "torch.distributed.checkpoint"
_CLASSES = ("Metadata", "MetadataIndex", "TensorProperties", "_MEM_FORMAT_ENCODING")
_ALLOWED = {
    *((f"{_DCP}.metadata", name) for name in _CLASSES),
    *((f"{_DCP}.metadata", f"{kind}StorageMetadata") for kind in ("Bytes", "Chunk", "Tensor")),
    (f"{_DCP}.filesystem", "_StorageInfo"),
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
}


_PROTOCOL = 3  # The last without frames, so that pickles can be joined.
_Opcodes = bytes | np.ndarray
"""A part of each chunk's program: bytes that all chunks share, or an array with a row of bytes for each."""


def encode(index: Index) -> list[bytes]:
    """Returns the contents of the file, in blocks."""
    keys: dict[str, tuple[str, ...]] = {}
    for key in index:
        name = ".".join(key)
        if keys.setdefault(name, key) != key:
            raise GradloomError(f"two values would both be called {name}. Rename a parameter or an optimizer.")
    writer = _PickleWriter(index)
    described = [_push(name) + writer.description(index[key]) + pickle.SETITEM for name, key in keys.items()]
    places = [writer.places(name, index[key]) for name, key in keys.items()]
    return [
        pickle.PROTO + bytes([_PROTOCOL]),
        _push(Metadata({}, planner_data=keys, version="1.0.0")),
        writer.preamble,
        # The two large fields go in a dict, which BUILD then sets as attributes of the Metadata.
        pickle.EMPTY_DICT + _push("state_dict_metadata") + pickle.EMPTY_DICT,
        *described,
        pickle.SETITEM + _push("storage_data") + pickle.EMPTY_DICT,
        *places,
        pickle.SETITEM + pickle.BUILD + pickle.STOP,
    ]


class _PickleWriter:
    """Writes the opcodes for each entry's chunks.

    Values that every chunk repeats are stored once in the pickle's memo, which works like numbered registers. The small
    pickles from `_push` use the lowest ones. Classes and field names follow from `_FIRST`, the current entry's name is
    in `_NAME`, and the file names come after that.
    """

    _FIRST = 128
    _NAME = 255

    def __init__(self, index: Index) -> None:
        self._storage_info = dcp_storage_info_class()
        shared: list[Any] = [torch.Size, ChunkStorageMetadata, MetadataIndex, self._storage_info]
        shared += ["offsets", "sizes", "fqn", "index", "offset", "relative_path", "length"]
        self._get = {value: pickle.BINGET + bytes([place]) for place, value in enumerate(shared, self._FIRST)}
        memo = (*enumerate(shared, self._FIRST), *enumerate(index.files, self._NAME + 1))
        self.preamble = b"".join(_remember(value, place) for place, value in memo)

    def description(self, stored: StoredValue) -> bytes:
        """Returns opcodes that push the entry's value in `state_dict_metadata`."""
        if stored.dtype is None:
            return _push(BytesStorageMetadata())
        box = self._object(ChunkStorageMetadata, offsets=self._size(stored.offsets), sizes=self._size(stored.sizes))
        boxes = pickle.EMPTY_LIST + pickle.MARK + _rows(len(stored.rows), box) + pickle.APPENDS
        tensor = TensorStorageMetadata(TensorProperties(dtype=stored.dtype), torch.Size(stored.shape), [])
        return _push(tensor) + pickle.EMPTY_DICT + _push("chunks") + boxes + pickle.SETITEM + pickle.BUILD

    def places(self, name: str, stored: StoredValue) -> bytes:
        """Returns opcodes that add each of the entry's chunks to `storage_data`, which is on top of the stack."""
        count = len(stored.rows)
        file, offset, length = stored.places.T
        fields: dict[str, list[_Opcodes]] = {"index": [pickle.NONE]}
        if stored.dtype is not None:
            fields = {"index": _integers(np.arange(count)), "offset": self._size(stored.offsets)}
        where = self._object(MetadataIndex, fqn=[pickle.BINGET + bytes([self._NAME])], **fields)
        path: list[_Opcodes] = [pickle.LONG_BINGET, _little_endian(file + self._NAME + 1, 4)]
        place = self._object(self._storage_info, relative_path=path, offset=_integers(offset), length=_integers(length))
        return _remember(name, self._NAME) + _rows(count, [*where, *place, pickle.SETITEM])

    def _object(self, cls: type, **fields: list[_Opcodes]) -> list[_Opcodes]:
        """Returns opcodes that push an instance of `cls` with these attributes."""
        start = self._get[cls] + pickle.EMPTY_TUPLE + pickle.NEWOBJ + pickle.EMPTY_DICT + pickle.MARK
        items = [piece for name, value in fields.items() for piece in (self._get[name], *value)]
        return [start, *items, pickle.SETITEMS + pickle.BUILD]

    def _size(self, columns: np.ndarray) -> list[_Opcodes]:
        """Returns opcodes that push a `torch.Size` of each chunk's row of `columns`."""
        numbers = [piece for column in columns.T for piece in _integers(column)]
        return [self._get[torch.Size] + pickle.MARK, *numbers, pickle.TUPLE + pickle.TUPLE1 + pickle.REDUCE]


def _push(value: Any) -> bytes:
    """Returns opcodes that push `value`: its pickle without the header and the STOP."""
    return pickle.dumps(value, _PROTOCOL)[2:-1]


def _remember(value: Any, place: int) -> bytes:
    return _push(value) + pickle.LONG_BINPUT + place.to_bytes(4, "little") + pickle.POP


def _integers(column: np.ndarray) -> list[_Opcodes]:
    if column.max(initial=0) <= np.iinfo(np.int32).max:
        return [pickle.BININT, _little_endian(column, 4)]
    return [pickle.LONG1 + bytes([8]), _little_endian(column, 8)]


def _little_endian(column: np.ndarray, size: int) -> np.ndarray:
    return np.array(column, dtype=f"<i{size}").view(np.uint8).reshape(-1, size)


def _rows(count: int, pieces: list[_Opcodes]) -> bytes:
    """Joins the pieces into the programs of `count` chunks, one after another."""
    arrays = [np.frombuffer(piece, np.uint8) if isinstance(piece, bytes) else piece for piece in pieces]
    return np.hstack([np.broadcast_to(array, (count, array.shape[-1])) for array in arrays]).tobytes()


class _Unpickler(pickle.Unpickler):
    """Builds the index's own dataclasses and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _ALLOWED or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def decode(data: bytes) -> Index:
    metadata = _Unpickler(io.BytesIO(data)).load()

    def chunk(box: Box, where: MetadataIndex) -> StoredChunk:
        place = metadata.storage_data[where]
        return StoredChunk(box, place.relative_path, place.offset, place.length)

    chunks = {}
    for name, described in metadata.state_dict_metadata.items():
        key = tuple(metadata.planner_data[name])
        if isinstance(described, BytesStorageMetadata):
            chunks[IndexEntry(key, (), None)] = [chunk(Box.full(()), MetadataIndex(name))]
        else:
            boxes = [Box(tuple(part.offsets), tuple(part.sizes)) for part in described.chunks]
            entry = IndexEntry(key, tuple(described.size), described.properties.dtype)
            chunks[entry] = [chunk(box, MetadataIndex(name, box.offset)) for box in boxes]
    return Index.of(chunks)
