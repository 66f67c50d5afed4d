"""Which tokens each rank takes. Tokens lie along dimension 1.

A sequence is padded, and split into two chunks for each rank. Rank r takes chunk r from the start and chunk r from the
end, so that in causal attention all ranks' queries see equally many keys.
"""

from typing import NamedTuple

import torch
from torch import Tensor

CP = ("cp",)


class Run(NamedTuple):
    """The tokens `full:full + length` of a full sequence, which a rank keeps at `local:local + length`."""

    local: int
    full: int
    length: int


def chunk_length(length: int, size: int) -> int:
    return -(-length // (2 * size))


def runs(length: int, size: int, rank: int) -> list[Run]:
    """Return a rank's two chunks, without their padding."""
    chunk = chunk_length(length, size)
    starts = (min(index * chunk, length) for index in (rank, 2 * size - 1 - rank))
    return [Run(half * chunk, start, min(chunk, length - start)) for half, start in enumerate(starts)]


def own(full: Tensor, size: int, rank: int, fill: float = 0) -> Tensor:
    """Return a rank's shard of full sequences, padded with `fill`."""
    shard = full.new_full((len(full), 2 * chunk_length(full.shape[1], size), *full.shape[2:]), fill)
    for local, start, length in runs(full.shape[1], size, rank):
        shard.narrow(1, local, length).copy_(full.narrow(1, start, length))
    return shard


def split(full: Tensor, size: int) -> Tensor:
    """Return all ranks' shards of sequences that are already padded, as [rank, batch, token, ...]."""
    chunks = full.chunk(2 * size, dim=1)
    shards = full.new_empty(size, len(full), full.shape[1] // size, *full.shape[2:])
    for rank, shard in enumerate(shards):
        torch.cat([chunks[rank], chunks[-1 - rank]], dim=1, out=shard)
    return shards


def join(shards: Tensor) -> Tensor:
    """Undo `split`."""
    early, late = zip(*(shard.chunk(2, dim=1) for shard in shards), strict=True)
    return torch.cat([*early, *reversed(late)], dim=1)
