"""What each rank has written of a checkpoint, on its way to rank 0 through the checkpoint's own folder."""

import json
import operator
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradloom.checkpoint.contents import SaveItem
from gradloom.checkpoint.index import Index, IndexEntry, StoredChunk
from gradloom.checkpoint.writer import WrittenFile
from gradloom.comm.all_ranks import AllRanks
from gradloom.core.errors import GradloomError


@dataclass(frozen=True)
class RankReport:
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


def hand_in(ranks: AllRanks, staging: Path, make: Callable[[], RankReport]) -> Callable[[], list[RankReport]]:
    """Collective. Returns the function with which rank 0 takes all the reports, and leaves no trace of them."""
    own: list[RankReport] = []

    def leave() -> int:
        own.append(make())
        if ranks.rank == 0:
            return 0
        report_file(staging, ranks.rank).write_bytes(data := own[0].encode())
        return zlib.crc32(data)

    checksum = ranks.fold("a save's index", leave, operator.add)
    return lambda: own + collect(staging, ranks.size, checksum)


def collect(staging: Path, size: int, checksum: int) -> list[RankReport]:
    """Those of all ranks but the first."""
    found, known = [], dict[bytes, list[IndexEntry]]()
    for rank in range(1, size):
        found.append(report_file(staging, rank).read_bytes())
        report_file(staging, rank).unlink()
    if sum(map(zlib.crc32, found)) != checksum:
        raise GradloomError(f"what the other ranks wrote in {staging} doesn't read back the same on rank 0.")
    return [RankReport.decode(data, known) for data in found]
