"""Which bytes of which file hold each box of each tensor.

A large job writes millions of boxes, so they are rows of an array, and only those that a rank reads become objects.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import torch

from gradloom.core.boxes import Box
from gradloom.core.errors import GradloomError

Key = tuple[str, ...]
"""A place in the nested state dict, such as ("optimizer", "state", "norm.weight", "exp_avg")."""

VERSION = 1
_PLACE = 3
"""A row is a file's number, an offset and a length in it, then the box's offsets and its sizes, padded with 0 and 1."""


class StoredChunk(NamedTuple):
    """One `torch.save` archive inside a file."""

    box: Box
    file: str
    offset: int
    length: int


class IndexEntry(NamedTuple):
    """A whole tensor or, without a dtype, a Python value."""

    key: Key
    shape: tuple[int, ...]
    dtype: torch.dtype | None


@dataclass(frozen=True)
class StoredValue:
    """An entry's chunks."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None
    rows: np.ndarray
    files: Sequence[str]

    @property
    def places(self) -> np.ndarray:
        return self.rows[:, :_PLACE]

    @property
    def offsets(self) -> np.ndarray:
        return self.rows[:, _PLACE:][:, : len(self.shape)]

    @property
    def sizes(self) -> np.ndarray:
        return self.rows[:, _PLACE + _width(self.rows) :][:, : len(self.shape)]

    @property
    def chunks(self) -> list[StoredChunk]:
        return self._chunks(slice(None))

    def overlapping(self, boxes: Iterable[Box]) -> list[StoredChunk]:
        hit = np.zeros(len(self.rows), dtype=bool)
        for box in boxes:
            start = np.array(box.offset, dtype=np.int64)
            hit |= ((self.offsets < start + box.size) & (self.offsets > start - self.sizes)).all(axis=1)
        return self._chunks(hit)

    def _chunks(self, which: slice | np.ndarray) -> list[StoredChunk]:
        columns = (part[which].tolist() for part in (self.offsets, self.sizes, self.places))
        return [
            StoredChunk(Box(tuple(offsets), tuple(sizes)), self.files[file], offset, length)
            for offsets, sizes, (file, offset, length) in zip(*columns, strict=True)
        ]


class Index(Mapping[Key, StoredValue]):
    """`rows` holds each entry's chunks in turn, as many as `counts` says."""

    def __init__(
        self, entries: Sequence[IndexEntry], counts: np.ndarray, rows: np.ndarray, files: Sequence[str]
    ) -> None:
        self.entries, self.counts, self.rows, self.files = entries, counts, rows, files

    @classmethod
    def of(cls, chunks: Mapping[IndexEntry, Sequence[StoredChunk]]) -> "Index":
        width, files = max((len(entry.shape) for entry in chunks), default=0), dict[str, int]()
        rows = [
            (files.setdefault(file, len(files)), offset, length, *_pad(box.offset, width, 0), *_pad(box.size, width, 1))
            for found in chunks.values()
            for box, file, offset, length in found
        ]
        table = np.array(rows, dtype=np.int64).reshape(-1, _PLACE + 2 * width)
        return cls(list(chunks), np.array([*map(len, chunks.values())], dtype=np.int64), table, list(files))

    @cached_property
    def _stored(self) -> dict[Key, StoredValue]:
        parts = np.split(self.rows, np.cumsum(self.counts)[:-1]) if self.entries else []
        return {
            e.key: StoredValue(e.shape, e.dtype, rows, self.files) for e, rows in zip(self.entries, parts, strict=True)
        }

    def __getitem__(self, key: Key) -> StoredValue:
        return self._stored[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self.entries)

    def with_aliases(self, aliases: Mapping[Key, Key]) -> "Index":
        """Adds keys that share the chunks of others."""
        added = [IndexEntry(alias, self[key].shape, self[key].dtype) for alias, key in aliases.items()]
        rows = [self[key].rows for key in aliases.values()]
        counts = np.array([*self.counts, *map(len, rows)], dtype=np.int64)
        return Index([*self.entries, *added], counts, np.concatenate([self.rows, *rows]), self.files)

    def encode(self) -> bytes:
        entries = [(e.key, e.shape, e.dtype and str(e.dtype).removeprefix("torch.")) for e in self.entries]
        narrow = self.rows.max(initial=0) <= np.iinfo(np.int32).max
        arrays = {"counts": self.counts, "rows": self.rows.astype(np.int32 if narrow else np.int64)}
        for name, value in (("version", VERSION), ("entries", entries), ("files", self.files)):
            arrays[name] = np.frombuffer(json.dumps(value).encode(), dtype=np.uint8)
        return safetensors.numpy.save(arrays)

    @classmethod
    def decode(cls, data: bytes, known: dict[bytes, list[IndexEntry]] | None = None) -> "Index | None":
        """None for another version. `known` saves parsing the same entries again: most ranks write the same."""
        arrays, known = safetensors.numpy.load(data), {} if known is None else known
        if json.loads(arrays["version"].tobytes()) != VERSION:
            return None
        if (text := arrays["entries"].tobytes()) not in known:
            known[text] = [IndexEntry(tuple(key), tuple(shape), _dtype(name)) for key, shape, name in json.loads(text)]
        found = cls(known[text], arrays["counts"], arrays["rows"], json.loads(arrays["files"].tobytes()))
        if (
            len(found.counts) != len(found.entries)
            or found.counts.sum() != len(found.rows)
            or min(found.counts.min(initial=0), found.rows.min(initial=0)) < 0
            or found.rows[:, 0].max(initial=-1) >= len(found.files)
        ):
            raise ValueError("its tables don't fit each other")
        return found


def merge(parts: Sequence[Index]) -> Index:
    """Joins what each rank wrote, and checks that every tensor is whole."""
    entries: dict[Key, tuple[int, IndexEntry]] = {}
    numbers: dict[int, np.ndarray] = {}
    width = max(_width(part.rows) for part in parts)
    files: list[str] = []
    owners, tables = [], []
    for part in parts:
        if id(part.entries) not in numbers:
            numbers[id(part.entries)] = np.array([_number(entries, entry) for entry in part.entries], dtype=np.int64)
        owners.append(np.repeat(numbers[id(part.entries)], part.counts))
        tables.append(_widened(part.rows, width))
        tables[-1][:, 0] += len(files)
        files += part.files
    owner = np.concatenate(owners)
    rows = np.concatenate(tables)[np.argsort(owner, kind="stable")]
    index = Index([entry for _, entry in entries.values()], np.bincount(owner, minlength=len(entries)), rows, files)
    for key, stored in index.items():
        if (found := int(stored.sizes.prod(axis=1).sum())) != math.prod(stored.shape):
            raise GradloomError(
                f"the ranks hold {found} elements of {'.'.join(key)}, which has {math.prod(stored.shape)}. "
                "Every rank must pass the same optimizers, stepped equally often."
            )
    return index


def _number(entries: dict[Key, tuple[int, IndexEntry]], entry: IndexEntry) -> int:
    number, first = entries.setdefault(entry.key, (len(entries), entry))
    if first != entry:
        raise GradloomError(
            f"ranks disagree about {'.'.join(entry.key)}: {first.dtype} {first.shape} on one, "
            f"{entry.dtype} {entry.shape} on another."
        )
    return number


def _width(rows: np.ndarray) -> int:
    return (rows.shape[1] - _PLACE) // 2


def _widened(rows: np.ndarray, width: int) -> np.ndarray:
    own, wide = _width(rows), np.zeros((len(rows), _PLACE + 2 * width), dtype=np.int64)
    wide[:, : _PLACE + own], wide[:, _PLACE + width :] = rows[:, : _PLACE + own], 1
    wide[:, _PLACE + width : _PLACE + width + own] = rows[:, _PLACE + own :]
    return wide


def _pad(values: tuple[int, ...], width: int, filler: int) -> tuple[int, ...]:
    return values + (filler,) * (width - len(values))


def _dtype(name: Any) -> torch.dtype | None:
    if name is not None and not isinstance(vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name} is no dtype")
    return name and getattr(torch, name)
