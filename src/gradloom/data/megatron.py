"""Megatron-LM's indexed data sets. The .bin is trained on in place, after one pass that checks it."""

import hashlib
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gradloom.core.errors import UsageError

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CHUNK = 1 << 20  # elements


class IndexedDataset:
    def __init__(self, index: Path) -> None:
        self.index = index
        self.tokens = index.with_suffix(".bin")
        with index.open("rb") as file:
            head = file.read(_HEADER.size)
        if len(head) < _HEADER.size or not head.startswith(_MAGIC):
            raise UsageError(f"{index} is not a Megatron index: it does not begin with a whole MMIDIDX header.")
        _, version, code, self.sequences, boundaries = _HEADER.unpack(head)
        if version != 1:
            raise UsageError(f"{index} has version {version} of Megatron's format. Only version 1 is known.")
        if code not in _DTYPES:
            held = "floating-point numbers" if code in (6, 7) else f"values of the unknown type {code}"
            raise UsageError(f"{index} describes {held}, not tokens.")
        self.dtype = np.dtype(_DTYPES[code])
        self.documents = max(boundaries - 1, 0)
        needed = _HEADER.size + 12 * self.sequences + 8 * boundaries
        if index.stat().st_size < needed:
            raise UsageError(f"{index} is cut short: it has {index.stat().st_size:,} of {needed:,} bytes.")

    def _column(self, offset: int, dtype: str, count: int) -> Iterator[np.ndarray]:
        for start in range(0, count, _CHUNK):
            at = _HEADER.size + offset + start * np.dtype(dtype).itemsize
            yield np.fromfile(self.index, dtype, min(_CHUNK, count - start), offset=at)

    def _sequences(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Lengths in tokens and offsets in bytes."""
        lengths = self._column(0, "<i4", self.sequences)
        return zip(lengths, self._column(4 * self.sequences, "<i8", self.sequences), strict=True)

    def count_tokens(self) -> int:
        """Also checks that the sequences lie end to end and fill the .bin, as every Megatron writer leaves them."""
        end = 0
        for lengths, offsets in self._sequences():
            sizes = lengths.astype(np.int64) * self.dtype.itemsize
            ends = end + sizes.cumsum()
            if (lengths < 0).any() or (offsets != ends - sizes).any():
                raise UsageError(f"{self.index} is damaged: its lengths and offsets disagree. Copy or make it again.")
            end = int(ends[-1])
        if (size := self.tokens.stat().st_size) != end:
            raise UsageError(
                f"{self.tokens} has {size:,} bytes, but its index describes {end:,}. "
                "It is cut short, or the two files are from different data sets."
            )
        return end // self.dtype.itemsize

    def document_at(self, token: int) -> int:
        """The number, from 1, of the document that holds a position of the .bin."""
        byte = token * self.dtype.itemsize
        sequence = sum(int((offsets <= byte).sum()) for _, offsets in self._sequences()) - 1
        starts = self._column(12 * self.sequences, "<i8", self.documents)
        return sum(int((chunk <= sequence).sum()) for chunk in starts)

    def scan(self, update: Callable[[int], None]) -> dict[str, Any]:
        """Checks the tokens, and returns the same notes on them as `build.tokenise_files` does."""
        count = self.count_tokens()
        digest = hashlib.sha256(self.dtype.str.encode())
        largest = -1
        largest_at = 0
        with self.tokens.open("rb") as file:
            for start in range(0, count, _CHUNK):
                chunk = np.fromfile(file, self.dtype, _CHUNK)
                digest.update(chunk.data)
                if chunk.min() < 0:
                    raise UsageError(
                        f"{self.tokens}, document {self.document_at(start + int(chunk.argmin()))}: the token "
                        f"{chunk.min()} is negative. The data set was written with too small a type: make it again."
                    )
                if chunk.max() > largest:
                    largest = int(chunk.max())
                    largest_at = start + int(chunk.argmax())
                update(start * self.dtype.itemsize)
        return {
            "text_tokens": count,
            "chat_tokens": 0,
            "examples": 0,
            "dtype": self.dtype.str,
            "digest": digest.hexdigest()[:32],
            "largest": (largest, (0, self.document_at(largest_at))),
            "longest": (0, (0, 0)),
            "counts": {"documents": self.documents},
            "fields": [],
            "unread": [],
            "remarks": {},
            "stop_tokens": [],
            "first_bad": [],
            "empty_files": [] if count else [0],
        }
