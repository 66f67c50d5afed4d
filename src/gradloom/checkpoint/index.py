"""The index of a checkpoint: which bytes of which file hold each box of each tensor.

A large job writes millions of chunks. So they are rows of one integer array, and only those that a rank reads become
Python objects. A row has these columns, where `width` is the largest number of dimensions of any tensor:

    file number, byte offset, byte length | the box's `width` offsets | the box's `width` sizes

A box with fewer dimensions is padded with offsets of 0 and sizes of 1.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import torch

from gradloom.core.boxes import Box
from gradloom.core.errors import GradloomError

StateKey = tuple[str, ...]
"""A place in the nested state dict, such as ("optimizer", "state", "norm.weight", "exp_avg")."""

VERSION = 1
_PLACE = 3
"""The number of columns that give a chunk's place in its file."""


class StoredChunk(NamedTuple):
    """One `torch.save` archive inside a file."""

    box: Box
    file: str
    offset: int
    length: int


class IndexEntry(NamedTuple):
    """The key and type of a full tensor or, without a dtype, a Python value."""

    key: StateKey
    shape: tuple[int, ...]
    dtype: torch.dtype | None


@dataclass(frozen=True)
class StoredValue:
    """One entry's rows of the index."""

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
        """Returns the chunks that share an element with any of the boxes."""
        overlaps = np.zeros(len(self.rows), dtype=bool)
        for box in boxes:
            start = np.array(box.offset, dtype=np.int64)
            starts_before_end = self.offsets < start + box.size
            ends_after_start = self.offsets > start - self.sizes
            overlaps |= (starts_before_end & ends_after_start).all(axis=1)
        return self._chunks(overlaps)

    def _chunks(self, which: slice | np.ndarray) -> list[StoredChunk]:
        columns = (part[which].tolist() for part in (self.offsets, self.sizes, self.places))
        return [
            StoredChunk(Box(tuple(offsets), tuple(sizes)), self.files[file], offset, length)
            for offsets, sizes, (file, offset, length) in zip(*columns, strict=True)
        ]


class Index(Mapping[StateKey, StoredValue]):
    """Maps each key to its chunks. `rows` holds the chunks of each entry in turn, and `counts` says how many."""

    def __init__(
        self, entries: Sequence[IndexEntry], counts: np.ndarray, rows: np.ndarray, files: Sequence[str]
    ) -> None:
        self.entries = entries
        self.counts = counts
        self.rows = rows
        self.files = files

    @classmethod
    def of(cls, chunks: Mapping[IndexEntry, Sequence[StoredChunk]]) -> "Index":
        width = max((len(entry.shape) for entry in chunks), default=0)
        file_numbers: dict[str, int] = {}
        rows = []
        for box, file, offset, length in chain.from_iterable(chunks.values()):
            number = file_numbers.setdefault(file, len(file_numbers))
            rows.append((number, offset, length, *_pad(box.offset, width, 0), *_pad(box.size, width, 1)))
        table = np.array(rows, dtype=np.int64).reshape(-1, _PLACE + 2 * width)
        counts = np.array([*map(len, chunks.values())], dtype=np.int64)
        return cls(list(chunks), counts, table, list(file_numbers))

    @cached_property
    def _stored(self) -> dict[StateKey, StoredValue]:
        parts = np.split(self.rows, np.cumsum(self.counts)[:-1]) if self.entries else []
        return {
            e.key: StoredValue(e.shape, e.dtype, rows, self.files) for e, rows in zip(self.entries, parts, strict=True)
        }

    def __getitem__(self, key: StateKey) -> StoredValue:
        return self._stored[key]

    def __iter__(self) -> Iterator[StateKey]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self.entries)

    def with_aliases(self, aliases: Mapping[StateKey, StateKey]) -> "Index":
        """Returns an index with further keys that share the chunks of others, as the names of a tied weight do."""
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
        """Returns the index, or None if it has another version.

        `known` caches the parsed entries between calls, because most ranks write the same ones.
        """
        if known is None:
            known = {}
        arrays = safetensors.numpy.load(data)
        if json.loads(arrays["version"].tobytes()) != VERSION:
            return None
        text = arrays["entries"].tobytes()
        if text not in known:
            known[text] = [IndexEntry(tuple(key), tuple(shape), _dtype(name)) for key, shape, name in json.loads(text)]
        index = cls(known[text], arrays["counts"], arrays["rows"], json.loads(arrays["files"].tobytes()))
        if (
            len(index.counts) != len(index.entries)
            or index.counts.sum() != len(index.rows)
            or min(index.counts.min(initial=0), index.rows.min(initial=0)) < 0
            or index.rows[:, 0].max(initial=-1) >= len(index.files)
        ):
            raise ValueError("its tables don't fit each other")
        return index


def merge(parts: Sequence[Index]) -> Index:
    """Joins the ranks' indexes, and checks that they hold as many elements of each tensor as it has.

    Each distinct entry gets a number, and each row the number of its entry. A stable sort by that number then brings
    an entry's rows together, in rank order.
    """
    entries: dict[StateKey, tuple[int, IndexEntry]] = {}
    numbers: dict[int, np.ndarray] = {}  # By the id of a list of entries, which equal ranks share.
    width = max(_width(part.rows) for part in parts)
    files: list[str] = []
    entry_numbers = []
    tables = []
    for part in parts:
        if id(part.entries) not in numbers:
            numbers[id(part.entries)] = np.array([_number(entries, entry) for entry in part.entries], dtype=np.int64)
        entry_numbers.append(np.repeat(numbers[id(part.entries)], part.counts))
        table = _widened(part.rows, width)
        table[:, 0] += len(files)
        tables.append(table)
        files += part.files
    entry_of_row = np.concatenate(entry_numbers)
    rows = np.concatenate(tables)[np.argsort(entry_of_row, kind="stable")]
    counts = np.bincount(entry_of_row, minlength=len(entries))
    index = Index([entry for _, entry in entries.values()], counts, rows, files)
    for key, stored in index.items():
        written = int(stored.sizes.prod(axis=1).sum())
        if written != math.prod(stored.shape):
            raise GradloomError(
                f"the ranks hold {written} elements of {'.'.join(key)}, which has {math.prod(stored.shape)}. "
                "Every rank must pass the same optimizers, stepped equally often."
            )
    return index


def _number(entries: dict[StateKey, tuple[int, IndexEntry]], entry: IndexEntry) -> int:
    """Returns the entry's number, and adds it to `entries` if it is new."""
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
    """Returns a copy of the rows, padded for boxes of `width` dimensions."""
    old_width = _width(rows)
    wide = np.zeros((len(rows), _PLACE + 2 * width), dtype=np.int64)
    wide[:, : _PLACE + old_width] = rows[:, : _PLACE + old_width]
    sizes = wide[:, _PLACE + width :]
    sizes[:, :old_width] = rows[:, _PLACE + old_width :]
    sizes[:, old_width:] = 1
    return wide


def _pad(values: tuple[int, ...], width: int, filler: int) -> tuple[int, ...]:
    return values + (filler,) * (width - len(values))


def _dtype(name: Any) -> torch.dtype | None:
    if name is not None and not isinstance(vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name} is no dtype")
    return name and getattr(torch, name)
